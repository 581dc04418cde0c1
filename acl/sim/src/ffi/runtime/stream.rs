//! Streams.

use std::ffi::c_char;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use npud_shim::{Handle, ensure};

use crate::ffi::{ACL, Out, RT, c_bytes, nonzero, output, required};
use crate::runtime::stream::{DEFAULT_STREAM_OFFSET, LEAST_PRIORITY, deadline};

/// `aclrtStreamStateCallback`
type StateCallback = extern "C" fn(stream: Handle, state: u32, argument: usize);

exports!(
    fn aclrtCreateStream(sim: &Sim, stream: Out<'_, Handle>) -> Result {
        output(stream, ACL, || sim.create_stream(0, 0))
    }

    fn aclrtCreateStreamWithConfig(
        sim: &Sim,
        stream: Out<'_, Handle>,
        priority: u32,
        flags: u32,
    ) -> Result {
        output(stream, ACL, || sim.create_stream(priority, flags))
    }

    fn aclrtStreamGetId(sim: &Sim, stream: Handle, id: Out<'_, i32>) -> Result {
        output(id, ACL, || sim.stream_id(stream))
    }

    fn aclrtDestroyStream(sim: &Sim, stream: Handle) -> Result {
        sim.destroy_stream(nonzero(stream, ACL)?, false)
    }

    fn aclrtDestroyStreamForce(sim: &Sim, stream: Handle) -> Result {
        sim.destroy_stream(nonzero(stream, ACL)?, true)
    }

    fn aclrtSynchronizeStream(sim: &Sim, stream: Handle) -> Result {
        sim.synchronize_stream(stream, None)
    }

    fn aclrtSynchronizeStreamWithTimeout(sim: &Sim, stream: Handle, millis: i32) -> Result {
        sim.synchronize_stream(stream, deadline(millis)?)
    }

    /// Status 0 means complete.
    fn aclrtStreamQuery(sim: &Sim, stream: Handle, status: Out<'_, u32>) -> Result {
        output(status, ACL, || Ok((!sim.stream_is_idle(stream)?).into()))
    }

    fn aclrtStreamAbort(sim: &Sim, stream: Handle) -> Result {
        sim.abort_stream(stream)
    }

    fn aclrtSetStreamFailureMode(sim: &Sim, stream: Handle, mode: u64) -> Result {
        sim.set_failure_mode(stream, mode)
    }

    fn aclrtCtxGetCurrentDefaultStream(sim: &Sim, stream: Out<'_, Handle>) -> Result {
        output(stream, ACL, || Ok(sim.current_context()?.handle + DEFAULT_STREAM_OFFSET))
    }

    fn aclrtStreamGetFlags(sim: &Sim, stream: Handle, flags: Out<'_, u32>) -> Result {
        output(flags, ACL, || Ok(sim.any_stream(stream)?.0.config.flags & 0x3F))
    }

    fn aclrtStreamGetPriority(sim: &Sim, stream: Handle, priority: Out<'_, u32>) -> Result {
        output(priority, ACL, || Ok(sim.any_stream(stream)?.0.config.priority.min(LEAST_PRIORITY)))
    }

    /// Either output may be null.
    fn aclrtDeviceGetStreamPriorityRange(
        _: &Sim,
        least: Out<'_, u32>,
        greatest: Out<'_, u32>,
    ) -> Result {
        least.map(|least| least.write(LEAST_PRIORITY));
        greatest.map(|greatest| greatest.write(0));
        Ok(())
    }

    fn aclrtSetStreamOverflowSwitch(sim: &Sim, stream: Handle, is_on: u32) -> Result {
        ensure!(is_on <= 1, INVALID_PARAM, "the switch cannot be {is_on}");
        sim.own_stream(stream)?.checks_overflow.store(is_on == 1, SeqCst);
        Ok(())
    }

    fn aclrtGetStreamOverflowSwitch(sim: &Sim, stream: Handle, is_on: Out<'_, u32>) -> Result {
        output(is_on, ACL, || Ok(sim.own_stream(stream)?.checks_overflow.load(SeqCst).into()))
    }

    /// A null callback removes the one that has this name.
    fn aclrtRegStreamStateCallback(
        sim: &Sim,
        name: *const c_char,
        callback: Option<StateCallback>,
        argument: usize,
    ) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = required(unsafe { c_bytes(name) }, RT)?.to_vec();
        let mut observers = sim.stream_observers.lock();
        let Some(callback) = callback else {
            observers.remove(&name);
            return Ok(());
        };
        let state = |is_new| if is_new { 1 } else { 2 };
        observers.insert(
            name,
            Arc::new(move |stream, is_new| callback(stream, state(is_new), argument)),
        );
        Ok(())
    }
);
