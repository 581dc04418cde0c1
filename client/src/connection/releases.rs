//! The releases that run in the background. A call waits for those that began before it, so that
//! what the client has dropped no longer counts against its memory and its quotas.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::runtime::Handle as Runtime;
use tokio::sync::watch;
use tokio::time::Instant;

/// Calls stop waiting when the oldest release has made no progress for this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// A release can begin others. For example, a cancelled task leaves a call, which drops a new stream,
/// which closes its ring, which drops the stream's handle. No such chain is longer than this.
const LONGEST_CHAIN: usize = 4;

pub(crate) struct Releases {
    /// The size of `State::unfinished`, so that a client with no release takes no lock.
    count: AtomicUsize,
    state: watch::Sender<State>,
    runtime: Runtime,
}

struct State {
    next: u64,
    unfinished: BTreeSet<u64>,
    /// When the oldest unfinished release became the oldest.
    progressed: Instant,
}

/// One release, which lasts until this is dropped.
pub(crate) struct Release(Arc<Releases>, u64);

impl Releases {
    pub fn new() -> Arc<Self> {
        let state = State { next: 0, unfinished: BTreeSet::new(), progressed: Instant::now() };
        let (state, runtime) = (watch::Sender::new(state), Runtime::current());
        Arc::new(Self { count: AtomicUsize::new(0), state, runtime })
    }

    pub fn begin(self: &Arc<Self>) -> Release {
        let mut number = 0;
        self.update(|state| {
            number = state.next;
            state.next += 1;
            state.unfinished.insert(number);
        });
        Release(self.clone(), number)
    }

    /// Runs `work` as a release. `work` must not wait for this list.
    pub fn spawn(self: &Arc<Self>, work: impl Future + Send + 'static) {
        let release = self.begin();
        self.runtime.spawn(async move {
            drop(work.await);
            drop(release);
        });
    }

    /// Waits for the releases that have begun, and for those that they begin.
    pub async fn finished(&self) {
        for _ in 0..LONGEST_CHAIN {
            if self.count.load(Ordering::Acquire) == 0 {
                return;
            }
            // The box keeps the future of every call small.
            Box::pin(self.present_ones_finished()).await;
        }
    }

    async fn present_ones_finished(&self) {
        let mut changes = self.state.subscribe();
        let end = changes.borrow().next;
        loop {
            let deadline = match &*changes.borrow_and_update() {
                state if state.unfinished.range(..end).next().is_none() => return,
                state => state.progressed + PATIENCE,
            };
            let changed = {
                // The caller may poll this outside the runtime.
                let _entered = self.runtime.enter();
                tokio::time::timeout_at(deadline, changes.changed())
            };
            if changed.await.is_err() {
                // The releases continue, but no later call waits for them.
                return self.update(|state| state.unfinished = state.unfinished.split_off(&end));
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        self.state.send_if_modified(|state| {
            let oldest = state.unfinished.first().copied();
            change(state);
            self.count.store(state.unfinished.len(), Ordering::Release);
            let has_progressed = state.unfinished.first().copied() != oldest;
            if has_progressed {
                state.progressed = Instant::now();
            }
            has_progressed
        });
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        self.0.update(|state| _ = state.unfinished.remove(&self.1));
    }
}
