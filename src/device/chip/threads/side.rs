//! A chip's side thread, which makes the calls that are slow on the host.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::{oneshot, watch};

use super::{Heartbeat, spawn};
use crate::device::chip::health::Health;
use crate::device::turns::{FairQueue, WorkOwner};
use crate::error::{Error, Result};

/// A caller that leaves takes its task out again, and only the empty slot stays in the queue.
type Task = Arc<Mutex<Option<Box<dyn FnOnce() + Send>>>>;

/// An owner starts tasks for this long, so that its quick tasks do not each wait for a slow one.
const TURN: Duration = Duration::from_millis(1);

/// Runs one task at a time. The owners take turns, and each owner's tasks run in their order.
pub struct SideThread {
    shared: Arc<Shared>,
    health: Arc<Health>,
    /// The owner of the daemon's own tasks.
    pub daemon: Arc<WorkOwner>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<FairQueue<Task>>,
    filled: Condvar,
    heartbeat: Heartbeat,
    next_release: AtomicU64,
    /// The numbers of the releases that have not finished.
    releases: watch::Sender<BTreeSet<u64>>,
}

impl Shared {
    /// `turn` is the owner of the last task, and the time at which its turn began.
    fn next_task(&self, turn: &mut (u64, Instant)) -> Task {
        let mut queue = self.queue.lock();
        let continues = turn.1.elapsed() < TURN;
        queue.move_owner(turn.0, continues);
        loop {
            if let (Some(owner), Some(task)) = (queue.next_owner(), queue.pop()) {
                if owner != turn.0 || !continues {
                    *turn = (owner, Instant::now());
                }
                return task;
            }
            self.filled.wait(&mut queue);
        }
    }
}

impl SideThread {
    pub fn start(device: u32, health: Arc<Health>) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let side = Self { shared: shared.clone(), health, daemon: WorkOwner::new() };
        spawn(device, "side", move || {
            let mut turn = (0, Instant::now());
            loop {
                let Some(task) = shared.next_task(&mut turn).lock().take() else { continue };
                shared.heartbeat.watch(|| (task(), npud_acl::leave_context()));
            }
        })
        .map(|()| side)
    }

    pub fn heartbeat(&self) -> &Heartbeat {
        &self.shared.heartbeat
    }

    fn push(&self, owner: &WorkOwner, task: impl FnOnce() + Send + 'static) -> Task {
        let task: Task = Arc::new(Mutex::new(Some(Box::new(task))));
        let mut queue = self.shared.queue.lock();
        let queued = queue.push(owner.id, task.clone());
        // Before the queue grows, remove the slots of cancelled tasks, so that they cannot accumulate.
        if queued.len() == queued.capacity() && queued.len() >= 1024 {
            queued.retain(|task| task.lock().is_some());
            queued.reserve(queued.len());
        }
        drop(queue);
        self.shared.filled.notify_one();
        task
    }

    /// Queues a task that runs even if nobody waits for it, or if its owner has ended.
    pub fn post(&self, owner: &WorkOwner, task: impl FnOnce() + Send + 'static) {
        self.push(owner, task);
    }

    /// Drops `object` on the side thread, in its owner's turn.
    pub fn release(&self, owner: &WorkOwner, object: impl Send + 'static) {
        let (shared, number) =
            (self.shared.clone(), self.shared.next_release.fetch_add(1, Ordering::Relaxed));
        shared.releases.send_if_modified(|unfinished| !unfinished.insert(number));
        self.post(owner, move || {
            drop(object);
            shared
                .releases
                .send_if_modified(|it| (it.first() == Some(&number), it.remove(&number)).0);
        });
    }

    pub fn has_releases(&self) -> bool {
        !self.shared.releases.borrow().is_empty()
    }

    /// Waits until the releases of all owners that are queued now have finished.
    pub async fn finish_releases(&self) -> Result<()> {
        let (mut releases, end) =
            (self.shared.releases.subscribe(), self.shared.next_release.load(Ordering::Relaxed));
        let finished = releases.wait_for(|it| it.first().is_none_or(|&oldest| oldest >= end));
        self.health.unless_stuck(async { finished.await.map(drop).map_err(Error::internal) }).await
    }

    /// Queues `task` now, and not when the future is polled. The task does not start after the future
    /// has been dropped or the owner has ended. The future also fails if the chip gets stuck.
    pub fn run<T, F>(
        &self,
        owner: &Arc<WorkOwner>,
        task: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let alive = owner.clone();
        let (queued, outcome) =
            self.submit(owner, move || alive.check_alive().and_then(|()| task()));
        let withdraw = scopeguard::guard(queued, |queued| {
            let unstarted = queued.lock().take();
            drop(unstarted);
        });
        async move { (outcome.await, withdraw).0 }
    }

    /// This is [`run`](Self::run) for a task that must run even if nobody waits for it.
    pub fn run_always<T, F>(
        &self,
        owner: &WorkOwner,
        task: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        self.submit(owner, task).1
    }

    fn submit<T, F>(
        &self,
        owner: &WorkOwner,
        task: F,
    ) -> (Task, impl Future<Output = Result<T>> + Send + use<T, F>)
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let ((reply, outcome), health) = (oneshot::channel(), self.health.clone());
        let task = move || drop(reply.send(task().inspect_err(|error| health.suspect(error))));
        (self.push(owner, task), self.health.unless_stuck(async { outcome.await? }))
    }
}
