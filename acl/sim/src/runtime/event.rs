//! Events, which mark a point in a stream.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use npud_shim::event_flag::{AWAITABLE, TIME_LINE};
use npud_shim::{EventKind, Handle, Result, ensure, failure};
use parking_lot::{Condvar, Mutex};

use crate::engine::Work;
use crate::runtime::context::Health;
use crate::runtime::signal::Signal;
use crate::sim::Sim;

/// How often a thread that waits for an event checks whether the event's context has failed.
const FAULT_CHECK: Duration = Duration::from_millis(2);
/// Timestamps count from the creation of the first event.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(crate) struct Event {
    pub chip: u32,
    kind: EventKind,
    flags: u32,
    creator: Arc<Health>,
    latest: Mutex<Option<Arc<Record>>>,
    /// A classic SYNC event has one flag for all its records, so a wait may precede its record.
    shared_flag: Option<Arc<AtomicBool>>,
}

/// One recording of an event.
pub(crate) struct Record {
    recorder: Arc<Health>,
    /// When the stream reached the record. A dropped record also ends, but without a time.
    end: OnceLock<Option<Instant>>,
    /// What other streams wait for.
    flag: Arc<AtomicBool>,
    ending: Mutex<()>,
    ended: Condvar,
}

impl Record {
    pub fn finish(&self, time: Option<Instant>) {
        let _ending = self.ending.lock();
        self.end.get_or_init(|| {
            self.flag.store(true, SeqCst);
            time
        });
        self.ended.notify_all();
    }

    fn wait_briefly(&self) {
        let mut ending = self.ending.lock();
        if self.end.get().is_none() {
            self.ended.wait_for(&mut ending, FAULT_CHECK);
        }
    }
}

impl Event {
    /// The flag for a wait or a reset, if there is one yet.
    fn flag(&self) -> Result<Option<Arc<AtomicBool>>> {
        let possible = self.flags & AWAITABLE != 0;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "the event lacks ACL_EVENT_SYNC");
        let of_latest = || Some(self.latest.lock().as_ref()?.flag.clone());
        Ok(self.shared_flag.clone().or_else(of_latest))
    }

    fn time(&self) -> Result<Instant> {
        let record = self.latest.lock().clone();
        let record =
            record.ok_or_else(|| failure!(RT_INTERNAL_ERROR, "an event was never recorded"))?;
        let timed = self.flags & TIME_LINE != 0;
        ensure!(timed, RT_EVENT_TIMESTAMP_INVALID, "an event lacks TIME_LINE");
        let time = record.end.get().copied().flatten();
        time.ok_or_else(|| failure!(RT_EVENT_TIMESTAMP_INVALID, "an event has not been reached"))
    }
}

impl Sim {
    pub fn create_event(&self, kind: EventKind, flags: u32) -> Result<Handle> {
        kind.check_flags(flags)?;
        LazyLock::force(&EPOCH);
        let context = self.working_context()?;
        let limit = self.machine.soc.events_per_chip();
        let take = |count| (count < limit).then_some(count + 1);
        let taken = context.chip.event_count.fetch_update(SeqCst, SeqCst, take);
        ensure!(taken.is_ok(), RT_NO_EVENT_RESOURCE, "all {limit} events of the device are in use");
        Ok(self.events.add(Arc::new(Event {
            chip: context.chip.id,
            kind,
            flags,
            shared_flag: kind.shares_flag(flags).then(Arc::default),
            creator: context.health.clone(),
            latest: Mutex::default(),
        })))
    }

    pub fn destroy_event(&self, handle: Handle) -> Result {
        let event = self.events.remove(handle)?;
        if let Some(chip) = self.devices.open_chip(event.chip) {
            chip.event_count.fetch_sub(1, SeqCst);
        }
        Ok(())
    }

    pub fn record_event(&self, handle: Handle, stream: Handle) -> Result {
        let event = self.events.get(handle)?;
        let stream = self.own_stream(stream)?;
        let same_chip = event.chip == stream.chip.id;
        ensure!(same_chip, RT_PARAM_INVALID, "the event is another device's");
        let record = Arc::new(Record {
            recorder: stream.queue.health.clone(),
            end: OnceLock::new(),
            flag: event.shared_flag.clone().unwrap_or_default(),
            ending: Mutex::default(),
            ended: Condvar::new(),
        });
        self.submit(&stream, Work::Record(record.clone()))?;
        *event.latest.lock() = Some(record);
        Ok(())
    }

    /// Whether the record has ended, unless its device or one of the two contexts has failed.
    fn has_ended(&self, event: &Event, record: Option<&Record>) -> Result<Option<bool>> {
        // Read this first, because a fault is published before the progress that it causes.
        let ended = record.map(|record| record.end.get().is_some());
        self.devices.check_working(event.chip)?;
        event.creator.check()?;
        record.map_or(Ok(()), |record| record.recorder.check())?;
        Ok(ended)
    }

    pub fn event_is_complete(&self, handle: Handle) -> Result<bool> {
        let event = self.events.get(handle)?;
        let ended = self.has_ended(&event, event.latest.lock().as_deref())?;
        Ok(ended.unwrap_or(event.kind == EventKind::Ex))
    }

    pub fn synchronize_event(&self, handle: Handle, deadline: Option<Instant>) -> Result {
        let event = self.events.get(handle)?;
        let record = event.latest.lock().clone();
        while let (Some(false), Some(record)) =
            (self.has_ended(&event, record.as_deref())?, &record)
        {
            let in_time = deadline.is_none_or(|deadline| Instant::now() < deadline);
            ensure!(in_time, RT_EVENT_SYNC_TIMEOUT, "the event was not reached within the timeout");
            record.wait_briefly();
        }
        Ok(())
    }

    /// Makes the stream wait for the event's latest record.
    pub fn wait_for_event(&self, stream: Handle, handle: Handle) -> Result {
        let event = self.events.get(handle)?;
        let (flag, stream) = (event.flag()?, self.own_stream(stream)?);
        let Some(flag) = flag else {
            ensure!(event.kind == EventKind::Ex, RT_PARAM_INVALID, "the event was never recorded");
            return Ok(());
        };
        self.submit_signal(&stream, Signal::wait(flag, false, None))
    }

    pub fn reset_event(&self, handle: Handle, stream: Handle) -> Result {
        let event = self.events.get(handle)?;
        let (flag, stream) = (event.flag()?, self.own_stream(stream)?);
        let possible = event.kind == EventKind::Classic;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "an event of the Ex call cannot be reset");
        self.submit_signal(&stream, Signal::Set(flag.unwrap_or_default(), false))
    }

    /// In microseconds.
    pub fn event_timestamp(&self, handle: Handle) -> Result<u64> {
        let time = self.events.get(handle)?.time()?.saturating_duration_since(*EPOCH);
        Ok(time.as_micros().try_into().unwrap_or(u64::MAX))
    }

    pub fn elapsed_millis(&self, start: Handle, end: Handle) -> Result<f32> {
        let (start, end) = (self.events.get(start)?, self.events.get(end)?);
        let same_chip = start.chip == end.chip;
        ensure!(same_chip, RT_PARAM_INVALID, "the events are on two devices");
        self.devices.check_working(start.chip)?;
        let (start, end) = (start.time()?, end.time()?);
        let forward = end.saturating_duration_since(start).as_secs_f32();
        let backward = start.saturating_duration_since(end).as_secs_f32();
        Ok((forward - backward) * 1000.0)
    }
}
