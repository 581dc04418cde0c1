//! The same work through CANN in this process, with no daemon.

use std::ffi::CString;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use npud_acl::{
    Acl, CallBuilder, Context, Device, DeviceMemory, Functions, HostBytes, Kernel, KernelCall,
    LaunchPath, Module, Pages, Stream,
};
use npud_object::KernelObject;

const ARGUMENT_BYTES: usize = size_of::<u64>();

pub struct Direct {
    pub physical_id: u32,
    nop: Option<Kernel>,
    context: Arc<Context>,
}

impl Direct {
    pub fn open(functions: Functions, device: usize) -> Result<Self> {
        let acl = Acl::init(functions).context("could not start CANN")?;
        let devices = acl.devices()?;
        let id = *devices.get(device).with_context(|| {
            format!("there is no device {device}: CANN sees {} chips", devices.len())
        })?;
        let context = Context::new(&Device::open(&acl, id)?)?;
        Ok(Self { physical_id: acl.physical_id(id)?, nop: None, context })
    }

    pub fn is_simulated(&self) -> bool {
        self.context.acl().is_simulated()
    }

    pub fn soc_name(&self) -> String {
        self.context.acl().soc_name().unwrap_or_else(|| "Ascend".to_owned())
    }

    /// The daemon chooses the same path.
    pub fn launch_path(&self) -> LaunchPath {
        LaunchPath::best(self.context.acl().functions())
    }

    pub fn load(&mut self, object: &[u8], sidecar: Option<&str>, function: &str) -> Result<()> {
        let KernelObject { magic, symbols } =
            KernelObject::check(object, sidecar.unwrap_or_default())?;
        let symbol =
            symbols.iter().find(|symbol| *symbol.name == *function).with_context(|| {
                format!("it has no function {function:?}; `npud kernels` lists those that it has")
            })?;
        ensure!(!symbol.takes_sync_address, "{function:?} takes the sync address, not just a u64");
        // SAFETY: `KernelObject::check` has accepted the object.
        let module = unsafe { Module::load(&self.context, object, magic, self.launch_path()) }?;
        self.nop = Some(module.kernel(&CString::new(function)?)?);
        Ok(())
    }

    pub fn allocate(&self, size: usize) -> Result<DeviceMemory> {
        Ok(DeviceMemory::allocate(&self.context, size as u64, Pages::Any)?)
    }

    /// The memory has its own pages, as that of a resident set does.
    pub fn allocate_shareable(&self, size: u64) -> Result<DeviceMemory> {
        Ok(DeviceMemory::allocate(&self.context, size, Pages::Whole)?)
    }

    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(&self.context, Default::default())?)
    }

    /// Returns `None` until a kernel is loaded.
    pub fn launcher(&self) -> Option<Result<Launcher<'_>>> {
        self.nop.as_ref().map(|nop| {
            let call = CallBuilder::new(nop.path(), 1, 1).finish(false)?;
            let mut stream = self.stream()?;
            if call.needs_device_copy {
                stream.allocate_staging(ARGUMENT_BYTES)?;
                stream.allocate_argument_memory(ARGUMENT_BYTES)?;
            }
            Ok(Launcher { stream, nop, call })
        })
    }
}

/// Waits until the stream is idle, and returns its staging memory.
pub fn staging(stream: &mut Stream) -> Result<&HostBytes> {
    stream.synchronize()?;
    // SAFETY: the stream is idle, and stays so while it is borrowed. The rows use one thread.
    Ok(unsafe { stream.staging() }?)
}

pub struct Launcher<'a> {
    stream: Stream,
    nop: &'a Kernel,
    call: KernelCall,
}

impl Launcher<'_> {
    pub fn launch_and_wait(&mut self, launches: usize) -> Result<()> {
        for _ in 0..launches {
            // SAFETY: the operator states that the kernel does nothing, and `Direct` keeps it
            // loaded. The call was built for its path, and all launches stage the same bytes.
            unsafe { self.stream.launch(self.nop, &self.call, 0, 0) }?;
        }
        Ok(self.stream.synchronize()?)
    }
}
