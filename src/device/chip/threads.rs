//! The threads that call CANN for a chip. The side thread makes the calls that are slow on the host.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::{io, panic, process, thread};

use crossbeam_channel::Sender;
use tokio::sync::oneshot;

use super::health::Health;
use crate::error::{Error, Result};

/// Starts a thread of chip `device`. A panic on that thread aborts the process before it unwinds.
/// Unwinding would free memory that the device may be using, and leave the chip with no thread.
pub fn spawn(device: u32, role: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread_local!(static CHIP: Cell<Option<u32>> = const { Cell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            if let Some(device) = CHIP.get() {
                tracing::error!(device, %panic, "internal error on a chip's thread; aborting");
                process::abort();
            }
        }));
    });
    let run = move || {
        CHIP.set(Some(device));
        run();
    };
    thread::Builder::new().name(format!("npu{device}-{role}")).spawn(run).map(drop)
}

/// Runs tasks one at a time, in the order in which they were posted.
pub struct SideThread {
    tasks: Sender<Box<dyn FnOnce() + Send>>,
    /// This counts the start and the end of each task, so it is odd while a task runs.
    steps: Arc<AtomicU64>,
    health: Arc<Health>,
}

impl SideThread {
    pub fn start(device: u32, health: Arc<Health>) -> io::Result<Self> {
        let (tasks, queued) = crossbeam_channel::unbounded::<Box<dyn FnOnce() + Send>>();
        let steps = Arc::new(AtomicU64::new(0));
        let counted = steps.clone();
        spawn(device, "side", move || {
            for task in queued {
                counted.fetch_add(1, Ordering::Relaxed);
                task();
                npud_acl::leave_context();
                counted.fetch_add(1, Ordering::Relaxed);
            }
        })?;
        Ok(Self { tasks, steps, health })
    }

    /// Returns a number that identifies the running task, if there is one.
    pub fn running_task(&self) -> Option<u64> {
        Some(self.steps.load(Ordering::Relaxed)).filter(|steps| steps % 2 == 1)
    }

    pub fn post(&self, task: impl FnOnce() + Send + 'static) {
        // Sending cannot fail, because the thread runs for as long as its sender exists.
        let _ = self.tasks.send(Box::new(task));
    }

    /// Queues `task` now, not when the future is polled. A result that nobody takes is dropped.
    /// The future fails if the chip gets stuck, although the task may still run later.
    pub fn run<T, F>(&self, task: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let ((reply, outcome), health) = (oneshot::channel(), self.health.clone());
        self.post(move || drop(reply.send(task().inspect_err(|error| health.suspect(error)))));
        self.health.unless_stuck(async { outcome.await.map_err(Error::from)? })
    }
}
