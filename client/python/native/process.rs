//! What belongs to one process, and must not be touched in a fork of it.

use std::io;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use crate::error::{Failure, Result};

/// A value that a forked child can neither use nor drop: either would speak on the parent's sockets
/// and rings, or wait for a thread that the fork did not copy.
pub struct Uninherited<T> {
    pid: u32,
    /// Absent only while this is being dropped.
    value: Option<T>,
}

impl<T> Uninherited<T> {
    pub fn new(value: T) -> Self {
        Self { pid: std::process::id(), value: Some(value) }
    }

    pub fn get(&self) -> Result<&T> {
        let value = self.value.as_ref().filter(|_| self.pid == std::process::id());
        value.ok_or(Failure::Forked { parent: self.pid })
    }
}

impl<T> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

/// The runtime that drives this process's connections. It is never stopped, so that a handle can be
/// dropped at any time. Call this with the GIL, which keeps a fork from copying the lock held.
pub fn runtime() -> io::Result<&'static Runtime> {
    static CURRENT: Mutex<Option<Uninherited<&'static Runtime>>> = Mutex::new(None);
    let mut current = CURRENT.lock();
    if let Some(Ok(runtime)) = current.as_ref().map(Uninherited::get) {
        return Ok(runtime);
    }
    let runtime =
        Builder::new_multi_thread().worker_threads(1).thread_name("npud").enable_all().build()?;
    let runtime = &*Box::leak(Box::new(runtime));
    *current = Some(Uninherited::new(runtime));
    Ok(runtime)
}
