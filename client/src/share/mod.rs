//! The parts of sharing that need no CANN in this process.

pub(crate) mod draft;
pub(crate) mod kept;
pub(crate) mod layout;
pub(crate) mod set;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use npud_proto::v1 as pb;

use crate::command::encode_duration;
use crate::connection::calls::rpc;
use crate::connection::handle::{Handle, Kind};
use crate::connection::room::Class;
use crate::{Buffer, Client, Device, Error, Grant, Grantee, Name, Notice, Result};

/// The process to whitelist for a buffer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Importer {
    ThisProcess,
    /// Another process of this host. Only the buffer's owner may name one.
    Process {
        bare_tgid: u32,
    },
    /// A process on another server of the super pod, such as its npud, and the chip that it will
    /// use. The attachment ends after `time_limit` unless it is renewed.
    SuperPod {
        sdid: u32,
        bare_tgid: u32,
        time_limit: Duration,
    },
}

/// A process's reference to a buffer, and the IPC name for that process to open. Dropping the
/// attachment detaches the process, so close the mapping first.
pub struct Attachment {
    pub(crate) handle: Arc<Handle>,
    pub(crate) details: pb::AttachResponse,
}

impl Buffer {
    /// Gives a grantee access to the buffer. This replaces any earlier grant to that grantee.
    pub async fn grant(&self, grant: Grant) -> Result<()> {
        self.try_grant(grant).await.map(drop)
    }

    /// If any process was whitelisted under the grant, this destroys the name for all importers.
    pub async fn revoke(&self, grantee: Grantee) -> Result<()> {
        self.try_revoke(Some(grantee)).await.map(drop)
    }

    /// Removes the access of all current importers. Use this to revoke a process that was
    /// [whitelisted](Self::whitelist) by its TGID.
    pub async fn destroy_name(&self) -> Result<()> {
        self.try_revoke(None).await.map(drop)
    }

    /// Like [`try_revoke`](Self::try_revoke), this returns whether the call ended a publication.
    pub(crate) async fn try_grant(&self, grant: Grant) -> Result<bool> {
        let request = pb::GrantRequest {
            target: Some(pb::grant_request::Target::Buffer(self.handle())),
            grant: Some(grant),
        };
        Ok(self
            .client()
            .call(Class::Control, rpc!(self.client().share_service(), grant(request)))
            .await?
            .publication_ended)
    }

    /// With no grantee, this destroys the name.
    pub(crate) async fn try_revoke(&self, who: Option<Grantee>) -> Result<bool> {
        let target = Some(pb::revoke_request::Target::Buffer(self.handle()));
        let request = pb::RevokeRequest {
            target,
            grantee: who.map(|_| pb::Grantee { who }),
            destroy_name: who.is_none(),
        };
        Ok(self
            .client()
            .call(Class::Control, rpc!(self.client().share_service(), revoke(request)))
            .await?
            .publication_ended)
    }

    /// Whitelists a process, which then opens the name itself. A publication that does not start
    /// on a page is refused, because the process would map other bytes first.
    pub async fn whitelist(&self, importer: Importer) -> Result<Attachment> {
        self.request_attachment(importer, &[]).await
    }

    /// `switches` are the metadata keys to set to 1.
    pub(crate) async fn request_attachment(
        &self,
        importer: Importer,
        switches: &[&'static str],
    ) -> Result<Attachment> {
        let (bare_tgid, sdid, time_limit) = match importer {
            Importer::ThisProcess => (None, None, None),
            Importer::Process { bare_tgid } => (Some(bare_tgid), None, None),
            Importer::SuperPod { sdid, bare_tgid, time_limit } => {
                (Some(bare_tgid), Some(sdid), Some(time_limit))
            }
        };
        let (buffer, device) = (self.handle(), self.device());
        let request =
            pb::AttachRequest { buffer, bare_tgid, sdid, time_limit: encode_duration(time_limit) };
        let mut request = tonic::Request::new(request);
        for &key in switches {
            request.metadata_mut().insert(key, 1_u64.into());
        }
        let attach = async move |client: Client| {
            let details = client.0.kept.attach(&client, device, request).await?;
            let handle = Handle::new(client, Kind::Attachment, details.attachment);
            Ok(Attachment { handle, details })
        };
        self.client().create(Class::Control, attach).await
    }
}

impl Attachment {
    /// The name for `rtIpcOpenMemory`, without the closing NUL. It may not be valid text.
    pub fn ipc_name(&self) -> Bytes {
        let name = self.details.name.clone();
        name.map(|pb::attach_response::Name::IpcName(name)| name).unwrap_or_default()
    }

    /// The process that was whitelisted.
    pub fn bare_tgid(&self) -> u32 {
        self.details.bare_tgid
    }

    pub fn size(&self) -> u64 {
        self.details.size_bytes
    }

    /// The keeper that holds the memory, if one does. The attachment then outlives the daemon.
    pub fn keeper_bare_tgid(&self) -> Option<u32> {
        self.details.keeper_bare_tgid
    }

    /// Restarts the time limit of an [`Importer::SuperPod`]. If a keeper holds the memory, this
    /// also works after the daemon has restarted.
    pub async fn renew(&self, time_limit: Duration) -> Result<()> {
        let request = pb::RenewAttachmentRequest {
            attachment: self.handle.id,
            time_limit: encode_duration(Some(time_limit)),
        };
        self.handle
            .client
            .call(
                Class::Control,
                rpc!(self.handle.client.share_service(), renew_attachment(request)),
            )
            .await?;
        Ok(())
    }

    /// Waits until the memory is no longer valid, and returns the cause.
    ///
    /// If no [keeper](Self::keeper_bare_tgid) holds the memory, the end of the lease also ends the
    /// wait. With a keeper, the wait continues through any number of restarts of the daemon.
    pub async fn lost(&self) -> Error {
        if self.keeper_bare_tgid().is_some() {
            return self.handle.client.0.notices.loss_of(self.handle.id).await;
        }
        let mut notices = self.handle.client.notices();
        loop {
            match notices.next().await {
                Some(Notice::AttachmentLost { attachment, .. }) if attachment != self.handle.id => {
                }
                Some(Notice::AttachmentLost { cause, .. } | Notice::Disconnected { cause }) => {
                    return cause;
                }
                None => return Error::disconnected("its lease has ended"),
            }
        }
    }

    /// Waits until a newer version has taken the name of the buffer's set. The memory stays valid.
    /// The error is the cause if the memory is [lost](Self::lost) first.
    pub async fn superseded(&self) -> Result<()> {
        tokio::select! {
            biased;
            () = self.handle.client.0.notices.until_superseded(self.handle.id) => Ok(()),
            cause = self.lost() => Err(cause),
        }
    }

    /// Like dropping the attachment, but waits for the daemon. If a keeper holds the memory and no
    /// daemon answers, this succeeds, and the client tells the next daemon in the background.
    pub async fn detach(self) -> Result<()> {
        self.handle.release().await
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Attachment")
            .field("bare_tgid", &self.bare_tgid())
            .finish_non_exhaustive()
    }
}

impl Client {
    /// Finds a publication that this client was granted, waiting up to `wait` for it to appear.
    pub async fn lookup(&self, name: impl Into<Name>, wait: Option<Duration>) -> Result<Buffer> {
        let request = pb::LookupRequest { name: Some(name.into()), wait: encode_duration(wait) };
        let info = self
            .call(Class::waiting(wait), rpc!(self.share_service(), lookup(request)))
            .await?
            .info;
        Ok(Buffer::borrowed(self.clone(), info.unwrap_or_default()))
    }
}

impl Device {
    /// Makes the daemon open a name from another server of the super pod, as a buffer. The name's
    /// owner must have whitelisted this chip's SDID with this daemon's bare TGID.
    pub async fn import(&self, ipc_name: impl Into<Bytes>, size: u64) -> Result<Buffer> {
        let device = self.id();
        let request =
            pb::ImportRequest { device: Some(device), ipc_name: ipc_name.into(), size_bytes: size };
        let import = async move |client: Client| {
            let buffer = client.share_service().import(request).await?.into_inner().buffer;
            let info = pb::BufferInfo { buffer, device, size_bytes: size, shareable: false };
            Ok(Buffer::owned(client, info))
        };
        self.client.create(Class::Control, import).await
    }
}
