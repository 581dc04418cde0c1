//! Start-up, devices and contexts.

use std::ffi::c_char;
use std::ptr;

use npud_shim::{Handle, Result, ensure};

use crate::ffi::{ACL, Out, RT, call, nonzero, output};
use crate::runtime::stream::deadline;
use crate::sim::Sim;

#[unsafe(no_mangle)]
pub(in crate::ffi) extern "C" fn aclrtGetSocName() -> *const c_char {
    let mut name = ptr::null();
    call("aclrtGetSocName", |sim| {
        name = sim.machine.soc.name().as_ptr();
        Ok(())
    });
    name
}

/// Logic ids equal physical ids, as they do outside a container.
fn chip_id(sim: &Sim, visible_id: i32, id: Out<'_, i32>) -> Result {
    output(id, RT, || sim.devices.physical_id(visible_id).map(u32::cast_signed))
}

exports!(
    fn aclInit(sim: &Sim, config: *const c_char) -> Result {
        // SAFETY: `config` is null or a C string.
        let config = unsafe { npud_shim::c_path(config) };
        sim.startup.lock().init(config, |id| sim.devices.physical_id(id).map(drop))
    }

    fn aclFinalize(sim: &Sim) -> Result {
        sim.startup.lock().finalize()?;
        sim.report_leaks(None, "at aclFinalize");
        Ok(())
    }

    fn aclrtGetDeviceCount(sim: &Sim, count: Out<'_, u32>) -> Result {
        output(count, ACL, || Ok(sim.devices.count()))
    }

    fn aclrtSetDevice(sim: &Sim, device: i32) -> Result {
        sim.set_device(device)
    }

    fn aclrtResetDevice(sim: &Sim, device: i32) -> Result {
        sim.reset_device(device)
    }

    fn aclrtResetDeviceForce(sim: &Sim, device: i32) -> Result {
        sim.reset_device_by_force(device)
    }

    fn aclrtGetDevice(sim: &Sim, device: Out<'_, i32>) -> Result {
        output(device, ACL, || sim.current_device())
    }

    fn aclrtDeviceCanAccessPeer(sim: &Sim, can: Out<'_, i32>, device: i32, peer: i32) -> Result {
        output(can, RT, || sim.can_access_peer(device, peer).map(i32::from))
    }

    fn aclrtDeviceEnablePeerAccess(sim: &Sim, peer: i32, flags: u32) -> Result {
        ensure!(flags == 0, FEATURE_UNSUPPORTED, "the flags are reserved");
        sim.set_peer_access(peer, true)
    }

    fn aclrtDeviceDisablePeerAccess(sim: &Sim, peer: i32) -> Result {
        sim.set_peer_access(peer, false)
    }

    fn aclrtDeviceGetBareTgid(sim: &Sim, tgid: Out<'_, i32>) -> Result {
        output(tgid, ACL, || Ok(sim.host.bare_tgid().cast_signed()))
    }

    fn rtDeviceGetBareTgid(sim: &Sim, tgid: Out<'_, u32>) -> Result {
        output(tgid, RT, || Ok(sim.host.bare_tgid()))
    }

    fn aclrtGetPhyDevIdByUserDevId(sim: &Sim, visible_id: i32, id: Out<'_, i32>) -> Result {
        chip_id(sim, visible_id, id)
    }

    /// Despite its name, the real call also takes a visible device id.
    fn aclrtGetPhyDevIdByLogicDevId(sim: &Sim, visible_id: i32, id: Out<'_, i32>) -> Result {
        chip_id(sim, visible_id, id)
    }

    fn aclrtGetLogicDevIdByUserDevId(sim: &Sim, visible_id: i32, id: Out<'_, i32>) -> Result {
        chip_id(sim, visible_id, id)
    }

    fn rtGetLogicDevIdByUserDevId(sim: &Sim, visible_id: i32, id: Out<'_, i32>) -> Result {
        chip_id(sim, visible_id, id)
    }

    fn rtGetDevicePhyIdByIndex(sim: &Sim, visible_id: u32, id: Out<'_, u32>) -> Result {
        output(id, RT, || sim.devices.physical_id(visible_id))
    }

    fn rtGetDeviceInfo(
        sim: &Sim,
        device: u32,
        module: i32,
        info: i32,
        value: Out<'_, i64>,
    ) -> Result {
        output(value, RT, || sim.device_info(device, module, info).map(i64::from))
    }

    fn aclrtCreateContext(sim: &Sim, context: Out<'_, Handle>, device: i32) -> Result {
        output(context, ACL, || sim.create_context(device))
    }

    fn aclrtDestroyContext(sim: &Sim, context: Handle) -> Result {
        sim.destroy_context(nonzero(context, ACL)?)
    }

    fn aclrtSetCurrentContext(sim: &Sim, context: Handle) -> Result {
        sim.set_current_context(nonzero(context, ACL)?)
    }

    fn aclrtGetCurrentContext(sim: &Sim, context: Out<'_, Handle>) -> Result {
        output(context, ACL, || Ok(sim.existing_context()?.handle))
    }

    fn aclrtGetPrimaryCtxState(
        sim: &Sim,
        device: i32,
        flags: usize,
        is_active: Out<'_, i32>,
    ) -> Result {
        ensure!(flags == 0, INVALID_PARAM, "the flags are reserved, and must be null");
        output(is_active, ACL, || {
            Ok(sim.primary_context(sim.devices.physical_id(device)?).is_some().into())
        })
    }

    fn aclrtSynchronizeDevice(sim: &Sim) -> Result {
        sim.synchronize_device(None)
    }

    fn aclrtSynchronizeDeviceWithTimeout(sim: &Sim, millis: i32) -> Result {
        sim.synchronize_device(deadline(millis)?)
    }
);
