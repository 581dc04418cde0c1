//! The bounded queue of log lines, and the only thread that writes them to stderr.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::limits::LOG_BYTES;
use crate::metrics::LOG_LINES_DROPPED;

const SHORT_BACKLOG: usize = 256;
const PERIOD: Duration = Duration::from_secs(1);
/// If stderr is a file, callers wait for their lines, but all together only this long in each
/// period. An audit line is then normally in the file before its call replies, and survives a crash.
const FILE_WAIT: Duration = Duration::from_millis(20);

/// Each class has its own room, so that a flood of audit lines displaces no warning or error.
#[derive(Clone, Copy)]
pub enum Class {
    Important,
    Ordinary,
}

pub struct Queue {
    state: Mutex<State>,
    has_lines: Condvar,
    has_written: Condvar,
}

struct State {
    started: bool,
    lines: VecDeque<(Class, String)>,
    /// The bytes of each class, including the line that is being written.
    bytes: [usize; 2],
    queued: u64,
    written: u64,
    /// The number of dropped lines that the log has not mentioned yet.
    unreported: u64,
    /// The start of the present period, and the time that callers have waited in it. This is
    /// present only if stderr is a file.
    waited: Option<(Instant, Duration)>,
    /// A caller has stopped waiting, and the writer has not caught up since then.
    is_behind: bool,
}

impl Queue {
    pub const fn new() -> Self {
        let state = State {
            started: false,
            lines: VecDeque::new(),
            bytes: [0; 2],
            queued: 0,
            written: 0,
            unreported: 0,
            waited: None,
            is_behind: false,
        };
        Self { state: Mutex::new(state), has_lines: Condvar::new(), has_written: Condvar::new() }
    }

    /// Starts the writer, unless it runs already. `report` makes the line about dropped lines.
    pub fn start(&'static self, report: impl Fn(u64) -> String + Send + 'static) -> io::Result<()> {
        let mut state = self.state.lock();
        if !state.started {
            thread::Builder::new()
                .name("log".to_owned())
                .spawn(move || self.write_lines(report))?;
            let is_file = rustix::fs::fstat(io::stderr())
                .is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file());
            state.waited = is_file.then(|| (Instant::now(), Duration::ZERO));
            state.started = true;
        }
        Ok(())
    }

    pub fn push(&self, class: Class, line: String) {
        let mut state = self.state.lock();
        if state.bytes[class as usize] >= LOG_BYTES.most {
            return state.count_dropped();
        }
        state.bytes[class as usize] += line.len();
        state.lines.push_back((class, line));
        state.queued += 1;
        self.has_lines.notify_one();
        if let Some(waited) = state.waited.filter(|_| !state.is_behind) {
            let now = Instant::now();
            let (period, spent) =
                if now - waited.0 < PERIOD { waited } else { (now, Duration::ZERO) };
            if let Some(left) = FILE_WAIT.checked_sub(spent) {
                self.wait_for_writer(&mut state, left);
                state.waited = Some((period, spent + now.elapsed()));
            }
        }
    }

    /// Waits for the queued lines. Returns true if the writer made progress, but has not finished.
    pub fn flush(&self, limit: Duration) -> bool {
        let mut state = self.state.lock();
        // A long backlog may never be written, so the reason for the exit goes first.
        if state.lines.len() > SHORT_BACKLOG {
            state.lines.make_contiguous().sort_by_key(|(class, _)| *class as usize);
        }
        let (before, queued) = (state.written, state.queued);
        self.wait_for_writer(&mut state, limit);
        before < state.written && state.written < queued
    }

    fn wait_for_writer(&self, state: &mut MutexGuard<'_, State>, limit: Duration) {
        let queued = state.queued;
        self.has_written.wait_while_for(state, |state| state.written < queued, limit);
        state.is_behind |= state.written < queued;
    }

    fn write_lines(&self, report: impl Fn(u64) -> String) {
        let (mut state, mut reported) = (self.state.lock(), Instant::now());
        loop {
            let Some((class, line)) = state.lines.pop_front() else {
                state.is_behind = false;
                state.lines.shrink_to(SHORT_BACKLOG);
                self.has_lines.wait(&mut state);
                continue;
            };
            if MutexGuard::unlocked(&mut state, || write(&line)).is_err() {
                state.count_dropped();
            } else if state.unreported > 0
                && (state.lines.is_empty() || reported.elapsed() >= PERIOD)
            {
                let dropped = mem::take(&mut state.unreported);
                if MutexGuard::unlocked(&mut state, || write(&report(dropped))).is_err() {
                    state.unreported += dropped;
                }
                reported = Instant::now();
            }
            state.bytes[class as usize] -= line.len();
            state.written += 1;
            self.has_written.notify_all();
        }
    }
}

impl State {
    fn count_dropped(&mut self) {
        self.unreported += 1;
        LOG_LINES_DROPPED.inc();
    }
}

/// This does not take the standard library's lock on stderr, because it may block for ever.
fn write(line: &str) -> io::Result<()> {
    let (stderr, mut rest) = (io::stderr(), line.as_bytes());
    while !rest.is_empty() {
        match rustix::io::write(&stderr, rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => rest = &rest[written..],
            Err(Errno::INTR) => {}
            // The process that started the daemon may have made stderr non-blocking.
            Err(Errno::AGAIN) => {
                let _ = rustix::event::poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
