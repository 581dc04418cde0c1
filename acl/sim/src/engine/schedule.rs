//! The state of a chip's queues, and the order in which they run.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use npud_shim::{Failure, Result};

use super::task::{Stage, Task};
use crate::Latency;
use crate::runtime::context::Health;

/// The part of a stream's queue that can be read without the engine's lock.
pub(crate) struct Queue {
    pub(super) id: u64,
    pub health: Arc<Health>,
    pub(super) submitted: AtomicU64,
    pub(super) completed: AtomicU64,
    stops_on_failure: AtomicBool,
}

impl Queue {
    pub fn is_idle(&self) -> bool {
        let submitted = self.submitted.load(Ordering::Acquire);
        self.completed.load(Ordering::Acquire) >= submitted
    }

    pub fn stop_on_failure(&self) {
        self.health.stop_on_failure();
        self.stops_on_failure.store(true, Ordering::Release);
    }

    pub fn stops_on_failure(&self) -> bool {
        self.stops_on_failure.load(Ordering::Acquire)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Idle,
    Ready,
    Paused(Instant),
    /// The executor is in a step of the first task.
    Running,
    /// As `Running`, and the lane is to be cleared when the step ends.
    Cancelling,
    /// A task faulted in stop-on-failure mode. The rest stay queued and never run.
    Halted,
}

/// The part of a stream's queue that the engine's lock guards.
pub(super) struct Lane {
    pub queue: Arc<Queue>,
    /// A task stays here until it has ended.
    pub tasks: VecDeque<Task>,
    pub state: State,
    /// The latest fault that no synchronize has reported.
    pub fault: Option<Failure>,
    /// How often the lane was cleared, which tells waiters that their work was dropped.
    pub clears: u64,
    /// The lowest completion count that a sleeping caller waits for.
    pub wake_at: u64,
}

#[derive(Default)]
pub(super) struct Schedule {
    pub lanes: BTreeMap<u64, Lane>,
    pub stopped: bool,
    ready: VecDeque<u64>,
    paused: BTreeSet<(Instant, u64)>,
    next_id: u64,
    latency: Latency,
    random: u64,
}

impl Schedule {
    pub fn new(latency: Latency, seed: u64) -> Self {
        Self { latency, random: seed, ..Self::default() }
    }

    pub fn add(&mut self, health: Arc<Health>) -> Arc<Queue> {
        self.next_id += 1;
        let queue = Arc::new(Queue {
            id: self.next_id,
            health,
            submitted: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            stops_on_failure: AtomicBool::new(false),
        });
        let lane = Lane {
            queue: queue.clone(),
            tasks: VecDeque::new(),
            state: State::Idle,
            fault: None,
            clears: 0,
            wake_at: u64::MAX,
        };
        self.lanes.insert(queue.id, lane);
        queue
    }

    /// Schedules the lane's first task, after the latency.
    pub fn begin(&mut self, id: u64) {
        let latency = self.draw_latency();
        self.resume(id, latency);
    }

    fn resume(&mut self, id: u64, pause: Duration) {
        let Some(lane) = self.lanes.get_mut(&id) else {
            return;
        };
        if pause.is_zero() {
            lane.state = State::Ready;
            self.ready.push_back(id);
        } else {
            let until = Instant::now() + pause;
            lane.state = State::Paused(until);
            self.paused.insert((until, id));
        }
    }

    fn draw_latency(&mut self) -> Duration {
        let Latency { min, max } = self.latency;
        if min == max {
            return min;
        }
        // A 64-bit linear congruential generator. Only its top bits are random enough.
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005);
        self.random = self.random.wrapping_add(1_442_695_040_888_963_407);
        min + (max - min).mul_f64((self.random >> 40) as f64 / f64::from(1 << 24))
    }

    pub fn next_wakeup(&self) -> Option<Instant> {
        self.paused.first().map(|&(until, _)| until)
    }

    /// Picks the lane whose turn it is, and marks it as running.
    pub fn next(&mut self) -> Option<(u64, Task)> {
        while let Some(&(until, id)) = self.paused.first()
            && until <= Instant::now()
        {
            self.paused.pop_first();
            self.resume(id, Duration::ZERO);
        }
        let id = self.ready.pop_front()?;
        let lane = self.lanes.get_mut(&id)?;
        lane.state = State::Running;
        Some((id, lane.tasks.front()?.clone()))
    }

    /// Applies the outcome of a step. Returns whether sleeping callers must be woken.
    pub fn finish_step(&mut self, id: u64, outcome: Result<Option<(Stage, Duration)>>) -> bool {
        let Some(lane) = self.lanes.get_mut(&id) else {
            return false;
        };
        if lane.state == State::Cancelling {
            lane.state = State::Idle;
            self.clear(id);
            return true;
        }
        if let (Ok(Some((stage, pause))), Some(task)) = (&outcome, lane.tasks.front_mut()) {
            task.stage = *stage;
            self.resume(id, *pause);
            return false;
        }
        let faulted = outcome.is_err();
        if let Err(fault) = outcome {
            lane.queue.health.note_fault(&fault);
            lane.fault = Some(fault);
        }
        if let Some(task) = lane.tasks.pop_front() {
            task.discard();
        }
        let completed = lane.queue.completed.fetch_add(1, Ordering::Release) + 1;
        let awaited = completed >= lane.wake_at;
        if awaited {
            lane.wake_at = u64::MAX;
        }
        if faulted && lane.queue.stops_on_failure() {
            lane.state = State::Halted;
        } else if lane.tasks.is_empty() {
            lane.state = State::Idle;
        } else {
            self.begin(id);
        }
        awaited || faulted
    }

    /// Drops the lane's tasks and its fault. A running lane is cleared when its step ends.
    pub fn clear(&mut self, id: u64) {
        let Some(lane) = self.lanes.get_mut(&id) else {
            return;
        };
        match lane.state {
            State::Running | State::Cancelling => {
                lane.state = State::Cancelling;
                return;
            }
            State::Ready => self.ready.retain(|&ready| ready != id),
            State::Paused(until) => drop(self.paused.remove(&(until, id))),
            State::Idle | State::Halted => {}
        }
        lane.tasks.drain(..).for_each(Task::discard);
        lane.state = State::Idle;
        lane.fault = None;
        lane.clears += 1;
        let submitted = lane.queue.submitted.load(Ordering::Acquire);
        lane.queue.completed.store(submitted, Ordering::Release);
    }
}
