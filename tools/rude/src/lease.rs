//! A lease on a connection of its own, and the ordinary calls that prepare and check a rude act.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use npud_proto::{LEASE_KEY, v1 as pb};
use prost::Message;

use crate::connection::{Call, Connection, Reply, encode, unless_over_limit};
use crate::script::{Module, Target};

pub const ALLOCATE: &str = "MemoryService/Allocate";
pub const COPY: &str = "MemoryService/Copy";
pub const FILL: &str = "MemoryService/Fill";
pub const LAUNCH: &str = "KernelService/Launch";
pub const READ: &str = "MemoryService/Read";
pub const WAIT: &str = "SignalService/Wait";
pub const WRITE: &str = "MemoryService/Write";

/// With this window, the daemon must keep nearly all of a large reply that is not read.
const SMALL_WINDOW: u32 = 16 << 10;
const KNOWN_BYTES: &[u8] = b"These bytes must stay in their buffer, whatever the client does.";

/// Dropping this closes the connection, which ends the lease.
pub struct Lease {
    pub connection: Connection,
    id: String,
    device: Option<u32>,
    /// The buffer that holds [`KNOWN_BYTES`].
    known: u64,
    _hold: Reply,
}

pub fn at(buffer: u64, offset: u64) -> Option<pb::Address> {
    Some(pb::Address::new(buffer, offset))
}

impl Lease {
    pub async fn open(target: &Target) -> Result<Self> {
        Self::with_window(target, SMALL_WINDOW).await
    }

    pub async fn with_window(target: &Target, window: u32) -> Result<Self> {
        let connection = Connection::open(&target.address, window).await?;
        let request = encode(&pb::HoldRequest::default());
        let mut hold =
            connection.start("LeaseService/Hold", &[])?.finish(request).headers().await?;
        let first: pb::HoldResponse = hold.first_message().await?;
        let Some(pb::hold_response::Event::Lease(id)) = first.event else {
            bail!("{first:?} came before the lease");
        };
        let (id, device) = (id.to_string(), Some(target.chip));
        let mut lease = Self { connection, id, device, known: 0, _hold: hold };
        lease.known = lease.allocate(KNOWN_BYTES.len() as u64).await?;
        let write =
            pb::WriteRequest { dst: at(lease.known, 0), data: KNOWN_BYTES.into(), stream: 0 };
        lease.call::<()>(WRITE, &write).await?;
        Ok(lease)
    }

    pub fn start(&self, method: &str) -> Result<Call> {
        self.connection.start(method, &[(LEASE_KEY, &self.id)])
    }

    /// `timeout` is in gRPC's notation, such as `5m` for 5 milliseconds.
    pub fn start_with_timeout(&self, method: &str, timeout: &str) -> Result<Call> {
        self.connection.start(method, &[(LEASE_KEY, &self.id), ("grpc-timeout", timeout)])
    }

    /// Queues a whole request, and does not wait for the reply.
    pub fn send(&self, method: &str, request: &Bytes) -> Result<Call> {
        Ok(self.start(method)?.finish(request.clone()))
    }

    pub async fn call<M: Message + Default>(
        &self,
        method: &'static str,
        request: &impl Message,
    ) -> Result<M> {
        self.send(method, &encode(request))?.reply().await.context(method)
    }

    /// Returns when the daemon has received the small calls that were sent before.
    pub async fn round_trip(&self) -> Result<()> {
        unless_over_limit(self.call::<()>("LeaseService/WhoAmI", &()).await).map(drop)
    }

    pub fn allocation(&self, size_bytes: u64) -> pb::AllocateRequest {
        pb::AllocateRequest { device: self.device, size_bytes, shareable: false }
    }

    pub async fn allocate(&self, size: u64) -> Result<u64> {
        Ok(self.call::<pb::AllocateResponse>(ALLOCATE, &self.allocation(size)).await?.buffer)
    }

    pub async fn create_stream(&self) -> Result<u64> {
        let request = pb::CreateStreamRequest { device: self.device, ..Default::default() };
        let reply = self.call::<pb::CreateStreamResponse>("StreamService/CreateStream", &request);
        Ok(reply.await?.stream)
    }

    pub async fn create_event(&self) -> Result<u64> {
        let request = pb::CreateEventRequest { device: self.device };
        Ok(self.call::<pb::CreateEventResponse>("EventService/CreateEvent", &request).await?.event)
    }

    pub async fn load(&self, module: &Module) -> Result<pb::LoadModuleResponse> {
        let request = pb::LoadModuleRequest {
            device: self.device,
            binary: module.object.clone(),
            sidecar_json: module.sidecar.clone().unwrap_or_default(),
        };
        self.call("KernelService/LoadModule", &request).await
    }

    /// A wait that nothing satisfies. A `stream` of 0 means no stream.
    pub fn endless_wait(&self, stream: u64) -> Bytes {
        let (word, comparison) = (at(self.known, 0), pb::Comparison::Eq.into());
        encode(&pb::WaitRequest { word, comparison, value: 0, timeout: None, stream })
    }

    pub fn small_read(&self) -> pb::ReadRequest {
        pb::ReadRequest { src: at(self.known, 0), size_bytes: KNOWN_BYTES.len() as u64, stream: 0 }
    }

    pub async fn read_known_bytes(&self) -> Result<()> {
        let reply: pb::ReadResponse = self.call(READ, &self.small_read()).await?;
        ensure!(reply.data == KNOWN_BYTES, "the bytes that came back are wrong");
        Ok(())
    }

    /// Checks that the lease still has its bytes. It waits for cancelled calls to give their room back.
    pub async fn check_survival(&self) -> Result<()> {
        let read = async || unless_over_limit(self.read_known_bytes().await);
        while read().await.context("the lease did not survive")?.is_none() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}
