//! Argument handles.

use npud_shim::{ArgsHandle, Handle};

use crate::ffi::{ACL, Out, c_slice, nonzero, output, required};
use crate::memory::Reserved;

exports!(
    fn aclrtKernelArgsInit(sim: &Sim, function: Handle, args: Out<'_, Handle>) -> Result {
        output(args, ACL, || {
            let function = sim.kernels.function(nonzero(function, ACL)?)?;
            Ok(ArgsHandle::init(sim.machine.soc.has_ffts() && function.takes_sync_address()))
        })
    }

    fn aclrtKernelArgsAppend(
        _: &Sim,
        args: Handle,
        value: *const u8,
        len: usize,
        parameter: Out<'_, Handle>,
    ) -> Result {
        // SAFETY: `value` is null or holds `len` bytes.
        let value = unsafe { c_slice(value, len) }.filter(|value| !value.is_empty());
        let (args, value) = (nonzero(args, ACL)?, required(value, ACL)?);
        output(parameter, ACL, || ArgsHandle::with(args, |args| args.append(value)))
    }

    fn aclrtKernelArgsAppendPlaceHolder(
        _: &Sim,
        args: Handle,
        parameter: Out<'_, Handle>,
    ) -> Result {
        let args = nonzero(args, ACL)?;
        output(parameter, ACL, || ArgsHandle::with(args, ArgsHandle::append_placeholder))
    }

    fn aclrtKernelArgsGetPlaceHolderBuffer(
        sim: &Sim,
        args: Handle,
        parameter: Handle,
        len: usize,
        buffer: Out<'_, *mut u8>,
    ) -> Result {
        let (args, parameter, len) =
            (nonzero(args, ACL)?, nonzero(parameter, ACL)?, nonzero(len, ACL)?);
        output(buffer, ACL, || {
            let overflow = || Ok(Reserved::Overflow.on(sim.current_context()?.chip.id));
            ArgsHandle::with(args, |args| args.placeholder_buffer(parameter, len, overflow))
        })
    }

    fn aclrtKernelArgsFinalize(sim: &Sim, args: Handle) -> Result {
        ArgsHandle::with(nonzero(args, ACL)?, |args| {
            let chip = sim.current_context()?.chip.id;
            args.finalize(Reserved::Overflow.on(chip), || sim.sync_address(chip))
        })
    }
);
