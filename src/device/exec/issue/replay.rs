//! Issues a replay's steps, each as its own command would be.

use npud_acl::Patches;

use super::{Issuer, Step};
use crate::device::command::{Launch, Patch, RecordedStep, Replay, ReplayValue, Source};
use crate::error::{Error, Result};

/// One call issues at most this many launches. The lane then reads the clock.
const LAUNCHES_AT_ONCE: usize = 32;

impl Issuer<'_> {
    pub(super) fn replay(&mut self, replay: &Replay) -> Result<Step> {
        let (steps, mut patches) = (&replay.steps.list, Patches::default());
        for count in 0..LAUNCHES_AT_ONCE {
            let index = self.cursor.step;
            let outcome = match (steps.get(index), replay.command_at(index)) {
                (Some(RecordedStep::Launch(launch, list)), _) => {
                    self.patched_launch(replay, launch, list, &mut patches)
                }
                // A copy may need a turn, so the lane must see it first.
                _ if count > 0 => break,
                (_, Some(command)) => self.issue(command),
                _ => return Ok(self.all_issued()),
            };
            self.keep_pinned(&outcome);
            if let (Some(queue), Ok(Step::Advanced | Step::Issued)) = (&mut self.queue, &outcome) {
                queue.note_step(index);
            }
            match outcome? {
                Step::Issued | Step::Finished(_) => self.cursor.next_step(),
                Step::Advanced => {}
                Step::Blocked if count > 0 => break,
                other => return Ok(other),
            }
            if !replay.is_launch_at(index) {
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
