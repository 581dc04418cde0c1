//! The library's threads in this process. A forked child gets its own, and never touches the
//! parent's.
//!
//! All work runs on these threads, while the caller's thread waits. A caller therefore never gets
//! the `SIGPIPE` of a write to a daemon that has ended.

use std::mem::MaybeUninit;
use std::panic::AssertUnwindSafe;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::mpsc;

use futures_util::FutureExt;
use npud_client::Reason;
use tokio::runtime::{Builder, Runtime};

use super::error::npud_status::NPUD_RESOURCE_EXHAUSTED;
use super::error::{Error, Result};
use super::handles::Table;

/// With two threads, a large copy does not delay the answer to an importer.
const THREADS: usize = 2;

pub(crate) struct Process {
    pid: u32,
    pub runtime: Runtime,
    pub handles: Table,
}

impl Process {
    /// This takes no lock, because a fork could copy a lock while another thread holds it.
    pub fn current() -> Result<&'static Self> {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
        let pid = std::process::id();
        loop {
            let known = CURRENT.load(Ordering::Acquire);
            // SAFETY: a `Process` is never freed once it has been stored.
            if let Some(process) = unsafe { known.as_ref() }.filter(|it| it.pid == pid) {
                return Ok(process);
            }
            crate::cann::prepare();
            let process = Self { pid, runtime: start_threads()?, handles: Table::new() };
            let new = Box::into_raw(Box::new(process));
            if CURRENT.compare_exchange(known, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread stored its own first, so nothing else has this pointer.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    /// Runs `work` on the library's threads. `work` is never polled after this has returned.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        // Unlike `block_on`, a channel also works in an `atexit` handler or a static destructor.
        let (sender, outcome) = mpsc::sync_channel(1);
        let work = AssertUnwindSafe(Box::pin(work)).catch_unwind();
        self.runtime.spawn(async move { drop(sender.send(work.await)) });
        outcome.recv().expect("the runtime never stops").map_err(Error::of_panic)?
    }
}

/// The threads block the signals that are meant for the program. Threads that they start do too.
fn start_threads() -> Result<Runtime> {
    let (mut blocked, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are live locals, and each is filled before it is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // A fault must still reach the program's crash handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSYS] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), previous.as_mut_ptr());
    }
    scopeguard::defer! {
        // SAFETY: the call above has filled `previous`.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), ptr::null_mut()) };
    }
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(THREADS).thread_name("npud").enable_all().build().map_err(|error| {
        let message = format!("could not start libnpud's threads: {error}");
        Error::new(NPUD_RESOURCE_EXHAUSTED, Reason::OverLimit, message)
    })
}
