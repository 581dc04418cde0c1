//! Launch attributes, and which of them a launch may carry.

use std::sync::Arc;

use super::Function;
use crate::error::{Result, ensure};
use crate::sim::Sim;
use crate::{Cann, Soc};

/// `aclrtLaunchKernelAttr`: an id, then a union of 16 bytes.
pub(crate) type Attribute = [u32; 5];

const SCHEM_MODE: u32 = 1;
const ENGINE_TYPE: u32 = 3;
const BLOCKDIM_OFFSET: u32 = 4;
const BLOCK_TASK_PREFETCH: u32 = 5;
const DATA_DUMP: u32 = 6;
const TIMEOUT: u32 = 7;
const TIMEOUT_US: u32 = 8;
const ENABLE_PROFILING: u32 = 9;

impl Sim {
    /// Checks the attributes, and copies them if there are any.
    pub fn accept_attributes(
        &self,
        function: &Function,
        attributes: &[Attribute],
    ) -> Result<Option<Arc<[Attribute]>>> {
        // If an attribute is given twice, the last value counts.
        let value = |id| attributes.iter().rfind(|entry| entry[0] == id).map(|entry| entry[1]);
        let both = |a, b| value(a).is_some() && value(b).is_some();
        if self.machine.soc == Soc::Ascend310P && function.traits.is_mixed {
            ensure!(
                both(ENGINE_TYPE, BLOCKDIM_OFFSET),
                RT_PARAM_INVALID,
                "a mixed kernel on a 310P needs an engine type and a block offset"
            );
        }
        if attributes.is_empty() {
            return Ok(None);
        }
        let last = match self.machine.cann {
            Cann::V8_1 => SCHEM_MODE,
            Cann::V8_5 => TIMEOUT_US,
            Cann::V9_1 => ENABLE_PROFILING,
        };
        for [id, ..] in attributes {
            ensure!((1..=last).contains(id), RT_PARAM_INVALID, "no launch attribute {id}");
        }
        for id in [SCHEM_MODE, BLOCK_TASK_PREFETCH, DATA_DUMP, ENABLE_PROFILING] {
            let byte = value(id).unwrap_or(0) & 0xFF;
            ensure!(byte <= 1, RT_PARAM_INVALID, "launch attribute {id} cannot be {byte}");
        }
        ensure!(!both(TIMEOUT, TIMEOUT_US), RT_PARAM_INVALID, "a launch takes one kind of timeout");
        Ok(Some(attributes.into()))
    }
}
