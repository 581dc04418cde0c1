//! The library's floor: the same work on the simulator, with no daemon.

use std::sync::Arc;

use anyhow::Result;
use npud_acl::{
    Acl, Context, Device, DeviceMemory, Kernel, KernelCall, LaunchPath, Magic, Module, Pages,
    Stream,
};

pub struct Direct {
    pub stream: Stream,
    nop: Kernel,
    context: Arc<Context>,
}

impl Direct {
    pub fn open() -> Result<Self> {
        let acl = Acl::init(npud_sim::functions())?;
        let context = Context::new(&Device::open(&acl, acl.devices()?[0])?)?;
        let nop = Module::load(
            &context,
            &npud_sim::kernel_object(),
            Magic::Vector,
            LaunchPath::HostArgs,
        )?
        .kernel(c"nop")?;
        Ok(Self { stream: Stream::new(&context, Default::default())?, nop, context })
    }

    pub fn allocate(&self, size: u64) -> Result<DeviceMemory> {
        Ok(DeviceMemory::allocate(&self.context, size, Pages::Any)?)
    }

    pub fn launch_and_wait(&mut self, launches: usize) -> Result<()> {
        let mut call = KernelCall { blocks: 1, block: vec![0; 8], ..KernelCall::default() };
        for _ in 0..launches {
            self.stream.launch(&self.nop, &mut call)?;
        }
        Ok(self.stream.synchronize()?)
    }
}
