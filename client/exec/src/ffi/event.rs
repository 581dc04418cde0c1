//! Events, notifies, and waits for values.

use std::sync::Arc;

use npud_shim::{
    ACL, EventKind, Handle, Out, Result, comparison, deadline, ensure, event_flag, nonzero, output,
};

use crate::event::{self, EVENTS, Event};
use crate::signal::{self, NOTIFIES};
use crate::stream::Step;

fn find(event: Handle) -> Result<Arc<Event>> {
    EVENTS.get(nonzero(event, ACL)?)
}

exports!(
    fn aclrtCreateEvent(handle: Out<'_, Handle>) -> Result {
        output(handle, ACL, || event::create(EventKind::Classic, event_flag::DEFAULT))
    }

    fn aclrtCreateEventWithFlag(handle: Out<'_, Handle>, flags: u32) -> Result {
        output(handle, ACL, || event::create(EventKind::Classic, flags))
    }

    fn aclrtCreateEventExWithFlag(handle: Out<'_, Handle>, flags: u32) -> Result {
        output(handle, ACL, || event::create(EventKind::Ex, flags))
    }

    fn aclrtDestroyEvent(event: Handle) -> Result {
        EVENTS.remove(nonzero(event, ACL)?).map(drop)
    }

    fn aclrtRecordEvent(event: Handle, stream: Handle) -> Result {
        find(event)?.record(stream)
    }

    fn aclrtResetEvent(event: Handle, stream: Handle) -> Result {
        find(event)?.reset(stream)
    }

    fn aclrtStreamWaitEvent(stream: Handle, event: Handle) -> Result {
        find(event)?.hold_back(stream)
    }

    /// Status 1 means complete.
    fn aclrtQueryEventStatus(event: Handle, status: Out<'_, u32>) -> Result {
        output(status, ACL, || Ok(find(event)?.is_complete()?.into()))
    }

    fn aclrtSynchronizeEvent(event: Handle) -> Result {
        find(event)?.synchronize(None)
    }

    fn aclrtSynchronizeEventWithTimeout(event: Handle, millis: i32) -> Result {
        let deadline = nonzero(event, ACL).and_then(|_| deadline(millis))?;
        find(event)?.synchronize(deadline)
    }

    fn aclrtEventElapsedTime(millis: Out<'_, f32>, start: Handle, end: Handle) -> Result {
        output(millis, ACL, || {
            let start = nonzero(end, ACL).and_then(|_| find(start))?;
            find(end)?.millis_since(&start)
        })
    }

    fn aclrtEventGetTimestamp(event: Handle, micros: Out<'_, u64>) -> Result {
        output(micros, ACL, || Ok(find(event)?.time()?.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    fn aclrtCreateNotify(notify: Out<'_, Handle>, flags: u64) -> Result {
        output(notify, ACL, || signal::create_notify(flags))
    }

    fn aclrtDestroyNotify(notify: Handle) -> Result {
        NOTIFIES.remove(nonzero(notify, ACL)?).map(drop)
    }

    fn aclrtRecordNotify(notify: Handle, stream: Handle) -> Result {
        NOTIFIES.get(nonzero(notify, ACL)?)?.record(stream)
    }

    fn aclrtWaitAndResetNotify(notify: Handle, stream: Handle, seconds: u32) -> Result {
        NOTIFIES.get(nonzero(notify, ACL)?)?.wait_and_reset(stream, seconds)
    }

    fn aclrtValueWrite(address: usize, value: u64, flags: u32, stream: Handle) -> Result {
        nonzero(address, ACL)?;
        ensure!(flags == 0, RT_PARAM_INVALID, "the flags are reserved");
        signal::on_word(address, stream, |word| Step::WriteValue(word, value))
    }

    fn aclrtValueWait(address: usize, value: u64, kind: u32, stream: Handle) -> Result {
        let (address, satisfies) = (nonzero(address, ACL)?, comparison(kind)?);
        signal::on_word(address, stream, |word| Step::WaitValue(word, value, satisfies))
    }
);
