//! Device memory in this process, and its release after torch_npu has used it.
//!
//! CANN closes a mapping at once, and torch_npu has a queue of work that CANN cannot see. Only
//! Python code can wait for that queue, but a region may be dropped on any thread, with or without
//! the GIL. So a region that was lent to torch_npu is not released by its drop. It is put on a
//! list, from which the thread of `npud._tensors._queue` takes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use npud_client::{LocalMemory, Mapping};
use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use tokio::sync::oneshot;

/// A close waits this long for torch_npu's work. After that, it continues in the background.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

static RETURNS: Mutex<Returns> = Mutex::new(Returns { waiting: Vec::new(), is_stopped: false });
static RETURNS_CHANGED: Condvar = Condvar::new();

struct Returns {
    waiting: Vec<Returned>,
    is_stopped: bool,
}

pub enum Source {
    Mapped(Mapping),
    /// `_owner` keeps borrowed memory allocated.
    Own {
        memory: Arc<LocalMemory>,
        _owner: Option<Py<PyAny>>,
    },
}

pub struct Region {
    /// Absent only while this is being closed or dropped.
    source: Option<Source>,
    was_lent: AtomicBool,
}

impl Region {
    pub fn new(source: Source) -> Self {
        Self { source: Some(source), was_lent: AtomicBool::new(false) }
    }

    pub fn source(&self) -> &Source {
        self.source.as_ref().expect("only its end empties a region")
    }

    pub fn memory(&self) -> &LocalMemory {
        self.source().memory()
    }

    pub fn note_lent(&self) {
        self.was_lent.store(true, Ordering::Relaxed);
    }

    /// Like dropping the region, but waits for torch_npu and for the daemon.
    pub async fn close(mut self) -> npud_client::Result<()> {
        let source = match self.take() {
            Some(Ok(source)) => Some(source),
            Some(Err(later)) => {
                tokio::time::timeout(CLOSE_TIMEOUT, later).await.ok().and_then(Result::ok)
            }
            None => None,
        };
        match source {
            Some(Source::Mapped(mapping)) => mapping.detach().await,
            _ => Ok(()),
        }
    }

    /// Returns the source, or a receiver that gets it when torch_npu's work has ended.
    fn take(&mut self) -> Option<Result<Source, oneshot::Receiver<Source>>> {
        let source = self.source.take()?;
        if !*self.was_lent.get_mut() {
            return Some(Ok(source));
        }
        let (device_index, (sender, later)) = (source.memory().device_index(), oneshot::channel());
        let mut returns = RETURNS.lock();
        if returns.is_stopped {
            // The end of the process releases it.
            std::mem::forget(source);
        } else {
            returns
                .waiting
                .push(Returned { device_index, held: Mutex::new(Some((source, sender))) });
            RETURNS_CHANGED.notify_all();
        }
        Some(Err(later))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.take();
    }
}

impl Source {
    fn memory(&self) -> &LocalMemory {
        match self {
            Self::Mapped(mapping) => mapping,
            Self::Own { memory, .. } => memory,
        }
    }
}

/// Memory that no view uses any more, but that queued work may still use.
#[pyclass(frozen, module = "npud._native")]
pub struct Returned {
    #[pyo3(get)]
    device_index: u32,
    held: Mutex<Option<(Source, oneshot::Sender<Source>)>>,
}

#[pymethods]
impl Returned {
    /// Waits for returned memory, for up to `seconds`. Returns None after `stop`.
    #[staticmethod]
    fn wait(py: Python<'_>, seconds: u64) -> Option<Vec<Self>> {
        py.detach(|| {
            let mut returns = RETURNS.lock();
            let is_idle = |it: &mut Returns| it.waiting.is_empty() && !it.is_stopped;
            RETURNS_CHANGED.wait_while_for(&mut returns, is_idle, Duration::from_secs(seconds));
            let waiting = std::mem::take(&mut returns.waiting);
            (!returns.is_stopped || !waiting.is_empty()).then_some(waiting)
        })
    }

    /// Memory that is returned after this call is never released.
    #[staticmethod]
    fn stop() {
        RETURNS.lock().is_stopped = true;
        RETURNS_CHANGED.notify_all();
    }

    /// Call this only after the work that was queued on the device has ended.
    fn release(&self) {
        let held = self.held.lock().take();
        if let Some((source, closer)) = held {
            // If no close waits for the source, this drops it.
            let _ = closer.send(source);
        }
    }
}

impl Drop for Returned {
    fn drop(&mut self) {
        // Without a `release`, work may still use the memory.
        std::mem::forget(self.held.get_mut().take());
    }
}
