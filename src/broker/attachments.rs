//! Attachments. One belongs to its process, not to a lease or a connection.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use npud_proto::v1::{self as pb, attach_response::Name};
use tokio::sync::watch;
use tokio::time::Instant;

use super::fields::duration;
use super::handles::{HeldBuffer, unknown};
use super::identity::Identity;
use super::process::{Process, ProcessKey};
use super::share::{Applicant, Share, not_shareable};
use super::{Broker, Call, Peer};
use crate::device::Importer;
use crate::error::{Code, Error, Result};
use crate::quota::{Charge, Payer, Resource};
use crate::trace::{self, Kind, Origin};

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);
const LONGEST_TIME_LIMIT: Duration = Duration::from_secs(3600);

pub type Attachments = DashMap<u64, Attachment>;

pub struct Attachment {
    pub share: Arc<Share>,
    pub process: Option<ProcessKey>,
    /// Who asked for it.
    pub caller: Identity,
    /// The owner that attached another process, and so may detach it.
    sponsor: Option<Identity>,
    /// For a process on another server. Dropping it ends the watching task.
    expiry: watch::Sender<Option<Instant>>,
    /// For the record of its end.
    traced: (u32, Origin),
    _charge: Charge,
}

/// Detaches unless it is disarmed, so that a failed or cancelled call leaves nothing.
struct Unconfirmed<'a>(Option<(&'a Broker, u64)>);

impl Drop for Unconfirmed<'_> {
    fn drop(&mut self) {
        if let Some((broker, attachment)) = self.0 {
            broker.end_attachment(attachment);
        }
    }
}

impl Call {
    pub async fn attach(&self, request: pb::AttachRequest) -> Result<pb::AttachResponse> {
        let (held, owner) =
            self.reachable_buffer(request.buffer, |held, owner| (held.clone(), owner))?;
        let HeldBuffer { buffer, grants, share } = held;
        self.peer.check_use(buffer.chip().id)?;
        let share = share.ok_or_else(not_shareable)?;
        buffer.chip().health.check_admits()?;
        let is_owner = self.owns(owner);
        if request.bare_tgid.is_some() && !is_owner {
            return Err(self.not_the_owner("attach another process"));
        }
        let (importer, process) = self.importer(&request)?;
        let key = process.as_ref().map(|process| process.key());
        if key.is_some() && share.publication.as_ref().map(|publication| publication.owner) == key {
            let message = "that process published the buffer, and the driver lets no process open its own name";
            return Err(Code::FailedPrecondition.because("OWN_PUBLICATION", message));
        }
        let expiry = importer.sdid.map(|_| expiry_after(request.time_limit)).transpose()?;
        let (device, size_bytes) = (buffer.chip().id, buffer.size);

        let _charge = self.peer.charge(Resource::Handles, 1)?;
        let attachment = self.broker.handles.mint();
        let applicant = Applicant {
            attachment,
            importer,
            process: key,
            grants: (!is_owner).then_some(&grants),
        };
        let name = share.attach(self, buffer, applicant)?;
        let (expiry, renewals) = watch::channel(expiry);
        let sponsor = request.bare_tgid.map(|_| self.peer.identity.clone());
        self.broker.attachments.insert(
            attachment,
            Attachment {
                share,
                process: key,
                caller: self.peer.identity.clone(),
                sponsor,
                expiry,
                traced: (device, self.origin),
                _charge,
            },
        );
        tokio::spawn(self.broker.clone().watch_attachment(attachment, process, renewals));

        let mut unconfirmed = Unconfirmed(Some((&self.broker, attachment)));
        let name = name.await?;
        unconfirmed.0 = None;
        let server = importer.sdid.map(|sdid| format!(" of SDID {sdid}")).unwrap_or_default();
        let (tgid, buffer) = (importer.bare_tgid, request.buffer);
        self.peer
            .audit_grant("attach", format_args!("TGID {tgid}{server} may map buffer {buffer}"));
        self.note(Kind::Ipc, "attach", device, |record| record.size_bytes = size_bytes);
        Ok(pb::AttachResponse {
            attachment,
            name: Some(Name::IpcName(Bytes::copy_from_slice(name.as_bytes()))),
            bare_tgid: importer.bare_tgid,
            device,
            offset_bytes: 0,
            size_bytes,
        })
    }

    /// Who is to be whitelisted, and their process if it is on this host.
    fn importer(&self, request: &pb::AttachRequest) -> Result<(Importer, Option<Arc<Process>>)> {
        if request.sdid.is_none() && request.time_limit.is_some() {
            return Err(Error::invalid(
                "time_limit",
                "is only for a process on another server, named with `sdid`",
            ));
        }
        let process = match (request.bare_tgid, request.sdid) {
            (Some(tgid), _) if tgid == 0 || i32::try_from(tgid).is_err() => {
                return Err(Error::invalid(
                    "bare_tgid",
                    format_args!("is {tgid}, which names no process"),
                ));
            }
            (Some(bare_tgid), sdid @ Some(_)) => return Ok((Importer { bare_tgid, sdid }, None)),
            (None, Some(_)) => return Err(Error::missing("bare_tgid")),
            (Some(tgid), None) => {
                if tgid == self.broker.check_pid_namespace()? {
                    return Err(Error::invalid("bare_tgid", "is the daemon's own"));
                }
                Process::pin(tgid, None).ok_or_else(|| {
                    Code::NotFound
                        .because("UNKNOWN_PROCESS", format!("there is no process {tgid}"))
                        .with("value", tgid)
                })?
            }
            (None, None) => self.local_process()?.clone(),
        };
        Ok((Importer { bare_tgid: process.key().pid, sdid: None }, Some(process)))
    }

    /// The caller's process, whose pid is its bare TGID.
    pub(super) fn local_process(&self) -> Result<&Arc<Process>> {
        if self.peer.user().uid().is_some() {
            self.broker.check_pid_namespace()?;
        }
        self.peer.live_process()
    }
}

impl Broker {
    pub fn detach(&self, peer: &Peer, attachment: u64) -> Result<()> {
        self.with_attachment(peer, attachment, |_| ())?;
        self.end_attachment(attachment);
        Ok(())
    }

    pub fn renew_attachment(&self, peer: &Peer, request: pb::RenewAttachmentRequest) -> Result<()> {
        let expiry = expiry_after(request.time_limit)?;
        self.with_attachment(peer, request.attachment, |attachment| match attachment.process {
            Some(_) => Err(Code::FailedPrecondition.because(
                "NO_TIME_LIMIT",
                "the attachment is of a local process, and lasts as long as that does",
            )),
            None => {
                attachment.expiry.send_replace(Some(expiry));
                Ok(())
            }
        })?
    }

    fn with_attachment<T>(
        &self,
        peer: &Peer,
        handle: u64,
        act: impl FnOnce(&Attachment) -> T,
    ) -> Result<T> {
        let caller = peer.process.as_ref().map(|process| process.key());
        let not_found = || unknown("attachment", handle);
        let attachment = self.attachments.get(&handle).ok_or_else(not_found)?;
        if (caller.is_some() && attachment.process == caller)
            || attachment.sponsor.as_ref() == Some(&peer.identity)
        {
            return Ok(act(&attachment));
        }
        drop(attachment);
        Err(peer.refused("reach another's attachment", not_found()))
    }

    fn end_attachment(&self, handle: u64) {
        if let Some((_, attachment)) = self.attachments.remove(&handle) {
            trace::note(
                Kind::Ipc,
                "detach",
                Some(attachment.traced.0),
                &attachment.traced.1,
                |_| (),
            );
            attachment.share.detach(self, handle);
        }
    }

    async fn watch_attachment(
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
                _ = self.stopping.run_until_cancelled(over) => return self.end_attachment(handle),
            }
        }
    }
}

fn expiry_after(time_limit: Option<prost_types::Duration>) -> Result<Instant> {
    match duration(time_limit, "time_limit")?.unwrap_or(DEFAULT_TIME_LIMIT) {
        limit if limit.is_zero() || limit > LONGEST_TIME_LIMIT => Err(Error::invalid(
            "time_limit",
            format_args!("is {limit:?}; it must be above zero, and an hour at most"),
        )),
        limit => Ok(Instant::now() + limit),
    }
}
