//! CANN's six ways to launch a kernel, which all deliver the same argument block.

use std::ops::Range;
use std::ptr;

use crate::functions::{Handle, Setting, Settings};
use crate::{Acl, Error, Functions, Kernel, Result};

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
    /// Best first: one call that copies its arguments beats several, or a copy of our own.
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

    /// Fails with the function that it lacks, to load a kernel or to launch one.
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

    pub fn carries_attributes(self) -> bool {
        matches!(self, Self::HostArgs | Self::Config | Self::DeviceArgsV2)
    }

    /// The most argument bytes that it takes, if that is less than a few pages.
    pub fn most_argument_bytes(self) -> Option<usize> {
        (self == Self::RtConfigure).then_some(2624)
    }

    /// Whether the caller has to put `call`'s block in device memory.
    pub fn needs_device_copy(self, call: &KernelCall) -> bool {
        matches!(self, Self::DeviceArgs | Self::DeviceArgsV2)
            || (self.takes_stubs() && !call.inline.is_empty())
    }

    pub(crate) fn takes_stubs(self) -> bool {
        matches!(self, Self::Rt | Self::RtConfigure)
    }
}

/// Everything of a launch but its kernel and its stream.
#[derive(Default)]
pub struct KernelCall {
    pub blocks: u16,
    /// The arguments as the kernel reads them, and then the inline data.
    pub block: Vec<u8>,
    /// In ascending order.
    pub inline: Vec<Inline>,
    /// CANN's id for each, and its value.
    pub attributes: Vec<(u32, u64)>,
    /// On [`LaunchPath::Config`] the runtime writes some kernels' first word itself.
    pub runtime_writes_first_word: bool,
}

/// Data that travels with the arguments, and the 8-byte-aligned argument that must point at it.
#[derive(Clone)]
pub struct Inline {
    pub pointer_at: usize,
    pub data: Range<usize>,
}

impl KernelCall {
    fn argument_bytes(&self) -> usize {
        self.inline.first().map_or(self.block.len(), |first| first.data.start)
    }

    /// CANN checks little of this.
    fn check(&self) -> Result<u32> {
        let mut earliest = if self.runtime_writes_first_word { 8 } else { 0 };
        let mut fits = earliest <= self.argument_bytes();
        for Inline { pointer_at, data } in &self.inline {
            fits &= pointer_at.is_multiple_of(8)
                && *pointer_at >= earliest
                && self.block.get(data.clone()).is_some();
            earliest = pointer_at.saturating_add(8);
            fits &= earliest <= self.argument_bytes();
        }
        u32::try_from(self.block.len())
            .ok()
            .filter(|_| fits)
            .ok_or(Error::Unusable("the argument block is malformed"))
    }

    /// Points the arguments at the inline data of a copy of the block at `address`.
    pub(crate) fn relocate(&mut self, address: u64) -> Result<()> {
        self.check()?;
        for Inline { pointer_at, data } in &self.inline {
            self.block[*pointer_at..][..8]
                .copy_from_slice(&(address + data.start as u64).to_le_bytes());
        }
        Ok(())
    }
}

/// `on_device` is the copy of the block, where the path needs one.
#[expect(
    clippy::cast_possible_truncation,
    reason = "values are split in two, and offsets were checked"
)]
pub(crate) fn launch(
    acl: &Acl,
    stream: Handle,
    kernel: &Kernel,
    call: &mut KernelCall,
    on_device: Handle,
) -> Result<()> {
    let (path, size) = (kernel.path(), call.check()?);
    if path.needs_device_copy(call) && on_device.is_null()
        || !(call.attributes.is_empty() || path.carries_attributes())
    {
        return Err(Error::Unusable("this launch path cannot carry the call"));
    }
    let split = |value: u64| [value as u32, (value >> 32) as u32, 0, 0];
    let mut attributes: Vec<_> = call
        .attributes
        .iter()
        .map(|&(kind, value)| Setting { kind, value: split(value) })
        .collect();
    let mut settings = Settings { options: attributes.as_mut_ptr(), count: attributes.len() };
    let null = ptr::null_mut();
    let config = if attributes.is_empty() { null } else { (&raw mut settings).cast() };
    let (function, blocks, length) = (kernel.handle.0, call.blocks.into(), call.block.len());
    let argument_bytes = u32::try_from(call.argument_bytes()).unwrap_or(size);
    // SAFETY: the handles are live. Each call copies the host memory that it is given before it
    // returns, and `check` has kept every offset inside the block.
    unsafe {
        match path {
            LaunchPath::HostArgs => {
                let place = |inline: &Inline| [inline.pointer_at as u32, inline.data.start as u32];
                let mut places: Vec<_> = call.inline.iter().map(place).collect();
                let (count, args) = (places.len(), call.block.as_mut_ptr().cast());
                let places = if count == 0 { null } else { places.as_mut_ptr().cast() };
                call!(
                    acl,
                    aclrtLaunchKernelWithHostArgs(
                        function, blocks, stream, config, args, length, places, count
                    )
                )
            }
            LaunchPath::Config => {
                let args = build_arguments(acl, function, call)?;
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
                call!(
                    acl,
                    rtKernelLaunch(
                        function,
                        blocks,
                        call.block.as_mut_ptr().cast(),
                        argument_bytes,
                        null,
                        stream
                    )
                )
            }
            LaunchPath::RtConfigure => {
                call!(acl, rtConfigureCall(blocks, null, stream))?;
                call!(acl, rtSetupArgument(call.block.as_ptr().cast(), argument_bytes, 0))?;
                call!(acl, rtLaunch(function))
            }
        }
    }
}

/// Fills this thread's one argument object. It pads each parameter to 8 bytes, so the packed
/// arguments go in whole, cut only at the placeholders, which are aligned already.
///
/// # Safety
///
/// `function` must be a live function handle.
unsafe fn build_arguments(acl: &Acl, function: Handle, call: &mut KernelCall) -> Result<Handle> {
    let (mut args, mut placeholders) = (ptr::null_mut(), Vec::with_capacity(call.inline.len()));
    let (mut appended, end) =
        (if call.runtime_writes_first_word { 8 } else { 0 }, call.argument_bytes());
    // SAFETY: the outputs are live locals, each piece is a slice of the block, and each
    // placeholder's buffer has the size that was asked for.
    unsafe {
        call!(acl, aclrtKernelArgsInit(function, &mut args))?;
        for cut in call.inline.iter().map(|inline| inline.pointer_at).chain([end]) {
            let (piece, mut parameter) = (&mut call.block[appended..cut], ptr::null_mut());
            if !piece.is_empty() {
                call!(
                    acl,
                    aclrtKernelArgsAppend(
                        args,
                        piece.as_mut_ptr().cast(),
                        piece.len(),
                        &mut parameter
                    )
                )?;
            }
            if cut < end {
                call!(acl, aclrtKernelArgsAppendPlaceHolder(args, &mut parameter))?;
                placeholders.push(parameter);
            }
            appended = cut + 8;
        }
        for (inline, parameter) in call.inline.iter().zip(placeholders) {
            let (data, mut buffer) = (&call.block[inline.data.clone()], ptr::null_mut());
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
