//! State that belongs to one process, and that a forked child must not touch.

use std::io;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use crate::error::{Failure, Result};

/// A value that a forked child can neither use nor drop. Either action would write to the parent's
/// sockets and rings, or wait for a thread that the fork did not copy.
pub struct ProcessLocal<T> {
    pid: u32,
    /// Absent only while this is being dropped.
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { pid: std::process::id(), value: Some(value) }
    }

    pub fn get(&self) -> Result<&T> {
        let value = self.value.as_ref().filter(|_| self.pid == std::process::id());
        value.ok_or(Failure::Forked { parent: self.pid })
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

/// The runtime that drives this process's connections. It never stops, so a handle can be dropped
/// at any time. Call this with the GIL held, so that no fork can copy the lock while it is held.
pub fn runtime() -> io::Result<&'static Runtime> {
    static CURRENT: Mutex<Option<ProcessLocal<&'static Runtime>>> = Mutex::new(None);
    let mut current = CURRENT.lock();
    if let Some(Ok(runtime)) = current.as_ref().map(ProcessLocal::get) {
        return Ok(runtime);
    }
    let runtime =
        Builder::new_multi_thread().worker_threads(1).thread_name("npud").enable_all().build()?;
    let runtime = &*Box::leak(Box::new(runtime));
    *current = Some(ProcessLocal::new(runtime));
    Ok(runtime)
}
