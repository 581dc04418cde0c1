//! Events. The device only stamps the time; waits are held here, where they can be ended.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::OpenChip;
use super::side::Resident;
use crate::error::{Code, Result};

const FAILURES_KEPT: usize = 1024;

pub type Stamp = Resident<npud_acl::Event>;

/// It is made in the root context, so that it does not keep a stream's alive.
pub(super) fn new_stamp(chip: &Arc<OpenChip>) -> Result<Arc<Stamp>> {
    Ok(Arc::new(Resident::new(
        chip.clone(),
        npud_acl::Event::new(&chip.root, npud_acl::EventKind::Timestamp)?,
    )))
}

pub struct Event {
    chip: Arc<OpenChip>,
    state: watch::Sender<State>,
}

/// Recordings are numbered from 1.
#[derive(Default)]
struct State {
    submitted: u64,
    unfinished: BTreeSet<u64>,
    failed: BTreeSet<u64>,
    /// Which recordings up to this one failed is no longer known, so they all count as failed.
    forgotten_through: u64,
    latest_completed: Option<(u64, Arc<Stamp>)>,
    destroyed: bool,
}

/// One recording of an event. It has failed if it is dropped before it completes.
pub struct Recording {
    event: Arc<Event>,
    number: u64,
    pub(super) stamp: Option<Arc<Stamp>>,
}

impl Event {
    pub fn new(chip: Arc<OpenChip>) -> Arc<Self> {
        Arc::new(Self { chip, state: watch::Sender::default() })
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        &self.chip
    }

    pub fn next_recording(self: &Arc<Self>) -> Recording {
        let mut number = 0;
        self.state.send_modify(|state| {
            state.submitted += 1;
            number = state.submitted;
            state.unfinished.insert(number);
        });
        Recording { event: self.clone(), number, stamp: None }
    }

    /// The latest recording, or the first if there has been none.
    pub fn latest_recording(&self) -> u64 {
        self.state.borrow().submitted.max(1)
    }

    /// Ends the waits for recordings that can now never be submitted.
    pub fn destroy(&self) {
        self.state.send_modify(|state| state.destroyed = true);
    }

    pub(super) async fn wait(self: Arc<Self>, recording: u64) -> Result<()> {
        let mut changes = self.state.subscribe();
        let settled = |state: &State| {
            if recording > state.submitted {
                state.destroyed
            } else {
                !state.unfinished.contains(&recording)
            }
        };
        match changes.wait_for(settled).await {
            Ok(state)
                if recording <= state.forgotten_through || state.failed.contains(&recording) =>
            {
                Err(Code::Aborted.because(
                    "EVENT_FAILED",
                    "the stream that was to record the event failed first",
                ))
            }
            Ok(state) if recording <= state.submitted => Ok(()),
            _ => Err(Code::Aborted
                .because("EVENT_DESTROYED", "the event was destroyed before it was recorded")),
        }
    }

    /// The device's time from `start` to this event.
    pub async fn since(&self, start: &Event) -> Result<Duration> {
        if self.chip.id != start.chip.id {
            let message = format!(
                "the events are on devices {} and {}, whose clocks differ",
                start.chip.id, self.chip.id
            );
            return Err(Code::InvalidArgument.because("WRONG_DEVICE", message));
        }
        let (start, end) = (start.stamp("start")?, self.stamp("end")?);
        let elapsed = self.chip.side.run(move || Ok(end.since(&start)?)).await?;
        elapsed.ok_or_else(|| {
            Code::FailedPrecondition.because("EVENTS_REVERSED", "`end` was recorded before `start`")
        })
    }

    fn stamp(&self, role: &str) -> Result<Arc<Stamp>> {
        let state = self.state.borrow();
        match &state.latest_completed {
            Some((number, stamp)) if *number == state.submitted => Ok(stamp.clone()),
            _ => Err(Code::FailedPrecondition.because(
                "EVENT_NOT_COMPLETE",
                format!("`{role}` has not been recorded, or its stream has not passed it"),
            )),
        }
    }
}

impl Recording {
    pub(super) fn chip(&self) -> &Arc<OpenChip> {
        &self.event.chip
    }

    pub(super) fn complete(&mut self) {
        let (number, stamp) = (self.number, self.stamp.take());
        self.event.state.send_modify(|state| {
            state.unfinished.remove(&number);
            if state.latest_completed.as_ref().is_none_or(|(latest, _)| *latest < number) {
                state.latest_completed = stamp.map(|stamp| (number, stamp));
            }
        });
    }

    pub(super) fn fail(&self) {
        self.event.state.send_if_modified(|state| {
            let was_unfinished = state.unfinished.remove(&self.number);
            if was_unfinished {
                state.failed.insert(self.number);
            }
            if state.failed.len() > FAILURES_KEPT {
                state.forgotten_through =
                    state.forgotten_through.max(state.failed.pop_first().unwrap_or(0));
            }
            was_unfinished
        });
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.fail();
    }
}
