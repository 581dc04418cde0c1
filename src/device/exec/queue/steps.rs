//! Which of a replay's steps is behind a fault or a timeout.

use std::ops::RangeInclusive;

use super::DeviceQueue;

/// Consecutive steps of one replay. If there are several, each is one task. CANN is asked only for
/// the ids of the first and of the last task, because a call after each launch would slow the replay.
pub struct IssuedSteps {
    steps: RangeInclusive<usize>,
    /// CANN's ids of the newest task of the first and of the last step, if CANN reports them.
    tasks: Option<RangeInclusive<u32>>,
    /// The number of jobs that ended in the segment before these steps.
    jobs_before: usize,
    /// The next step may join, and the last id is not known yet.
    is_open: bool,
}

impl IssuedSteps {
    /// Returns the steps that may have queued this task.
    fn steps_of(&self, task: u32) -> Option<RangeInclusive<usize>> {
        let tasks = self.tasks.as_ref().filter(|tasks| tasks.contains(&task))?;
        let (first, last) = self.steps.clone().into_inner();
        let step = first + (task - tasks.start()) as usize;
        let has_no_gaps = (tasks.end() - tasks.start()) as usize == last - first;
        Some(if has_no_gaps { step..=step } else { first..=last })
    }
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
    /// Notes that the newest task belongs to this step of the replay that is being issued. After a
    /// step that `is_one_task`, [`close_steps`](Self::close_steps) must precede any other kind of task.
    #[inline]
    pub fn note_step(&mut self, step: usize, is_one_task: bool) {
        let Some(newest) = self.segments.back_mut() else { return };
        if let Some(open) = newest.steps.last_mut().filter(|it| it.is_open) {
            open.steps = *open.steps.start()..=step;
            return;
        }
        let task = self.cann.stream.newest_task();
        // A step may end without a further task, and the id is then that of an earlier task.
        let last_task = newest.steps.last().and_then(|it| Some(*it.tasks.as_ref()?.end()));
        if task.is_none() || last_task != task {
            let (tasks, jobs_before) = (task.map(|task| task..=task), newest.jobs);
            let is_open = is_one_task;
            newest.steps.push(IssuedSteps { steps: step..=step, tasks, jobs_before, is_open });
        }
    }

    #[inline]
    pub fn close_steps(&mut self) {
        let newest = self.segments.back_mut().and_then(|it| it.steps.last_mut());
        if let Some(open) = newest.filter(|it| it.is_open) {
            let ends = open.tasks.take().zip(self.cann.stream.newest_task());
            (open.tasks, open.is_open) = (ends.map(|(it, last)| *it.start()..=last), false);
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
            && let Some((job, steps)) =
                issued.iter().find_map(|(job, it)| Some((*job, it.steps_of(failed)?)))
        {
            return Some(Suspects { job, is_certain: steps.start() == steps.end(), steps });
        }
        let &(job, first) = issued.first()?;
        let (_, last) = issued.iter().rfind(|(other, _)| *other == job)?;
        Some(Suspects { job, steps: *first.steps.start()..=*last.steps.end(), is_certain: false })
    }
}

#[test]
fn a_step_is_named_only_if_the_ids_have_no_gaps() {
    let steps_of = |tasks, task| {
        IssuedSteps { steps: 10..=13, tasks: Some(tasks), jobs_before: 0, is_open: false }
            .steps_of(task)
    };
    assert_eq!(steps_of(5..=8, 7), Some(12..=12));
    assert_eq!(steps_of(5..=9, 7), Some(10..=13));
    assert_eq!(steps_of(5..=8, 9), None);
    // The ids have wrapped.
    assert_eq!(steps_of(RangeInclusive::new(65_534, 1), 0), None);
}
