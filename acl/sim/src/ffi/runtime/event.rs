//! Events.

use npud_shim::{EventKind, Handle, event_flag};

use crate::ffi::{ACL, Out, nonzero, output};
use crate::runtime::stream::deadline;

exports!(
    fn aclrtCreateEvent(sim: &Sim, event: Out<'_, Handle>) -> Result {
        output(event, ACL, || sim.create_event(EventKind::Classic, event_flag::DEFAULT))
    }

    fn aclrtCreateEventWithFlag(sim: &Sim, event: Out<'_, Handle>, flags: u32) -> Result {
        output(event, ACL, || sim.create_event(EventKind::Classic, flags))
    }

    fn aclrtCreateEventExWithFlag(sim: &Sim, event: Out<'_, Handle>, flags: u32) -> Result {
        output(event, ACL, || sim.create_event(EventKind::Ex, flags))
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

    fn aclrtEventGetTimestamp(sim: &Sim, event: Handle, micros: Out<'_, u64>) -> Result {
        output(micros, ACL, || sim.event_timestamp(nonzero(event, ACL)?))
    }

    fn aclrtSynchronizeEvent(sim: &Sim, event: Handle) -> Result {
        sim.synchronize_event(nonzero(event, ACL)?, None)
    }

    fn aclrtSynchronizeEventWithTimeout(sim: &Sim, event: Handle, millis: i32) -> Result {
        sim.synchronize_event(nonzero(event, ACL)?, deadline(millis)?)
    }

    fn aclrtStreamWaitEvent(sim: &Sim, stream: Handle, event: Handle) -> Result {
        sim.wait_for_event(stream, nonzero(event, ACL)?)
    }

    fn aclrtResetEvent(sim: &Sim, event: Handle, stream: Handle) -> Result {
        sim.reset_event(nonzero(event, ACL)?, stream)
    }
);
