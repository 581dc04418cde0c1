//! The steps of a launch: its workspace, each of its runs, and their times.

use std::sync::Arc;

use npud_proto::v1::LaunchResponse;

use super::{Issuer, Step};
use crate::device::command::{Launch, Output};
use crate::device::exec::host_step::{HostStep, Resumed};
use crate::device::exec::queue::Needs;
use crate::device::memory::Buffer;
use crate::error::Result;
use crate::quota::Payer;

impl Issuer<'_> {
    pub(super) fn launch(&mut self, launch: &Launch) -> Result<Step> {
        let Launch { call, timed, .. } = launch;
        if let (Some(payer), None) = (&launch.workspace_payer, &self.cursor.workspace) {
            self.cursor.workspace =
                self.workspace.clone().filter(|it| it.size >= call.workspace_bytes);
            if self.cursor.workspace.is_none() {
                return self
                    .host_step(|this| this.grow_workspace(call.workspace_bytes, payer.clone()));
            }
        }
        let needs = if call.needs_device_copy { Needs::ArgumentMemory } else { Needs::Nothing };
        let (runs, repeat) = (self.cursor.parts, launch.repeat as usize);
        // There is a start and an end for each run so far, and a start for the next run. Asking for
        // the run's memory here keeps its allocation out of the measured time.
        if *timed && self.cursor.timestamps.len() < 2 * runs + usize::from(runs < repeat) {
            return self.record_time(needs, Step::Advanced);
        }
        if runs == repeat {
            return self.host_step(Self::read_times);
        }
        launch.buffers.iter().try_for_each(|buffer| buffer.check_usable())?;
        let done = if runs + 1 == repeat && !timed { Step::Issued } else { Step::Advanced };
        self.on_queue(needs, done, |queue, cursor| {
            let queued =
                queue.launch(launch, cursor.workspace.as_ref().map_or(0, |it| it.address()))?;
            cursor.parts += usize::from(queued);
            Ok(queued)
        })
    }

    fn grow_workspace(&mut self, size: u64, payer: Arc<dyn Payer>) -> HostStep {
        // The old workspace is freed first, to make room.
        *self.workspace = None;
        let chip = self.chip.clone();
        HostStep::waiting(async move {
            let workspace = Buffer::allocate_for(&*payer, chip, size, false).await;
            workspace.map(Resumed::WithWorkspace).map_err(|error| error.during("the workspace"))
        })
    }

    fn read_times(&mut self) -> HostStep {
        let timestamps = std::mem::take(&mut self.cursor.timestamps);
        HostStep::waiting(self.chip.side.run(move || {
            let elapsed = timestamps.chunks_exact(2).map(|run| run[1].since(&run[0]));
            let durations =
                elapsed.map(|it| Ok(it?.unwrap_or_default().try_into().unwrap_or_default()));
            Ok(Resumed::Finish(Output::Timings(LaunchResponse {
                durations: durations.collect::<Result<_>>()?,
            })))
        }))
    }
}
