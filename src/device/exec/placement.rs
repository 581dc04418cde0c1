//! Keeps a worker off the core on which its client polls, and a ring's task off its worker's core.
//!
//! Linux often wakes a thread on the core of the thread that woke it. Two threads that then poll and
//! yield to each other can stay there for a long time, although another core is idle. Each round
//! trip then takes two context switches, and three times as long. A task that resolves a backlog on
//! the worker's core stops the worker for all that time.

use std::time::{Duration, Instant};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// A move takes some tens of microseconds, and does not help if clients poll on every core.
const MOVE_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Placement {
    last_move: Option<Instant>,
}

impl Placement {
    /// Moves this thread to another of its allowed cores, if its core `is_taken`.
    pub fn leave_if(&mut self, now: Instant, is_taken: impl FnOnce(usize) -> bool) {
        if self.last_move.is_some_and(|last| now < last + MOVE_INTERVAL) {
            return;
        }
        let core = sched_getcpu();
        if is_taken(core) {
            self.last_move = Some(now);
            // A sandbox may forbid these calls. The thread then stays where it is.
            let _ = leave(core);
        }
    }
}

/// The thread is not pinned afterwards.
fn leave(core: usize) -> rustix::io::Result<()> {
    // This fails on a host with more cores than a set can name.
    let allowed = sched_getaffinity(None)?;
    let mut others = allowed;
    others.unset(core);
    if others.count() > 0 {
        sched_setaffinity(None, &others)?;
        // An operator may have pinned the thread meanwhile.
        if sched_getaffinity(None)? == others {
            sched_setaffinity(None, &allowed)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::thread::CpuSet;

    use super::*;

    #[test]
    fn a_thread_keeps_its_allowed_cores_and_moves_at_a_limited_rate() {
        let mut one_core = CpuSet::new();
        one_core.set(sched_getcpu());
        for allowed in [sched_getaffinity(None).unwrap(), one_core] {
            sched_setaffinity(None, &allowed).unwrap();
            let (mut placement, start, mut moves) = (Placement::default(), Instant::now(), 0);
            for step in 0..30 {
                placement.leave_if(start + MOVE_INTERVAL * step / 10, |_| {
                    moves += 1;
                    true
                });
                assert_eq!(sched_getaffinity(None).unwrap(), allowed);
            }
            assert_eq!(moves, 3);
        }
    }
}
