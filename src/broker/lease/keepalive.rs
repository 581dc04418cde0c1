//! `Hold` calls, which keep a lease alive for as long as they are open.

use std::sync::Arc;

use npud_proto::v1::{self as pb, hold_response::Event};
use tokio::sync::mpsc;

use super::registry::{Leases, lease_ended, unknown_lease};
use super::state::{Keepalive, Lease};
use crate::broker::access::Peer;
use crate::error::{Because, Error, Reason, Result};

/// A `Hold` call may leave this many responses unread.
const BACKLOG: usize = 4096;

impl Leases {
    /// Makes or resumes a lease, which lasts while the receiver is held and the peer's process lives.
    pub fn hold(
        self: &Arc<Self>,
        peer: Arc<Peer>,
        request: pb::HoldRequest,
    ) -> Result<mpsc::Receiver<Result<pb::HoldResponse>>> {
        if self.stopping.is_cancelled() {
            return Err(Error::stopping());
        }
        let (events, receiver) = mpsc::channel(BACKLOG);
        let keepalive = Keepalive { peer, events };
        if request.resume != 0 {
            return self.resume(request.resume, keepalive).map(|()| receiver);
        }
        let (resumptions, successors) = mpsc::unbounded_channel();
        let resumptions = (request.resumable && keepalive.peer.is_remote()).then_some(resumptions);
        let lease = self.begin(&keepalive.peer, Some(&keepalive), resumptions)?;
        self.send_id(&lease, &keepalive);
        tokio::spawn(self.clone().keep_alive(lease, keepalive, successors));
        Ok(receiver)
    }

    fn resume(&self, id: u64, keepalive: Keepalive) -> Result<()> {
        let lease = self.lease_of(&keepalive.peer, id)?;
        let message = "only a lease that was made over TCP, with `resumable`, can be resumed";
        let resumptions =
            lease.resumptions.as_ref().ok_or_else(|| Reason::NotResumable.because(message))?;
        resumptions.send(keepalive).map_err(|_| unknown_lease(id))
    }

    fn send_id(&self, lease: &Lease, keepalive: &Keepalive) {
        let grace = lease.resumptions.as_ref().and(self.grace_time.try_into().ok());
        let event = Some(Event::Lease(lease.id));
        let _ = keepalive.events.try_send(Ok(pb::HoldResponse { event, grace }));
    }

    async fn keep_alive(
        self: Arc<Self>,
        lease: Arc<Lease>,
        mut current: Keepalive,
        mut successors: mpsc::UnboundedReceiver<Keepalive>,
    ) {
        let cause = loop {
            let successor = tokio::select! {
                biased;
                cause = lease.ended.wait() => break cause.clone(),
                () = self.stopping.cancelled() => break Error::stopping(),
                Some(successor) = successors.recv() => successor,
                why = self.abandoned(&lease, &current) => break lease_ended(why),
            };
            // The client has left the old connection, whose open calls would keep streams bound.
            if !Arc::ptr_eq(&current.peer, &successor.peer) {
                current.peer.disconnect.cancel();
                lease.resumed_on.send_replace(Some(successor.peer.accepted));
            }
            current = successor;
            self.send_id(&lease, &current);
        };
        self.end(&lease, &cause);
        drop(lease);
        successors.close();
        while let Ok(late) = successors.try_recv() {
            let _ = late.events.try_send(Err(cause.clone()));
        }
        let _ = current.events.send(Err(cause)).await;
    }

    /// Waits until the lease should end, and returns the reason.
    async fn abandoned(
        &self,
        lease: &Lease,
        Keepalive { peer, events }: &Keepalive,
    ) -> &'static str {
        if let Some(process) = &peer.process {
            tokio::select! {
                () = process.ended() => return "its process ended",
                () = self.notices.deliver(process.key(), events) => {}
                () = events.closed() => {}
            }
        }
        events.closed().await;
        if lease.resumptions.is_none() {
            return "its Hold call ended";
        }
        tokio::time::sleep(self.grace_time).await;
        "its Hold call broke, and was not resumed in time"
    }
}
