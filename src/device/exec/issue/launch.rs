//! The steps of a launch: its workspace, each of its runs, and their times.

use std::sync::Arc;

use npud_acl::Patches;
use npud_proto::v1::LaunchResponse;

use super::{Issuer, Step};
use crate::device::command::{Launch, Output};
use crate::device::exec::host_step::{HostStep, Resumed};
use crate::device::exec::queue::Needs;
use crate::device::memory::Buffer;
use crate::error::Result;
use crate::quota::Payer;

impl Issuer<'_> {
    pub(super) fn launch(&mut self, launch: &Launch, patches: &mut Patches<'_>) -> Result<Step> {
        let Launch { call, timed, .. } = launch;
        let fits = |workspace: &Arc<Buffer>| workspace.size >= call.workspace_bytes;
        if let Some(payer) = &launch.workspace_payer
            && !self.cursor.workspace.as_ref().is_some_and(fits)
        {
            let Some(workspace) = self.workspace.clone().filter(fits) else {
                return self
                    .host_step(|this| this.grow_workspace(call.workspace_bytes, payer.clone()));
            };
            self.cursor.workspace = Some(workspace);
        }
        let needs = if call.needs_device_copy { Needs::ArgumentMemory } else { Needs::Nothing };
        let (runs, repeat) = (self.cursor.parts, launch.repeat as usize);
        // There is a start and an end for each run so far, and a start for the next run. Asking for
        // the run's memory here keeps its allocation out of the measured time.
        if *timed && self.cursor.timestamps.len() < 2 * runs + usize::from(runs < repeat) {
            let is_start = self.cursor.timestamps.len().is_multiple_of(2);
            return self.record_time(needs, if is_start { 2 } else { 1 }, Step::Advanced);
        }
        if runs == repeat {
            return if self.is_idle() {
                self.durations().map(Step::Finished)
            } else {
                Ok(Step::Blocked)
            };
        }
        launch.buffers.iter().try_for_each(|buffer| buffer.check_usable())?;
        for &(pointer_at, index) in &launch.kept_pointers {
            let buffer = &launch.buffers[index];
            let Some(pin) = self.pin(buffer) else { return self.map(buffer) };
            patches.bases.push((pointer_at, buffer.memory(&pin)?.address()));
        }
        let done = if runs + 1 == repeat && !timed { Step::Issued } else { Step::Advanced };
        self.with_queue(needs, done, |queue, cursor| {
            let workspace = cursor.workspace.as_ref().map_or(0, |it| it.position());
            let queued = queue.launch(launch, workspace, patches)?;
            cursor.parts += usize::from(queued);
            Ok(queued)
        })
    }

    fn grow_workspace(&mut self, size: u64, payer: Arc<dyn Payer>) -> HostStep {
        // The old workspace is freed first, to make room.
        (*self.workspace, self.cursor.workspace) = (None, None);
        let chip = self.chip.on_behalf_of(&self.group.owner);
        HostStep::waiting(async move {
            let workspace = Buffer::allocate(chip, Some(payer), size, false).await;
            workspace.map(Resumed::WithWorkspace).map_err(|error| error.during("the workspace"))
        })
    }

    fn durations(&self) -> Result<Output> {
        let times = self.cursor.timestamps.iter().filter_map(|timestamp| timestamp.get().cloned());
        let times = times.collect::<Result<Vec<_>>>()?;
        let durations = times.chunks_exact(2).map(|run| run[1].saturating_sub(run[0]).try_into());
        Ok(Output::Timings(LaunchResponse { durations: durations.flatten().collect() }))
    }
}
