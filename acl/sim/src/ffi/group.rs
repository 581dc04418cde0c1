//! Compute groups.

use super::{ACL, Out, call, call_for_handle, nonzero, output, required};
use crate::error::ensure;
use crate::handles::Handle;

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtSetGroup(id: i32) -> i32 {
    call("aclrtSetGroup", |sim| sim.set_group(id))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetGroupCount(count: Out<'_, u32>) -> i32 {
    call("aclrtGetGroupCount", |sim| output(count, ACL, || sim.group_count()))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtCreateGroupInfo() -> Handle {
    call_for_handle("aclrtCreateGroupInfo", |sim| sim.create_group_info())
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDestroyGroupInfo(info: Handle) -> i32 {
    call("aclrtDestroyGroupInfo", |sim| sim.group_infos.remove(nonzero(info, ACL)?).map(drop))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetAllGroupInfo(info: Handle) -> i32 {
    call("aclrtGetAllGroupInfo", |sim| sim.fill_group_info(nonzero(info, ACL)?))
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtGetGroupInfoDetail(
    info: Handle,
    index: i32,
    attribute: u32,
    value: *mut u32,
    room: usize,
    written: Out<'_, usize>,
) -> i32 {
    call("aclrtGetGroupInfoDetail", |sim| {
        let (info, written) = (nonzero(info, ACL)?, required(written, ACL)?);
        nonzero(value.addr(), ACL)?;
        let detail = sim.group_detail(info, index, attribute)?;
        ensure!(room >= 4, INVALID_PARAM, "4 bytes do not fit in {room}");
        // SAFETY: `value` has `room` bytes, which is enough.
        unsafe { value.write_unaligned(detail) };
        written.write(4);
        Ok(())
    })
}
