//! Ends a forked child's copies of host views when the originals end.
//!
//! A child inherits the mappings but none of the threads, so it would otherwise reach memory that
//! its parent has given back.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};

use super::mapping::{Mapping, close_window};

/// Each window that a process ever opens has one word of this shared memory.
const MOST_WINDOWS: usize = 1 << 24;
const PERIOD: Duration = Duration::from_millis(2);

struct Windows {
    owner: Pid,
    /// A word is 1 after its window has ended.
    ended: &'static Mapping,
    count: usize,
    /// The length and the word of each open window, by its start.
    open: BTreeMap<usize, (usize, usize)>,
}

static WINDOWS: Mutex<Option<Windows>> = Mutex::new(None);

fn windows() -> MutexGuard<'static, Option<Windows>> {
    WINDOWS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn note_window(start: usize, len: usize) -> io::Result<()> {
    let mut slot = windows();
    if slot.is_none() {
        let ended = Box::leak(Box::new(Mapping::anonymous(4 * MOST_WINDOWS)?));
        *slot = Some(Windows { owner: getpid(), ended, count: 0, open: BTreeMap::new() });
        // SAFETY: the handler is a function of this library, and it waits for no lock.
        unsafe { libc::pthread_atfork(None, None, Some(watch_in_child)) };
    }
    if let Some(windows) = slot.as_mut().filter(|it| it.count < MOST_WINDOWS) {
        windows.open.insert(start, (len, windows.count));
        windows.count += 1;
    }
    Ok(())
}

pub(super) fn note_end_of_window(start: usize) {
    if let Some(windows) = &mut *windows()
        && let Some((_, word)) = windows.open.remove(&start)
    {
        windows.ended.half_word(word).store(1, SeqCst);
    }
}

extern "C" fn watch_in_child() {
    // If another thread held the lock during the fork, nothing will ever release it.
    let Ok(slot) = WINDOWS.try_lock() else { return };
    let Some(windows) = slot.as_ref().filter(|it| !it.open.is_empty()) else { return };
    let (owner, ended, mut open) = (windows.owner, windows.ended, windows.open.clone());
    let _ = super::spawn_helper("sim-views".to_owned(), move || {
        while !open.is_empty() {
            thread::sleep(PERIOD);
            let is_orphan = test_kill_process(owner) == Err(Errno::SRCH);
            let has_ended = |_: &_, &mut (_, word): &mut _| {
                is_orphan || ended.half_word(word).load(SeqCst) == 1
            };
            for (start, (len, _)) in open.extract_if(.., has_ended) {
                // SAFETY: the range is a window that this process has inherited.
                unsafe { close_window(start, len) };
            }
        }
    });
}
