//! Kernel objects, and each way to launch them.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use npud_acl::{Context, LaunchPath};
use npud_object::KernelObject;

use super::{BUILD, COPY, Check, MIXED_COPY, Need, check};
use crate::objects::{Loaded, Objects, kernel_of};
use crate::rig::*;

const TO_LAUNCH: &[Need] = &[Need::Function(COPY)];

pub const CHECKS: &[Check] = &[
    check(BUILD, crate::compiler::build)
        .claims("CANN's compiler builds the kernels that the other checks launch."),
    check("kernel-names", names)
        .claims("Each loader finds each function by the name that npud reads.")
        .needs(&[Need::Object]),
    check("kernel-cores", cores)
        .claims("An object's metadata and ELF flags name the same cores as its sidecar.")
        .needs(&[Need::Sidecar]),
    check("launch-host-args", |rig| deliver(rig, LaunchPath::HostArgs))
        .claims("aclrtLaunchKernelWithHostArgs delivers a launch.")
        .needs(TO_LAUNCH),
    check("launch-rt", |rig| deliver(rig, LaunchPath::Rt))
        .claims("rtKernelLaunch delivers a launch.")
        .needs(TO_LAUNCH),
    check("launch-config", |rig| deliver(rig, LaunchPath::Config))
        .claims("aclrtLaunchKernelWithConfig delivers a launch.")
        .needs(TO_LAUNCH),
    check("launch-v2", |rig| deliver(rig, LaunchPath::DeviceArgsV2))
        .claims("aclrtLaunchKernelV2 delivers a launch.")
        .needs(TO_LAUNCH),
    check("launch-device-args", |rig| deliver(rig, LaunchPath::DeviceArgs))
        .claims("aclrtLaunchKernel delivers a launch.")
        .needs(TO_LAUNCH),
    check("launch-rt-configure", |rig| deliver(rig, LaunchPath::RtConfigure))
        .claims("rtLaunch delivers a launch.")
        .needs(TO_LAUNCH),
    check("sync-address", sync_address)
        .claims("All of a chip's contexts have the same sync address."),
    check("mixed-kernel", mixed)
        .claims("Only aclrtLaunchKernelWithConfig puts the sync address first by itself.")
        .needs(&[Need::Disruptive, Need::Function(MIXED_COPY)]),
];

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

/// Queues two copy kernels on one stream. One reads a buffer, and the other reads inline data.
fn copy_twice(root: &Arc<Context>, copy: &Loaded) -> Result<()> {
    const SIZE: usize = 256;
    let (stored, carried) = (pattern(1, SIZE), pattern(2, SIZE));
    let (src, dst) = (memory_with(root, &stored)?, memory_with(root, &[0; 3 * SIZE])?);
    let (backlog, size) = (Backlog::new(root)?, SIZE as u64);
    let mut stream = stream(root)?;
    backlog.check_asynchronous("the launches", &mut stream, |stream| {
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
    expect_bytes("the kernels' output", &dst, &[stored, carried, vec![0; SIZE]].concat())
}

fn deliver(rig: &Rig, path: LaunchPath) -> Result<String> {
    let root = rig.open()?;
    copy_twice(&root, &Loaded::new(rig, &root, COPY, path)?).map(|()| String::new())
}

fn sync_address(rig: &Rig) -> Result<String> {
    let root = rig.open()?;
    // The daemon treats any failure as a chip that has no sync address.
    let address = root.sync_address().or_else(unsupported)?;
    ensure!(address != 0, "it is null");
    ensure!(Context::new(root.device())?.sync_address()? == address, "another context has another");
    Ok(String::new())
}

/// An extra or a missing sync address would shift the kernel's own arguments.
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
