//! Memory that the daemon does not own: a client's publications, and imports from other servers.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use npud_acl::IpcName;
use npud_proto::v1 as pb;

use super::Shares;
use super::claims::Claimant;
use super::names::Name;
use super::relay::Publication;
use super::state::Share;
use crate::broker::access::{Grants, audit};
use crate::broker::fields::{duration, within};
use crate::broker::lease::{Call, Ending, Holding, Object, unknown_handle};
use crate::broker::memory::{BufferEntry, Sharing, check_not_empty};
use crate::device::{BufferKind, Importer};
use crate::error::{Because, Error, Reason, Result};
use crate::text::counted;
use crate::trace::{self, Kind};

/// A withdrawn publication, whose owner is waiting for the last user to leave.
struct Withdrawal {
    share: Arc<Share>,
    released: Shared<BoxFuture<'static, ()>>,
}

impl Shares {
    pub async fn publish_range(&self, call: &Call, range: pb::PublishRangeRequest) -> Result<u64> {
        let pb::PublishRangeRequest { device, ipc_name, size_bytes, name, grants, offset_bytes } =
            range;
        let request = pb::PublishRequest { device, ipc_name, size_bytes, name, grants };
        self.publish(call, request, offset_bytes).await
    }

    pub async fn publish(
        &self,
        call: &Call,
        request: pb::PublishRequest,
        offset: u64,
    ) -> Result<u64> {
        audit::look_up_grantees(&request.grants).await;
        let (chip, size) = (call.peer.chip(&self.host, request.device)?, request.size_bytes);
        let ipc_name = ipc_name(&request.ipc_name)?;
        check_not_empty(size)?;
        let end = offset.checked_add(size).ok_or_else(|| {
            Error::invalid(
                "offset_bytes",
                format_args!("is {offset}, which overflows with the size"),
            )
        })?;
        let (grants, owner) = (Grants::new(&request.grants)?, self.local_process(call)?.key());
        if call.lease.events.is_none() {
            let message =
                "publishing needs a lease from Hold, where the owner gets its whitelist orders";
            return Err(Reason::LeaseNotHeld.because(message));
        }
        let handle = call.lease.handles.next_handle();
        let take_name = |name| {
            let name = Name::owned_by(call, Some(name))?;
            self.publication_names
                .take(&name, handle)
                .map_err(|_| name.taken("another publication"))
        };
        let listing = request.name.map(take_name).transpose()?;
        let claim = self.claims.claim(chip, &ipc_name, Claimant::Publisher(owner))?;
        let (lease, relay) = (call.lease.clone(), self.relay.clone());
        let publication = Publication { owner, lease, ipc_name, offset, listing, relay };
        let daemon = Importer { bare_tgid: self.host.check_pid_namespace()?, sdid: None };
        let open = chip.open(call.owner()).await?;
        publication.whitelist(daemon).await?;
        let entry = BufferEntry::new(
            handle,
            claim.open(open, offset..end, BufferKind::Published).await?,
            grants,
        );
        trace::note(Kind::Ipc, "publish", Some(chip.id), &call.origin, |it| it.size_bytes = size);
        entry
            .sharing
            .get_or_init(|| Share::new(&entry, self.leases.notices.clone(), Some(publication)));
        call.add_all(&[(handle, Arc::new(entry))])?;
        call.peer.audit_grants(("buffer", handle), &request.grants);
        self.publication_names.announce_change();
        Ok(handle)
    }

    pub async fn import(&self, call: &Call, request: pb::ImportRequest) -> Result<u64> {
        let (chip, size) = (call.peer.chip(&self.host, request.device)?, request.size_bytes);
        let (ipc_name, id) = (ipc_name(&request.ipc_name)?, chip.id);
        check_not_empty(size)?;
        if chip.facts.super_pod_id.is_none() {
            let message =
                format!("device {id} is in no super pod; to share memory of this host, publish it");
            return Err(Reason::NoSuperPod.because(message));
        }
        let claim =
            self.claims.claim(chip, &ipc_name, Claimant::Importer(call.peer.identity.clone()))?;
        let buffer =
            claim.open(chip.open(call.owner()).await?, 0..size, BufferKind::Remote).await?;
        trace::note(Kind::Ipc, "import", Some(id), &call.origin, |it| it.size_bytes = size);
        call.add(|handle| BufferEntry::new(handle, buffer, Arc::default()))
    }

    pub fn answer_whitelist(&self, call: &Call, request: pb::AnswerWhitelistRequest) -> Result<()> {
        let order = self.relay.remove_if(&request.order, |_, (lease, _)| *lease == call.lease.id);
        let (_, (_, reply)) = order.ok_or_else(|| unknown_handle("order", request.order))?;
        let _ = reply.send(request.error);
        Ok(())
    }

    pub async fn withdraw(&self, call: &Call, request: pb::WithdrawRequest) -> Result<()> {
        let (handle, timeout) = (request.buffer, duration(request.timeout, "timeout")?);
        let withdrawal =
            self.begin_withdrawal(call, handle).or_else(|it| call.find(handle).ok_or(it))?;
        if call.while_leased(within(timeout, withdrawal.released.clone()).map(Ok)).await?.is_none()
        {
            let attachments = counted(withdrawal.share.importers().len(), "attachment");
            let message =
                format!("the publication is still in use, with {attachments}; keep its memory");
            return Err(Reason::StillInUse.because(message));
        }
        // A second call may have released it first.
        let _ = call.release::<Withdrawal>(handle);
        Ok(())
    }

    fn begin_withdrawal(&self, call: &Call, handle: u64) -> Result<Arc<Withdrawal>> {
        let (withdrawal, owner) = BufferEntry::reach(call, handle, |entry, owner| {
            if !call.owns(owner) {
                return Err(call.peer.not_the_owner("withdraw a publication"));
            }
            let share = self.share_of(entry).filter(|share| share.publication.is_some());
            let share = share.ok_or_else(|| {
                Reason::NotPublished.because("the buffer is no publication; free it")
            })?;
            Ok((
                Arc::new(Withdrawal { share, released: entry.buffer.released().boxed().shared() }),
                owner,
            ))
        })??;
        withdrawal.share.refuse_attaches(unknown_handle("buffer", handle));
        withdrawal.share.publication.iter().for_each(Publication::release_name);
        call.lease.handles.replace(handle, owner, withdrawal.clone());
        Ok(withdrawal)
    }

    pub async fn lookup(&self, call: &Call, request: pb::LookupRequest) -> Result<pb::BufferInfo> {
        let (name, wait) = (Name::parse(call, request.name)?, duration(request.wait, "wait")?);
        let visible = |handle| BufferEntry::find(call, handle, |entry, _| entry.info());
        self.publication_names.look_up(call, &name, "publication", wait, visible).await
    }
}

impl Object for Withdrawal {
    fn kind() -> &'static str {
        "buffer"
    }

    /// A reset releases the memory, which completes the withdrawal in the usual way.
    fn is_on(&self, _: u32) -> bool {
        false
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Nothing
    }

    fn end(&self, ending: Ending<'_>) {
        self.share.on_handle_end(ending);
    }
}

fn ipc_name(bytes: &[u8]) -> Result<IpcName> {
    IpcName::new(bytes).map_err(|it| Error::invalid("ipc_name", format_args!("is malformed: {it}")))
}
