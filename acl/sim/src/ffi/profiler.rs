//! The profiler, and its markers.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use npud_shim::{Handle, ensure};

use super::{ACL, c_bytes, c_slice, call_for_handle, nonzero, required};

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

exports!(
    fn aclrtProfTrace(sim: &Sim, data: usize, len: i32, stream: Handle) -> Result {
        nonzero(data, ACL)?;
        sim.trace(len, stream)
    }

    fn aclprofInit(sim: &Sim, path: *const c_char, len: usize) -> Result {
        // SAFETY: `path` is null or a C string.
        let path = unsafe { c_bytes(path) };
        let path = required(path, ACL)?;
        ensure!(path.len() == len, INVALID_PARAM, "the path is not {len} bytes long");
        sim.profiler.init(Path::new(OsStr::from_bytes(path)))
    }

    fn aclprofStart(sim: &Sim, config: Handle) -> Result {
        sim.profiler.start(config)
    }

    fn aclprofStop(sim: &Sim, config: Handle) -> Result {
        sim.profiler.stop(config)
    }

    fn aclprofDestroyConfig(sim: &Sim, config: Handle) -> Result {
        sim.profiler.destroy_config(config)
    }

    fn aclprofFinalize(sim: &Sim) -> Result {
        sim.profiler.finalize()
    }
);
