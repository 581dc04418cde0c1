//! One client: its connection, its present lease, and the calls that are no commands.

use std::collections::hash_map::{Entry, HashMap};

use bytes::Bytes;
use npud_client::{Name, Result};
use npud_proto::v1::kernel_service_client::KernelServiceClient;
use npud_proto::v1::lease_service_client::LeaseServiceClient;
use npud_proto::v1::memory_service_client::MemoryServiceClient;
use npud_proto::v1::set_service_client::SetServiceClient;
use npud_proto::v1::share_service_client::ShareServiceClient;
use npud_proto::v1::{self as pb, command_result::Value};
use tonic::Streaming;
use tonic::transport::Channel;

use super::step::{CHIPS, User, Way};
use super::wire::Functions;
use crate::support::bare::{self, BoundStream, under};
use crate::support::*;

pub struct Seat {
    pub channel: Channel,
    pub lease: u64,
    pub hold: Option<Streaming<pb::HoldResponse>>,
    pub functions: Functions,
    /// By chip and way.
    streams: HashMap<(u32, u8), (u64, Option<BoundStream>)>,
}

impl Seat {
    pub async fn connect(server: &TlsServer, user: User) -> Self {
        let channel = match user {
            User::Local => server.daemon.channel().await,
            User::Certificate(name) => server.channel(name).await,
            User::PlainTcp => server.plain_channel().await,
        };
        Self::begin(channel).await
    }

    /// With a new lease.
    pub async fn begin(channel: Channel) -> Self {
        let ((lease, hold), mut functions) = (bare::hold(&channel).await, Functions::new());
        for chip in 0..CHIPS {
            let binary = npud_sim::kernel_object_naming(&["nop", "fault", "copy_bytes"]).into();
            let request =
                pb::LoadModuleRequest { device: Some(chip), binary, ..Default::default() };
            let mut kernels = KernelServiceClient::new(channel.clone());
            let loaded = kernels.load_module(under(lease, request)).await.unwrap().into_inner();
            functions.extend(loaded.functions.into_iter().map(|it| ((chip, it.name), it.function)));
        }
        Self { channel, lease, hold: Some(hold), functions, streams: HashMap::new() }
    }

    /// Its handle, and its binding unless it takes calls.
    pub async fn stream(
        &mut self,
        daemon: &Daemon,
        chip: u32,
        way: Way,
    ) -> &mut (u64, Option<BoundStream>) {
        let (channel, lease, key) = (&self.channel, self.lease, (chip, way as u8));
        if let Entry::Vacant(entry) = self.streams.entry(key) {
            let stream = bare::create_stream(channel, lease, chip).await;
            let bound = match way {
                Way::Calls => None,
                Way::Submit => Some(BoundStream::by_submit(channel, lease, stream).await),
                Way::Ring => Some(BoundStream::by_ring(daemon, lease, stream).await),
            };
            entry.insert((stream, bound));
        }
        self.streams.get_mut(&key).unwrap()
    }

    pub fn memory(&self) -> MemoryServiceClient<Channel> {
        MemoryServiceClient::new(self.channel.clone())
    }

    pub fn shares(&self) -> ShareServiceClient<Channel> {
        ShareServiceClient::new(self.channel.clone())
    }

    pub async fn who_am_i(&self) -> Result<pb::WhoAmIResponse> {
        let mut leases = LeaseServiceClient::new(self.channel.clone());
        Ok(leases.who_am_i(under(self.lease, pb::WhoAmIRequest {})).await?.into_inner())
    }

    pub async fn release(&self) {
        let mut leases = LeaseServiceClient::new(self.channel.clone());
        leases.release(under(self.lease, pb::ReleaseRequest {})).await.unwrap();
    }

    pub async fn attach_and_detach(&self, lease: u64, buffer: u64) -> Result<()> {
        let request = under(lease, pb::AttachRequest { buffer, ..Default::default() });
        let attachment = self.shares().attach(request).await?.into_inner().attachment;
        self.shares().detach(under(lease, pb::DetachRequest { attachment })).await.unwrap();
        Ok(())
    }

    /// The set is named after its one buffer.
    pub async fn commit(&self, buffer: u64) -> Result<()> {
        let (mut sets, lease) = (SetServiceClient::new(self.channel.clone()), self.lease);
        let request = pb::CreateSetRequest { name: set_name(buffer), wait: None };
        let set = sets.create_set(under(lease, request)).await?.into_inner().set;
        let request = pb::ExtendSetRequest { set, buffers: vec![buffer], tensors: vec![] };
        sets.extend_set(under(lease, request)).await?;
        sets.commit_set(under(lease, pb::CommitSetRequest { set, ..Default::default() })).await?;
        Ok(())
    }

    pub async fn evict(&self, buffer: u64) -> Result<()> {
        let request = pb::EvictSetRequest { name: set_name(buffer), ..Default::default() };
        SetServiceClient::new(self.channel.clone()).evict_set(under(self.lease, request)).await?;
        Ok(())
    }

    pub async fn upload(&self, lease: u64, dst: Option<pb::Address>, data: Vec<u8>) -> Result<()> {
        let header = pb::UploadRequest { dst, size_bytes: data.len() as u64, data: Bytes::new() };
        let chunk =
            |data| pb::UploadRequest { data: Bytes::copy_from_slice(data), ..Default::default() };
        let chunks = data.chunks(data.len() / 3 + 1).map(chunk);
        let requests: Vec<_> = [header].into_iter().chain(chunks).collect();
        self.memory().upload(under(lease, tokio_stream::iter(requests))).await?;
        Ok(())
    }

    pub async fn download(&self, lease: u64, src: Option<pb::Address>, size: u64) -> Result<Value> {
        let request = under(lease, pb::DownloadRequest { src, size_bytes: size });
        let (mut chunks, mut data) = (self.memory().download(request).await?.into_inner(), vec![]);
        while let Some(chunk) = chunks.message().await? {
            data.extend_from_slice(&chunk.data);
        }
        Ok(Value::Data(data.into()))
    }
}

fn set_name(buffer: u64) -> Option<Name> {
    Some(Name::new("model", buffer.to_string()))
}
