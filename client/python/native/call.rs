//! Work that may wait. It is polled on the thread that wants its result, without the GIL.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::doorbell::Doorbell;
use crate::error::{Failure, Result};
use crate::output::{Outcome, Output};
use crate::process::{Uninherited, runtime};

/// How long Ctrl-C can go unnoticed.
const SIGNAL_CHECK_PERIOD: Duration = Duration::from_millis(50);

/// Lets a daemon that answers hear of a release, even if the process is about to exit.
const BACKGROUND_PATIENCE: Duration = Duration::from_millis(100);

type Work = BoxFuture<'static, Result<Output>>;

#[pyclass(frozen, generic, module = "npud._native")]
pub struct Call(Uninherited<Mutex<Option<Work>>>);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Call {
    pub fn new<T: Outcome>(work: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(Uninherited::new(Mutex::new(Some(work.map_ok(Output::of).boxed()))))
    }

    fn take(&self) -> Result<Work> {
        self.0.get()?.lock().take().ok_or(Failure::Closed("call"))
    }
}

#[pymethods]
impl Call {
    /// Blocks. If a signal's handler raises, the work is cancelled.
    fn wait(&self, py: Python<'_>) -> PyResult<Output> {
        thread_local!(static WAKER: Waker = Arc::new(Unpark(thread::current())).into());
        let (mut work, runtime) = (self.take()?, runtime()?);
        loop {
            let polled = py.detach(|| {
                let (_entered, deadline) = (runtime.enter(), Instant::now() + SIGNAL_CHECK_PERIOD);
                loop {
                    let polled = WAKER.with(|it| work.poll_unpin(&mut Context::from_waker(it)));
                    match deadline.checked_duration_since(Instant::now()) {
                        Some(left) if polled.is_pending() => thread::park_timeout(left),
                        _ => return polled,
                    }
                }
            });
            match polled {
                Poll::Ready(outcome) => return Ok(outcome?),
                Poll::Pending => py.check_signals()?,
            }
        }
    }

    /// Gives a tuple of the result, or else None and later rings `doorbell` with `token`.
    fn poll(&self, py: Python<'_>, doorbell: &Doorbell, token: u64) -> PyResult<Option<(Output,)>> {
        let (mut work, waker, runtime) = (self.take()?, doorbell.waker(token), runtime()?);
        let polled = py.detach(|| {
            let _entered = runtime.enter();
            work.poll_unpin(&mut Context::from_waker(&waker))
        });
        if let Poll::Ready(outcome) = polled {
            return Ok(Some((outcome?,)));
        }
        *self.0.get()?.lock() = Some(work);
        Ok(None)
    }

    /// Runs the calls in turn, whatever becomes of them. What it gives waits only briefly for that.
    #[staticmethod]
    fn in_background(calls: Vec<Bound<'_, Self>>) -> PyResult<Self> {
        let works: Vec<_> = calls.iter().map(|call| call.get().take()).collect::<Result<_>>()?;
        let task = runtime()?.spawn(async {
            for work in works {
                let _ = work.await;
            }
        });
        Ok(Self::new(async {
            let _ = tokio::time::timeout(BACKGROUND_PATIENCE, task).await;
            Ok(())
        }))
    }

    fn cancel(&self) {
        drop(self.take());
    }
}
