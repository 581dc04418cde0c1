//! Memory that the daemon does not own: a client's publications, and imports from other servers.
//!
//! Only a name's exporter can add to its whitelist, so the daemon relays each TGID to the owner.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use npud_acl::IpcName;
use npud_proto::v1::{self as pb, hold_response::Event as HoldEvent};
use tokio::sync::oneshot;

use super::claims::Claimant;
use super::directory::{Listing, not_found};
use super::fields::{duration, quoted, within};
use super::grants::Grants;
use super::handles::{HeldBuffer, Object, unknown};
use super::lease::Lease;
use super::memory::check_not_empty;
use super::process::ProcessKey;
use super::share::Share;
use super::{Broker, Call};
use crate::device::{BufferKind, Importer};
use crate::error::{Code, Error, Result};
use crate::text::counted;
use crate::trace::Kind;

/// How long an owner has to answer an order.
const OWNER_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Relay {
    /// The orders that await an answer, each with the lease that must give it.
    orders: DashMap<u64, (u64, oneshot::Sender<String>)>,
}

pub struct Publication {
    pub owner: ProcessKey,
    lease: Arc<Lease>,
    ipc_name: IpcName,
    listing: Option<Listing>,
}

/// A publication that is waiting for its last user.
pub struct Withdrawal {
    share: Arc<Share>,
    released: Shared<BoxFuture<'static, ()>>,
}

/// Runs when dropped, so that a cancelled call cleans up too.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Publication {
    /// Sends the order now. The future gives the name once the owner has carried it out.
    pub fn whitelist(
        &self,
        broker: &Arc<Broker>,
        importer: Importer,
    ) -> impl Future<Output = Result<IpcName>> + Send + use<> {
        let (broker, lease, name) = (broker.clone(), self.lease.clone(), self.ipc_name.clone());
        let order = broker.handles.mint();
        let (reply, answer) = oneshot::channel();
        broker.relay.orders.insert(order, (lease.id, reply));
        let forget = Finally(move || drop(broker.relay.orders.remove(&order)));
        let Importer { bare_tgid, sdid } = importer;
        let ipc_name = Bytes::copy_from_slice(name.as_bytes());
        let event = HoldEvent::Whitelist(pb::WhitelistOrder { order, ipc_name, bare_tgid, sdid });
        if let Some(hold) = lease.hold.as_ref().and_then(|hold| hold.upgrade()) {
            // An owner whose backlog is full has stopped reading, and runs into the timeout.
            let _ = hold.try_send(Ok(pb::HoldResponse { event: Some(event), grace: None }));
        }
        async move {
            let _forget = forget;
            tokio::select! {
                Ok(error) = answer => if error.is_empty() {
                    Ok(name)
                } else {
                    let message = format!("the buffer's owner could not whitelist the process: {}", quoted(&error));
                    Err(Code::FailedPrecondition.because("OWNER_REFUSED", message))
                },
                _ = lease.ended.wait() => Err(owner_gone()),
                () = tokio::time::sleep(OWNER_PATIENCE) => {
                    let message = format!("the buffer's owner did not answer within {OWNER_PATIENCE:?}; it may be stopped");
                    Err(Code::DeadlineExceeded.because("OWNER_SILENT", message))
                }
            }
        }
    }
}

fn owner_gone() -> Error {
    Code::Aborted
        .because("OWNER_GONE", "the process that published the buffer has ended, or lost its lease")
}

impl Call {
    pub async fn publish(&self, request: pb::PublishRequest) -> Result<u64> {
        let broker = &self.broker;
        let chip = self.chip(request.device)?;
        let ipc_name = ipc_name(&request.ipc_name)?;
        check_not_empty(request.size_bytes)?;
        let grants = Grants::new(&request.grants)?;
        let process = self.local_process()?.clone();
        if self.lease.hold.is_none() {
            let message =
                "publishing needs a lease from Hold, where the owner gets its whitelist orders";
            return Err(Code::FailedPrecondition.because("LEASE_NOT_HELD", message));
        }
        let handle = broker.handles.mint();
        let listing = match request.name {
            Some(name) => {
                let name = self.own_name(Some(name))?;
                Some(
                    broker
                        .publication_names
                        .take(&name, handle)
                        .map_err(|_| name.taken("another publication"))?,
                )
            }
            None => None,
        };
        let claim = broker.claims.claim(&ipc_name, Claimant::Publisher(process.key()))?;
        let publication =
            Publication { owner: process.key(), lease: self.lease.clone(), ipc_name, listing };
        let daemon = Importer { bare_tgid: broker.check_pid_namespace()?, sdid: None };
        let chip = chip.open().await?;
        publication.whitelist(broker, daemon).await?;
        let buffer = claim.open(chip, request.size_bytes, BufferKind::Published).await?;
        self.note(Kind::Ipc, "publish", buffer.chip().id, |record| record.size_bytes = buffer.size);
        let share = Some(Share::new(handle, &buffer, Some(publication)));
        self.add_as(handle, Object::Buffer(HeldBuffer { buffer, grants, share }))?;
        self.audit_grants(("buffer", handle), &request.grants);
        broker.publication_names.announce_change();
        Ok(handle)
    }

    pub async fn import(&self, request: pb::ImportRequest) -> Result<u64> {
        let chip = self.chip(request.device)?;
        let ipc_name = ipc_name(&request.ipc_name)?;
        check_not_empty(request.size_bytes)?;
        if chip.facts.super_pod_id.is_none() {
            let message = format!(
                "device {} is in no super pod; to share memory of this host, publish it",
                chip.id
            );
            return Err(Code::Unimplemented.because("NO_SUPER_POD", message));
        }
        let claim =
            self.broker.claims.claim(&ipc_name, Claimant::Importer(self.peer.identity.clone()))?;
        let buffer = claim.open(chip.open().await?, request.size_bytes, BufferKind::Remote).await?;
        self.note(Kind::Ipc, "import", chip.id, |record| record.size_bytes = buffer.size);
        self.add(Object::Buffer(HeldBuffer { buffer, grants: Arc::default(), share: None }))
    }

    pub fn answer_whitelist(&self, request: pb::AnswerWhitelistRequest) -> Result<()> {
        let order = self
            .broker
            .relay
            .orders
            .remove_if(&request.order, |_, (lease, _)| *lease == self.lease.id);
        let (_, (_, reply)) = order.ok_or_else(|| unknown("order", request.order))?;
        let _ = reply.send(request.error);
        Ok(())
    }

    pub async fn withdraw(&self, request: pb::WithdrawRequest) -> Result<()> {
        let (handle, timeout) = (request.buffer, duration(request.timeout, "timeout")?);
        let withdrawal = self.begin_withdrawal(handle)?;
        if self.while_leased(within(timeout, withdrawal.released.clone()).map(Ok)).await?.is_none()
        {
            let attachments = counted(withdrawal.share.importers().len(), "attachment");
            let message =
                format!("the publication is still in use, with {attachments}; keep its memory");
            return Err(Code::DeadlineExceeded.because("STILL_IN_USE", message));
        }
        // A second call may have got here first.
        let _ = self.take("buffer", handle, |_| Some(()));
        Ok(())
    }

    fn begin_withdrawal(&self, handle: u64) -> Result<Arc<Withdrawal>> {
        let withdrawal = self.broker.handles.change(handle, |entry| match &entry.object {
            _ if !self.owns(entry.owner) => None,
            Object::Withdrawal(withdrawal) => Some(Ok(withdrawal.clone())),
            Object::Buffer(HeldBuffer { buffer, share: Some(share), .. })
                if share.publication.is_some() =>
            {
                share.stop_admitting(unknown("buffer", handle));
                share
                    .publication
                    .iter()
                    .flat_map(|publication| &publication.listing)
                    .for_each(Listing::release);
                let withdrawal = Arc::new(Withdrawal {
                    share: share.clone(),
                    released: buffer.released().boxed().shared(),
                });
                entry.object = Object::Withdrawal(withdrawal.clone());
                Some(Ok(withdrawal))
            }
            Object::Buffer(_) => Some(Err(Code::FailedPrecondition
                .because("NOT_PUBLISHED", "the buffer is no publication; free it"))),
            _ => None,
        });
        withdrawal.unwrap_or_else(|| {
            self.reachable_buffer(handle, |_, _| Err(self.not_the_owner("withdraw a publication")))?
        })
    }

    pub async fn lookup(&self, request: pb::LookupRequest) -> Result<pb::BufferInfo> {
        let (name, wait) = (self.name(request.name)?, duration(request.wait, "wait")?);
        let names = &self.broker.publication_names;
        let found = self.await_name(names, wait, || self.visible_buffer(names.find(&name)?));
        found.await?.ok_or_else(|| not_found(&name, "publication", wait))
    }
}

impl Broker {
    /// Tells a publication's importers that the lease which held `object` has ended.
    pub(super) fn announce_owner_gone(&self, object: &Object) {
        let share = match object {
            Object::Buffer(HeldBuffer { share: Some(share), .. }) => share,
            Object::Withdrawal(withdrawal) => &withdrawal.share,
            _ => return,
        };
        if let Some(publication) = &share.publication {
            publication.listing.iter().for_each(Listing::release);
            share.end(self, &owner_gone());
        }
    }
}

fn ipc_name(bytes: &[u8]) -> Result<IpcName> {
    IpcName::new(bytes)
        .map_err(|problem| Error::invalid("ipc_name", format_args!("is malformed: {problem}")))
}
