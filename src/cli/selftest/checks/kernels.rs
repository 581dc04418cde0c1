//! Kernel objects, and each way to launch them.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use npud_acl::{CallBuilder, Context, Kernel, KernelCall, LaunchPath, Pages, Stream};

use super::{COPY, Check, MIXED_COPY, Need, check};
use crate::cli::selftest::objects::{Objects, kernel_of};
use crate::cli::selftest::rig::*;
use npud_object::KernelObject;

const fn launch_check(
    name: &'static str,
    claim: &'static str,
    run: fn(&Rig) -> Result<String>,
) -> Check {
    check(name, claim, run).needing(&[Need::Function(COPY)])
}

pub const CHECKS: &[Check] = &[
    check("kernel-names", "Each loader finds each function by the name that npud reads.", names)
        .needing(&[Need::Object]),
    check(
        "kernel-cores",
        "An object's metadata and ELF flags name the same cores as its sidecar.",
        cores,
    )
    .needing(&[Need::Sidecar]),
    launch_check("launch-host-args", "aclrtLaunchKernelWithHostArgs delivers a launch.", |rig| {
        deliver(rig, LaunchPath::HostArgs)
    }),
    launch_check("launch-rt", "rtKernelLaunch delivers a launch.", |rig| {
        deliver(rig, LaunchPath::Rt)
    }),
    launch_check("launch-config", "aclrtLaunchKernelWithConfig delivers a launch.", |rig| {
        deliver(rig, LaunchPath::Config)
    }),
    launch_check("launch-v2", "aclrtLaunchKernelV2 delivers a launch.", |rig| {
        deliver(rig, LaunchPath::DeviceArgsV2)
    }),
    launch_check("launch-device-args", "aclrtLaunchKernel delivers a launch.", |rig| {
        deliver(rig, LaunchPath::DeviceArgs)
    }),
    launch_check("launch-rt-configure", "rtLaunch delivers a launch.", |rig| {
        deliver(rig, LaunchPath::RtConfigure)
    }),
    check("sync-address", "All of a chip's contexts have the same sync address.", sync_address),
    check(
        "mixed-kernel",
        "Only aclrtLaunchKernelWithConfig puts the sync address first by itself.",
        mixed,
    )
    .needing(&[Need::Consent, Need::Function(MIXED_COPY)]),
];

/// A kernel that was loaded in the root context, and is launched as the daemon would.
pub struct Loaded {
    kernel: Kernel,
    sync_address: Option<u64>,
}

impl Loaded {
    pub fn new(rig: &Rig, root: &Arc<Context>, name: &str, path: LaunchPath) -> Result<Self> {
        path.check_present(root.acl().functions()).optional()?;
        let objects = Objects::read(rig.args)?;
        let (object, symbol) = objects.find(name)?;
        let sync_address = root.sync_address().ok().filter(|_| symbol.takes_sync_address);
        Ok(Self { kernel: kernel_of(&object.load(root, path)?, symbol)?, sync_address })
    }

    pub fn by_best_path(rig: &Rig, root: &Arc<Context>, name: &str) -> Result<Self> {
        Self::new(rig, root, name, LaunchPath::best(root.acl().functions()))
    }

    fn builder(&self) -> CallBuilder {
        let mut builder = CallBuilder::new(self.kernel.path(), 1, 4);
        self.sync_address.inspect(|&address| builder.push_sync_address(address));
        builder
    }

    pub fn call(&self, arguments: &[u64]) -> Result<KernelCall> {
        let mut builder = self.builder();
        arguments.iter().for_each(|word| builder.push_scalar(word.to_le_bytes()));
        Ok(builder.finish(self.sync_address.is_some())?)
    }

    /// Launches that are queued together each need their own `slot`. The stream clears the block
    /// afterwards, so a library that has not copied the block runs the kernel on zeros.
    pub fn launch(&self, stream: &mut Stream, call: &KernelCall, slot: usize) -> Result<()> {
        if call.needs_device_copy {
            stream.allocate_argument_memory(STAGING_BYTES)?;
        }
        // SAFETY: the operator chose the kernel, and each check keeps it until its stream has ended.
        Ok(unsafe { stream.launch(&self.kernel, call, 0, slot * 1024) }?)
    }
}

fn present_paths(rig: &Rig) -> Result<impl Iterator<Item = LaunchPath>> {
    let functions = rig.acl()?.functions();
    Ok(LaunchPath::ALL.into_iter().filter(|path| path.check_present(functions).is_ok()))
}

fn names(rig: &Rig) -> Result<String> {
    let (root, objects) = (rig.open()?, Objects::read(rig.args)?);
    let mut loaders: Vec<_> = present_paths(rig)?.collect();
    loaders.sort_by_key(|path| path.loader());
    loaders.dedup_by_key(|path| path.loader());
    if loaders.is_empty() {
        return unsupported("this CANN has no launch path");
    }
    for &path in &loaders {
        for object in objects.iter() {
            let module = object.load(&root, path)?;
            for symbol in &object.checked.symbols {
                kernel_of(&module, symbol).context(path.loader())?;
            }
        }
    }
    let functions: usize = objects.iter().map(|object| object.checked.symbols.len()).sum();
    let loaders: Vec<_> = loaders.iter().map(|path| path.loader()).collect();
    Ok(format!("{functions} functions, with {}", loaders.join(" and ")))
}

fn cores(rig: &Rig) -> Result<String> {
    for object in Objects::read(rig.args)?.iter() {
        let (guessed, stated) =
            (KernelObject::check(&object.bytes, "")?.magic, object.checked.magic);
        ensure!(guessed == stated, "{} looks like {guessed:?}, but is {stated:?}", object.name);
    }
    Ok(String::new())
}

/// Two copies wait in a stream together: one from a buffer, and one from data that travels with
/// its arguments.
fn copy_twice(root: &Arc<Context>, copy: &Loaded) -> Result<()> {
    const SIZE: usize = 256;
    let (stored, carried) = (pattern(1, SIZE), pattern(2, SIZE));
    let (src, dst) =
        (holding(root, &stored, Pages::Any)?, holding(root, &[0; 3 * SIZE], Pages::Any)?);
    let (backlog, size) = (Backlog::new(root)?, SIZE as u64);
    let mut stream = stream(root)?;
    backlog.outrun("the launches", &mut stream, |stream| {
        let plain = copy.call(&[dst.address(), src.address(), size])?;
        let mut with_data = copy.builder();
        with_data.push_scalar((dst.address() + size).to_le_bytes());
        with_data.push_inline(&carried);
        with_data.push_scalar(size.to_le_bytes());
        stream.fill(dst.range(0, 2 * size)?, 0)?;
        copy.launch(stream, &plain, 0)?;
        copy.launch(stream, &with_data.finish(copy.sync_address.is_some())?, 1)?;
        Ok(())
    })?;
    holds("the kernels' output", &dst, &[stored, carried, vec![0; SIZE]].concat())
}

fn deliver(rig: &Rig, path: LaunchPath) -> Result<String> {
    let root = rig.open()?;
    copy_twice(&root, &Loaded::new(rig, &root, COPY, path)?).map(|()| String::new())
}

fn sync_address(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    // The daemon takes any failure to mean that the chip has none.
    let address = root.sync_address().or_else(unsupported)?;
    ensure!(address != 0, "it is null");
    ensure!(Context::new(root.device())?.sync_address()? == address, "another context has another");
    Ok(String::new())
}

/// An address too many or too few would shift the kernel's own arguments.
fn mixed(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    for path in present_paths(rig)? {
        let copy = Loaded::new(rig, &root, MIXED_COPY, path)?;
        if copy.sync_address.is_none() {
            return unsupported(format!("{MIXED_COPY} takes no sync address on this chip"));
        }
        copy_twice(&root, &copy).context(path.function())?;
    }
    Ok(String::new())
}
