//! A local process, identified in a way that a later process with the same pid does not match.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::descriptors::{self, Descriptors};
use crate::procfs::Status;

/// The daemon polls `/proc` if it has no descriptor to spare, and on kernels before 5.3.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// No two processes have the same key until the host reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessKey {
    pub pid: u32,
    pub(super) start_time: u64,
}

/// Each watched process by its pid. All its connections and attachments share one pidfd and one task.
static WATCHED: Mutex<BTreeMap<u32, Weak<Process>>> = Mutex::new(BTreeMap::new());

pub struct Process {
    pin: Arc<Pin>,
    ended: CancellationToken,
    _watcher: DropGuard,
}

struct Pin {
    key: ProcessKey,
    pidfd: Option<(AsyncFd<OwnedFd>, Descriptors)>,
}

impl Process {
    /// Watches a live process. `pidfd` is the descriptor that the kernel gave for it, if any.
    /// Returns `None` if there is no such process, and an error if the daemon cannot find out.
    pub fn pin(pid: u32, pidfd: Option<OwnedFd>) -> io::Result<Option<Arc<Self>>> {
        let Some(raw) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return Ok(None) };
        let watched = WATCHED.lock().get(&pid).and_then(Weak::upgrade);
        if let Some(process) = watched.filter(|process| process.is_alive()) {
            // Two processes that are alive at the same time cannot have the same pid.
            return Ok((!pidfd.as_ref().is_some_and(has_exited)).then_some(process));
        }
        let pidfd = pidfd.or_else(|| rustix::process::pidfd_open(raw, PidfdFlags::empty()).ok());
        if pidfd.is_none() && !is_main_thread(pid)? {
            return Ok(None);
        }
        let Some(start_time) = start_time_if_alive(pid)? else { return Ok(None) };
        // If the process has ended, that time may have belonged to a later process with its pid.
        if pidfd.as_ref().is_some_and(has_exited) {
            return Ok(None);
        }
        let pidfd = pidfd.and_then(|pidfd| Some((register(pidfd)?, descriptors::spare()?)));
        Ok(Some(Self::watch(Pin { key: ProcessKey { pid, start_time }, pidfd })))
    }

    /// Watches a process that an earlier daemon has recorded. Returns `None` if it has ended.
    pub fn resume(key: ProcessKey) -> Option<Arc<Self>> {
        let pinned = Self::pin(key.pid, None)
            .unwrap_or_else(|_| Some(Self::watch(Pin { key, pidfd: None })));
        pinned.filter(|process| process.key() == key)
    }

    fn watch(pin: Pin) -> Arc<Self> {
        let (pid, pin) = (pin.key.pid, Arc::new(pin));
        let (ended, unwatched) = (CancellationToken::new(), CancellationToken::new());
        let process = Arc::new(Self {
            pin: pin.clone(),
            ended: ended.clone(),
            _watcher: unwatched.clone().drop_guard(),
        });
        tokio::spawn(unwatched.run_until_cancelled_owned(async move {
            pin.ended().await;
            ended.cancel();
        }));
        WATCHED.lock().insert(pid, Arc::downgrade(&process));
        process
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

impl Drop for Process {
    fn drop(&mut self) {
        let (mut watched, pid) = (WATCHED.lock(), self.key().pid);
        // The entry may already belong to a later process with the same pid.
        if watched.get(&pid).is_some_and(|process| process.strong_count() == 0) {
            watched.remove(&pid);
        }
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
        let Some((pidfd, _)) = &self.pidfd else { return self.key.is_alive() };
        !has_exited(pidfd.get_ref())
    }

    async fn ended(&self) {
        if let Some((pidfd, _)) = &self.pidfd
            && pidfd.readable().await.is_ok()
        {
            return;
        }
        while self.is_alive() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

fn has_exited(pidfd: &OwnedFd) -> bool {
    let mut exit = [PollFd::new(pidfd, PollFlags::IN)];
    rustix::event::poll(&mut exit, Some(&Timespec::default())) == Ok(1)
}

#[allow(unsafe_code)]
fn register(pidfd: OwnedFd) -> Option<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }.ok()
}

/// `/proc` also has a folder for each thread.
fn is_main_thread(pid: u32) -> io::Result<bool> {
    let status = read_if_alive(pid, "status")?.map(Status::from);
    Ok(status.is_some_and(|status| status.field("Tgid") == Some(&pid.to_string())))
}

fn start_time_if_alive(pid: u32) -> io::Result<Option<u64>> {
    Ok(read_if_alive(pid, "stat")?.and_then(|stat| parse_stat(&stat)))
}

fn read_if_alive(pid: u32, file: &str) -> io::Result<Option<String>> {
    match fs::read(format!("/proc/{pid}/{file}")) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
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
