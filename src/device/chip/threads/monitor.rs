//! Watches a chip from outside its threads: detects a stuck or lost chip, closes it, and retries it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::device::chip::state::Chip;
use crate::error::Error;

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
            self.health.note_stuck(stuck.map(|(thread, _)| thread), timeout);
        }
    }

    /// Probes the chip while it is open, closes it when it is idle, and retries it after a
    /// failure. It calls `on_loss` when it finds the chip lost, and never returns.
    pub async fn monitor(self: &Arc<Self>, idle_time: Duration, on_loss: impl Fn(&Error)) {
        loop {
            let _ =
                tokio::time::timeout(tick_within(idle_time), self.health.needs_check.notified())
                    .await;
            if self.is_open() || self.health.retry_is_due() {
                // This waits even for a stuck side thread, so that checks do not pile up there.
                let (chip, (reply, loss)) = (self.clone(), oneshot::channel());
                self.side
                    .post(&self.side.daemon, move || drop(reply.send(chip.check_once(idle_time))));
                loss.await.ok().flatten().inspect(&on_loss);
            }
        }
    }

    /// Returns the error, if this check has found the chip lost.
    fn check_once(self: &Arc<Self>, idle_time: Duration) -> Option<Error> {
        let suspicion = self.health.take_suspicion();
        if let Some(root) = self.root_if_open().filter(|_| !self.health.is_lost()) {
            let mut probed = self.query_memory();
            if suspicion.is_some() && !probed.as_ref().is_err_and(npud_acl::Error::is_lost_device) {
                probed = root.probe();
            }
            if let Some(error) = probed.err().filter(npud_acl::Error::is_lost_device) {
                self.health.note_lost(suspicion.unwrap_or(error.into()));
                return self.health.check().err();
            }
        }
        let should_close = self.health.is_lost() || self.health.is_drained();
        let closed = self.close_now_if_idle(if should_close { Duration::ZERO } else { idle_time });
        if closed && self.health.retry_is_due() {
            // The chip's health records the outcome.
            let _ = self.open_now();
        }
        None
    }
}
