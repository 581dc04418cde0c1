//! Calls the API without the client library, so that a test can send any handle under any lease.

use npud_client::Result;
use npud_proto::v1::kernel_service_client::KernelServiceClient;
use npud_proto::v1::memory_service_client::MemoryServiceClient;
use npud_proto::v1::signal_service_client::SignalServiceClient;
use npud_proto::v1::stream_service_client::StreamServiceClient;
use npud_proto::v1::{self as pb, command::Kind, command_result::Value};
use npud_ring::ClientMessage;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;
use tonic::transport::Channel;

use super::Daemon;
use super::raw_ring::RawRing;

pub fn under<T>(lease: u64, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert(npud_proto::LEASE_KEY, lease.into());
    request
}

/// Starts a lease, and returns it with its keepalive call.
pub async fn hold(channel: &Channel) -> (u64, Streaming<pb::HoldResponse>) {
    let mut leases = pb::lease_service_client::LeaseServiceClient::new(channel.clone());
    let mut events = leases.hold(pb::HoldRequest::default()).await.unwrap().into_inner();
    match events.message().await.unwrap().unwrap().event {
        Some(pb::hold_response::Event::Lease(lease)) => (lease, events),
        other => panic!("{other:?} came before the lease"),
    }
}

/// Creates a stream that has no `Submit` call or ring.
pub async fn create_stream(channel: &Channel, lease: u64, chip: u32) -> u64 {
    let request = pb::CreateStreamRequest { device: Some(chip), ..Default::default() };
    let mut streams = StreamServiceClient::new(channel.clone());
    streams.create_stream(under(lease, request)).await.unwrap().into_inner().stream
}

/// Clears the failure of a stream that has no `Submit` call or ring, and returns the reason.
pub async fn acknowledge(channel: &Channel, lease: u64, stream: u64) -> Option<String> {
    let mut streams = StreamServiceClient::new(channel.clone());
    let cleared = streams.acknowledge(under(lease, pb::AcknowledgeRequest { stream })).await;
    cleared.unwrap().into_inner().error.map(|error| error.reason)
}

/// Sends a command as a unary call. A `stream` of 0 means no stream.
pub async fn call(channel: Channel, lease: u64, stream: u64, kind: Kind) -> Result<Option<Value>> {
    macro_rules! send {
        ($service:ident.$method:ident($request:ident)) => {{
            $request.stream = stream;
            $service::new(channel).$method(under(lease, $request)).await?.into_inner()
        }};
    }
    fn nothing<T>(_: T) -> Option<Value> {
        None
    }
    Ok(match kind {
        Kind::Write(mut it) => nothing(send!(MemoryServiceClient.write(it))),
        Kind::Fill(mut it) => nothing(send!(MemoryServiceClient.fill(it))),
        Kind::Copy(mut it) => nothing(send!(MemoryServiceClient.copy(it))),
        Kind::Launch(mut it) => nothing(send!(KernelServiceClient.launch(it))),
        Kind::Signal(mut it) => nothing(send!(SignalServiceClient.signal(it))),
        Kind::PutSignal(mut it) => nothing(send!(SignalServiceClient.put_signal(it))),
        Kind::Read(mut it) => Some(Value::Data(send!(MemoryServiceClient.read(it)).data)),
        Kind::Wait(mut it) => Some(Value::Word(send!(SignalServiceClient.wait(it)).value)),
        Kind::Fetch(mut it) => Some(Value::Word(send!(SignalServiceClient.fetch(it)).value)),
        Kind::Test(mut it) => Some(Value::Words(send!(SignalServiceClient.test(it)))),
        other => unimplemented!("no test sends {other:?} this way"),
    })
}

/// A stream with a `Submit` call or a ring on it.
pub struct BoundStream {
    binding: Binding,
    /// The number of the newest command.
    pub sent: u64,
}

enum Binding {
    Submit(mpsc::UnboundedSender<pb::SubmitRequest>, Box<Streaming<pb::SubmitResponse>>),
    Ring(Box<RawRing>),
}

impl BoundStream {
    pub async fn by_submit(channel: &Channel, lease: u64, stream: u64) -> Self {
        let (batches, unsent) = mpsc::unbounded_channel();
        batches.send(pb::SubmitRequest { stream, ..Default::default() }).unwrap();
        let mut streams = StreamServiceClient::new(channel.clone());
        let reports = streams.submit(under(lease, UnboundedReceiverStream::new(unsent))).await;
        Self { binding: Binding::Submit(batches, Box::new(reports.unwrap().into_inner())), sent: 0 }
    }

    pub async fn by_ring(daemon: &Daemon, lease: u64, stream: u64) -> Self {
        Self::on(RawRing::open(daemon, lease, stream).await)
    }

    pub fn on(ring: RawRing) -> Self {
        Self { binding: Binding::Ring(Box::new(ring)), sent: 0 }
    }

    /// Queues the commands in order, without waiting for them.
    pub fn send(&mut self, commands: Vec<Kind>) {
        self.sent += commands.len() as u64;
        match &mut self.binding {
            Binding::Ring(ring) => commands.into_iter().for_each(|kind| ring.send(kind)),
            Binding::Submit(batches, _) => {
                let command = |kind| pb::Command { kind: Some(kind), external_id: 0 };
                let commands = commands.into_iter().map(command).collect();
                batches.send(pb::SubmitRequest { commands, ..Default::default() }).unwrap();
            }
        }
    }

    /// Waits for the results of the commands that were sent, up to the first failure.
    pub async fn finish(&mut self) -> (Vec<pb::CommandResult>, Option<pb::StreamFailure>) {
        let mut results = Vec::new();
        loop {
            let report = match &mut self.binding {
                Binding::Ring(ring) => ring.report().await,
                Binding::Submit(_, reports) => reports.message().await.unwrap().unwrap(),
            };
            results.extend(report.results);
            if report.failure.is_some() || report.completed_through == self.sent {
                return (results, report.failure);
            }
        }
    }

    pub fn acknowledge(&mut self) {
        match &mut self.binding {
            Binding::Ring(ring) => ring.channel.send(&ClientMessage::Acknowledge).unwrap(),
            Binding::Submit(batches, _) => {
                batches.send(pb::SubmitRequest { acknowledge: true, ..Default::default() }).unwrap()
            }
        }
    }
}

/// Frees a buffer at once. The client library would first wait for the commands that use it.
pub async fn free(daemon: &Daemon, client: &npud_client::Client, buffer: &npud_client::Buffer) {
    let request = under(client.identity().lease, pb::FreeRequest { buffer: buffer.handle() });
    MemoryServiceClient::new(daemon.channel().await).free(request).await.unwrap();
}
