//! The launch paths.

use std::ffi::c_void;

use super::{ACL, Out, RT, c_slice, call, nonzero, output, required};
use crate::error::{Result, ensure};
use crate::handles::Handle;
use crate::kernel::{ArgsHandle, Arguments, Attribute, CallBuffer, Launch, Placeholder};
use crate::sim::Sim;

const SYNC_BYTES: u32 = 32;

/// `aclrtLaunchKernelCfg`
#[repr(C)]
pub(super) struct LaunchConfig {
    first: *const Attribute,
    count: usize,
}

/// CANN keeps 32 bits of a size.
fn cut(len: usize) -> usize {
    len & 0xFFFF_FFFF
}

fn on_device(address: usize, len: usize) -> Result<Arguments> {
    Ok(Arguments::Device(nonzero(address, ACL)?..address.saturating_add(cut(len))))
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
    // SAFETY: the caller's promise.
    let attributes =
        config.map_or(Some(&[][..]), |list| unsafe { c_slice(list.first, list.count) });
    let attributes = sim.accept_attributes(&function, required(attributes, RT)?)?;
    sim.launch(Launch { function, blocks, args, attributes }, stream)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtLaunchKernel(
    function: Handle,
    blocks: u32,
    args: usize,
    args_len: usize,
    stream: Handle,
) -> i32 {
    call("aclrtLaunchKernel", |sim| {
        let (function, args) = (nonzero(function, ACL)?, on_device(args, args_len)?);
        let function = sim.kernels.function(function)?;
        sim.launch(Launch { function, blocks, args, attributes: None }, stream)
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtLaunchKernelV2(
    function: Handle,
    blocks: u32,
    args: usize,
    args_len: usize,
    config: Option<&LaunchConfig>,
    stream: Handle,
) -> i32 {
    call("aclrtLaunchKernelV2", |sim| {
        let (function, args) = (nonzero(function, ACL)?, on_device(args, args_len)?);
        // SAFETY: the config holds as many attributes as it says.
        unsafe { launch_configured(sim, function, blocks, args, config, stream) }
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtLaunchKernelWithConfig(
    function: Handle,
    blocks: u32,
    stream: Handle,
    config: Option<&LaunchConfig>,
    args: Handle,
    reserved: usize,
) -> i32 {
    call("aclrtLaunchKernelWithConfig", |sim| {
        let (function, args) = (nonzero(function, ACL)?, nonzero(args, ACL)?);
        ensure!(blocks > 0, INVALID_PARAM, "a launch needs a block");
        ensure!(reserved == 0, INVALID_PARAM, "the reserved argument must be null");
        let args = ArgsHandle::with(args, |args| args.arguments(sim))?;
        // SAFETY: the config holds as many attributes as it says.
        unsafe { launch_configured(sim, function, blocks, args, config, stream) }
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtLaunchKernelWithHostArgs(
    function: Handle,
    blocks: u32,
    stream: Handle,
    config: Option<&LaunchConfig>,
    args: *const u8,
    args_len: usize,
    placeholders: *const Placeholder,
    placeholder_count: usize,
) -> i32 {
    // SAFETY: `args` is null or holds `args_len` bytes.
    let args = unsafe { c_slice(args, cut(args_len)) };
    // SAFETY: the list is null or as long as its count, of which CANN keeps 16 bits.
    let placeholders = unsafe { c_slice(placeholders, placeholder_count & 0xFFFF) };
    call("aclrtLaunchKernelWithHostArgs", |sim| {
        let (function, args) = (nonzero(function, ACL)?, required(args, ACL)?);
        let placeholders = if placeholder_count == 0 { &[] } else { required(placeholders, RT)? };
        let args = sim.copy_arguments(args, placeholders)?;
        // SAFETY: the config holds as many attributes as it says.
        unsafe { launch_configured(sim, function, blocks, args, config, stream) }
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rtKernelLaunch(
    stub: usize,
    blocks: u32,
    args: *const u8,
    args_len: u32,
    _sm_desc: *const c_void,
    stream: Handle,
) -> i32 {
    // SAFETY: `args` is null or holds `args_len` bytes.
    let args = unsafe { c_slice(args, args_len as usize) };
    call("rtKernelLaunch", |sim| {
        sim.launch_stub(nonzero(stub, RT)?, blocks, required(args, RT)?, stream)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtConfigureCall(
    blocks: u32,
    _sm_desc: *const c_void,
    stream: Handle,
) -> i32 {
    call("rtConfigureCall", |sim| CallBuffer::configure(sim, blocks, stream))
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rtSetupArgument(value: *const u8, len: u32, offset: u32) -> i32 {
    // SAFETY: `value` is null or holds `len` bytes.
    let value = unsafe { c_slice(value, len as usize) }.filter(|value| !value.is_empty());
    call("rtSetupArgument", |_| CallBuffer::set_argument(required(value, RT)?, offset as usize))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtLaunch(stub: usize) -> i32 {
    call("rtLaunch", |sim| CallBuffer::launch(sim, stub))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtGetC2cCtrlAddr(address: Out<'_, usize>, len: Out<'_, u32>) -> i32 {
    call("rtGetC2cCtrlAddr", |sim| {
        let (address, len) = required(address.zip(len), RT)?;
        address.write(sim.sync_address(sim.working_context()?.chip.id)?);
        len.write(SYNC_BYTES);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetHardwareSyncAddr(address: Out<'_, usize>) -> i32 {
    call("aclrtGetHardwareSyncAddr", |sim| {
        output(address, RT, || sim.sync_address(sim.working_context()?.chip.id))
    })
}
