//! Start-up, devices and contexts.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use super::{ACL, Out, RT, c_bytes, call, nonzero, output};
use crate::error::{Result, ensure};
use crate::handles::Handle;
use crate::sim::Sim;

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclInit(config: *const c_char) -> i32 {
    // SAFETY: `config` is null or a C string.
    let config = unsafe { c_bytes(config) }.filter(|path| !path.is_empty());
    call("aclInit", |sim| sim.init(config.map(|path| Path::new(OsStr::from_bytes(path)))))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclFinalize() -> i32 {
    call("aclFinalize", Sim::finalize)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetSocName() -> *const c_char {
    let mut name = ptr::null();
    call("aclrtGetSocName", |sim| {
        name = sim.machine.soc.name().as_ptr();
        Ok(())
    });
    name
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetDeviceCount(count: Out<'_, u32>) -> i32 {
    call("aclrtGetDeviceCount", |sim| output(count, ACL, || Ok(sim.devices.count())))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtSetDevice(device: i32) -> i32 {
    call("aclrtSetDevice", |sim| sim.set_device(device))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtResetDevice(device: i32) -> i32 {
    call("aclrtResetDevice", |sim| sim.reset_device(device))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetDevice(device: Out<'_, i32>) -> i32 {
    call("aclrtGetDevice", |sim| {
        output(device, ACL, || Ok(sim.devices.user_id(sim.current_context()?.chip.id)))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDeviceCanAccessPeer(
    can: Out<'_, i32>,
    device: i32,
    peer: i32,
) -> i32 {
    call("aclrtDeviceCanAccessPeer", |sim| {
        output(can, RT, || sim.can_access_peer(device, peer).map(i32::from))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) -> i32 {
    call("aclrtDeviceEnablePeerAccess", |sim| {
        ensure!(flags == 0, FEATURE_UNSUPPORTED, "the flags are reserved");
        sim.set_peer_access(peer, true)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDeviceDisablePeerAccess(peer: i32) -> i32 {
    call("aclrtDeviceDisablePeerAccess", |sim| sim.set_peer_access(peer, false))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDeviceGetBareTgid(tgid: Out<'_, i32>) -> i32 {
    call("aclrtDeviceGetBareTgid", |sim| {
        output(tgid, ACL, || Ok(sim.host.bare_tgid().cast_signed()))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtDeviceGetBareTgid(tgid: Out<'_, u32>) -> i32 {
    call("rtDeviceGetBareTgid", |sim| output(tgid, RT, || Ok(sim.host.bare_tgid())))
}

/// Logic ids equal physical ids, as they do outside a container.
fn chip_id(sim: &Sim, user_id: i32, id: Out<'_, i32>) -> Result {
    output(id, RT, || sim.devices.physical_id(user_id).map(u32::cast_signed))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetPhyDevIdByUserDevId(user_id: i32, id: Out<'_, i32>) -> i32 {
    call("aclrtGetPhyDevIdByUserDevId", |sim| chip_id(sim, user_id, id))
}

/// Despite its name, the real call takes a user id too.
#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetPhyDevIdByLogicDevId(user_id: i32, id: Out<'_, i32>) -> i32 {
    call("aclrtGetPhyDevIdByLogicDevId", |sim| chip_id(sim, user_id, id))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetLogicDevIdByUserDevId(user_id: i32, id: Out<'_, i32>) -> i32 {
    call("aclrtGetLogicDevIdByUserDevId", |sim| chip_id(sim, user_id, id))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtGetLogicDevIdByUserDevId(user_id: i32, id: Out<'_, i32>) -> i32 {
    call("rtGetLogicDevIdByUserDevId", |sim| chip_id(sim, user_id, id))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtGetDevicePhyIdByIndex(user_id: u32, id: Out<'_, u32>) -> i32 {
    call("rtGetDevicePhyIdByIndex", |sim| output(id, RT, || sim.devices.physical_id(user_id)))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtGetDeviceInfo(
    device: u32,
    module: i32,
    info: i32,
    value: Out<'_, i64>,
) -> i32 {
    call("rtGetDeviceInfo", |sim| {
        output(value, RT, || sim.device_info(device, module, info).map(i64::from))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtCreateContext(context: Out<'_, Handle>, device: i32) -> i32 {
    call("aclrtCreateContext", |sim| output(context, ACL, || sim.create_context(device)))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDestroyContext(context: Handle) -> i32 {
    call("aclrtDestroyContext", |sim| sim.destroy_context(nonzero(context, ACL)?))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtSetCurrentContext(context: Handle) -> i32 {
    call("aclrtSetCurrentContext", |sim| sim.set_current_context(nonzero(context, ACL)?))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetCurrentContext(context: Out<'_, Handle>) -> i32 {
    call("aclrtGetCurrentContext", |sim| output(context, ACL, || Ok(sim.current_context()?.handle)))
}
