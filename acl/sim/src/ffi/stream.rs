//! Streams and events.

use super::{ACL, Out, nonzero, output};
use crate::runtime::handles::Handle;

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
        sim.synchronize_stream(stream)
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

    fn aclrtCreateEventExWithFlag(sim: &Sim, event: Out<'_, Handle>, flags: u32) -> Result {
        output(event, ACL, || sim.create_event(flags))
    }

    fn aclrtDestroyEvent(sim: &Sim, event: Handle) -> Result {
        sim.destroy_event(nonzero(event, ACL)?)
    }

    fn aclrtRecordEvent(sim: &Sim, event: Handle, stream: Handle) -> Result {
        sim.record_event(nonzero(event, ACL)?, stream)
    }

    /// Status 1 means complete.
    fn aclrtQueryEventStatus(sim: &Sim, event: Handle, status: Out<'_, u32>) -> Result {
        output(status, ACL, || Ok(sim.event_is_complete(nonzero(event, ACL)?)?.into()))
    }

    fn aclrtEventElapsedTime(
        sim: &Sim,
        millis: Out<'_, f32>,
        start: Handle,
        end: Handle,
    ) -> Result {
        output(millis, ACL, || sim.elapsed_millis(nonzero(start, ACL)?, nonzero(end, ACL)?))
    }
);
