//! The profiler, and its markers.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{ACL, c_bytes, c_slice, call, call_for_handle, nonzero, required};
use crate::error::ensure;
use crate::handles::Handle;

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtProfTrace(data: usize, len: i32, stream: Handle) -> i32 {
    call("aclrtProfTrace", |sim| {
        nonzero(data, ACL)?;
        sim.trace(len, stream)
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclprofInit(path: *const c_char, len: usize) -> i32 {
    // SAFETY: `path` is null or a C string.
    let path = unsafe { c_bytes(path) };
    call("aclprofInit", |sim| {
        let path = required(path, ACL)?;
        ensure!(path.len() == len, INVALID_PARAM, "the path is not {len} bytes long");
        sim.profiler.init(Path::new(OsStr::from_bytes(path)))
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclprofCreateConfig(
    devices: *const u32,
    count: u32,
    metrics: u32,
    events: usize,
    data_types: u64,
) -> Handle {
    // SAFETY: `devices` is null or holds `count` ids.
    let devices = unsafe { c_slice(devices, count as usize) };
    call_for_handle("aclprofCreateConfig", |sim| {
        let devices = if count == 0 { &[] } else { required(devices, ACL)? };
        ensure!(events == 0, INVALID_PARAM, "the events must be null");
        sim.create_profiler_config(devices, metrics, data_types)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclprofStart(config: Handle) -> i32 {
    call("aclprofStart", |sim| sim.profiler.start(config))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclprofStop(config: Handle) -> i32 {
    call("aclprofStop", |sim| sim.profiler.stop(config))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclprofDestroyConfig(config: Handle) -> i32 {
    call("aclprofDestroyConfig", |sim| sim.profiler.destroy_config(config))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclprofFinalize() -> i32 {
    call("aclprofFinalize", |sim| sim.profiler.finalize())
}
