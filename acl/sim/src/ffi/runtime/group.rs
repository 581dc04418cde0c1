//! Compute groups.

use npud_shim::{Handle, ensure};

use crate::ffi::{ACL, Out, call_for_handle, nonzero, output, required};

#[unsafe(no_mangle)]
pub(in crate::ffi) extern "C" fn aclrtCreateGroupInfo() -> Handle {
    call_for_handle("aclrtCreateGroupInfo", |sim| sim.create_group_info())
}

exports!(
    fn aclrtSetGroup(sim: &Sim, id: i32) -> Result {
        sim.set_group(id)
    }

    fn aclrtGetGroupCount(sim: &Sim, count: Out<'_, u32>) -> Result {
        output(count, ACL, || sim.group_count())
    }

    fn aclrtDestroyGroupInfo(sim: &Sim, info: Handle) -> Result {
        sim.group_infos.remove(nonzero(info, ACL)?).map(drop)
    }

    fn aclrtGetAllGroupInfo(sim: &Sim, info: Handle) -> Result {
        sim.fill_group_info(nonzero(info, ACL)?)
    }

    fn aclrtGetGroupInfoDetail(
        sim: &Sim,
        info: Handle,
        index: i32,
        attribute: u32,
        value: *mut u32,
        room: usize,
        written: Out<'_, usize>,
    ) -> Result {
        let (info, written) = (nonzero(info, ACL)?, required(written, ACL)?);
        nonzero(value.addr(), ACL)?;
        let detail = sim.group_detail(info, index, attribute)?;
        ensure!(room >= 4, INVALID_PARAM, "4 bytes do not fit in {room}");
        // SAFETY: `value` has `room` bytes, which is enough.
        unsafe { value.write_unaligned(detail) };
        written.write(4);
        Ok(())
    }
);
