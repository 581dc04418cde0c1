//! Compute groups: the parts into which a 310P's cores are divided.

use std::sync::{Arc, LazyLock, OnceLock};

use npud_client::ComputeGroup;
use npud_shim::{Handle, Handles, Result, ensure, failure};

use crate::codes::OrCode;
use crate::context;
use crate::session::call;

const MAX_GROUPS: u32 = 4;

/// `aclrtGroupInfo`, which `aclrtGetAllGroupInfo` fills.
pub type GroupInfo = OnceLock<()>;

pub static INFOS: LazyLock<Handles<GroupInfo>> = LazyLock::new(|| Handles::new("group info"));

/// CANN reports a product with no groups before it looks for a context.
fn of_any_chip() -> Result<Vec<ComputeGroup>> {
    let chip = context::any_chip()?;
    call(async { chip.device.compute_groups().await.or_code() })
}

pub fn list() -> Result<Vec<ComputeGroup>> {
    let context = context::current();
    of_any_chip().and_then(|groups| context.map(|_| groups))
}

/// The selection is the whole chip's. Anyone may ask for the present one, but only an admin may change it.
pub fn select(id: i32) -> Result {
    let (context, groups) = (context::current(), of_any_chip()?);
    let possible = u32::try_from(id).ok().filter(|&id| id < MAX_GROUPS);
    let id = possible.ok_or_else(|| failure!(RT_PARAM_INVALID, "{id} is not a group id"))?;
    let chip = context?.chip;
    match groups.iter().find(|group| group.id == id) {
        None => Err(failure!(RT_GROUP_NOT_CREATE, "group {id} has not been created")),
        Some(group) if group.selected => Ok(()),
        Some(_) => call(async { chip.device.select_compute_group(id).await.or_code() }),
    }
}

pub fn create_info() -> Result<Handle> {
    ensure!(!list()?.is_empty(), RT_GROUP_NOT_CREATE, "no group has been created");
    Ok(INFOS.add(Arc::default()))
}

/// A value of `aclrtGroupAttr`.
pub fn detail(info: Handle, index: i32, attribute: u32) -> Result<u32> {
    let groups = list()?;
    let group = usize::try_from(index).ok().and_then(|index| groups.get(index));
    let it =
        group.ok_or_else(|| failure!(INVALID_PARAM, "no group {index} among {}", groups.len()))?;
    ensure!(INFOS.get(info)?.get().is_some(), INVALID_PARAM, "the group info has not been filled");
    let values =
        [it.ai_cores, it.vector_cores, it.ai_cpus, it.sdma_engines, it.active_streams, it.id];
    let value = values.get(attribute as usize).copied();
    value.ok_or_else(|| failure!(INVALID_PARAM, "no group attribute {attribute}"))
}
