//! The launch paths, and argument handles.

use npud_shim::{
    ACL, ArgsHandle, CallBuffer, Handle, LaunchConfig, MAX_BLOCKS, Out, Placeholder, RT, Result,
    c_slice, ensure, host_arguments, nonzero, output, required,
};

use crate::kernel::launch::{Arguments, launch};
use crate::kernel::module::{self, FUNCTIONS};
use crate::{context, stream};

const SYNC_BYTES: u32 = 32;

/// # Safety
/// The configuration holds as many attributes as it says.
unsafe fn launch_function(
    function: Handle,
    blocks: u32,
    arguments: Arguments<'_>,
    config: Option<&LaunchConfig>,
    stream: Handle,
) -> Result {
    let function = FUNCTIONS.get(nonzero(function, ACL)?)?;
    // SAFETY: the caller's promise.
    launch(&function, blocks, arguments, unsafe { LaunchConfig::attributes(config) }?, stream)
}

fn launch_stub(stub: usize, blocks: u32, block: &[u8], stream: Handle) -> Result {
    ensure!(blocks <= MAX_BLOCKS, RT_PARAM_INVALID, "{blocks} blocks exceed {MAX_BLOCKS}");
    launch(&*module::stub(stub)?, blocks, Arguments::OnHost(block, &[]), &[], stream)
}

/// CANN keeps 32 bits of the size.
fn on_device(address: usize, len: usize) -> Result<Arguments<'static>> {
    Ok(Arguments::OnDevice(nonzero(address, ACL)?, len & 0xFFFF_FFFF))
}

/// # Safety
/// `value` is null or holds `len` bytes.
unsafe fn one_argument<'a>(value: *const u8, len: usize, layer: i32) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    required(unsafe { c_slice(value, nonzero(len, layer)?) }, layer)
}

exports!(
    fn aclrtLaunchKernel(
        function: Handle,
        blocks: u32,
        args: usize,
        len: usize,
        stream: Handle,
    ) -> Result {
        // SAFETY: there is no configuration.
        unsafe { launch_function(function, blocks, on_device(args, len)?, None, stream) }
    }

    fn aclrtLaunchKernelV2(
        function: Handle,
        blocks: u32,
        args: usize,
        len: usize,
        config: Option<&LaunchConfig>,
        stream: Handle,
    ) -> Result {
        // SAFETY: the configuration holds as many attributes as it says.
        unsafe { launch_function(function, blocks, on_device(args, len)?, config, stream) }
    }

    fn aclrtLaunchKernelWithConfig(
        function: Handle,
        blocks: u32,
        stream: Handle,
        config: Option<&LaunchConfig>,
        args: Handle,
        reserved: usize,
    ) -> Result {
        let is_complete = function != 0 && args != 0 && blocks > 0 && reserved == 0;
        ensure!(
            is_complete,
            INVALID_PARAM,
            "a handle or the block count is 0, or `reserve` is not"
        );
        let (block, placeholders) = ArgsHandle::with(args, |args| args.arguments())?;
        // SAFETY: the configuration holds as many attributes as it says.
        unsafe {
            launch_function(
                function,
                blocks,
                Arguments::OnHost(&block, &placeholders),
                config,
                stream,
            )
        }
    }

    fn aclrtLaunchKernelWithHostArgs(
        function: Handle,
        blocks: u32,
        stream: Handle,
        config: Option<&LaunchConfig>,
        block: *const u8,
        len: usize,
        placeholders: *const Placeholder,
        count: usize,
    ) -> Result {
        nonzero(function, ACL)?;
        // SAFETY: each list is null, or as long as stated.
        unsafe {
            let (block, placeholders) = host_arguments((block, len), (placeholders, count))?;
            launch_function(
                function,
                blocks,
                Arguments::OnHost(block, placeholders),
                config,
                stream,
            )
        }
    }

    fn rtKernelLaunch(
        stub: usize,
        blocks: u32,
        block: *const u8,
        len: u32,
        _sm: usize,
        stream: Handle,
    ) -> Result {
        // SAFETY: `block` is null or holds `len` bytes.
        let block = required(unsafe { c_slice(block, len as usize) }, RT)?;
        launch_stub(nonzero(stub, RT)?, blocks, block, stream)
    }

    fn rtConfigureCall(blocks: u32, _sm: usize, handle: Handle) -> Result {
        if handle != 0 {
            stream::named(handle)?;
        }
        CallBuffer::configure(blocks, handle);
        Ok(())
    }

    fn rtSetupArgument(value: *const u8, len: u32, offset: u32) -> Result {
        // SAFETY: `value` is null or holds `len` bytes.
        CallBuffer::set_argument(unsafe { one_argument(value, len as usize, RT) }?, offset as usize)
    }

    fn rtLaunch(stub: usize) -> Result {
        CallBuffer::launch(stub, |blocks, block, stream| launch_stub(stub, blocks, block, stream))
    }

    fn rtGetC2cCtrlAddr(address: Out<'_, usize>, len: Out<'_, u32>) -> Result {
        let len = required(len, RT)?;
        output(address, RT, || context::current()?.chip.sync_address())
            .map(|()| _ = len.write(SYNC_BYTES))
    }

    fn aclrtGetHardwareSyncAddr(address: Out<'_, usize>) -> Result {
        output(address, RT, || context::current()?.chip.sync_address())
    }

    fn aclrtKernelArgsInit(function: Handle, args: Out<'_, Handle>) -> Result {
        output(args, ACL, || {
            FUNCTIONS.get(nonzero(function, ACL)?)?.takes_sync_address().map(ArgsHandle::init)
        })
    }

    fn aclrtKernelArgsAppend(
        args: Handle,
        value: *const u8,
        len: usize,
        parameter: Out<'_, Handle>,
    ) -> Result {
        // SAFETY: `value` is null or holds `len` bytes.
        let value = unsafe { one_argument(value, len, ACL) }?;
        output(parameter, ACL, || ArgsHandle::with(nonzero(args, ACL)?, |args| args.append(value)))
    }

    fn aclrtKernelArgsAppendPlaceHolder(args: Handle, parameter: Out<'_, Handle>) -> Result {
        output(parameter, ACL, || {
            ArgsHandle::with(nonzero(args, ACL)?, ArgsHandle::append_placeholder)
        })
    }

    fn aclrtKernelArgsGetPlaceHolderBuffer(
        args: Handle,
        parameter: Handle,
        len: usize,
        buffer: Out<'_, *mut u8>,
    ) -> Result {
        [args, parameter, len].into_iter().try_for_each(|it| nonzero(it, ACL).map(drop))?;
        let overflow = || context::current()?.chip.overflow_address();
        output(buffer, ACL, || {
            ArgsHandle::with(args, |args| args.placeholder_buffer(parameter, len, overflow))
        })
    }

    fn aclrtKernelArgsFinalize(args: Handle) -> Result {
        ArgsHandle::with(nonzero(args, ACL)?, |args| {
            let chip = context::current()?.chip;
            args.finalize(chip.overflow_address()?, || chip.sync_address())
        })
    }
);
