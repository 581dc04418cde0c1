//! Events, which mark a point in a stream.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use crate::engine::Work;
use crate::error::{Result, ensure, failure};
use crate::runtime::context::Health;
use crate::runtime::handles::Handle;
use crate::sim::Sim;

const TIME_LINE: u32 = 0x8;
const ORDINARY_FLAGS: u32 = 0xF;
const IPC: u32 = 0x40;

pub(crate) struct Event {
    pub chip: u32,
    is_timed: bool,
    creator: Arc<Health>,
    latest: Mutex<Option<Arc<Record>>>,
}

/// One recording of an event.
pub(crate) struct Record {
    recorder: Arc<Health>,
    /// When the stream reached the record. A dropped record also ends, but without a time.
    end: OnceLock<Option<Instant>>,
}

impl Record {
    pub fn finish(&self, time: Option<Instant>) {
        self.end.get_or_init(|| time);
    }
}

impl Event {
    fn time(&self) -> Result<Instant> {
        let record = self.latest.lock().clone();
        let record =
            record.ok_or_else(|| failure!(RT_INTERNAL_ERROR, "an event was never recorded"))?;
        let timed = self.is_timed;
        ensure!(timed, RT_EVENT_TIMESTAMP_INVALID, "an event lacks TIME_LINE");
        let time = record.end.get().copied().flatten();
        time.ok_or_else(|| failure!(RT_EVENT_TIMESTAMP_INVALID, "an event has not been reached"))
    }
}

impl Sim {
    pub fn create_event(&self, flags: u32) -> Result<Handle> {
        let known = flags == IPC || (1..=ORDINARY_FLAGS).contains(&flags);
        ensure!(known, RT_PARAM_INVALID, "{flags:#x} are not event flags");
        let context = self.working_context()?;
        let limit = self.machine.soc.events_per_chip();
        let take = |count| (count < limit).then_some(count + 1);
        let taken = context.chip.event_count.fetch_update(SeqCst, SeqCst, take);
        ensure!(taken.is_ok(), RT_NO_EVENT_RESOURCE, "all {limit} events of the device are in use");
        Ok(self.events.add(Arc::new(Event {
            chip: context.chip.id,
            is_timed: flags & TIME_LINE != 0,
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
        let record =
            Arc::new(Record { recorder: stream.queue.health.clone(), end: OnceLock::new() });
        self.submit(&stream, Work::Record(record.clone()))?;
        *event.latest.lock() = Some(record);
        Ok(())
    }

    pub fn event_is_complete(&self, handle: Handle) -> Result<bool> {
        let event = self.events.get(handle)?;
        let latest = event.latest.lock();
        // Read this first, because a fault is published before the progress that it causes.
        let complete = latest.as_ref().is_none_or(|r| r.end.get().is_some());
        self.devices.check_working(event.chip)?;
        event.creator.check()?;
        latest.as_ref().map_or(Ok(()), |r| r.recorder.check())?;
        Ok(complete)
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
