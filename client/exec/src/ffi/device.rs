//! Start-up, devices and contexts.

use std::ffi::c_char;

use npud_shim::{ACL, Handle, Out, RT, Result, c_path, deadline, ensure, nonzero, output};

use crate::chip::Chip;
use crate::context::{self, STARTUP};
use crate::session::Session;
use crate::stream;

fn physical_id(device: i32, id: Out<'_, u32>) -> Result {
    output(id, RT, || Ok(Session::chip(device)?.info.id))
}

fn logical_id(device: i32, id: Out<'_, u32>) -> Result {
    let of = |chip: &Chip| chip.info.logical_id.unwrap_or(chip.info.id);
    output(id, RT, || Session::chip(device).map(of))
}

/// The daemon cannot see a remote process, whose id means nothing to it anyway.
fn bare_tgid() -> Result<u32> {
    Ok(Session::get()?.client.identity().bare_tgid.unwrap_or_else(std::process::id))
}

exports!(
    fn aclInit(config: *const c_char) -> Result {
        Session::get()?;
        // SAFETY: `config` is null or a C string.
        STARTUP.lock().init(unsafe { c_path(config) }, |id| Session::chip(id).map(drop))
    }

    fn aclFinalize() -> Result {
        STARTUP.lock().finalize()
    }

    fn aclrtGetDeviceCount(count: Out<'_, u32>) -> Result {
        output(count, ACL, || Ok(Session::get()?.chips.len().try_into().unwrap_or(u32::MAX)))
    }

    fn aclrtSetDevice(device: i32) -> Result {
        context::set_device(device)
    }

    fn aclrtResetDevice(device: i32) -> Result {
        context::reset_device(device, false)
    }

    fn aclrtResetDeviceForce(device: i32) -> Result {
        context::reset_device(device, true)
    }

    fn aclrtGetDevice(device: Out<'_, i32>) -> Result {
        let current = || context::existing().map(|context| context.chip.id);
        output(device, ACL, || current().or_else(|none| STARTUP.lock().default_device.ok_or(none)))
    }

    fn aclrtDeviceCanAccessPeer(can: Out<'_, i32>, device: i32, peer: i32) -> Result {
        output(can, RT, || {
            ensure!(device != peer, INVALID_PARAM, "a device is not its own peer");
            Ok(Session::chip(device)?.info.peers.contains(&Session::chip(peer)?.info.id).into())
        })
    }

    fn aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) -> Result {
        ensure!(flags == 0, FEATURE_UNSUPPORTED, "the flags are reserved");
        context::current()?.chip.set_peer_access(Session::chip(peer)?, true)
    }

    fn aclrtDeviceDisablePeerAccess(peer: i32) -> Result {
        context::current()?.chip.set_peer_access(Session::chip(peer)?, false)
    }

    fn aclrtDeviceGetBareTgid(tgid: Out<'_, u32>) -> Result {
        output(tgid, ACL, bare_tgid)
    }

    fn rtDeviceGetBareTgid(tgid: Out<'_, u32>) -> Result {
        output(tgid, RT, bare_tgid)
    }

    fn aclrtGetPhyDevIdByUserDevId(device: i32, id: Out<'_, u32>) -> Result {
        physical_id(device, id)
    }

    /// Despite its name, the real call also takes the program's own device id.
    fn aclrtGetPhyDevIdByLogicDevId(device: i32, id: Out<'_, u32>) -> Result {
        physical_id(device, id)
    }

    fn rtGetDevicePhyIdByIndex(device: i32, id: Out<'_, u32>) -> Result {
        physical_id(device, id)
    }

    fn aclrtGetLogicDevIdByUserDevId(device: i32, id: Out<'_, u32>) -> Result {
        logical_id(device, id)
    }

    fn rtGetLogicDevIdByUserDevId(device: i32, id: Out<'_, u32>) -> Result {
        logical_id(device, id)
    }

    fn aclrtCreateContext(handle: Out<'_, Handle>, device: i32) -> Result {
        output(handle, ACL, || context::create(device))
    }

    fn aclrtDestroyContext(handle: Handle) -> Result {
        context::destroy(nonzero(handle, ACL)?)
    }

    fn aclrtSetCurrentContext(handle: Handle) -> Result {
        context::set_current(nonzero(handle, ACL)?)
    }

    fn aclrtGetCurrentContext(handle: Out<'_, Handle>) -> Result {
        output(handle, ACL, || Ok(context::existing()?.handle))
    }

    fn aclrtSynchronizeDevice() -> Result {
        stream::synchronize_device(None)
    }

    fn aclrtSynchronizeDeviceWithTimeout(millis: i32) -> Result {
        stream::synchronize_device(deadline(millis)?)
    }

    fn aclrtGetDeviceResLimit(device: i32, kind: u32, limit: Out<'_, u32>) -> Result {
        output(limit, ACL, || Session::chip(device)?.core_limit(kind))
    }

    fn aclrtSetDeviceResLimit(device: i32, kind: u32, limit: u32) -> Result {
        Session::chip(device)?.set_core_limit(kind, limit)
    }

    fn aclrtResetDeviceResLimit(device: i32) -> Result {
        Session::chip(device)?.reset_core_limits()
    }

    fn aclrtGetResInCurrentThread(kind: u32, limit: Out<'_, u32>) -> Result {
        output(limit, ACL, || context::current()?.chip.core_limit(kind))
    }
);
