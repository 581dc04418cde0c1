//! `Hold` calls, which keep a lease for as long as they last.

use std::sync::Arc;

use npud_proto::v1::{self as pb, hold_response::Event as HoldEvent};
use tokio::sync::mpsc;

use super::lease::{HoldEvents, Lease, lease_ended, unknown_lease};
use super::{Broker, Call, Peer};
use crate::error::{Code, Error, Result};

/// What a `Hold` call may leave unread.
const HOLD_BACKLOG: usize = 4096;

pub struct HoldCall {
    peer: Arc<Peer>,
    events: HoldEvents,
}

/// Takes the calls that resume a lease.
pub type Resumptions = mpsc::UnboundedSender<HoldCall>;

impl Broker {
    /// Makes or resumes a lease, which lasts while the receiver is held and the peer's process lives.
    pub fn hold(
        self: &Arc<Self>,
        peer: Arc<Peer>,
        request: pb::HoldRequest,
    ) -> Result<mpsc::Receiver<Result<pb::HoldResponse>>> {
        if self.stopping.is_cancelled() {
            return Err(Error::stopping());
        }
        let (events, receiver) = mpsc::channel(HOLD_BACKLOG);
        let holder = HoldCall { peer, events };
        if request.resume != 0 {
            return self.resume(request.resume, holder).map(|()| receiver);
        }
        let (resumptions, successors) = mpsc::unbounded_channel();
        let resumptions = (request.resumable && holder.peer.is_remote()).then_some(resumptions);
        let lease = self.new_lease(&holder.peer, Some(&holder.events), resumptions)?;
        self.greet(&lease, &holder);
        tokio::spawn(self.clone().keep(lease, holder, successors));
        Ok(receiver)
    }

    fn resume(&self, id: u64, holder: HoldCall) -> Result<()> {
        let lease = self.lease_of(&holder.peer, id)?;
        let resumptions = lease.resumptions.as_ref().ok_or_else(|| {
            let message = "only a lease that was made over TCP, with `resumable`, can be resumed";
            Code::FailedPrecondition.because("NOT_RESUMABLE", message)
        })?;
        resumptions.send(holder).map_err(|_| unknown_lease(id))
    }

    fn greet(&self, lease: &Lease, holder: &HoldCall) {
        let grace = lease.resumptions.as_ref().and(self.settings.lease_grace_time.try_into().ok());
        let event = Some(HoldEvent::Lease(lease.id));
        let _ = holder.events.try_send(Ok(pb::HoldResponse { event, grace }));
    }

    async fn keep(
        self: Arc<Self>,
        lease: Arc<Lease>,
        mut holder: HoldCall,
        mut successors: mpsc::UnboundedReceiver<HoldCall>,
    ) {
        let cause = loop {
            let successor = tokio::select! {
                biased;
                cause = lease.ended.wait() => break cause.clone(),
                () = self.stopping.cancelled() => break Error::stopping(),
                Some(successor) = successors.recv() => successor,
                why = self.abandoned(&lease, &holder) => break lease_ended(why),
            };
            // Its caller has given that connection up, and its open calls would keep streams bound.
            if !Arc::ptr_eq(&holder.peer, &successor.peer) {
                holder.peer.cut.cancel();
            }
            holder = successor;
            self.greet(&lease, &holder);
        };
        self.end_lease(&lease, &cause);
        drop(lease);
        successors.close();
        while let Ok(late) = successors.try_recv() {
            let _ = late.events.try_send(Err(cause.clone()));
        }
        let _ = holder.events.send(Err(cause)).await;
    }

    /// Ends when the lease should, and says why.
    async fn abandoned(&self, lease: &Lease, HoldCall { peer, events }: &HoldCall) -> &'static str {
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
        tokio::time::sleep(self.settings.lease_grace_time).await;
        "its Hold call broke, and was not resumed in time"
    }
}

impl Call {
    pub fn release(&self) {
        self.broker.end_lease(&self.lease, &lease_ended("it was released"));
    }
}
