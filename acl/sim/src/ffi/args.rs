//! Argument handles.

use super::{ACL, Out, c_slice, call, nonzero, output, required};
use crate::handles::Handle;
use crate::kernel::ArgsHandle;

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtKernelArgsInit(function: Handle, args: Out<'_, Handle>) -> i32 {
    call("aclrtKernelArgsInit", |sim| {
        output(args, ACL, || {
            let function = sim.kernels.function(nonzero(function, ACL)?)?;
            Ok(ArgsHandle::init(sim, &function))
        })
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtKernelArgsAppend(
    args: Handle,
    value: *const u8,
    len: usize,
    parameter: Out<'_, Handle>,
) -> i32 {
    // SAFETY: `value` is null or holds `len` bytes.
    let value = unsafe { c_slice(value, len) }.filter(|value| !value.is_empty());
    call("aclrtKernelArgsAppend", |_| {
        let (args, value) = (nonzero(args, ACL)?, required(value, ACL)?);
        output(parameter, ACL, || ArgsHandle::with(args, |args| args.append(value)))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtKernelArgsAppendPlaceHolder(
    args: Handle,
    parameter: Out<'_, Handle>,
) -> i32 {
    call("aclrtKernelArgsAppendPlaceHolder", |_| {
        let args = nonzero(args, ACL)?;
        output(parameter, ACL, || ArgsHandle::with(args, ArgsHandle::append_placeholder))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtKernelArgsGetPlaceHolderBuffer(
    args: Handle,
    parameter: Handle,
    len: usize,
    buffer: Out<'_, *mut u8>,
) -> i32 {
    call("aclrtKernelArgsGetPlaceHolderBuffer", |sim| {
        let (args, parameter, len) =
            (nonzero(args, ACL)?, nonzero(parameter, ACL)?, nonzero(len, ACL)?);
        output(buffer, ACL, || {
            ArgsHandle::with(args, |args| args.placeholder_buffer(sim, parameter, len))
        })
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtKernelArgsFinalize(args: Handle) -> i32 {
    call("aclrtKernelArgsFinalize", |sim| {
        ArgsHandle::with(nonzero(args, ACL)?, |args| args.finalize(sim))
    })
}
