//! A local process, identified in a way that a later process with the same pid does not match.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::procfs::Status;

/// Kernels before 5.3 have no pidfd, so there the daemon polls `/proc`.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// No two processes have the same key until the host reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessKey {
    pub pid: u32,
    start_time: u64,
}

pub struct Process {
    pin: Arc<Pin>,
    ended: CancellationToken,
    _watcher: DropGuard,
}

struct Pin {
    key: ProcessKey,
    pidfd: Option<AsyncFd<OwnedFd>>,
}

impl Process {
    /// Starts watching a live process. `pidfd` is the descriptor that the kernel gave for it, if any.
    pub fn pin(pid: u32, pidfd: Option<OwnedFd>) -> Option<Arc<Self>> {
        let raw = Pid::from_raw(i32::try_from(pid).ok()?)?;
        let pidfd = pidfd.or_else(|| rustix::process::pidfd_open(raw, PidfdFlags::empty()).ok());
        if pidfd.is_none() && Status::of(pid)?.field("Tgid")? != pid.to_string() {
            return None;
        }
        let key = ProcessKey { pid, start_time: start_time_if_alive(pid).ok()?? };
        let pidfd = pidfd.and_then(register);
        let pin = Arc::new(Pin { key, pidfd });
        let (ended, unwatched) = (CancellationToken::new(), CancellationToken::new());
        let process = Self {
            pin: pin.clone(),
            ended: ended.clone(),
            _watcher: unwatched.clone().drop_guard(),
        };
        tokio::spawn(unwatched.run_until_cancelled_owned(async move {
            pin.ended().await;
            ended.cancel();
        }));
        process.is_alive().then(|| Arc::new(process))
    }

    pub fn key(&self) -> ProcessKey {
        self.pin.key
    }

    /// This asks the kernel, and uses no cached state.
    pub fn is_alive(&self) -> bool {
        self.pin.is_alive()
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}

impl ProcessKey {
    /// If `/proc` cannot be read, for example when descriptors have run out, the process counts as alive.
    pub fn is_alive(self) -> bool {
        start_time_if_alive(self.pid).map_or(true, |start_time| start_time == Some(self.start_time))
    }
}

impl Pin {
    fn is_alive(&self) -> bool {
        let Some(pidfd) = &self.pidfd else { return self.key.is_alive() };
        let mut exit = [PollFd::new(pidfd.get_ref(), PollFlags::IN)];
        rustix::event::poll(&mut exit, Some(&Timespec::default())) != Ok(1)
    }

    async fn ended(&self) {
        if let Some(pidfd) = &self.pidfd
            && pidfd.readable().await.is_ok()
        {
            return;
        }
        while self.is_alive() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

#[allow(unsafe_code)]
fn register(pidfd: OwnedFd) -> Option<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }.ok()
}

fn start_time_if_alive(pid: u32) -> io::Result<Option<u64>> {
    match fs::read(format!("/proc/{pid}/stat")) {
        Ok(stat) => Ok(parse_stat(&String::from_utf8_lossy(&stat))),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        Err(error) => Err(error),
    }
}

fn parse_stat(stat: &str) -> Option<u64> {
    // The command name, in brackets, may hold anything. Fields count from 3 after it.
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let (state, threads, start_time) =
        (*fields.first()?, *fields.get(20 - 3)?, fields.get(22 - 3)?);
    // A zombie with other threads left is a process whose main thread has exited.
    let ended = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
    start_time.parse().ok().filter(|_| !ended)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stat(state: &str, threads: u32) -> String {
        format!("42 (a) Z (b) {state} 1 42 42 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 777 0 0")
    }

    #[test]
    fn a_zombie_has_ended_unless_it_has_threads_left() {
        assert_eq!(parse_stat(&stat("S", 1)), Some(777));
        assert_eq!(parse_stat(&stat("T", 1)), Some(777));
        assert_eq!(parse_stat(&stat("Z", 3)), Some(777));
        assert_eq!(parse_stat(&stat("Z", 1)), None);
    }
}
