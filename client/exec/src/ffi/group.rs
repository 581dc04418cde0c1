//! Compute groups.

use npud_client::CannQuestion;
use npud_shim::{ACL, Handle, Out, RT, Result, ensure, nonzero, output, required};

use super::call_for_pointer;
use crate::chip::question;
use crate::context;
use crate::group::{self, INFOS};

/// The part of `rtGroupInfo_t` that every release has: seven numbers, and then a null pointer.
type CommonInfo = [u32; 10];
/// CANN 8.5, whose interface has this minor version, added four words to the structure.
const GREW_IN_VERSION: i32 = 16;
const ALL_GROUPS: i32 = -1;

fn count() -> Result<u32> {
    Ok(group::list()?.len().try_into().unwrap_or(u32::MAX))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtCreateGroupInfo() -> Handle {
    call_for_pointer("aclrtCreateGroupInfo", group::create_info)
}

exports!(
    fn aclrtSetGroup(id: i32) -> Result {
        group::select(id)
    }

    fn rtSetGroup(id: i32) -> Result {
        group::select(id)
    }

    fn aclrtGetGroupCount(groups: Out<'_, u32>) -> Result {
        output(groups, ACL, count)
    }

    fn rtGetGroupCount(groups: Out<'_, u32>) -> Result {
        output(groups, RT, count)
    }

    fn aclrtDestroyGroupInfo(info: Handle) -> Result {
        INFOS.remove(nonzero(info, ACL)?).map(drop)
    }

    fn aclrtGetAllGroupInfo(info: Handle) -> Result {
        nonzero(info, ACL).and_then(|_| count())?;
        INFOS.get(info).map(|info| _ = info.set(()))
    }

    fn aclrtGetGroupInfoDetail(
        info: Handle,
        index: i32,
        attribute: u32,
        value: Out<'_, [u8; 4]>,
        room: usize,
        written: Out<'_, usize>,
    ) -> Result {
        let (info, written, value) =
            (nonzero(info, ACL)?, required(written, ACL)?, required(value, ACL)?);
        let detail = group::detail(info, index, attribute)?.to_ne_bytes();
        ensure!(room >= detail.len(), INVALID_PARAM, "4 bytes do not fit in {room}");
        written.write(value.write(detail).len());
        Ok(())
    }

    /// The structure has the size that it has in the daemon's CANN.
    fn rtGetGroupInfo(id: i32, infos: *mut u32, room: u32) -> Result {
        nonzero(infos.addr(), RT)?;
        let mut groups = group::list()?;
        groups.retain(|group| id == ALL_GROUPS || group.id.cast_signed() == id);
        ensure!(!groups.is_empty(), RT_GROUP_NOT_CREATE, "group {id} has not been created");
        let needed = groups.len();
        ensure!(needed <= room as usize, RT_PARAM_INVALID, "{needed} groups do not fit in {room}");
        let version = question(CannQuestion::InterfaceVersion, 0);
        let [_, minor, _]: [i32; 3] = context::any_chip()?.numbers(version)?;
        let words = if minor < GREW_IN_VERSION { 10 } else { 14 };
        for (index, it) in groups.iter().enumerate() {
            let (cores, streams) = ([it.ai_cores, it.ai_cpus, it.vector_cores], it.active_streams);
            let info: CommonInfo = [
                it.id,
                it.selected.into(),
                cores[0],
                cores[1],
                cores[2],
                it.sdma_engines,
                streams,
                0,
                0,
                0,
            ];
            // SAFETY: `infos` has room for this many structures, each of `words` words.
            unsafe { infos.add(index * words).cast::<CommonInfo>().write(info) };
        }
        Ok(())
    }
);
