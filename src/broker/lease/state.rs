//! One lease: who holds it, what it owns, and whether it has ended.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use npud_proto::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce, mpsc, watch};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::handles::{Ending, Handles};
use super::request_ids::RequestIds;
use crate::bounds::{Budget, Turns};
use crate::broker::access::{Identity, Peer, ProcessKey, Subject};
use crate::device::{Era, Revealed, SchedulingGroup};
use crate::error::{Because, Error, Reason, Result};
use crate::limits::LEASE_CALLS;
use crate::quota::Charge;

/// A call takes one more of its lease's permits for each 64 KiB that it carries.
const BYTES_PER_PERMIT: usize = 64 << 10;

/// A `Hold` call, which keeps its lease alive.
pub struct Keepalive {
    pub peer: Arc<Peer>,
    pub events: mpsc::Sender<Result<pb::HoldResponse>>,
}

/// Describes a lease's `WorkOwner`, whose work may hold memory after the lease has ended.
pub struct LeaseHolder {
    pub lease: u64,
    pub identity: Identity,
    pub process: Option<ProcessKey>,
}

pub struct Lease {
    pub id: u64,
    pub subject: Subject,
    pub identity: Identity,
    /// The local process that keeps the lease alive, if there is one.
    pub process: Option<ProcessKey>,
    /// The address that made the lease, if it was made over TCP.
    pub address: Option<IpAddr>,
    pub began: SystemTime,
    pub group: Arc<SchedulingGroup>,
    /// The table that all leases share.
    pub handles: Arc<Handles>,
    /// This is `None` after the lease has ended, so that nothing is added after the clean-up.
    pub(super) owned: Mutex<Option<HashSet<u64>>>,
    /// The handles that a chip's reset has destroyed, with the error for a later use.
    pub(super) destroyed: Mutex<HashMap<u64, Error>>,
    /// These limit the unfinished unary commands that block, and those that do not.
    pub(super) blocking_commands: Arc<Semaphore>,
    pub(super) posted_commands: Arc<Semaphore>,
    /// Waits have permits of their own, so that they cannot keep out the command that ends them.
    pub(super) waits: Arc<Semaphore>,
    pub(super) spare_signals: Arc<Semaphore>,
    /// The host memory that the lease's requests hold.
    pub budget: Arc<Budget>,
    /// The lease's `Submit` calls and rings share one turn on the async runtime.
    pub turns: Turns,
    pub request_ids: Mutex<RequestIds>,
    /// This is set when the lease first learns the address of a buffer.
    pub revealed: OnceLock<Arc<Revealed>>,
    /// For each chip, what ends the lease's ring of calls there.
    pub(super) call_rings: Mutex<HashMap<u32, DropGuard>>,
    /// The responses of the `Hold` call that made the lease. A default lease has none.
    pub events: Option<mpsc::WeakSender<Result<pb::HoldResponse>>>,
    /// A resumable lease takes its next `Hold` call through this.
    pub(super) resumptions: Option<mpsc::UnboundedSender<Keepalive>>,
    /// When the connection of the latest resumption was accepted.
    pub(super) resumed_on: watch::Sender<Option<std::time::Instant>>,
    pub ended: SetOnce<Error>,
    pub(super) charge: Mutex<Option<Charge>>,
    /// The number of running calls, and the time at which the last call ended.
    pub(super) calls: Mutex<(usize, Instant)>,
}

fn permits_for(bytes: usize) -> u32 {
    u32::try_from(1 + bytes / BYTES_PER_PERMIT).unwrap_or(u32::MAX)
}

fn try_acquire(permits: &Arc<Semaphore>, bytes: usize) -> Result<OwnedSemaphorePermit> {
    let count = permits_for(bytes);
    permits.clone().try_acquire_many_owned(count).map_err(|_| {
        let room = permits.available_permits().min(count as usize - 1);
        LEASE_CALLS.passed_by(LEASE_CALLS.most - room + count as usize)
    })
}

impl Lease {
    /// Returns what a launch must hold, so that no buffer is freed under it.
    #[inline]
    pub fn hold_revealed(&self) -> Result<Option<Arc<Era>>> {
        self.revealed.get().map(|revealed| revealed.hold()).transpose()
    }

    /// Counts a blocking call that carries `bytes`, until the permit is dropped.
    pub fn try_permit(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        try_acquire(&self.blocking_commands, bytes)
    }

    pub fn try_wait_permit(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        try_acquire(&self.waits, bytes)
    }

    /// The blocking calls may all be queued behind a wait, so a small signal has spare permits.
    pub fn try_signal_permit(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        self.try_permit(bytes).or_else(|error| {
            let spare = self.spare_signals.clone().try_acquire_owned();
            spare.ok().filter(|_| bytes < BYTES_PER_PERMIT).ok_or(error)
        })
    }

    /// A non-blocking caller cannot know how much is unfinished, so it waits for room. It has
    /// permits of its own, because the `Quiet` after its commands would otherwise be refused.
    pub async fn wait_for_permit(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        self.posted_commands
            .clone()
            .acquire_many_owned(permits_for(bytes))
            .await
            .map_err(Error::internal)
    }

    /// The future ends when the lease is resumed on a connection that is newer than `peer`'s. The
    /// client has then left that connection too, and its late bytes must not undo newer calls.
    pub fn outdates(&self, peer: &Peer) -> impl Future<Output = Error> + use<> {
        let (mut resumed_on, accepted) = (self.resumed_on.subscribe(), Some(peer.accepted));
        async move {
            if resumed_on.wait_for(|newest| *newest > accepted).await.is_err() {
                std::future::pending::<()>().await;
            }
            Reason::Disconnected.because("the lease was resumed on a newer connection")
        }
    }

    /// Ends the lease's ring of calls on a chip. The token is cancelled when the next ring begins.
    pub fn begin_call_ring(&self, device: u32) -> CancellationToken {
        let replaced = CancellationToken::new();
        self.call_rings.lock().insert(device, replaced.clone().drop_guard());
        replaced
    }

    /// Returns whether the lease owned the handle.
    pub(super) fn remove(&self, handle: u64, ending: Ending<'_>) -> bool {
        let was_owned = self.owned.lock().as_mut().is_some_and(|owned| owned.remove(&handle));
        was_owned.then(|| self.handles.remove(handle, ending)).is_some()
    }

    pub fn destroy_by_reset(&self, handle: u64, cause: &Error) {
        self.destroyed.lock().insert(handle, cause.clone());
        self.remove(handle, Ending::Reset(cause));
    }
}
