//! Attachments. An attachment belongs to its process, and not to a lease or a connection.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use npud_proto::OFFSETS_KEY;
use npud_proto::v1::{self as pb, attach_response::Name};
use scopeguard::ScopeGuard;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Shares;
use super::recorded::save;
use super::state::{AttachRequest, Share, not_shareable};
use super::tally::Counted;
use crate::broker::access::{Identity, Peer, Process, ProcessKey};
use crate::broker::fields::duration;
use crate::broker::lease::{Call, unknown_handle};
use crate::broker::memory::BufferEntry;
use crate::device::{Importer, Writer};
use crate::error::{Because, Error, Reason, Result};
use crate::quota::{Charge, Payer, Resource};
use crate::records::Key;
use crate::trace::{self, Kind, Origin};

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);
pub const LONGEST_TIME_LIMIT: Duration = Duration::from_secs(3600);

pub struct Attachment {
    pub share: Arc<Share>,
    pub(super) process: Option<ProcessKey>,
    pub(super) caller: Identity,
    /// The caller is the owner and has attached another process, so it may also detach that process.
    pub(super) is_for_another: bool,
    /// The caller chose this number, so it can detach even if the reply never reached it.
    pub(super) attempt: Option<u64>,
    /// Only a process on another server has an expiry. Dropping the sender ends the watching task.
    pub(super) expiry: watch::Sender<Option<Instant>>,
    /// The chip and the origin for the trace record of the detach.
    pub(super) traced: (u32, Origin),
    pub(super) _charge: (Charge, Counted),
}

/// What an `Attach` call says in its metadata.
#[derive(Clone, Copy, Default)]
pub struct AttachOptions {
    pub attempt: Option<u64>,
    pub applies_offsets: bool,
    pub accepts_changed: bool,
}

impl Shares {
    pub async fn attach(
        self: &Arc<Self>,
        AttachOptions { attempt, applies_offsets, accepts_changed }: AttachOptions,
        call: &Call,
        request: pb::AttachRequest,
    ) -> Result<pb::AttachResponse> {
        let (buffer, grants, share, is_owner) =
            BufferEntry::reach(call, request.buffer, |it, owner| {
                (
                    Writer::new(it.buffer.clone()),
                    it.grants.clone(),
                    self.share_of(it),
                    call.owns(owner),
                )
            })?;
        let (device, size_bytes) = (buffer.chip().id, buffer.size);
        call.peer.check_use(device)?;
        let share = share.ok_or_else(not_shareable)?;
        buffer.chip().health.check_accepts_work()?;
        let is_for_another = request.bare_tgid.is_some();
        if is_for_another && !is_owner {
            return Err(call.peer.not_the_owner("attach another process"));
        }
        let (importer, watched) = self.importer(call, &request)?;
        let process = watched.as_ref().map(|process| process.key());
        if share.publication.as_ref().is_some_and(|publication| Some(publication.owner) == process)
        {
            let message = "that process published the buffer, and the driver lets no process open its own name";
            return Err(Reason::OwnPublication.because(message));
        }
        let offset_bytes = share.publication.as_ref().map_or(0, |publication| publication.offset);
        if offset_bytes > 0 && !applies_offsets {
            let message = format!(
                "the buffer starts {offset_bytes} bytes into its mapping, and this importer would \
                 ignore that offset; attach with a newer client, or apply `offset_bytes` and send \
                 `{OFFSETS_KEY}: 1`"
            );
            return Err(Reason::OffsetIgnored.because(message).with("offset", offset_bytes));
        }
        let time_limit = importer.sdid.map(|_| time_limit(request.time_limit)).transpose()?;
        let (expiry, renewals) = watch::channel(time_limit.map(|limit| Instant::now() + limit));
        let keeper_bare_tgid = buffer.kept().map(|kept| kept.session.welcome.bare_tgid);
        let counted = self.tally.count(call.peer.user(), process.map(|process| process.pid))?;
        let _charge = (call.peer.charge(Resource::Handles, 1)?, counted);

        let (attachment, grants) =
            (call.lease.handles.next_handle(), (!is_owner).then_some(&*grants));
        let name = share.attach(
            call,
            AttachRequest { attachment, buffer, importer, process, grants, accepts_changed },
        )?;
        let (caller, traced) = (call.peer.identity.clone(), (device, call.origin));
        let entry =
            Attachment { share, process, caller, is_for_another, attempt, expiry, traced, _charge };
        // The request that whitelists the importer also carries this record.
        entry.record(attachment, time_limit.unwrap_or_default());
        self.add_attachment(attachment, entry);
        tokio::spawn(self.clone().watch_attachment(attachment, watched, renewals));
        // A call that fails or is cancelled must leave no attachment.
        let unconfirmed = scopeguard::guard(attachment, |it| drop(self.end_attachment(it)));
        let name = Some(Name::IpcName(Bytes::copy_from_slice(name.await?.as_bytes())));
        ScopeGuard::into_inner(unconfirmed);

        let server = importer.sdid.map(|sdid| format!(" of SDID {sdid}")).unwrap_or_default();
        let (bare_tgid, buffer) = (importer.bare_tgid, request.buffer);
        call.peer.audit_grant(
            "attach",
            format_args!("TGID {bare_tgid}{server} may map buffer {buffer}"),
        );
        trace::note(Kind::Ipc, "attach", Some(device), &call.origin, |it| {
            it.size_bytes = size_bytes
        });
        Ok(pb::AttachResponse {
            attachment,
            name,
            bare_tgid,
            device,
            offset_bytes,
            size_bytes,
            keeper_bare_tgid,
        })
    }

    /// Returns the importer to whitelist, and its process if that is on this host.
    fn importer(
        &self,
        call: &Call,
        request: &pb::AttachRequest,
    ) -> Result<(Importer, Option<Arc<Process>>)> {
        if request.sdid.is_none() && request.time_limit.is_some() {
            let problem = "is only for a process on another server, named with `sdid`";
            return Err(Error::invalid("time_limit", problem));
        }
        let process = match (request.bare_tgid, request.sdid) {
            (Some(tgid), _) if tgid == 0 || i32::try_from(tgid).is_err() => {
                return Err(Error::invalid(
                    "bare_tgid",
                    format!("is {tgid}, which names no process"),
                ));
            }
            (Some(bare_tgid), sdid @ Some(_)) => return Ok((Importer { bare_tgid, sdid }, None)),
            (None, Some(_)) => return Err(Error::missing("bare_tgid")),
            (Some(tgid), None) if tgid == self.host.check_pid_namespace()? => {
                return Err(Error::invalid("bare_tgid", "is the daemon's own"));
            }
            (Some(tgid), None) => named_process(tgid)?,
            (None, None) => self.local_process(call)?.clone(),
        };
        Ok((Importer { bare_tgid: process.key().pid, sdid: None }, Some(process)))
    }

    /// The attachment ends now. The future ends when the next daemon would know that too.
    pub fn detach(
        &self,
        peer: &Peer,
        attachment: u64,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let attempted = self.attempts.get(&(peer.identity.clone(), attachment)).map(|it| *it);
        // Another caller of the same identity must not hide an id by using it as its number.
        let attempted = attempted.filter(|_| !self.attachments.contains_key(&attachment));
        let attachment = attempted.unwrap_or(attachment);
        self.with_attachment(peer, attachment, |_| ()).map(|()| self.end_attachment(attachment))
    }

    pub fn renew_attachment(
        &self,
        peer: &Peer,
        request: pb::RenewAttachmentRequest,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let limit = time_limit(request.time_limit)?;
        let renew = |it: &Attachment| {
            it.process.is_none().then(|| {
                it.expiry.send_replace(Some(Instant::now() + limit));
                it.record(request.attachment, limit);
                save(&it.share)
            })
        };
        self.with_attachment(peer, request.attachment, renew)?.ok_or_else(|| {
            Reason::NoTimeLimit
                .because("the attachment is of a local process, and lasts as long as that does")
        })
    }

    pub fn check_attachment(&self, peer: &Peer, id: u64) -> Result<pb::CheckAttachmentResponse> {
        let share = self.with_attachment(peer, id, |it| it.share.clone())?;
        Ok(pb::CheckAttachmentResponse {
            loss: share.loss_of(id),
            superseded: share.is_superseded(),
        })
    }

    /// Returns each attachment's handle, share, process and caller, with the oldest first.
    pub fn attachments(&self) -> Vec<(u64, Arc<Share>, Option<ProcessKey>, Identity)> {
        let all = self.attachments.iter();
        let mut all: Vec<_> =
            all.map(|it| (*it.key(), it.share.clone(), it.process, it.caller.clone())).collect();
        all.sort_by_key(|&(handle, ..)| handle);
        all
    }

    fn with_attachment<T>(
        &self,
        peer: &Peer,
        handle: u64,
        act: impl FnOnce(&Attachment) -> T,
    ) -> Result<T> {
        let not_found = || unknown_handle("attachment", handle);
        let attachment = self.attachments.get(&handle).ok_or_else(not_found)?;
        let is_own = peer.process.as_ref().is_some_and(|it| Some(it.key()) == attachment.process);
        if is_own || (attachment.is_for_another && attachment.caller == peer.identity) {
            return Ok(act(&attachment));
        }
        drop(attachment);
        Err(peer.refused("reach another's attachment", not_found()))
    }

    pub(super) fn add_attachment(&self, handle: u64, entry: Attachment) {
        if let Some(attempt) = entry.attempt {
            self.attempts.insert((entry.caller.clone(), attempt), handle);
        }
        self.attachments.insert(handle, entry);
    }

    pub(super) fn end_attachment(&self, handle: u64) -> impl Future<Output = Result<()>> + use<> {
        let saving = self.attachments.remove(&handle).map(
            |(_, Attachment { share, traced, caller, attempt, .. })| {
                if let Some(attempt) = attempt {
                    self.attempts.remove_if(&(caller, attempt), |_, &it| it == handle);
                }
                trace::note(Kind::Ipc, "detach", Some(traced.0), &traced.1, |_| ());
                let buffer = share.buffer();
                share.detach(handle);
                if let Some(kept) = buffer.as_ref().and_then(|buffer| buffer.kept()) {
                    kept.erase(&Key::Attachment(handle));
                    kept.erase(&Key::Loss(handle));
                }
                save(&share)
            },
        );
        OptionFuture::from(saving).map(|outcome| outcome.unwrap_or(Ok(())))
    }

    /// Ends the attachment when its process ends, when it expires, or when the daemon stops.
    pub(super) async fn watch_attachment(
        self: Arc<Self>,
        handle: u64,
        process: Option<Arc<Process>>,
        mut renewals: watch::Receiver<Option<Instant>>,
    ) {
        loop {
            let expiry = *renewals.borrow_and_update();
            let over = async {
                match &process {
                    Some(process) => process.ended().await,
                    None => tokio::time::sleep_until(expiry.unwrap_or_else(Instant::now)).await,
                }
            };
            tokio::select! {
                biased;
                renewal = renewals.changed() => if renewal.is_err() { return },
                over = self.leases.stopping.run_until_cancelled(over) => {
                    // A keeper's attachment outlasts a stop, and its process can detach until the end.
                    let is_kept = || self.attachments.get(&handle).is_some_and(|it| it.share.kept().is_some());
                    if over.is_some() || !is_kept() {
                        drop(self.end_attachment(handle));
                    }
                    return;
                }
            }
        }
    }
}

fn named_process(tgid: u32) -> Result<Arc<Process>> {
    let (reason, message) = match Process::pin(tgid, None) {
        Ok(Some(process)) => return Ok(process),
        Ok(None) => (Reason::UnknownProcess, format!("there is no process {tgid}")),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => (
            Reason::OverLimit,
            format!(
                "the daemon has no free file descriptor to look up process {tgid}: {error}; raise \
                 its limit on open files"
            ),
        ),
        Err(error) => {
            (Reason::UnknownProcess, format!("the daemon cannot read /proc/{tgid}: {error}"))
        }
    };
    Err(reason.because(message).with("value", tgid))
}

fn time_limit(stated: Option<prost_types::Duration>) -> Result<Duration> {
    let limit = duration(stated, "time_limit")?.unwrap_or(DEFAULT_TIME_LIMIT);
    if limit.is_zero() || limit > LONGEST_TIME_LIMIT {
        let problem = format!("is {limit:?}; it must be above zero, and an hour at most");
        return Err(Error::invalid("time_limit", problem));
    }
    Ok(limit)
}
