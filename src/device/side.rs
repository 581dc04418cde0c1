//! A chip's side thread, for the calls that are slow on the host.

use std::ops::Deref;
use std::sync::Arc;
use std::{io, thread};

use crossbeam_channel::Sender;
use tokio::sync::oneshot;

use super::OpenChip;
use crate::error::{Error, Result};

/// Runs tasks one at a time, in the order they were given.
pub struct SideThread(Sender<Box<dyn FnOnce() + Send>>);

impl SideThread {
    pub fn start(name: String) -> io::Result<Self> {
        let (sender, tasks) = crossbeam_channel::unbounded::<Box<dyn FnOnce() + Send>>();
        thread::Builder::new()
            .name(name)
            .spawn(move || tasks.into_iter().for_each(|task| task()))?;
        Ok(Self(sender))
    }

    pub fn post(&self, task: impl FnOnce() + Send + 'static) {
        // The thread outlives its sender.
        let _ = self.0.send(Box::new(task));
    }

    /// Queues `task` now, not when the future is polled. A result that nobody takes is dropped.
    pub fn run<T, F>(&self, task: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let (reply, outcome) = oneshot::channel();
        self.post(move || drop(reply.send(task())));
        async move { outcome.await.unwrap_or_else(|_| Err(Error::stopping())) }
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
