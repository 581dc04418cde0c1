//! Compute groups: the parts into which a 310P's cores are divided.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use npud_shim::{Handle, Result, ensure, failure};

use crate::sim::Sim;

pub(crate) const MAX_GROUPS: u32 = 4;

/// `aclrtGroupInfo`
#[derive(Default)]
pub(crate) struct GroupInfo {
    filled: AtomicBool,
}

/// AI cores, vector cores, AI CPUs, SDMA engines, active streams, and the id.
fn attributes(id: u32) -> [u32; 6] {
    [id + 1, MAX_GROUPS - id, 2, 1, 8 * (id + 1), id]
}

impl Sim {
    fn groups(&self) -> Result<u32> {
        let none = || failure!(RT_FEATURE_NOT_SUPPORT, "this product has no compute groups");
        self.machine.groups.ok_or_else(none)
    }

    pub fn group_count(&self) -> Result<u32> {
        let count = self.groups()?;
        self.working_context().map(|_| count)
    }

    pub fn set_group(&self, id: i32) -> Result {
        let count = self.groups()?;
        let possible = u32::try_from(id).ok().filter(|&id| id < MAX_GROUPS);
        let id = possible.ok_or_else(|| failure!(RT_PARAM_INVALID, "{id} is not a group id"))?;
        let context = self.working_context()?;
        ensure!(id < count, RT_GROUP_NOT_CREATE, "group {id} has not been created");
        *context.chip.group.lock() = Some(id);
        Ok(())
    }

    pub fn create_group_info(&self) -> Result<Handle> {
        let any = self.group_count()? > 0;
        ensure!(any, RT_GROUP_NOT_CREATE, "no group has been created");
        Ok(self.group_infos.add(Arc::default()))
    }

    pub fn fill_group_info(&self, info: Handle) -> Result {
        self.group_count()?;
        self.group_infos.get(info)?.filled.store(true, SeqCst);
        Ok(())
    }

    pub fn group_detail(&self, info: Handle, index: i32, attribute: u32) -> Result<u32> {
        let count = self.group_count()?;
        let id = u32::try_from(index).ok().filter(|&id| id < count);
        let id = id.ok_or_else(|| failure!(INVALID_PARAM, "no group {index} among {count}"))?;
        let filled = self.group_infos.get(info)?.filled.load(SeqCst);
        ensure!(filled, INVALID_PARAM, "aclrtGetAllGroupInfo has not filled the group info");
        let value = attributes(id).get(attribute as usize).copied();
        value.ok_or_else(|| failure!(INVALID_PARAM, "no group attribute {attribute}"))
    }
}
