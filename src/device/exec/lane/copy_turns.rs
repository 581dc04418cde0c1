//! A lease's streams take turns at large copies.
//!
//! A chip shares its copy engines between streams, and knows nothing of leases. Without turns, a
//! neighbour's copy would wait for a piece from each of a lease's streams.

use futures_util::TryFutureExt;
use tokio::sync::OwnedSemaphorePermit;

use super::{Lane, LaneKind, POOLED_TURN_BYTES};
use crate::device::command::{Command, Put};
use crate::device::exec::host_step::{HostStep, Resumed};
use crate::error::Error;

const LARGE_COPY_BYTES: usize = 128 << 10;

pub struct CopyTurn {
    permit: OwnedSemaphorePermit,
    /// The queue's `work_done` when the turn began.
    start: usize,
}

fn is_large_copy(command: &Command) -> bool {
    match command {
        Command::Write { data, .. } => data.len() > LARGE_COPY_BYTES,
        Command::Read { size, .. } => *size > LARGE_COPY_BYTES,
        Command::HostCopy(copy) => copy.range.len() > LARGE_COPY_BYTES,
        // Only the first parts are looked at, because this runs before each part.
        Command::Put(Put { writes, transfers, .. }) => {
            writes.iter().take(4).any(|(_, data)| data.len() > LARGE_COPY_BYTES)
                || transfers.iter().take(4).any(|it| it.size > LARGE_COPY_BYTES as u64)
                || writes.len() + transfers.len() > 4
        }
        _ => false,
    }
}

impl Lane {
    /// Returns false if the head is a large copy that must wait for its turn.
    pub(super) fn has_copy_turn(&mut self) -> bool {
        let (LaneKind::Named(..), Some(head)) = (&self.kind, self.waiting.front()) else {
            return true;
        };
        // A kernel may hang, so a stream that has one never holds a turn.
        if matches!(*head.run.command, Command::Launch(_)) {
            self.copy_turn = None;
        }
        if !is_large_copy(&head.run.command)
            || self.queue.as_ref().is_some_and(|queue| queue.has_launches())
        {
            return true;
        }
        if let Some(CopyTurn { permit, start }) = &self.copy_turn {
            let is_within_turn = self.work_done().saturating_sub(*start) < POOLED_TURN_BYTES;
            return is_within_turn || self.is_idle() || permit.semaphore().available_permits() > 0;
        }
        let turns = self.group.pooled_slots(self.chip.id).copying_streams;
        match turns.clone().try_acquire_owned() {
            Ok(permit) => self.begin_copy_turn(permit),
            Err(_) if self.is_idle() => {
                let turn = turns.acquire_owned().map_ok(Resumed::WithCopyTurn);
                self.host_step = Some(HostStep::waiting(turn.map_err(Error::internal)));
            }
            Err(_) => {}
        }
        self.copy_turn.is_some()
    }

    pub(super) fn begin_copy_turn(&mut self, permit: OwnedSemaphorePermit) {
        self.copy_turn = Some(CopyTurn { permit, start: self.work_done() });
    }

    /// Ends the turn, unless a copy is on the device or is about to be issued.
    pub(super) fn end_unused_copy_turn(&mut self) {
        if self.copy_turn.is_none() || !self.is_idle() {
            return;
        }
        let is_copy_next = self.waiting.front().is_some_and(|it| is_large_copy(&it.run.command));
        if !is_copy_next || self.host_step.is_some() || !self.stopping.is_empty() {
            self.copy_turn = None;
        }
    }

    fn work_done(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.work_done)
    }
}
