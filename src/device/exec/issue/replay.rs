//! Issues a replay's steps, each as its own command would be.

use npud_acl::Patches;

use super::{Issuer, Step};
use crate::device::command::{Launch, Patch, RecordedStep, Replay, ReplayValue, Source};
use crate::error::{Error, Result};

/// One call issues at most this many launches. The lane then reads the clock.
const LAUNCHES_AT_ONCE: usize = 32;

fn is_one_task(launch: &Launch) -> bool {
    launch.repeat == 1 && !launch.timed && !launch.call.needs_device_copy
}

impl Issuer<'_> {
    pub(super) fn replay(&mut self, replay: &Replay) -> Result<Step> {
        let outcome = self.issue_steps(replay);
        self.queue.iter_mut().for_each(|queue| queue.close_steps());
        outcome
    }

    fn issue_steps(&mut self, replay: &Replay) -> Result<Step> {
        let mut patches = Patches::default();
        for count in 0..LAUNCHES_AT_ONCE {
            let index = self.cursor.step;
            let (outcome, is_one_task) = match replay.steps.list.get(index) {
                Some(RecordedStep::Launch(launch, list)) if count == 0 || is_one_task(launch) => {
                    (self.patched_launch(replay, launch, list, &mut patches), is_one_task(launch))
                }
                // A copy may need a turn, so the lane must see it first.
                _ if count > 0 => break,
                _ => match replay.command_at(index) {
                    Some(command) => (self.issue(command), false),
                    None => return Ok(self.all_issued()),
                },
            };
            self.keep_pinned(&outcome);
            if let (Some(queue), Ok(Step::Advanced | Step::Issued)) = (&mut self.queue, &outcome) {
                queue.note_step(index, is_one_task);
            }
            match outcome {
                Ok(Step::Issued | Step::Finished(_)) => self.cursor.next_step(),
                Ok(Step::Advanced) => {}
                Ok(Step::Blocked) if count > 0 => break,
                other => return other,
            }
            if !is_one_task {
                break;
            }
        }
        Ok(Step::Advanced)
    }

    fn patched_launch<'a>(
        &mut self,
        replay: &'a Replay,
        launch: &Launch,
        list: &[Patch],
        patches: &mut Patches<'a>,
    ) -> Result<Step> {
        patches.bases.clear();
        patches.values.clear();
        for Patch { at, source } in list {
            let (buffer, offset) = match *source {
                Source::Buffer { index, offset } => (&replay.buffers[index].0, offset),
                Source::Parameter(index) => match &replay.values[index] {
                    ReplayValue::Address(place) => (&place.buffer, place.offset),
                    ReplayValue::Bytes(bytes) => {
                        patches.values.push((*at, bytes));
                        continue;
                    }
                    ReplayValue::ForLateSteps => return Err(Error::internal("no address")),
                },
            };
            buffer.check_usable()?;
            let Some(pin) = self.pin(buffer) else { return self.map(buffer) };
            patches.bases.push((*at, buffer.memory(&pin)?.address() + offset));
        }
        self.launch(launch, patches)
    }
}
