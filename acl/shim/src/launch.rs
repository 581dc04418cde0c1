//! The placeholders and the attributes of a launch.

use crate::{Result, ensure};

/// A task has 16 bits for its count of blocks.
pub const MAX_BLOCKS: u32 = 65_535;

/// `aclrtPlaceHolderInfo`: offsets into the arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Placeholder {
    pub address_at: u32,
    pub data_at: u32,
}

impl Placeholder {
    /// Returns the offsets of the address and of the data, if both lie in arguments of `len` bytes.
    pub fn offsets_within(self, len: usize) -> Result<(usize, usize)> {
        let (at, data) = (self.address_at as usize, self.data_at as usize);
        ensure!(at < len && data < len, RT_PARAM_INVALID, "a placeholder lies outside {len} bytes");
        Ok((at, data))
    }
}

/// `aclrtLaunchKernelAttr`: an id, then a union of 16 bytes.
pub type Attribute = [u32; 5];

/// The ids of the attributes.
pub mod attribute {
    use super::Attribute;

    pub const SCHEM_MODE: u32 = 1;
    pub const DYN_UBUF_SIZE: u32 = 2;
    pub const ENGINE_TYPE: u32 = 3;
    pub const BLOCKDIM_OFFSET: u32 = 4;
    pub const BLOCK_TASK_PREFETCH: u32 = 5;
    pub const DATA_DUMP: u32 = 6;
    pub const TIMEOUT: u32 = 7;
    pub const TIMEOUT_US: u32 = 8;
    pub const ENABLE_PROFILING: u32 = 9;

    /// If an attribute is given twice, the last one counts.
    pub fn find(attributes: &[Attribute], id: u32) -> Option<&Attribute> {
        attributes.iter().rfind(|entry| entry[0] == id)
    }
}

/// `last` is the highest id that the release of CANN knows.
pub fn check_attributes(attributes: &[Attribute], last: u32) -> Result {
    use attribute::*;
    for [id, ..] in attributes {
        ensure!((1..=last).contains(id), RT_PARAM_INVALID, "no launch attribute {id}");
    }
    for id in [SCHEM_MODE, BLOCK_TASK_PREFETCH, DATA_DUMP, ENABLE_PROFILING] {
        let byte = find(attributes, id).map_or(0, |entry| entry[1] & 0xFF);
        ensure!(byte <= 1, RT_PARAM_INVALID, "launch attribute {id} cannot be {byte}");
    }
    let has_both = find(attributes, TIMEOUT).and(find(attributes, TIMEOUT_US)).is_some();
    ensure!(!has_both, RT_PARAM_INVALID, "a launch takes one kind of timeout");
    Ok(())
}
