//! What a library owes to the C program around it: its signals, its forks and its ending threads.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::runtime::Runtime;

static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// From now on, [`is_forked`] is true in each child of a fork.
pub fn watch_for_forks() {
    extern "C" fn note_fork() {
        IS_FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, and this library is never unmapped.
    unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
}

pub fn is_forked() -> bool {
    IS_FORKED.load(Ordering::Relaxed)
}

/// The program's handlers must run on the program's own threads.
pub fn block_all_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: the first call fills the set that the second reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), ptr::null_mut());
    }
}

/// Runs `work`, and discards the `SIGPIPE` that its writes to a closed connection would raise.
pub fn without_sigpipe<T>(work: impl FnOnce() -> T) -> T {
    let (mut pipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    let was_blocked = unsafe {
        libc::sigemptyset(pipe.as_mut_ptr());
        libc::sigaddset(pipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, pipe.as_ptr(), before.as_mut_ptr());
        libc::sigismember(before.as_ptr(), libc::SIGPIPE) == 1
    };
    let outcome = work();
    if !was_blocked {
        // SAFETY: the set is filled, and a time of zeros is valid.
        unsafe {
            libc::sigtimedwait(pipe.as_ptr(), ptr::null_mut(), &std::mem::zeroed());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, pipe.as_ptr(), ptr::null_mut());
        }
    }
    outcome
}

thread_local! {
    static IS_ENDING: Cell<bool> = const { Cell::new(false) };
    static END_DETECTOR: EndDetector = const { EndDetector };
}

struct EndDetector;

impl Drop for EndDetector {
    fn drop(&mut self) {
        IS_ENDING.set(true);
    }
}

/// Programs call ACL from the destructors of their globals, after tokio's thread-locals are gone.
/// Such a call runs on a new thread.
pub fn block_on<T: Send>(runtime: &Runtime, work: impl Future<Output = T> + Send) -> T {
    if IS_ENDING.get() {
        let outcome = std::thread::scope(|scope| scope.spawn(|| runtime.block_on(work)).join());
        return outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }
    let outcome = runtime.block_on(work);
    // This is registered after tokio's thread-locals, so it is destroyed before them.
    let _ = END_DETECTOR.try_with(|_| ());
    outcome
}
