//! The arguments and attributes of a launch, laid out as its launch path needs them.

use std::ops::Range;

use crate::code::RT_PARAM_INVALID;
use crate::{Error, LaunchPath, Result};

/// `rtSetupArgument` takes no more than this.
const RT_CONFIGURE_ARGUMENT_BYTES: usize = 2624;
const WORKSPACE_ALIGNMENT: u64 = 512;

const PROFILING: u32 = 9;

/// The fields of `aclrtLaunchKernelAttr`. CANN has a default for each.
#[derive(Default)]
pub struct LaunchAttributes {
    pub schedule_mode: Option<u32>,
    pub dynamic_ubuf_bytes: Option<u32>,
    pub engine_type: Option<u32>,
    pub block_dim_offset: Option<u32>,
    pub block_task_prefetch: Option<bool>,
    pub data_dump: Option<bool>,
    pub timeout_seconds: Option<u32>,
    pub timeout_microseconds: Option<u64>,
    pub profiling: Option<bool>,
}

/// Everything of a launch but its kernel and its stream. A [`CallBuilder`] makes it.
#[derive(Default)]
pub struct KernelCall {
    pub blocks: u16,
    /// The arguments as the kernel reads them, followed by the inline data.
    pub block: Vec<u8>,
    /// These are in ascending order.
    pub inline: Vec<Inline>,
    /// The size of the scratch memory that the kernel needs on the device.
    pub workspace_bytes: u64,
    /// Where the block has offsets into the workspace, which the launch turns into addresses.
    pub workspace_pointers: Vec<usize>,
    /// Whether the block must be copied to device memory, through the stream's staging memory.
    pub needs_device_copy: bool,
    /// CANN's id for each attribute, with its value.
    pub(crate) attributes: Vec<(u32, u64)>,
    pub(crate) argument_bytes: usize,
    /// On [`LaunchPath::Config`], the runtime inserts the sync address for a kernel that takes it.
    pub(crate) runtime_writes_first_word: bool,
}

impl KernelCall {
    /// CANN refuses an attribute that it does not know with the code for any bad argument.
    pub(crate) fn explain(&self, refusal: Error) -> Error {
        match &refusal {
            Error::Call { function, code: RT_PARAM_INVALID, .. }
                if self.attributes.iter().any(|&(id, _)| id == PROFILING) =>
            {
                let what = format!("the attribute `profiling` on this CANN ({refusal})");
                Error::CannotCarry { function, what, sizes: None }
            }
            _ => refusal,
        }
    }
}

/// What changes in a call's block from one launch to the next. Each entry starts with its position.
#[derive(Default)]
pub struct Patches<'a> {
    /// These device addresses are added to the arguments.
    pub bases: Vec<(usize, u64)>,
    /// These bytes replace an argument, or inline data.
    pub values: Vec<(usize, &'a [u8])>,
}

/// Data that travels with the arguments, and the position of the argument that points at it.
pub struct Inline {
    pub pointer_at: usize,
    pub data: Range<usize>,
}

/// Appends arguments as C lays them out, and refuses what the launch path cannot carry.
pub struct CallBuilder {
    path: LaunchPath,
    call: KernelCall,
    /// Until `finish`, the ranges of `call.inline` are relative to this.
    inline_data: Vec<u8>,
    starts_with_sync_address: bool,
}

impl CallBuilder {
    /// `arguments` is only a hint for the capacity.
    pub fn new(path: LaunchPath, blocks: u16, arguments: usize) -> Self {
        let block = Vec::with_capacity(8 * arguments);
        let call = KernelCall { blocks, block, ..KernelCall::default() };
        Self { path, call, inline_data: Vec::new(), starts_with_sync_address: false }
    }

    pub fn set_attributes(&mut self, attributes: &LaunchAttributes) -> Result<()> {
        let by_id = [
            (1, attributes.schedule_mode.map(u64::from)),
            (2, attributes.dynamic_ubuf_bytes.map(u64::from)),
            (3, attributes.engine_type.map(u64::from)),
            (4, attributes.block_dim_offset.map(u64::from)),
            (5, attributes.block_task_prefetch.map(u64::from)),
            (6, attributes.data_dump.map(u64::from)),
            (7, attributes.timeout_seconds.map(u64::from)),
            (8, attributes.timeout_microseconds),
            // Off is the default, and most releases of CANN do not know this attribute.
            (PROFILING, attributes.profiling.filter(|&is_on| is_on).map(u64::from)),
        ];
        self.call.attributes = by_id.into_iter().filter_map(|(id, it)| Some((id, it?))).collect();
        if self.call.attributes.is_empty() || self.path.carries_attributes() {
            return Ok(());
        }
        Err(self.cannot_carry("launch attributes", None))
    }

    pub fn argument_bytes(&self) -> usize {
        self.call.block.len()
    }

    /// Returns the argument's position in the block.
    #[inline]
    pub fn push(&mut self, bytes: &[u8], alignment: usize) -> usize {
        let start = self.call.block.len().next_multiple_of(alignment);
        self.call.block.resize(start, 0);
        self.call.block.extend_from_slice(bytes);
        start
    }

    /// Appends a number, which is aligned to its own size.
    #[inline]
    pub fn push_scalar<const SIZE: usize>(&mut self, bytes: [u8; SIZE]) {
        self.push(&bytes, SIZE);
    }

    pub fn push_sync_address(&mut self, address: u64) {
        self.starts_with_sync_address |= self.push(&address.to_le_bytes(), 8) == 0;
    }

    /// Appends a pointer to a copy of `data`, such as tiling data.
    pub fn push_inline(&mut self, data: &[u8]) {
        let (pointer_at, start) = (self.push(&[0; 8], 8), self.inline_data.len());
        self.call.inline.push(Inline { pointer_at, data: start..start + data.len() });
        self.inline_data.extend_from_slice(data);
        self.inline_data.resize(self.inline_data.len().next_multiple_of(8), 0);
    }

    /// Appends a pointer to `size` bytes of the workspace. An absurd size fails at allocation.
    pub fn push_workspace(&mut self, size: u64) {
        let offset = self.call.workspace_bytes;
        let end = offset.saturating_add(size).checked_next_multiple_of(WORKSPACE_ALIGNMENT);
        let pointer_at = self.push(&offset.to_le_bytes(), 8);
        self.call.workspace_pointers.push(pointer_at);
        self.call.workspace_bytes = end.unwrap_or(u64::MAX);
    }

    pub fn finish(mut self, kernel_takes_sync_address: bool) -> Result<KernelCall> {
        // The runtime refuses an empty block, even for a kernel that takes no arguments.
        let (size, most) =
            (self.argument_bytes().next_multiple_of(8).max(8), RT_CONFIGURE_ARGUMENT_BYTES);
        if self.path == LaunchPath::RtConfigure && size > most {
            let what = format!("{size} bytes of arguments, only {most}");
            return Err(self.cannot_carry(&what, Some((size, most))));
        }
        let is_inserted = self.path == LaunchPath::Config && kernel_takes_sync_address;
        if is_inserted && !self.starts_with_sync_address {
            let what = "this kernel without SPECIAL_ADDRESS_SYNC as its first argument, which it \
                        would insert";
            return Err(self.cannot_carry(what, None));
        }
        let call = &mut self.call;
        call.block.resize(size, 0);
        call.block.extend_from_slice(&self.inline_data);
        for Inline { data, .. } in &mut call.inline {
            *data = size + data.start..size + data.end;
        }
        (call.argument_bytes, call.runtime_writes_first_word) = (size, is_inserted);
        call.needs_device_copy = self.path.takes_device_arguments()
            || (self.path.takes_stubs() && !call.inline.is_empty());
        Ok(self.call)
    }

    fn cannot_carry(&self, what: &str, sizes: Option<(usize, usize)>) -> Error {
        Error::CannotCarry { function: self.path.function(), what: what.to_owned(), sizes }
    }
}
