//! Ends a wait on a freed buffer, if the buffer's only remaining writers are queued behind such waits.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::Lane;
use crate::device::command::{Command, Quorum, Use};
use crate::device::memory::{BlockedWriters, Buffer};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// This exists while the lane's head is a pending wait with other jobs behind it.
pub struct DeadlockCheck {
    pub due: Instant,
    /// For each freed buffer, by address: the lane's writers of it, and what the last check found.
    blocked: HashMap<u64, (BlockedWriters, Option<usize>)>,
}

impl Lane {
    pub(super) fn check_for_deadlock(&mut self, now: Instant) {
        let Some(head) = self.waiting.front().map(|job| &job.run) else { return };
        let Some(Command::Wait { quorum, .. }) = head.next_command() else { return };
        if (self.waiting.len() == 1 && head.steps_left() == 0) || self.host_step.is_none() {
            return;
        }
        let due = now + CHECK_INTERVAL;
        let check = self
            .deadlock_check
            .get_or_insert_with(|| DeadlockCheck { due, blocked: HashMap::new() });
        if now < check.due {
            return;
        }
        check.due = due;
        let conditions: Vec<_> = head.cursor.conditions.iter().filter_map(Weak::upgrade).collect();
        let freed = || conditions.iter().filter(|it| it.word.buffer.is_freed());
        // A wait for any of its words can still be ended through a buffer that is not freed.
        if freed().next().is_none()
            || (*quorum == Quorum::Any && freed().count() < conditions.len())
        {
            return check.blocked.clear();
        }
        let mut writes: HashMap<u64, (&Arc<Buffer>, usize)> =
            freed().map(|it| (it.word.buffer.position(), (&it.word.buffer, 0))).collect();
        for job in &self.waiting {
            job.run.command.for_each_buffer(|buffer, usage| {
                if let (Use::Write | Use::Signal, Some((_, count))) =
                    (usage, writes.get_mut(&buffer.position()))
                {
                    *count += 1;
                }
            });
        }
        let earlier: HashMap<_, _> =
            check.blocked.drain().map(|(address, (_, found))| (address, found)).collect();
        for (&address, &(buffer, count)) in &writes {
            let blocked = BlockedWriters::new(buffer.clone(), count);
            let found = blocked.all_writers();
            check.blocked.insert(address, (blocked, found));
        }
        // If one of its buffers has a writer that can run, a wait for any word blocks nothing for ever.
        if *quorum == Quorum::Any && check.blocked.values().any(|(_, found)| found.is_none()) {
            return check.blocked.clear();
        }
        for (address, (_, found)) in &check.blocked {
            // Another lane's wait may have been satisfied just now, so one finding is not enough.
            if found.is_some() && earlier.get(address) == Some(found) {
                writes[address].0.mark_deadlocked();
            }
        }
    }
}
