//! Events. Each record takes an event of the daemon, so a wait names one record however late it is sent.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use npud_shim::event_flag::{AWAITABLE, TIME_LINE};
use npud_shim::{EventKind, Handle, Handles, Result, code, ensure, failure};
use parking_lot::Mutex;

use crate::chip::Chip;
use crate::codes::OrCode;
use crate::context;
use crate::session::{call, wait, wait_until};
use crate::stream::{self, Flag, Health, Marker, RaiseOnDrop, Step};

pub static EVENTS: LazyLock<Handles<Event>> = LazyLock::new(|| Handles::new("event"));

pub struct Event {
    chip: &'static Chip,
    kind: EventKind,
    flags: u32,
    creator: Arc<Health>,
    latest: Mutex<Option<Arc<Record>>>,
    shared_flag: Option<Flag>,
}

/// One recording of an event.
pub struct Record {
    chip: &'static Chip,
    recorder: Arc<Health>,
    remote: npud_client::Event,
    /// Ends when the record has been sent to the daemon, or has been dropped.
    sent: Shared<Marker>,
    reached: Shared<Marker>,
}

/// The daemon's events that no record uses any more, each with its last record's end.
#[derive(Default)]
pub struct SpareEvents(VecDeque<(npud_client::Event, Shared<Marker>)>);

impl SpareEvents {
    /// The daemon numbers an event's records as they arrive, so the last one must have arrived.
    fn take(&mut self) -> Option<npud_client::Event> {
        while let Some((event, reached)) = self.0.pop_front() {
            match reached.clone().now_or_never() {
                Some(Ok(_)) => return Some(event),
                Some(Err(_)) => {}
                None => {
                    // Its stream may be blocked, which must not hide the events behind it.
                    self.0.push_back((event, reached));
                    break;
                }
            }
        }
        None
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.chip.spare_events.lock().0.push_back((self.remote.clone(), self.reached.clone()));
    }
}

impl Record {
    pub fn is_sent(&self) -> bool {
        self.sent.clone().now_or_never().is_some()
    }

    /// Returns the daemon's event, unless the record has been reached already.
    pub async fn to_wait_for(&self) -> Result<Option<&npud_client::Event>> {
        let _ = self.sent.clone().await;
        match self.reached.clone().now_or_never() {
            None => Ok(Some(&self.remote)),
            Some(Ok(_)) => Ok(None),
            Some(Err(cause)) => Err(failure!(
                RT_INTERNAL_ERROR,
                "the stream that was to record the event failed first: {}",
                cause.message
            )),
        }
    }

    /// As in CANN, a record that an abort has dropped counts as complete.
    fn judge(&self, outcome: Result<bool>) -> Result {
        outcome.map(drop).or_else(|fault| match fault.code {
            code::RT_STREAM_ABORT => Ok(()),
            _ => Err(fault).inspect_err(|fault| self.recorder.note(fault)),
        })
    }
}

pub fn create(kind: EventKind, flags: u32) -> Result<Handle> {
    kind.check_flags(flags)?;
    let context = context::current()?;
    let (chip, creator) = (context.chip, context.health.clone());
    let (latest, shared_flag) = (Mutex::default(), kind.shares_flag(flags).then(Flag::default));
    Ok(EVENTS.add(Arc::new(Event { chip, kind, flags, creator, latest, shared_flag })))
}

pub fn close_chip(chip: &Chip) {
    EVENTS.remove_where(|event| event.chip.id == chip.id);
}

impl Event {
    pub fn record(&self, stream: Handle) -> Result {
        let (stream, chip) = (stream::own(stream)?, self.chip);
        ensure!(chip.id == stream.chip.id, RT_PARAM_INVALID, "the event is another device's");
        let spare = chip.spare_events.lock().take();
        let create =
            async { chip.device.create_event().await.or_exhausted(code::RT_NO_EVENT_RESOURCE) };
        let remote = spare.map_or_else(|| call(create), Ok)?;
        if let Some(flag) = &self.shared_flag {
            stream.submit(Step::Raise(RaiseOnDrop(flag.clone())))?;
        }
        let marker = wait(stream.queue.mark(Some(remote.clone())))?;
        let marker: BoxFuture<'static, Result<Shared<Marker>>> =
            Box::pin(async move { Ok(marker.await?.shared()) });
        let marker = marker.shared();
        let sent = marker.clone().map(|marker| marker.map(|_| false)).boxed().shared();
        let reached = async { marker.await?.await }.boxed().shared();
        let recorder = stream.queue.health.clone();
        *self.latest.lock() = Some(Arc::new(Record { chip, recorder, remote, sent, reached }));
        Ok(())
    }

    /// The latest record, unless its context or the event's has failed.
    fn checked_record(&self) -> Result<Option<Arc<Record>>> {
        let record = self.latest.lock().clone();
        self.creator.check()?;
        record.map(|record| record.recorder.check().map(|()| record)).transpose()
    }

    pub fn is_complete(&self) -> Result<bool> {
        let Some(record) = self.checked_record()? else { return Ok(self.kind == EventKind::Ex) };
        record
            .reached
            .clone()
            .now_or_never()
            .map_or(Ok(false), |end| record.judge(end).map(|()| true))
    }

    pub fn synchronize(&self, deadline: Option<Instant>) -> Result {
        let Some(record) = self.checked_record()? else { return Ok(()) };
        let ended = wait_until(deadline, async { record.judge(record.reached.clone().await) })?;
        ended.ok_or_else(|| failure!(RT_EVENT_SYNC_TIMEOUT, "the event was not reached in time"))
    }

    fn check_awaitable(&self) -> Result {
        ensure!(
            self.flags & AWAITABLE != 0,
            RT_FEATURE_NOT_SUPPORT,
            "the event lacks ACL_EVENT_SYNC"
        );
        Ok(())
    }

    /// Makes the stream wait for the latest record.
    pub fn hold_back(&self, stream: Handle) -> Result {
        self.check_awaitable()?;
        let (stream, record) = (stream::own(stream)?, self.latest.lock().clone());
        match (self.shared_flag.clone(), record) {
            (Some(flag), _) => stream.submit(Step::WaitFlag { flag, resets: false, timeout: None }),
            (None, Some(record)) => stream.submit(Step::WaitEvent(record)),
            (None, None) if self.kind == EventKind::Ex => Ok(()),
            (None, None) => Err(failure!(RT_PARAM_INVALID, "the event was never recorded")),
        }
    }

    /// Without a shared flag, each record is new anyway, and there is nothing to reset.
    pub fn reset(&self, stream: Handle) -> Result {
        self.check_awaitable()?;
        let (stream, is_classic) = (stream::own(stream)?, self.kind == EventKind::Classic);
        ensure!(is_classic, RT_FEATURE_NOT_SUPPORT, "an event of the Ex call cannot be reset");
        match &self.shared_flag {
            Some(flag) => stream.submit(Step::SetFlag(flag.clone(), false)),
            None => stream.queue.health.check(),
        }
    }

    pub fn time(&self) -> Result<Duration> {
        let record = self.latest.lock().clone();
        let record = record.ok_or_else(|| failure!(RT_INTERNAL_ERROR, "an event has no record"))?;
        ensure!(
            self.flags & TIME_LINE != 0,
            RT_EVENT_TIMESTAMP_INVALID,
            "an event has no TIME_LINE"
        );
        let is_reached = matches!(record.reached.clone().now_or_never(), Some(Ok(_)));
        ensure!(is_reached, RT_EVENT_TIMESTAMP_INVALID, "an event has not been reached");
        call(async { record.remote.time().await.or_code() })
    }

    pub fn millis_since(&self, start: &Self) -> Result<f32> {
        ensure!(start.chip.id == self.chip.id, RT_PARAM_INVALID, "the events are on two devices");
        let (start, end) = (start.time()?, self.time()?);
        Ok(1000.0
            * (end.saturating_sub(start).as_secs_f32() - start.saturating_sub(end).as_secs_f32()))
    }
}
