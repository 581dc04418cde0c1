//! Turns on the async runtime, which may have only one thread.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Mutex, Semaphore};

/// An owner works for this long, and then lets every other task run.
const SLICE_NANOS: u64 = 250_000;

/// This limits the threads that do long work, so that they cannot take all the cores.
static LONG_WORK: Semaphore = Semaphore::const_new(2);

/// The time that one connection or one lease has used, over all of its tasks.
#[derive(Default)]
pub struct Turns {
    spent_nanos: AtomicU64,
    yielding: Mutex<()>,
    long_work: Mutex<()>,
}

impl Turns {
    /// Returns at once, unless the owner has used up its slice.
    pub async fn wait(&self) {
        let is_over = || self.spent_nanos.load(Relaxed) >= SLICE_NANOS;
        if !is_over() {
            return;
        }
        let _only_one = self.yielding.lock().await;
        if is_over() {
            // Any wake-up would end a plain yield, before the runtime has polled its sockets.
            let _ = tokio::spawn(tokio::task::yield_now()).await;
            self.spent_nanos.store(0, Relaxed);
        }
    }

    /// Counts a short piece of work against the slice.
    pub fn timed<T>(&self, piece: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let outcome = piece();
        let nanos = u32::try_from(began.elapsed().as_nanos()).unwrap_or(u32::MAX);
        self.spent_nanos.fetch_add(nanos.into(), Relaxed);
        outcome
    }

    pub fn end_slice(&self) {
        self.spent_nanos.store(SLICE_NANOS, Relaxed);
    }

    /// Does work that takes milliseconds and cannot be split. Owners take turns at such work.
    pub async fn long<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = (self.long_work.lock().await, LONG_WORK.acquire().await);
        Self::blocking(work)
    }

    /// Runs a future whose first poll is long work.
    pub async fn long_start<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        match self.long(|| future.as_mut().poll(&mut Context::from_waker(&waker))).await {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => future.await,
        }
    }

    /// Blocks only the current task. Another thread runs the other tasks meanwhile.
    pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
        match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
            Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
            _ => work(),
        }
    }
}
