//! IPC memory, by its `rt` and its `aclrt` calls.

use std::ffi::c_char;
use std::ptr;

use npud_shim::{Result, ensure};

use crate::Soc;
use crate::ffi::{ACL, Out, RT, c_bytes, c_slice, nonzero, output, required};
use crate::ipc::NAME_BUFFER;

/// `aclrtServerPid`
#[repr(C)]
struct ServerPids {
    sdid: u32,
    pids: *const i32,
    count: usize,
}

/// # Safety
/// `buffer` is null, or has room for `room` bytes.
unsafe fn output_name(
    buffer: *mut c_char,
    room: usize,
    layer: i32,
    export: impl FnOnce() -> Result<Vec<u8>>,
) -> Result {
    nonzero(buffer.addr(), layer)?;
    let fits = room >= NAME_BUFFER;
    ensure!(fits, RT_PARAM_INVALID, "a name needs {NAME_BUFFER} bytes, not {room}");
    let mut name = export()?;
    name.push(0);
    // SAFETY: a name and its terminator take at most NAME_BUFFER bytes.
    unsafe { ptr::copy_nonoverlapping(name.as_ptr(), buffer.cast(), name.len()) };
    Ok(())
}

/// The calls that take flags support only one flag.
fn flag(flags: u64) -> Result<bool> {
    ensure!(flags <= 1, RT_PARAM_INVALID, "{flags:#x} are not IPC flags");
    Ok(flags == 1)
}

exports!(
    fn rtIpcSetMemoryName(
        sim: &Sim,
        address: usize,
        len: usize,
        name: *mut c_char,
        room: u32,
    ) -> Result {
        let address = nonzero(address, RT)?;
        // SAFETY: `name` is null or has room for `room` bytes.
        unsafe { output_name(name, room as usize, RT, || sim.export(address, len, true)) }
    }

    fn rtIpcDestroyMemoryName(sim: &Sim, name: *const c_char) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = unsafe { c_bytes(name) };
        sim.destroy_name(required(name, RT)?)
    }

    fn rtIpcOpenMemory(sim: &Sim, address: Out<'_, usize>, name: *const c_char) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = unsafe { c_bytes(name) };
        output(address, RT, || sim.import(required(name, RT)?, false))
    }

    fn rtIpcCloseMemory(sim: &Sim, address: usize) -> Result {
        sim.close_import(nonzero(address, RT)?)
    }

    fn rtSetIpcMemPid(sim: &Sim, name: *const c_char, pids: *const i32, count: i32) -> Result {
        // SAFETY: `name` is null or a C string, and `pids` is null or holds `count` values.
        let (name, pids) = unsafe { (c_bytes(name), c_slice(pids, count.try_into().unwrap_or(0))) };
        sim.whitelist(required(name, RT)?, None, required(pids, RT)?)
    }

    fn rtSetIpcMemorySuperPodPid(
        sim: &Sim,
        name: *const c_char,
        sdid: u32,
        pids: *const i32,
        count: i32,
    ) -> Result {
        // SAFETY: `name` is null or a C string, and `pids` is null or holds `count` values.
        let (name, pids) = unsafe { (c_bytes(name), c_slice(pids, count.try_into().unwrap_or(0))) };
        sim.whitelist(required(name, RT)?, Some(sdid), required(pids, RT)?)
    }

    fn aclrtIpcMemGetExportKey(
        sim: &Sim,
        address: usize,
        len: usize,
        name: *mut c_char,
        room: usize,
        flags: u64,
    ) -> Result {
        let (address, whitelisted) = (nonzero(address, ACL)?, !flag(flags)?);
        // SAFETY: `name` is null or has room for `room` bytes.
        unsafe { output_name(name, room, ACL, || sim.export(address, len, whitelisted)) }
    }

    fn aclrtIpcMemSetImportPid(
        sim: &Sim,
        name: *const c_char,
        pids: *const i32,
        count: usize,
    ) -> Result {
        // SAFETY: `name` is null or a C string, and `pids` is null or holds `count` values.
        let (name, pids) = unsafe { (c_bytes(name), c_slice(pids, count)) };
        sim.whitelist(required(name, ACL)?, None, required(pids, ACL)?)
    }

    fn aclrtIpcMemImportByKey(
        sim: &Sim,
        address: Out<'_, usize>,
        name: *const c_char,
        flags: u64,
    ) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = unsafe { c_bytes(name) };
        output(address, ACL, || sim.import(required(name, ACL)?, flag(flags)?))
    }

    fn aclrtIpcMemClose(sim: &Sim, name: *const c_char) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = unsafe { c_bytes(name) };
        sim.close_name(required(name, ACL)?)
    }

    fn aclrtIpcMemImportPidInterServer(
        sim: &Sim,
        name: *const c_char,
        servers: *const ServerPids,
        count: usize,
    ) -> Result {
        // SAFETY: `name` is null or a C string, and `servers` is null or holds `count` entries.
        let (name, servers) = unsafe { (c_bytes(name), c_slice(servers, count)) };
        let (name, servers) = (required(name, ACL)?, required(servers, ACL)?);
        let has_pods = sim.machine.soc == Soc::Ascend910_93;
        ensure!(has_pods, RT_FEATURE_NOT_SUPPORT, "only a 910_93 has super pods");
        nonzero(count, RT)?;
        servers.iter().try_for_each(|server| {
            // SAFETY: each entry holds as many pids as it says.
            let pids = unsafe { c_slice(server.pids, server.count) };
            sim.whitelist(name, Some(server.sdid), required(pids, RT)?)
        })
    }
);
