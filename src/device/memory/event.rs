//! Events. The device only records the time. The daemon holds the waits, so that it can end them.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;

use crate::device::chip::OpenChip;
use crate::error::{Because, Reason, Result};

const FAILURES_KEPT: usize = 1024;

/// A time on a chip's clock. The device queue sets it when the device has recorded it.
pub type Timestamp = OnceLock<Result<Duration>>;

/// An event holds none of CANN's events, of which a chip may have only 1,023.
pub struct Event {
    pub chip: Arc<OpenChip>,
    state: watch::Sender<State>,
}

/// Recordings are numbered from 1.
#[derive(Default)]
struct State {
    submitted: u64,
    unfinished: BTreeSet<u64>,
    failed: BTreeSet<u64>,
    /// The outcomes of the recordings up to this one are no longer known, so all count as failed.
    forgotten_through: u64,
    latest_completed: Option<(u64, Arc<Timestamp>)>,
    destroyed: bool,
}

/// One recording of an event. If it is dropped before it completes, it has failed.
pub struct Recording {
    event: Arc<Event>,
    number: u64,
}

impl Event {
    pub fn new(chip: Arc<OpenChip>) -> Self {
        Self { chip, state: watch::Sender::default() }
    }

    pub fn next_recording(self: &Arc<Self>) -> Recording {
        let mut number = 0;
        self.state.send_modify(|state| {
            state.submitted += 1;
            number = state.submitted;
            state.unfinished.insert(number);
        });
        Recording { event: self.clone(), number }
    }

    /// Returns the number of the latest recording, or 1 if there has been none.
    pub fn latest_recording(&self) -> u64 {
        self.state.borrow().submitted.max(1)
    }

    /// Ends the waits for recordings that can now never be submitted.
    pub fn destroy(&self) {
        self.state.send_modify(|state| state.destroyed = true);
    }

    pub async fn wait(self: Arc<Self>, recording: u64) -> Result<()> {
        let mut changes = self.state.subscribe();
        let has_ended = |state: &State| match recording > state.submitted {
            true => state.destroyed,
            false => !state.unfinished.contains(&recording),
        };
        match changes.wait_for(has_ended).await {
            Ok(state)
                if recording <= state.forgotten_through || state.failed.contains(&recording) =>
            {
                Err(Reason::EventFailed
                    .because("the stream that was to record the event failed first"))
            }
            Ok(state) if recording <= state.submitted => Ok(()),
            _ => {
                Err(Reason::EventDestroyed
                    .because("the event was destroyed before it was recorded"))
            }
        }
    }

    /// Returns the device's time from `start` to this event.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        let (one, other) = (start.chip.id, self.chip.id);
        if one != other {
            let message =
                format!("the events are on devices {one} and {other}, whose clocks differ");
            return Err(Reason::WrongDevice.because(message));
        }
        let (start, end) = (start.timestamp("start")?, self.timestamp("end")?);
        end.checked_sub(start)
            .ok_or_else(|| Reason::EventsReversed.because("`end` was recorded before `start`"))
    }

    pub fn timestamp(&self, role: &str) -> Result<Duration> {
        let state = self.state.borrow();
        let latest =
            state.latest_completed.clone().filter(|(number, _)| *number == state.submitted);
        latest.and_then(|(_, timestamp)| timestamp.get().cloned()).ok_or_else(|| {
            let message =
                format!("`{role}` has not been recorded, or its stream has not passed it");
            Reason::EventNotComplete.because(message)
        })?
    }
}

impl Recording {
    pub fn complete(self, timestamp: Arc<Timestamp>) {
        self.event.state.send_modify(|state| {
            state.unfinished.remove(&self.number);
            if state.latest_completed.as_ref().is_none_or(|(latest, _)| *latest < self.number) {
                state.latest_completed = Some((self.number, timestamp));
            }
        });
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.event.state.send_if_modified(|state| {
            let was_unfinished = state.unfinished.remove(&self.number);
            if was_unfinished {
                state.failed.insert(self.number);
            }
            if state.failed.len() > FAILURES_KEPT {
                let oldest = state.failed.pop_first().unwrap_or(0);
                state.forgotten_through = state.forgotten_through.max(oldest);
            }
            was_unfinished
        });
    }
}
