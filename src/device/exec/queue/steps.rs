//! Which of a replay's steps is behind a fault or a timeout.

use std::ops::RangeInclusive;

use super::DeviceQueue;

pub struct IssuedStep {
    /// CANN's id of the step's newest task, if CANN reports that.
    task: Option<u32>,
    step: usize,
    /// The number of jobs that ended in the segment before this step.
    jobs_before: usize,
}

/// Some steps of one replay.
pub struct Suspects {
    /// The replay's index among the unfinished jobs.
    pub job: usize,
    pub steps: RangeInclusive<usize>,
    /// Whether CANN has named the task. Otherwise another job may be the cause.
    pub is_certain: bool,
}

impl DeviceQueue {
    /// Notes that the newest task belongs to this step of the replay that is being issued.
    #[inline]
    pub fn note_step(&mut self, step: usize) {
        let Some(newest) = self.segments.back_mut() else { return };
        let (task, jobs_before) = (self.cann.stream.newest_task(), newest.jobs);
        // A step may end without a further task, and the id is then that of an earlier task.
        if newest.steps.last().is_none_or(|last| task.is_none() || last.task != task) {
            newest.steps.push(IssuedStep { task, step, jobs_before });
        }
    }

    /// Finds the step whose task has failed, or else the unfinished steps of the oldest replay. Only
    /// the oldest segment can have timed out.
    pub fn suspect_steps(&self, has_timed_out: bool) -> Option<Suspects> {
        let segments = self.segments.iter().take(if has_timed_out { 1 } else { usize::MAX });
        let (mut issued, mut jobs) = (Vec::new(), 0);
        for segment in segments {
            issued.extend(segment.steps.iter().map(|it| (jobs + it.jobs_before, it)));
            jobs += segment.jobs;
        }
        if let Some(failed) = self.cann.stream.failed_task()
            && let Some(&(job, found)) = issued.iter().find(|(_, it)| it.task == Some(failed))
        {
            return Some(Suspects { job, steps: found.step..=found.step, is_certain: true });
        }
        let &(job, first) = issued.first()?;
        let (_, last) = issued.iter().rfind(|(other, _)| *other == job)?;
        Some(Suspects { job, steps: first.step..=last.step, is_certain: false })
    }
}
