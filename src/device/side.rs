//! A chip's side thread, for the calls that are slow on the host.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, thread};

use crossbeam_channel::Sender;
use tokio::sync::oneshot;

use super::OpenChip;
use super::health::Health;
use crate::error::{Error, Result};

/// Runs tasks one at a time, in the order they were given.
pub struct SideThread {
    tasks: Sender<Box<dyn FnOnce() + Send>>,
    /// Counts the starts and the ends of tasks, so it is odd during one.
    steps: Arc<AtomicU64>,
    health: Arc<Health>,
}

impl SideThread {
    pub fn start(name: String, health: Arc<Health>) -> io::Result<Self> {
        let (tasks, queued) = crossbeam_channel::unbounded::<Box<dyn FnOnce() + Send>>();
        let steps = Arc::new(AtomicU64::new(0));
        let counted = steps.clone();
        thread::Builder::new().name(name).spawn(move || {
            for task in queued {
                counted.fetch_add(1, Ordering::Relaxed);
                task();
                npud_acl::leave_context();
                counted.fetch_add(1, Ordering::Relaxed);
            }
        })?;
        Ok(Self { tasks, steps, health })
    }

    /// A number that is the running task's own, if there is one.
    pub fn running_task(&self) -> Option<u64> {
        Some(self.steps.load(Ordering::Relaxed)).filter(|steps| steps % 2 == 1)
    }

    pub fn post(&self, task: impl FnOnce() + Send + 'static) {
        // The thread outlives its sender.
        let _ = self.tasks.send(Box::new(task));
    }

    /// Queues `task` now, not when the future is polled. A result that nobody takes is dropped.
    /// The future fails if the chip gets stuck, though the task may yet run.
    pub fn run<T, F>(&self, task: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let health = self.health.clone();
        let outcome = self.run_patiently(move || task().inspect_err(|error| health.suspect(error)));
        self.health.unless_stuck(async { outcome.await.unwrap_or_else(|| Err(Error::stopping())) })
    }

    /// The same, but it waits however long that takes.
    pub fn run_patiently<T, F>(&self, task: F) -> impl Future<Output = Option<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (reply, outcome) = oneshot::channel();
        self.post(move || drop(reply.send(task())));
        async { outcome.await.ok() }
    }
}

/// A CANN object that keeps its chip open, and is released on the side thread wherever it is dropped.
pub struct Resident<T: Send + 'static> {
    object: Option<T>,
    chip: Arc<OpenChip>,
}

impl<T: Send> Resident<T> {
    pub fn new(chip: Arc<OpenChip>, object: T) -> Self {
        Self { object: Some(object), chip }
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        &self.chip
    }
}

impl<T: Send> Deref for Resident<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.object.as_ref().expect("only drop takes the object")
    }
}

impl<T: Send> Drop for Resident<T> {
    fn drop(&mut self) {
        let in_order = (self.object.take(), self.chip.clone());
        self.chip.side.post(move || drop(in_order));
    }
}
