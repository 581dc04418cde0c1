//! Watches a chip from outside its threads: detects a stuck or lost chip, closes it, and retries it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use npud_acl::Context;
use npud_keeper::protocol::Action;
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::device::chip::state::Chip;
use crate::error::{Error, Reason};

/// While the daemon resets its use of a chip, it checks this often whether the chip is empty.
const RESET_TICK: Duration = Duration::from_millis(20);
/// A freed block that has not been reused for this long goes back to the driver, at the next tick.
const SPARE_TIME: Duration = Duration::from_millis(250);
const PROBE_PAUSES: [Duration; 2] = [Duration::ZERO, Duration::from_millis(5)];
/// With this much free memory, a probe's small allocation must succeed.
const AMPLE_BYTES: u64 = 256 << 20;

pub enum Failure {
    /// The chip is lost, with all its memory.
    OfChip(Error),
    /// Only the daemon's contexts have failed. This is reported until nothing uses them any more.
    OfDaemon(Error),
}

/// Returns a small part of `period`.
fn tick_within(period: Duration) -> Duration {
    (period / 8).clamp(Duration::from_millis(10), Duration::from_secs(1))
}

impl Chip {
    /// Marks the chip as stuck while any of its threads has made no progress for `timeout`. It counts
    /// its own ticks, so that a pause of the whole process does not count. It never returns.
    pub async fn watch_threads(
        &self,
        timeout: Duration,
        ping_worker: impl Fn() -> oneshot::Receiver<()>,
    ) {
        let tick = tick_within(timeout);
        let (mut ping, mut worker_silent) = (None::<oneshot::Receiver<()>>, Duration::ZERO);
        loop {
            tokio::time::sleep(tick).await;
            if ping.as_mut().is_some_and(|ping| ping.try_recv() == Err(TryRecvError::Empty)) {
                worker_silent += tick;
            } else {
                (worker_silent, ping) = (Duration::ZERO, self.is_open().then(&ping_worker));
            }
            let side_silent = self.side.heartbeat().silent_for(tick);
            let abort_silent = self.abort_threads.lock().iter().map(|it| it.silent_for(tick)).max();
            let threads = [
                ("worker", worker_silent),
                ("side thread", side_silent),
                ("abort thread", abort_silent.unwrap_or_default()),
            ];
            let stuck = threads.into_iter().find(|(_, silent)| *silent >= timeout);
            let cause = stuck.map(|(thread, _)| {
                let (keeper, time) = (self.keeper.as_ref(), humantime::format_duration(timeout));
                match keeper.filter(|_| side_silent >= timeout).map(|it| it.check_not_awaited()) {
                    Some(Err(silence)) => silence.to_string(),
                    _ => format!("its {thread} has been in the driver for over {time}"),
                }
            });
            self.health.note_stuck(cause.as_deref());
        }
    }

    /// Probes the chip while it is open, closes it when it is idle, and retries it after a
    /// failure. It calls `on_failure` when it finds one, and never returns.
    pub async fn monitor(self: &Arc<Self>, idle_time: Duration, on_failure: impl Fn(&Failure)) {
        loop {
            let is_resetting = self.needs_forced_reset.load(Ordering::Relaxed);
            let tick = if is_resetting { RESET_TICK } else { tick_within(idle_time) };
            let _ = tokio::time::timeout(tick, self.health.needs_check.notified()).await;
            let is_leaving = self.health.is_lost() || self.health.is_drained();
            let spare_time = if is_leaving { Duration::ZERO } else { SPARE_TIME.min(idle_time) };
            self.spare_blocks.give_back(spare_time);
            if is_leaving {
                // The check below can then close the chip.
                let _ = self.side.finish_releases().await;
            }
            let has_keeper = self.keeper.as_ref().is_some_and(|it| it.session().is_some());
            if self.is_open() || has_keeper || self.health.retry_is_due(false) {
                // This waits even for a stuck side thread, so that checks do not pile up there.
                let (chip, (reply, failure)) = (self.clone(), oneshot::channel());
                self.side
                    .post(&self.side.daemon, move || drop(reply.send(chip.check_once(idle_time))));
                failure.await.ok().flatten().inspect(&on_failure);
            }
        }
    }

    fn check_once(self: &Arc<Self>, idle_time: Duration) -> Option<Failure> {
        let suspicion = self.health.take_suspicion();
        if let Some(root) = self.root_if_open().filter(|_| !self.health.is_lost())
            && let Some(failure) = self.examine(&root, suspicion)
        {
            return Some(failure);
        }
        let should_close = self.health.is_lost() || self.health.is_drained();
        self.close_now_if_idle(if should_close { Duration::ZERO } else { idle_time });
        let has_memory = self.keeper_holds_memory();
        let should_open =
            self.health.retry_is_due(has_memory) || (has_memory && !self.health.has_failed());
        if should_open && !self.is_open() {
            // The chip's health records the outcome.
            let _ = self.open_now();
        }
        // A call that began before the failure may have added something since the last report.
        let failure = self.health.check().err();
        failure.filter(|_| self.needs_forced_reset.load(Ordering::Relaxed)).map(Failure::OfDaemon)
    }

    /// Finds out whether the open chip has failed, and for whom.
    fn examine(&self, root: &Arc<Context>, suspicion: Option<Error>) -> Option<Failure> {
        let mut probed = self.query_memory();
        let is_doubtful = suspicion.is_some() || (self.keeper.is_some() && probed.is_err());
        if is_doubtful && !probed.as_ref().is_err_and(npud_acl::Error::is_lost_device) {
            probed = root.probe();
        }
        let error = probed.err()?;
        let is_lost = error.is_lost_device();
        if !is_lost && (self.keeper.is_none() || !keeps_failing(root)) {
            return None;
        }
        // The keeper has contexts of its own, so its probe shows whether the chip itself works.
        let session =
            self.keeper.as_ref().and_then(|it| it.session()).filter(|it| it.holds_blocks());
        let works_for_others = match session.map(|it| it.request(Action::Probe(()))) {
            Some(Ok(_)) => true,
            Some(Err(error)) if error.reason() == Reason::DeviceUnavailable => false,
            Some(Err(_)) | None => !is_lost,
        };
        let (id, error) = (self.id, suspicion.unwrap_or(error.into()));
        if !works_for_others {
            let error = error.explained(Reason::DeviceUnavailable);
            self.health.note_lost(error.during(format_args!("device {id} is lost")));
            return self.health.check().err().map(Failure::OfChip);
        }
        root.device().reset_by_force_on_close();
        self.needs_forced_reset.store(true, Ordering::Relaxed);
        self.health.note_lost(error.explained(Reason::DeviceUnavailable).during(format_args!(
            "the runtime has failed device {id} for the daemon, which resets its own use of the chip"
        )));
        self.health.check().err().map(Failure::OfDaemon)
    }
}

/// Whether further probes fail too, and not only because the chip is full.
fn keeps_failing(root: &Arc<Context>) -> bool {
    PROBE_PAUSES.into_iter().all(|pause| {
        std::thread::sleep(pause);
        let has_room = || root.memory_info().is_ok_and(|it| it.free_bytes >= AMPLE_BYTES);
        root.probe()
            .is_err_and(|it| !it.is_out_of_resources() || (it.is_out_of_memory() && has_room()))
    })
}
