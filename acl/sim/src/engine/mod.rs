//! One executor thread per open chip, which takes turns between that chip's streams.
//!
//! A task runs in short steps with no lock held. Sleeps, hangs and latencies are deadlines in the
//! schedule, so they block only their own stream.

mod schedule;
mod task;

use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use npud_shim::{Result, ensure, failure};
use parking_lot::{Condvar, Mutex, MutexGuard};

pub(crate) use schedule::Queue;
use schedule::{Lane, Schedule, State};
pub(crate) use task::{STEP_BYTES, Step, Task, Work};

use crate::kernel::{Arguments, Launch};
use crate::runtime::context::Health;
use crate::sim::Sim;
use crate::sys;

/// How long a thread yields before it sleeps. A wake-up costs more than most tasks do.
const SPIN: Duration = Duration::from_micros(50);

pub(crate) struct Engine {
    schedule: Mutex<Schedule>,
    queue_depth: usize,
    /// Signals new work to a spinning executor. `work` does the same for a sleeping executor.
    doorbell: AtomicBool,
    work: Condvar,
    progress: Condvar,
}

type Guard<'a> = MutexGuard<'a, Schedule>;

fn spin_until(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() && start.elapsed() < SPIN {
        thread::yield_now();
    }
}

fn lane<'a>(schedule: &'a mut Schedule, queue: &Queue) -> Result<&'a mut Lane> {
    let lane = schedule.lanes.get_mut(&queue.id).filter(|_| !schedule.stopped);
    lane.ok_or_else(|| failure!(RT_INVALID_HANDLE, "the stream has been destroyed"))
}

impl Engine {
    pub fn start(sim: &'static Sim, chip: u32) -> io::Result<Arc<Self>> {
        let seed = sim.seed.wrapping_add(chip.into());
        let engine = Arc::new(Self {
            schedule: Mutex::new(Schedule::new(sim.latency, seed)),
            queue_depth: sim.machine.soc.queue_depth(),
            doorbell: AtomicBool::new(false),
            work: Condvar::new(),
            progress: Condvar::new(),
        });
        let executor = engine.clone();
        sys::spawn_helper(format!("sim-chip{chip}"), move || executor.run(sim, chip))?;
        Ok(engine)
    }

    fn run(&self, sim: &Sim, chip: u32) {
        let mut schedule = self.schedule.lock();
        while !schedule.stopped {
            let Some((id, task)) = schedule.next() else {
                self.idle(&mut schedule);
                continue;
            };
            let outcome = MutexGuard::unlocked(&mut schedule, || {
                let task_id = task.id;
                catch_unwind(AssertUnwindSafe(move || task.step(sim, chip)))
                    .unwrap_or_else(|_| Err(failure!(RT_INTERNAL_ERROR, "the simulator panicked")))
                    .inspect_err(|fault| sim.report_exception(chip, task_id, fault))
            });
            if schedule.finish_step(id, outcome) {
                self.progress.notify_all();
            }
        }
    }

    fn idle(&self, schedule: &mut Guard<'_>) {
        let wakeup = schedule.next_wakeup();
        let due = || {
            self.doorbell.load(Ordering::Relaxed) || wakeup.is_some_and(|at| at <= Instant::now())
        };
        self.doorbell.store(false, Ordering::Relaxed);
        MutexGuard::unlocked(schedule, || spin_until(due));
        match wakeup {
            _ if due() => {}
            Some(wakeup) => drop(self.work.wait_until(schedule, wakeup)),
            None => self.work.wait(schedule),
        }
    }

    /// Takes the guard, so that the executor cannot start to sleep before the doorbell is set.
    fn ring(&self, schedule: Guard<'_>) {
        self.doorbell.store(true, Ordering::Relaxed);
        drop(schedule);
        self.work.notify_one();
    }

    /// Drops all work and ends the executor.
    pub fn stop(&self) {
        let mut schedule = self.schedule.lock();
        schedule.stopped = true;
        let ids: Vec<u64> = schedule.lanes.keys().copied().collect();
        for id in ids {
            self.clear(&mut schedule, id);
        }
        self.ring(schedule);
    }

    pub fn add_queue(&self, health: Arc<Health>) -> Arc<Queue> {
        self.schedule.lock().add(health)
    }

    pub fn remove_queue(&self, queue: &Queue) {
        let mut schedule = self.schedule.lock();
        self.clear(&mut schedule, queue.id);
        schedule.lanes.remove(&queue.id);
    }

    pub fn abort(&self, queue: &Queue) {
        self.clear(&mut self.schedule.lock(), queue.id);
    }

    /// When this returns, the lane is empty and none of its tasks is in the middle of a step.
    fn clear(&self, schedule: &mut Guard<'_>, id: u64) {
        loop {
            schedule.clear(id);
            if schedule.lanes.get(&id).is_none_or(|l| l.tasks.is_empty()) {
                break;
            }
            self.progress.wait(schedule);
        }
        self.progress.notify_all();
    }

    /// Blocks while the queue is full.
    pub fn submit(&self, queue: &Queue, task: Task) -> Result {
        let mut schedule = self.schedule.lock();
        loop {
            queue.health.check()?;
            let lane = lane(&mut schedule, queue)?;
            if lane.tasks.len() < self.queue_depth {
                lane.tasks.push_back(task);
                queue.submitted.fetch_add(1, Ordering::Release);
                if lane.state == State::Idle {
                    schedule.begin(queue.id);
                    self.ring(schedule);
                }
                return Ok(());
            }
            let room = queue.completed.load(Ordering::Acquire) + 1;
            self.wait(&mut schedule, queue, room, None, || queue.health.check())?;
        }
    }

    /// Waits for what is queued now, then reports and forgets the stream's latest fault.
    pub fn synchronize(&self, queue: &Queue, deadline: Option<Instant>) -> Result {
        let mut schedule = self.schedule.lock();
        let target = queue.submitted.load(Ordering::Acquire);
        self.wait(&mut schedule, queue, target, deadline, || queue.health.check())?;
        lane(&mut schedule, queue)?.fault.take().map_or(Ok(()), Err)
    }

    /// Waits until the stream has no work that could still run.
    pub fn drain(&self, queue: &Queue) {
        let target = queue.submitted.load(Ordering::Acquire);
        // Any error that ends the wait early has also ended the work.
        let _ = self.wait(&mut self.schedule.lock(), queue, target, None, || Ok(()));
    }

    /// Waits until `target` tasks have ended, the lane halts or is cleared, the deadline passes, or
    /// `check` fails.
    fn wait(
        &self,
        schedule: &mut Guard<'_>,
        queue: &Queue,
        target: u64,
        deadline: Option<Instant>,
        check: impl Fn() -> Result,
    ) -> Result {
        let reached = || queue.completed.load(Ordering::Acquire) >= target;
        let clears = lane(schedule, queue)?.clears;
        if !reached() {
            MutexGuard::unlocked(schedule, || spin_until(reached));
        }
        loop {
            let lane = lane(schedule, queue)?;
            let aborted = lane.clears != clears;
            ensure!(!aborted, RT_STREAM_ABORT, "the stream was aborted");
            check()?;
            if reached() || lane.state == State::Halted {
                return Ok(());
            }
            lane.wake_at = lane.wake_at.min(target);
            let Some(deadline) = deadline else {
                self.progress.wait(schedule);
                continue;
            };
            let in_time = Instant::now() < deadline;
            ensure!(in_time, RT_STREAM_SYNC_TIMEOUT, "the stream is still busy after the timeout");
            self.progress.wait_until(schedule, deadline);
        }
    }

    /// The current location of each queued launch's device-side arguments. If their upload is still
    /// queued, this is the upload's source.
    pub fn device_arguments(&self) -> Vec<Range<usize>> {
        let mut blocks = Vec::new();
        for lane in self.schedule.lock().lanes.values() {
            for (index, task) in lane.tasks.iter().enumerate() {
                let Work::Launch(Launch { args: Arguments::Device(block), .. }) = &task.work else {
                    continue;
                };
                let upload = lane.tasks.range(..index).rev().find_map(|task| match task.work {
                    Work::Copy { to, from, len } if (to..to + len).contains(&block.start) => {
                        let skipped = block.start - to;
                        Some(from + skipped..from + len.min(skipped + block.len()))
                    }
                    _ => None,
                });
                blocks.push(upload.unwrap_or_else(|| block.clone()));
            }
        }
        blocks
    }

    pub fn holds(&self, matches: impl Fn(&Work) -> bool) -> bool {
        let schedule = self.schedule.lock();
        let mut tasks = schedule.lanes.values().flat_map(|lane| &lane.tasks);
        tasks.any(|task| matches(&task.work))
    }
}
