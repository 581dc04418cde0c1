//! Shareable handles, as a number or as a fabric handle for the servers of a super pod.

use npud_shim::{Handle, Result, ensure};

use crate::ffi::{ACL, Out, c_slice, nonzero, output, required};
use crate::ipc::Shareable;
use crate::sim::Sim;
use crate::{Cann, Soc};

/// The simulator's layout of `aclrtMemFabricHandle`, which C sees as 128 unaligned bytes.
#[repr(C)]
struct FabricHandle {
    number: u64,
    server: u32,
    unused: [u8; 116],
}

fn is_fabric(sim: &Sim, kind: u32) -> Result<bool> {
    ensure!(matches!(kind, 1 | 2), RT_PARAM_INVALID, "{kind} is not a type of shareable handle");
    let possible = kind == 1 || sim.machine.soc == Soc::Ascend910_93;
    ensure!(possible, RT_FEATURE_NOT_SUPPORT, "only a 910_93 has fabric handles");
    Ok(kind == 2)
}

fn local(sim: &Sim, number: u64) -> Shareable {
    Shareable { number, server: sim.machine.server() }
}

/// # Safety
/// `shareable` is null, or points to a handle of this kind.
unsafe fn read(sim: &Sim, shareable: *const u64, kind: u32) -> Result<Shareable> {
    nonzero(shareable.addr(), ACL)?;
    if !is_fabric(sim, kind)? {
        // SAFETY: the caller guarantees that it points to a number.
        return Ok(local(sim, unsafe { shareable.read_unaligned() }));
    }
    // SAFETY: the caller guarantees that it points to a fabric handle.
    let fabric = unsafe { shareable.cast::<FabricHandle>().read_unaligned() };
    Ok(Shareable { number: fabric.number, server: fabric.server })
}

/// Flag 1 turns the whitelist off.
fn export(sim: &Sim, handle: Handle, flags: u64) -> Result<Shareable> {
    let known = flags <= u64::from(sim.machine.cann != Cann::V8_1);
    ensure!(known, RT_PARAM_INVALID, "{flags:#x} are not export flags");
    sim.export_handle(nonzero(handle, ACL)?, flags == 0)
}

exports!(
    fn aclrtMemExportToShareableHandle(
        sim: &Sim,
        handle: Handle,
        handle_type: u32,
        flags: u64,
        shareable: Out<'_, u64>,
    ) -> Result {
        ensure!(handle_type == 0, INVALID_PARAM, "the handle type must be 0");
        output(shareable, ACL, || Ok(export(sim, handle, flags)?.number))
    }

    fn aclrtMemSetPidToShareableHandle(
        sim: &Sim,
        shareable: u64,
        pids: *const i32,
        count: usize,
    ) -> Result {
        // SAFETY: `pids` is null or holds `count` values.
        let pids = unsafe { c_slice(pids, nonzero(count, ACL)?) };
        sim.whitelist_handle(local(sim, shareable), required(pids, ACL)?)
    }

    fn aclrtMemImportFromShareableHandle(
        sim: &Sim,
        shareable: u64,
        device: i32,
        handle: Out<'_, Handle>,
    ) -> Result {
        output(handle, ACL, || sim.import_handle(local(sim, shareable), device))
    }

    fn aclrtMemExportToShareableHandleV2(
        sim: &Sim,
        handle: Handle,
        flags: u64,
        kind: u32,
        shareable: *mut u64,
    ) -> Result {
        nonzero(shareable.addr(), ACL)?;
        let is_fabric = is_fabric(sim, kind)?;
        let Shareable { number, server } = export(sim, handle, flags)?;
        if is_fabric {
            let fabric = FabricHandle { number, server, unused: [0; 116] };
            // SAFETY: for this kind, `shareable` has room for a fabric handle.
            unsafe { shareable.cast::<FabricHandle>().write_unaligned(fabric) };
        } else {
            // SAFETY: for this kind, `shareable` has room for a number.
            unsafe { shareable.write_unaligned(number) };
        }
        Ok(())
    }

    fn aclrtMemSetPidToShareableHandleV2(
        sim: &Sim,
        shareable: *const u64,
        kind: u32,
        pids: *const i32,
        count: usize,
    ) -> Result {
        // SAFETY: `shareable` is null or of this kind, and `pids` is null or holds `count` values.
        let (shareable, pids) =
            unsafe { (read(sim, shareable, kind)?, c_slice(pids, nonzero(count, ACL)?)) };
        sim.whitelist_handle(shareable, required(pids, ACL)?)
    }

    fn aclrtMemImportFromShareableHandleV2(
        sim: &Sim,
        shareable: *const u64,
        kind: u32,
        flags: u64,
        handle: Out<'_, Handle>,
    ) -> Result {
        ensure!(flags == 0, INVALID_PARAM, "the flags are reserved");
        // SAFETY: `shareable` is null or of this kind.
        let shareable = unsafe { read(sim, shareable, kind) }?;
        output(handle, ACL, || sim.import_handle(shareable, sim.current_device()?))
    }
);
