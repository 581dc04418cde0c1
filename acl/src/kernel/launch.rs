//! CANN's six ways to launch a kernel, which all deliver the same argument block.

use std::ptr;

use crate::functions::{Handle, Setting, Settings};
use crate::{Acl, Error, Functions, Inline, Kernel, KernelCall, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaunchPath {
    /// `aclrtLaunchKernelWithHostArgs`
    HostArgs,
    /// `rtKernelLaunch`
    Rt,
    /// `aclrtLaunchKernelWithConfig`
    Config,
    /// `aclrtLaunchKernelV2`
    DeviceArgsV2,
    /// `aclrtLaunchKernel`
    DeviceArgs,
    /// `rtConfigureCall`, `rtSetupArgument` and `rtLaunch`
    RtConfigure,
}

impl LaunchPath {
    /// The fastest paths come first: they take a single call, which copies the arguments itself.
    pub const ALL: [Self; 6] = [
        Self::HostArgs,
        Self::Rt,
        Self::Config,
        Self::DeviceArgsV2,
        Self::DeviceArgs,
        Self::RtConfigure,
    ];

    pub fn function(self) -> &'static str {
        match self {
            Self::HostArgs => "aclrtLaunchKernelWithHostArgs",
            Self::Rt => "rtKernelLaunch",
            Self::Config => "aclrtLaunchKernelWithConfig",
            Self::DeviceArgsV2 => "aclrtLaunchKernelV2",
            Self::DeviceArgs => "aclrtLaunchKernel",
            Self::RtConfigure => "rtLaunch",
        }
    }

    /// The function that loads its kernels.
    pub fn loader(self) -> &'static str {
        if self.takes_stubs() { "rtDevBinaryRegister" } else { "aclrtBinaryLoadFromData" }
    }

    /// Fails with the name of the missing function, if CANN cannot load or launch on this path.
    pub fn check_present(self, functions: &Functions) -> Result<()> {
        let loader = self.loader();
        match functions
            .presence()
            .find(|&(name, present)| !present && (name == loader || name == self.function()))
        {
            Some((function, _)) => Err(Error::Missing { function }),
            None => Ok(()),
        }
    }

    pub fn best(functions: &Functions) -> Self {
        Self::ALL
            .into_iter()
            .find(|path| path.check_present(functions).is_ok())
            .unwrap_or(Self::HostArgs)
    }

    pub(crate) fn carries_attributes(self) -> bool {
        matches!(self, Self::HostArgs | Self::Config | Self::DeviceArgsV2)
    }

    pub(crate) fn takes_device_arguments(self) -> bool {
        matches!(self, Self::DeviceArgs | Self::DeviceArgsV2)
    }

    pub(crate) fn takes_stubs(self) -> bool {
        matches!(self, Self::Rt | Self::RtConfigure)
    }
}

/// `block` is a copy of the call's block, with its pointers filled in. CANN may write to it.
/// `on_device` is the address of the copy in device memory, if the call needs one.
///
/// # Safety
///
/// `stream` must be live, and `call` must have the layout that a builder for the kernel's
/// path gave it.
#[expect(clippy::cast_possible_truncation, reason = "values are split, and the size was checked")]
pub(crate) unsafe fn launch(
    acl: &Acl,
    stream: Handle,
    kernel: &Kernel,
    call: &KernelCall,
    block: &mut [u8],
    on_device: Handle,
) -> Result<()> {
    u32::try_from(block.len()).map_err(|_| Error::Unusable("the argument block is too large"))?;
    let split = |value: u64| [value as u32, (value >> 32) as u32, 0, 0];
    let mut attributes: Vec<_> = call
        .attributes
        .iter()
        .map(|&(kind, value)| Setting { kind, value: split(value) })
        .collect();
    let mut settings = Settings { options: attributes.as_mut_ptr(), count: attributes.len() };
    let null = ptr::null_mut();
    let config = if attributes.is_empty() { null } else { (&raw mut settings).cast() };
    let (function, blocks, length) = (kernel.handle.0, call.blocks.into(), block.len());
    let (args, argument_bytes) = (block.as_mut_ptr().cast(), call.argument_bytes as u32);
    // SAFETY: the handles are live. Each call copies the host memory that it is given before it
    // returns, and the builder has kept every offset inside the block.
    unsafe {
        match kernel.path() {
            LaunchPath::HostArgs => {
                let place = |inline: &Inline| [inline.pointer_at as u32, inline.data.start as u32];
                let mut places: Vec<_> = call.inline.iter().map(place).collect();
                let count = places.len();
                let places = if count == 0 { null } else { places.as_mut_ptr().cast() };
                call!(
                    acl,
                    aclrtLaunchKernelWithHostArgs(
                        function, blocks, stream, config, args, length, places, count
                    )
                )
            }
            LaunchPath::Config => {
                let args = build_arguments(acl, function, call, block)?;
                call!(
                    acl,
                    aclrtLaunchKernelWithConfig(function, blocks, stream, config, args, null)
                )
            }
            LaunchPath::DeviceArgsV2 => {
                call!(acl, aclrtLaunchKernelV2(function, blocks, on_device, length, config, stream))
            }
            LaunchPath::DeviceArgs => {
                call!(acl, aclrtLaunchKernel(function, blocks, on_device, length, stream))
            }
            LaunchPath::Rt => {
                call!(acl, rtKernelLaunch(function, blocks, args, argument_bytes, null, stream))
            }
            LaunchPath::RtConfigure => {
                call!(acl, rtConfigureCall(blocks, null, stream))?;
                call!(acl, rtSetupArgument(args, argument_bytes, 0))?;
                call!(acl, rtLaunch(function))
            }
        }
    }
}

/// Fills this thread's single argument object. CANN pads each parameter to 8 bytes, so the packed
/// arguments are appended in large pieces, which are split only at the aligned placeholders.
///
/// # Safety
///
/// `function` must be a live function handle.
unsafe fn build_arguments(
    acl: &Acl,
    function: Handle,
    call: &KernelCall,
    block: &mut [u8],
) -> Result<Handle> {
    let (mut args, mut placeholders) = (ptr::null_mut(), Vec::with_capacity(call.inline.len()));
    let (mut appended, end) =
        (if call.runtime_writes_first_word { 8 } else { 0 }, call.argument_bytes);
    // SAFETY: the outputs are live locals, each piece is a slice of the block, and each
    // placeholder's buffer has the size that was asked for.
    unsafe {
        call!(acl, aclrtKernelArgsInit(function, &mut args))?;
        for cut in call.inline.iter().map(|inline| inline.pointer_at).chain([end]) {
            let (piece, mut parameter) = (&mut block[appended..cut], ptr::null_mut());
            let (data, size) = (piece.as_mut_ptr().cast(), piece.len());
            if size > 0 {
                call!(acl, aclrtKernelArgsAppend(args, data, size, &mut parameter))?;
            }
            if cut < end {
                call!(acl, aclrtKernelArgsAppendPlaceHolder(args, &mut parameter))?;
                placeholders.push(parameter);
            }
            appended = cut + 8;
        }
        for (inline, parameter) in call.inline.iter().zip(placeholders) {
            let (data, mut buffer) = (&block[inline.data.clone()], ptr::null_mut());
            call!(
                acl,
                aclrtKernelArgsGetPlaceHolderBuffer(args, parameter, data.len(), &mut buffer)
            )?;
            buffer.cast::<u8>().copy_from_nonoverlapping(data.as_ptr(), data.len());
        }
        call!(acl, aclrtKernelArgsFinalize(args))?;
    }
    Ok(args)
}
