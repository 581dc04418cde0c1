//! Launch attributes, and which of them a launch may carry.

use std::sync::Arc;

use npud_shim::attribute::*;
use npud_shim::{Attribute, Result, check_attributes, ensure};

use super::Function;
use crate::sim::Sim;
use crate::{Cann, Soc};

impl Sim {
    /// Checks the attributes, and copies them if there are any.
    pub fn accept_attributes(
        &self,
        function: &Function,
        attributes: &[Attribute],
    ) -> Result<Option<Arc<[Attribute]>>> {
        if self.machine.soc == Soc::Ascend310P && function.traits.is_mixed {
            ensure!(
                find(attributes, ENGINE_TYPE).and(find(attributes, BLOCKDIM_OFFSET)).is_some(),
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
        check_attributes(attributes, last)?;
        Ok(Some(attributes.into()))
    }
}
