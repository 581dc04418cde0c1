//! A lease's streams take turns at large copies.
//!
//! A chip shares its copy engines between streams, and knows nothing of leases. Without turns, a
//! neighbour's copy would wait for a piece from each of a lease's streams.

use futures_util::TryFutureExt;
use tokio::sync::OwnedSemaphorePermit;

use super::{Lane, LaneKind, POOLED_TURN_BYTES};
use crate::device::command::{BlockCopy, Command, HostCopy, Put};
use crate::device::exec::host_step::{HostStep, Resumed};
use crate::device::exec::job::Run;
use crate::error::Error;

const LARGE_COPY_BYTES: u64 = 128 << 10;

pub struct CopyTurn {
    permit: OwnedSemaphorePermit,
    /// The queue's `work_done` when the turn began.
    start: usize,
}

/// Whether the next step of the run is a piece of a large copy.
fn is_large_copy(run: &Run) -> bool {
    let (Some(command), cursor) = (run.next_command(), &run.cursor) else { return false };
    let size = match command {
        Command::Write { data, .. } => data.len() as u64,
        Command::Read { size, .. } => *size as u64,
        Command::HostCopy(HostCopy { range, .. }) if cursor.bytes < range.len() as u64 => {
            range.len() as u64
        }
        Command::BlockCopy(BlockCopy { blocks, block_bytes, .. })
            if cursor.parts < blocks.len() =>
        {
            (blocks.len() * block_bytes) as u64
        }
        Command::Put(Put { writes, transfers, .. }) => match cursor.parts.checked_sub(writes.len())
        {
            None => writes[cursor.parts].1.len() as u64,
            Some(done) => transfers.get(done).map_or(0, |transfer| transfer.size),
        },
        _ => 0,
    };
    size > LARGE_COPY_BYTES
}

impl Lane {
    /// Returns false if the head is a large copy that must wait for its turn.
    pub(super) fn has_copy_turn(&mut self) -> bool {
        let (LaneKind::Named(..), Some(head)) = (&self.kind, self.waiting.front()) else {
            return true;
        };
        // A kernel may hang, so a stream that has one never holds a turn.
        if head.run.is_at_launch() {
            self.copy_turn = None;
        }
        if !is_large_copy(&head.run)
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
        let is_copy_next = self.waiting.front().is_some_and(|it| is_large_copy(&it.run));
        // The turn includes fetching the queue's staging memory, so that few streams pin any.
        let waits_elsewhere = self.host_step.is_some() && self.queue.is_some();
        if !is_copy_next || waits_elsewhere || !self.stopping.is_empty() {
            self.copy_turn = None;
        }
    }

    fn work_done(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.work_done)
    }
}
