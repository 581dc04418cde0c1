//! The launch paths.

use std::ffi::c_void;

use npud_shim::{
    ArgsHandle, CallBuffer, Handle, LaunchConfig, Placeholder, Result, ensure, host_arguments,
};

use crate::ffi::{ACL, Out, RT, c_slice, nonzero, output, required};
use crate::kernel::{Arguments, Launch};
use crate::sim::Sim;

const SYNC_BYTES: u32 = 32;

/// CANN keeps 32 bits of the size.
fn on_device(address: usize, len: usize) -> Result<Arguments> {
    Ok(Arguments::Device(nonzero(address, ACL)?..address.saturating_add(len & 0xFFFF_FFFF)))
}

/// # Safety
/// The config's list is null, or holds as many attributes as it says.
unsafe fn launch_configured(
    sim: &Sim,
    function: Handle,
    blocks: u32,
    args: Arguments,
    config: Option<&LaunchConfig>,
    stream: Handle,
) -> Result {
    let function = sim.kernels.function(function)?;
    // SAFETY: the caller guarantees that the list is valid.
    let attributes =
        sim.accept_attributes(&function, unsafe { LaunchConfig::attributes(config) }?)?;
    sim.launch(Launch { function, blocks, args, attributes }, stream)
}

exports!(
    fn aclrtLaunchKernel(
        sim: &Sim,
        function: Handle,
        blocks: u32,
        args: usize,
        args_len: usize,
        stream: Handle,
    ) -> Result {
        let (function, args) = (nonzero(function, ACL)?, on_device(args, args_len)?);
        let function = sim.kernels.function(function)?;
        sim.launch(Launch { function, blocks, args, attributes: None }, stream)
    }

    fn aclrtLaunchKernelV2(
        sim: &Sim,
        function: Handle,
        blocks: u32,
        args: usize,
        args_len: usize,
        config: Option<&LaunchConfig>,
        stream: Handle,
    ) -> Result {
        let (function, args) = (nonzero(function, ACL)?, on_device(args, args_len)?);
        // SAFETY: the config holds as many attributes as it says.
        unsafe { launch_configured(sim, function, blocks, args, config, stream) }
    }

    fn aclrtLaunchKernelWithConfig(
        sim: &Sim,
        function: Handle,
        blocks: u32,
        stream: Handle,
        config: Option<&LaunchConfig>,
        args: Handle,
        reserved: usize,
    ) -> Result {
        let (function, args) = (nonzero(function, ACL)?, nonzero(args, ACL)?);
        ensure!(blocks > 0, INVALID_PARAM, "a launch needs a block");
        ensure!(reserved == 0, INVALID_PARAM, "the reserved argument must be null");
        let (args, placeholders) = ArgsHandle::with(args, |args| args.arguments())?;
        let args = sim.copy_arguments(&args, &placeholders)?;
        // SAFETY: the config holds as many attributes as it says.
        unsafe { launch_configured(sim, function, blocks, args, config, stream) }
    }

    fn aclrtLaunchKernelWithHostArgs(
        sim: &Sim,
        function: Handle,
        blocks: u32,
        stream: Handle,
        config: Option<&LaunchConfig>,
        args: *const u8,
        args_len: usize,
        placeholders: *const Placeholder,
        placeholder_count: usize,
    ) -> Result {
        let function = nonzero(function, ACL)?;
        // SAFETY: each list is null, or as long as stated.
        let (args, placeholders) =
            unsafe { host_arguments((args, args_len), (placeholders, placeholder_count)) }?;
        let args = sim.copy_arguments(args, placeholders)?;
        // SAFETY: the config holds as many attributes as it says.
        unsafe { launch_configured(sim, function, blocks, args, config, stream) }
    }

    fn rtKernelLaunch(
        sim: &Sim,
        stub: usize,
        blocks: u32,
        args: *const u8,
        args_len: u32,
        _sm_desc: *const c_void,
        stream: Handle,
    ) -> Result {
        // SAFETY: `args` is null or holds `args_len` bytes.
        let args = unsafe { c_slice(args, args_len as usize) };
        sim.launch_stub(nonzero(stub, RT)?, blocks, required(args, RT)?, stream)
    }

    fn rtConfigureCall(sim: &Sim, blocks: u32, _sm_desc: *const c_void, stream: Handle) -> Result {
        if stream != 0 {
            sim.streams.get(stream)?;
        }
        CallBuffer::configure(blocks, stream);
        Ok(())
    }

    fn rtSetupArgument(_: &Sim, value: *const u8, len: u32, offset: u32) -> Result {
        // SAFETY: `value` is null or holds `len` bytes.
        let value = unsafe { c_slice(value, len as usize) }.filter(|value| !value.is_empty());
        CallBuffer::set_argument(required(value, RT)?, offset as usize)
    }

    fn rtLaunch(sim: &Sim, stub: usize) -> Result {
        CallBuffer::launch(stub, |blocks, args, stream| sim.launch_stub(stub, blocks, args, stream))
    }

    fn rtGetC2cCtrlAddr(sim: &Sim, address: Out<'_, usize>, len: Out<'_, u32>) -> Result {
        let (address, len) = required(address.zip(len), RT)?;
        address.write(sim.sync_address(sim.working_context()?.chip.id)?);
        len.write(SYNC_BYTES);
        Ok(())
    }

    fn aclrtGetHardwareSyncAddr(sim: &Sim, address: Out<'_, usize>) -> Result {
        output(address, RT, || sim.sync_address(sim.working_context()?.chip.id))
    }
);
