//! Resident sets: named tensors that stay on the device after their creator exits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1 as pb;
use prost::Message;

use crate::command::encode_duration;
use crate::connection::calls::rpc;
use crate::connection::handle::{Handle, Kind};
use crate::connection::room::Class;
use crate::{Buffer, Client, Grant, Grantee, Name, Result, SetSummary, Tensor};

const PAGE_BYTES: usize = 1 << 20;

/// A set that no other client can see yet. Dropping the draft frees the name.
pub struct DraftSet {
    handle: Arc<Handle>,
    buffers: Vec<Buffer>,
}

/// A committed set, as it was when it was looked up.
#[non_exhaustive]
pub struct ResidentSet {
    pub summary: SetSummary,
    /// [`Tensor::buffer_index`] is an index into this list.
    pub buffers: Vec<Buffer>,
    pub metadata: BTreeMap<String, String>,
    client: Client,
}

/// What to do about the processes that have a set attached.
#[derive(Clone, Copy, Debug)]
pub enum Eviction {
    /// Wait for them to detach, up to this timeout. After a timeout the set stays.
    Wait(Option<Duration>),
    /// Unmap the memory while they still use it, and notify them.
    Force,
}

impl Client {
    /// Reserves a name. If another creator's draft has the name, this waits up to `wait` for that
    /// draft to end. [`AlreadyExists`](crate::ErrorKind::AlreadyExists) means that it kept the
    /// name.
    pub async fn create_set(
        &self,
        name: impl Into<Name>,
        wait: Option<Duration>,
    ) -> Result<DraftSet> {
        let request = pb::CreateSetRequest { name: Some(name.into()), wait: encode_duration(wait) };
        let create = async move |client: Client| {
            let set = client.set_service().create_set(request).await?.into_inner().set;
            Ok(DraftSet { handle: Handle::new(client, Kind::Draft, set), buffers: Vec::new() })
        };
        self.create(Class::waiting(wait), create).await
    }

    /// Finds a committed set, waiting up to `wait` for it to appear.
    pub async fn lookup_set(
        &self,
        name: impl Into<Name>,
        wait: Option<Duration>,
    ) -> Result<ResidentSet> {
        let request = pb::LookupSetRequest { name: Some(name.into()), wait: encode_duration(wait) };
        let pb::LookupSetResponse { summary, buffers, metadata } =
            self.call(Class::waiting(wait), rpc!(self.set_service(), lookup_set(request))).await?;
        let buffers =
            buffers.into_iter().map(|info| Buffer::borrowed(self.clone(), info)).collect();
        let summary = summary.unwrap_or_default();
        Ok(ResidentSet { summary, buffers, metadata, client: self.clone() })
    }

    /// The committed sets that this client may access, in one namespace or in all.
    pub async fn sets(&self, namespace: Option<&str>) -> Result<Vec<SetSummary>> {
        let request = pb::ListSetsRequest { namespace: namespace.unwrap_or_default().to_owned() };
        Ok(self.call(Class::Control, rpc!(self.set_service(), list_sets(request))).await?.sets)
    }

    pub async fn evict_set(&self, name: impl Into<Name>, eviction: Eviction) -> Result<()> {
        let (force, timeout) = match eviction {
            Eviction::Wait(timeout) => (false, encode_duration(timeout)),
            Eviction::Force => (true, None),
        };
        let request = pb::EvictSetRequest { name: Some(name.into()), force, timeout };
        self.call(Class::Wait, rpc!(self.set_service(), evict_set(request))).await.map(drop)
    }
}

impl DraftSet {
    async fn extend(&self, buffers: Vec<u64>, tensors: Vec<Tensor>) -> Result<()> {
        let request = pb::ExtendSetRequest { set: self.handle.id, buffers, tensors };
        self.handle
            .client
            .call(
                Class::Data(request.encoded_len()),
                rpc!(self.handle.client.set_service(), extend_set(request)),
            )
            .await
            .map(drop)
    }

    /// Adds a shareable buffer that this client owns, and returns its [`Tensor::buffer_index`].
    pub async fn add_buffer(&mut self, buffer: &Buffer) -> Result<u32> {
        self.extend(vec![buffer.handle()], Vec::new()).await?;
        self.buffers.push(buffer.clone());
        Ok(u32::try_from(self.buffers.len() - 1).unwrap_or(u32::MAX))
    }

    /// Adds entries to the manifest, a page at a time.
    pub async fn add_tensors(&mut self, tensors: impl IntoIterator<Item = Tensor>) -> Result<()> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for tensor in tensors {
            bytes += tensor.encoded_len();
            page.push(tensor);
            if bytes >= PAGE_BYTES {
                self.extend(Vec::new(), std::mem::take(&mut page)).await?;
                bytes = 0;
            }
        }
        self.extend(Vec::new(), page).await
    }

    /// Like dropping the draft, but waits for the daemon, so that the name is free at once.
    pub async fn discard(self) -> Result<()> {
        self.handle.release().await
    }

    /// Makes the whole set visible at once. Its buffers are no longer freed with this client.
    pub async fn commit(
        self,
        metadata: BTreeMap<String, String>,
        grants: Vec<Grant>,
    ) -> Result<()> {
        let request = pb::CommitSetRequest { set: self.handle.id, metadata, grants };
        self.handle
            .client
            .call(
                Class::Data(request.encoded_len()),
                rpc!(self.handle.client.set_service(), commit_set(request)),
            )
            .await?;
        for handle in self.buffers.iter().map(|buffer| &buffer.handle).chain([&self.handle]) {
            handle.disown();
        }
        Ok(())
    }
}

impl ResidentSet {
    /// All of the set's tensors, in the order they were added.
    pub async fn manifest(&self) -> Result<Vec<Tensor>> {
        let (mut tensors, mut page_token) = (Vec::new(), String::new());
        loop {
            let request =
                pb::ReadManifestRequest { set: self.summary.set, page_token, page_size: 0 };
            let page = self
                .client
                .call(
                    Class::Data(PAGE_BYTES),
                    rpc!(self.client.set_service(), read_manifest(request)),
                )
                .await?;
            tensors.extend(page.tensors);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(tensors);
            }
        }
    }

    pub async fn grant(&self, grant: Grant) -> Result<()> {
        let target = Some(pb::grant_request::Target::Set(self.summary.set));
        self.client
            .call(
                Class::Control,
                rpc!(
                    self.client.share_service(),
                    grant(pb::GrantRequest { target, grant: Some(grant) })
                ),
            )
            .await?;
        Ok(())
    }

    pub async fn revoke(&self, grantee: Grantee) -> Result<()> {
        let target = Some(pb::revoke_request::Target::Set(self.summary.set));
        let grantee = Some(pb::Grantee { who: Some(grantee) });
        let request = pb::RevokeRequest { target, grantee, destroy_name: false };
        self.client
            .call(Class::Control, rpc!(self.client.share_service(), revoke(request)))
            .await
            .map(drop)
    }
}
