//! Notices the end of a keeper, or of a mapping, without a daemon's help.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tokio::time::{sleep, timeout};

use super::{ANSWER_TIME, KeptAttachments, Stage};
use crate::{Error, Identity, Reason};

const PERIOD: Duration = Duration::from_millis(500);
/// A client with more mappings reads them in turns.
const GOOD_READS_PER_PERIOD: usize = 16;

/// Reads from a mapping, and returns the error if that shows that the memory is gone.
pub(crate) type Probe = Arc<dyn Fn() -> BoxFuture<'static, Option<Error>> + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Keeper {
    pub bare_tgid: u32,
    pub device: u32,
    /// Whether `bare_tgid` is also the keeper's pid in this process's pid namespace.
    is_visible: bool,
    /// The start time tells the keeper from a later process that gets its pid.
    start_time: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Life {
    Alive,
    Dead,
    Unknown,
}

impl Keeper {
    pub fn find(bare_tgid: u32, device: u32, client: &Identity) -> Self {
        let is_visible = client.bare_tgid == Some(std::process::id());
        let status = is_visible.then(|| ProcessStatus::of(bare_tgid)).flatten();
        Self { bare_tgid, device, is_visible, start_time: status.map(|it| it.start_time) }
    }

    /// The keeper of a chip, when no reply has named it.
    pub fn unknown(device: u32) -> Self {
        Self { bare_tgid: 0, device, is_visible: false, start_time: None }
    }

    pub fn life(&self) -> Life {
        let pid = i32::try_from(self.bare_tgid).ok().and_then(Pid::from_raw);
        let Some(pid) = pid.filter(|_| self.is_visible) else { return Life::Unknown };
        // This sends no signal. It also works where `/proc` hides other users' processes.
        if test_kill_process(pid) == Err(Errno::SRCH) {
            return Life::Dead;
        }
        match self.start_time.zip(ProcessStatus::of(self.bare_tgid)) {
            Some((start_time, now)) if now.has_ended || now.start_time != start_time => Life::Dead,
            Some(_) => Life::Alive,
            None => Life::Unknown,
        }
    }

    /// Returns the cause of a loss that only a failed read has shown.
    fn explain(&self, failed_read: Error) -> Error {
        match self.life() {
            Life::Alive => failed_read,
            _ => self.gone(&format!("no longer provides the memory: {failed_read}")),
        }
    }

    fn gone(&self, evidence: &str) -> Error {
        let Self { bare_tgid, device, .. } = self;
        let message = format!("the keeper of device {device}, process {bare_tgid}, {evidence}");
        Error::new(Reason::KeeperGone, message)
    }
}

struct ProcessStatus {
    /// The process has ended, but its parent has not collected it yet.
    has_ended: bool,
    start_time: u64,
}

impl ProcessStatus {
    fn of(pid: u32) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The process's name comes before these fields, and may contain any character.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        let has_ended = matches!(fields.next()?, "Z" | "X");
        Some(Self { has_ended, start_time: fields.nth(18)?.parse().ok()? })
    }
}

impl KeptAttachments {
    /// Never returns.
    pub(super) async fn watch_keepers(&self) {
        let (mut changes, mut reads) = (self.state.subscribe(), Reads::default());
        loop {
            let _ = changes.wait_for(|state| state.has(Stage::Unconfirmed)).await;
            // After a quick restart, the next daemon has confirmed everything by then.
            sleep(PERIOD).await;
            let mut lives = BTreeMap::new();
            for (attachment, keeper) in self.keepers_in(Stage::Unconfirmed) {
                if *lives.entry(keeper).or_insert_with(|| keeper.life()) == Life::Dead {
                    self.lose(attachment, keeper.gone("has ended"));
                }
            }
            self.read_mappings(&mut reads).await;
        }
    }

    /// A mapping is lost when its read fails in two periods in a row.
    async fn read_mappings(&self, reads: &mut Reads) {
        let failed_before = std::mem::take(&mut reads.failed);
        let mut mappings: Vec<_> = (self.state.borrow().in_stage(Stage::Unconfirmed))
            .filter_map(|(id, entry)| Some((id, entry.keeper, entry.probe.clone()?)))
            .collect();
        mappings.sort_by_key(|(id, ..)| (!failed_before.contains(id), *id <= reads.last));
        let mut good_reads = 0;
        for (attachment, keeper, probe) in mappings {
            // CANN's thread may be busy with the program's own calls.
            let Ok(failure) = timeout(ANSWER_TIME, probe()).await else { return };
            reads.last = attachment;
            match failure {
                None => good_reads += 1,
                Some(error) if failed_before.contains(&attachment) => {
                    self.lose(attachment, keeper.explain(error));
                }
                Some(_) => {
                    // A revoke or an eviction also unmaps memory. Let a daemon give that cause.
                    reads.failed.insert(attachment);
                    self.ask_now.notify_one();
                }
            }
            if good_reads == GOOD_READS_PER_PERIOD {
                return;
            }
        }
    }
}

#[derive(Default)]
struct Reads {
    /// The next period continues after this attachment.
    last: u64,
    failed: BTreeSet<u64>,
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Instant;

    use super::*;

    fn seen_from_the_host(pid: u32) -> Keeper {
        Keeper::find(
            pid,
            0,
            &Identity { bare_tgid: Some(std::process::id()), ..Default::default() },
        )
    }

    #[test]
    fn a_process_is_dead_before_and_after_its_parent_collects_it() {
        let mut process = Command::new("sleep").arg("60").spawn().unwrap();
        let keeper = seen_from_the_host(process.id());
        assert_eq!(keeper.life(), Life::Alive);
        process.kill().unwrap();
        let start = Instant::now();
        while keeper.life() != Life::Dead {
            assert!(start.elapsed() < Duration::from_secs(20));
            std::thread::yield_now();
        }
        process.wait().unwrap();
        assert_eq!(keeper.life(), Life::Dead);
    }

    #[test]
    fn a_later_process_with_the_same_pid_is_not_the_keeper() {
        let keeper = seen_from_the_host(std::process::id());
        let earlier = Keeper { start_time: keeper.start_time.map(|time| time - 1), ..keeper };
        assert_eq!((keeper.life(), earlier.life()), (Life::Alive, Life::Dead));
    }

    #[test]
    fn a_pid_means_nothing_in_another_namespace() {
        for bare_tgid in [None, Some(std::process::id() + 1)] {
            let client = Identity { bare_tgid, ..Default::default() };
            assert_eq!(Keeper::find(i32::MAX.cast_unsigned(), 0, &client).life(), Life::Unknown);
        }
    }
}
