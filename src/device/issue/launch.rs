//! A launch's steps: its workspace, each of its runs, and their times.

use std::sync::Arc;

use npud_proto::v1::LaunchResponse;

use super::{Issuer, Step};
use crate::device::detour::{Detour, Resumed};
use crate::device::event::new_stamp;
use crate::device::queue::Equipment;
use crate::device::{Buffer, Launch, LaunchExtras, Output};
use crate::error::Result;
use crate::quota::Payer;

impl Issuer<'_> {
    pub(super) fn launch(&mut self, launch: &mut Launch) -> Result<Step> {
        let needs_copy = launch.call.needs_device_copy;
        let equipment = if needs_copy { Equipment::ArgumentMemory } else { Equipment::Bare };
        if let Some(step) = self.prepare(launch, equipment)? {
            return Ok(step);
        }
        launch.buffers.iter().try_for_each(|buffer| buffer.check_usable())?;
        let step = self.on_equipped_queue(equipment, |queue| {
            Ok(if queue.launch(launch)? { Step::Advanced } else { Step::Blocked })
        })?;
        if !matches!(step, Step::Advanced) {
            return Ok(step);
        }
        self.cursor.runs += 1;
        let is_timed = launch.extras.as_ref().is_some_and(|extras| extras.timed);
        Ok(if self.cursor.runs == launch.repeat && !is_timed {
            Step::Issued
        } else {
            Step::Advanced
        })
    }

    /// The step that must come before the next run, or after the last, if there is one.
    fn prepare(&mut self, launch: &mut Launch, equipment: Equipment) -> Result<Option<Step>> {
        let Some(extras) = &mut launch.extras else { return Ok(None) };
        if extras.workspace_address == 0
            && let Some(payer) = &extras.workspace_payer
        {
            let size = launch.call.workspace_bytes;
            let Some(workspace) = self.workspace.clone().filter(|workspace| workspace.size >= size)
            else {
                return self
                    .when_idle(|this| Ok(this.grow_workspace(size, payer.clone())))
                    .map(Some);
            };
            extras.workspace_address = workspace.address();
            launch.buffers.push(workspace);
        }
        if !extras.timed {
            return Ok(None);
        }
        let (runs, chip) = (self.cursor.runs, self.chip);
        // The end of each run so far, and the start of the next if there is one.
        if extras.stamps.len() < 2 * runs as usize + usize::from(runs < launch.repeat) {
            // Whatever the run needs is fetched first, so that it is not timed too.
            let stamp = self.on_equipped_queue(equipment, |queue| {
                extras.stamps.push(new_stamp(chip)?);
                extras
                    .stamps
                    .last()
                    .map_or(Ok(()), |stamp| queue.record(stamp))
                    .map(|()| Step::Advanced)
            });
            return stamp.map(Some);
        }
        if runs < launch.repeat {
            return Ok(None);
        }
        self.when_idle(|this| Ok(this.read_times(extras))).map(Some)
    }

    fn grow_workspace(&mut self, size: u64, payer: Arc<dyn Payer>) -> Step {
        // The old one goes first, to make room.
        *self.workspace = None;
        let chip = self.chip.clone();
        Step::Detour(Detour::waiting(async move {
            let allocation = Buffer::allocate_for(&*payer, chip, size, false);
            allocation.await.map(Resumed::ContinueIn).map_err(|error| error.during("the workspace"))
        }))
    }

    fn read_times(&self, extras: &mut LaunchExtras) -> Step {
        let stamps = std::mem::take(&mut extras.stamps);
        let durations = self.chip.side.run(move || {
            let elapsed = stamps.chunks_exact(2).map(|run| run[1].since(&run[0]));
            elapsed
                .map(|elapsed| Ok(elapsed?.unwrap_or_default().try_into().unwrap_or_default()))
                .collect()
        });
        Step::Detour(Detour::waiting(async {
            Ok(Resumed::Finish(Output::Timings(LaunchResponse { durations: durations.await? })))
        }))
    }
}
