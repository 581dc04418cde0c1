//! Work that may wait. The thread that needs the result polls the work, without the GIL.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::convert::output::{Outcome, Output};
use crate::error::{Failure, Result};
use crate::runtime::doorbell::Doorbell;
use crate::runtime::process::{ProcessLocal, runtime};

/// The longest time before Ctrl-C is noticed.
const SIGNAL_CHECK_PERIOD: Duration = Duration::from_millis(50);

/// Gives a responsive daemon time to receive a release, even if the process is about to exit.
const BACKGROUND_TIMEOUT: Duration = Duration::from_millis(100);

type Work = BoxFuture<'static, Result<Output>>;

#[pyclass(frozen, generic, module = "npud._native")]
pub struct Call(ProcessLocal<Mutex<Option<Work>>>);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Call {
    pub fn new<T: Outcome>(work: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(ProcessLocal::new(Mutex::new(Some(work.map_ok(Output::of).boxed()))))
    }

    fn take(&self) -> Result<Work> {
        self.0.get()?.lock().take().ok_or(Failure::Closed("call"))
    }
}

#[pymethods]
impl Call {
    /// Blocks until the work ends. If a signal handler raises an exception, the work is cancelled.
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

    /// Returns the result in a tuple, or returns None and later rings `doorbell` with `token`.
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

    /// Runs the calls in order and ignores their errors. The returned call waits for them briefly.
    #[staticmethod]
    fn in_background(calls: Vec<Bound<'_, Self>>) -> PyResult<Self> {
        let works: Vec<_> = calls.iter().map(|call| call.get().take()).collect::<Result<_>>()?;
        let task = runtime()?.spawn(async {
            for work in works {
                let _ = work.await;
            }
        });
        Ok(Self::new(async {
            let _ = tokio::time::timeout(BACKGROUND_TIMEOUT, task).await;
            Ok(())
        }))
    }

    fn cancel(&self) {
        drop(self.take());
    }
}
