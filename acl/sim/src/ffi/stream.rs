//! Streams and events.

use super::{ACL, Out, call, nonzero, output};
use crate::handles::Handle;

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtCreateStream(stream: Out<'_, Handle>) -> i32 {
    call("aclrtCreateStream", |sim| output(stream, ACL, || sim.create_stream(0, 0)))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtCreateStreamWithConfig(
    stream: Out<'_, Handle>,
    priority: u32,
    flags: u32,
) -> i32 {
    call("aclrtCreateStreamWithConfig", |sim| {
        output(stream, ACL, || sim.create_stream(priority, flags))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtStreamGetId(stream: Handle, id: Out<'_, i32>) -> i32 {
    call("aclrtStreamGetId", |sim| output(id, ACL, || sim.stream_id(stream)))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDestroyStream(stream: Handle) -> i32 {
    call("aclrtDestroyStream", |sim| sim.destroy_stream(nonzero(stream, ACL)?, false))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDestroyStreamForce(stream: Handle) -> i32 {
    call("aclrtDestroyStreamForce", |sim| sim.destroy_stream(nonzero(stream, ACL)?, true))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtSynchronizeStream(stream: Handle) -> i32 {
    call("aclrtSynchronizeStream", |sim| sim.synchronize_stream(stream))
}

/// Status 0 means complete.
#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtStreamQuery(stream: Handle, status: Out<'_, u32>) -> i32 {
    call("aclrtStreamQuery", |sim| {
        output(status, ACL, || Ok((!sim.stream_is_idle(stream)?).into()))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtStreamAbort(stream: Handle) -> i32 {
    call("aclrtStreamAbort", |sim| sim.abort_stream(stream))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtSetStreamFailureMode(stream: Handle, mode: u64) -> i32 {
    call("aclrtSetStreamFailureMode", |sim| sim.set_failure_mode(stream, mode))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtCreateEventExWithFlag(event: Out<'_, Handle>, flags: u32) -> i32 {
    call("aclrtCreateEventExWithFlag", |sim| output(event, ACL, || sim.create_event(flags)))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtDestroyEvent(event: Handle) -> i32 {
    call("aclrtDestroyEvent", |sim| sim.destroy_event(nonzero(event, ACL)?))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtRecordEvent(event: Handle, stream: Handle) -> i32 {
    call("aclrtRecordEvent", |sim| sim.record_event(nonzero(event, ACL)?, stream))
}

/// Status 1 means complete.
#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtQueryEventStatus(event: Handle, status: Out<'_, u32>) -> i32 {
    call("aclrtQueryEventStatus", |sim| {
        output(status, ACL, || Ok(sim.event_is_complete(nonzero(event, ACL)?)?.into()))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtEventElapsedTime(
    millis: Out<'_, f32>,
    start: Handle,
    end: Handle,
) -> i32 {
    call("aclrtEventElapsedTime", |sim| {
        output(millis, ACL, || sim.elapsed_millis(nonzero(start, ACL)?, nonzero(end, ACL)?))
    })
}
