//! Making a resident set.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1 as pb;
use prost::Message;

use super::set::PAGE_BYTES;
use crate::command::encode_duration;
use crate::connection::calls::rpc;
use crate::connection::handle::{Handle, Kind};
use crate::connection::room::Class;
use crate::{Buffer, Client, Grant, Name, Result, Tensor};

/// A set that no other client can see yet. Dropping the draft frees the name.
pub struct DraftSet {
    handle: Arc<Handle>,
    buffers: Vec<Buffer>,
}

#[derive(Clone, Debug, Default)]
pub struct DraftOptions {
    /// Any text that says what the set is made from. A reader can demand it.
    pub fingerprint: String,
    /// Lets the commit take the name from a committed set, and keep that set's grants. The
    /// importers of the old version keep it until they detach.
    pub replace: bool,
    /// How long to wait while another creator's draft has the name.
    pub wait: Option<Duration>,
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

    /// Like [`create_set`](Self::create_set), with options. It returns `None` only with
    /// [`replace`](DraftOptions::replace), if the committed set is intact and has this fingerprint.
    pub async fn begin_set(
        &self,
        name: impl Into<Name>,
        DraftOptions { fingerprint, replace, wait }: DraftOptions,
    ) -> Result<Option<DraftSet>> {
        let name = Some(name.into());
        let request =
            pb::BeginSetRequest { name, wait: encode_duration(wait), fingerprint, replace };
        let begin = async move |client: Client| {
            let set = client.set_service().begin_set(request).await?.into_inner().set;
            let handle = set.map(|set| Handle::new(client, Kind::Draft, set));
            Ok(handle.map(|handle| DraftSet { handle, buffers: Vec::new() }))
        };
        self.create(Class::waiting(wait), begin).await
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

    /// Gives the CRC-32 of each tensor that has been added, in order, as zlib computes it. Without
    /// these, the daemon reads the tensors back during the commit.
    pub async fn add_hashes(&mut self, hashes: &[u32]) -> Result<()> {
        for page in hashes.chunks(PAGE_BYTES / 5) {
            let (request, client) = (
                pb::AddHashesRequest { set: self.handle.id, hashes: page.into() },
                &self.handle.client,
            );
            let class = Class::Data(request.encoded_len());
            client.call(class, rpc!(client.set_service(), add_hashes(request))).await?;
        }
        Ok(())
    }

    /// Like dropping the draft, but waits for the daemon, so that the name is free at once.
    pub async fn discard(self) -> Result<()> {
        self.handle.release().await
    }

    /// Makes the whole set visible at once. Its buffers are no longer freed with this client.
    /// Finish all writes first, because the tensors' hashes are taken now.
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
