//! Watches one chip from outside its threads: finds it stuck or lost, closes it, and retries it.

use std::sync::Arc;
use std::time::Duration;

use npud_acl::{Context, DeviceMemory, Pages, Stream, StreamConfig};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::health::means_a_lost_chip;
use super::worker::{LaneMessage, Message};
use super::{Chip, NO_LANE};
use crate::error::{Error, Result};

/// A small part of `period`.
fn tick_within(period: Duration) -> Duration {
    (period / 8).clamp(Duration::from_millis(10), Duration::from_secs(1))
}

impl Chip {
    /// Marks the chip stuck while either thread has made no progress for `patience`. Never ends.
    ///
    /// It counts its own ticks, so that a pause of the whole process does not look like that.
    pub async fn watch_threads(&self, patience: Duration) {
        let tick = tick_within(patience);
        let mut ping: Option<oneshot::Receiver<_>> = None;
        let (mut worker_silent, mut side_silent) = (Duration::ZERO, Duration::ZERO);
        let mut side_task = None;
        loop {
            tokio::time::sleep(tick).await;
            if ping.as_mut().is_some_and(|ping| matches!(ping.try_recv(), Err(TryRecvError::Empty)))
            {
                worker_silent += tick;
            } else {
                worker_silent = Duration::ZERO;
                ping = self.is_open().then(|| {
                    let (reply, answer) = oneshot::channel();
                    self.worker.send(Message::Lane(NO_LANE, LaneMessage::Check(reply)));
                    answer
                });
            }
            let earlier = std::mem::replace(&mut side_task, self.side.running_task());
            let unchanged = side_task.is_some() && side_task == earlier;
            side_silent = if unchanged { side_silent + tick } else { Duration::ZERO };
            let threads = [("worker", worker_silent), ("side thread", side_silent)];
            let stuck = threads.into_iter().find(|(_, silent)| *silent >= patience);
            self.health.note_stuck(stuck.map(|(thread, _)| thread), patience);
        }
    }

    /// Probes the chip while it is open, closes it when it is idle, and retries it after a
    /// failure. Calls `on_loss` when it is found lost. Never ends.
    pub async fn look_after(self: &Arc<Self>, idle_time: Duration, on_loss: impl Fn(&Error)) {
        loop {
            let _ = tokio::time::timeout(tick_within(idle_time), self.health.needs_care.notified())
                .await;
            if self.is_open() || self.health.retry_is_due() {
                let chip = self.clone();
                if let Some(Some(loss)) =
                    self.side.run_patiently(move || chip.tend(idle_time)).await
                {
                    on_loss(&loss);
                }
            }
        }
    }

    /// Gives the error, if the chip has just been found lost.
    fn tend(self: &Arc<Self>, idle_time: Duration) -> Option<Error> {
        let suspicion = self.health.take_suspicion();
        if let Some(open) = self.opened().filter(|_| !self.health.is_lost()) {
            let mut probed = self.query_memory();
            if suspicion.is_some() && !probed.as_ref().is_err_and(means_a_lost_chip) {
                probed = probe(&open.root);
            }
            if let Some(error) = probed.err().filter(means_a_lost_chip) {
                self.health.note_lost(suspicion.unwrap_or(error));
                return self.health.check().err();
            }
        }
        let should_close = self.health.is_lost() || self.health.is_drained();
        let closed = self.close_now_if_idle(if should_close { Duration::ZERO } else { idle_time });
        if closed && self.health.retry_is_due() {
            // The outcome is in its health.
            let _ = self.open_now();
        }
        None
    }
}

/// Tries a chip's root context, which no client's fault can reach. The driver may answer a query
/// for memory even when the runtime has given the chip up.
pub fn probe(root: &Arc<Context>) -> Result<()> {
    const BYTES: u64 = 64;
    Stream::new(root, StreamConfig::default())?.synchronize()?;
    Ok(DeviceMemory::allocate(root, BYTES, Pages::Any)?.fill(0, BYTES, 0)?)
}
