//! Loads on the daemon's connections, its memory and its async runtime.

mod cancelled_calls;
mod host_memory;
mod pending_waits;
mod raw_http2;
mod request_counts;
mod runtime_turns;
mod stalled_transfers;

use npud_client::ErrorKind;
use npud_proto::v1::memory_service_client::MemoryServiceClient;
use npud_proto::v1::stream_service_client::StreamServiceClient;
use npud_proto::v1::{self as pb, command::Kind};
use tonic::Streaming;
use tonic::transport::Channel;

use crate::support::bare::{self, under};
use crate::support::{Daemon, MIB, Setup, TIMEOUT, refusal, says, within};

/// A lease with one buffer on chip 0.
struct Tenant {
    channel: Channel,
    lease: u64,
    buffer: u64,
    _hold: Streaming<pb::HoldResponse>,
}

impl Tenant {
    async fn new(channel: Channel, size_bytes: u64) -> Self {
        let (lease, _hold) = bare::hold(&channel).await;
        let request = pb::AllocateRequest { device: Some(0), size_bytes, shareable: false };
        let reply = MemoryServiceClient::new(channel.clone()).allocate(under(lease, request)).await;
        Self { channel, lease, buffer: reply.unwrap().into_inner().buffer, _hold }
    }

    fn at(&self, offset: u64) -> Option<pb::Address> {
        Some(pb::Address::new(self.buffer, offset))
    }

    fn read(&self, size_bytes: u64) -> pb::ReadRequest {
        pb::ReadRequest { src: self.at(0), size_bytes, stream: 0 }
    }

    /// Waits until the buffer's first word is 1.
    fn wait(&self) -> Kind {
        let comparison = pb::Comparison::Eq.into();
        Kind::Wait(pb::WaitRequest { word: self.at(0), comparison, value: 1, ..Default::default() })
    }

    fn signal(&self) -> Kind {
        let update = pb::SignalUpdate { word: self.at(0), op: pb::SignalOp::Set.into(), value: 1 };
        Kind::Signal(pb::SignalRequest { update: Some(update), ..Default::default() })
    }

    fn call(
        &self,
        stream: u64,
        kind: Kind,
    ) -> impl Future<Output = npud_client::Result<()>> + use<> {
        let call = bare::call(self.channel.clone(), self.lease, stream, kind);
        async { tokio::time::timeout(3 * TIMEOUT, call).await.unwrap().map(drop) }
    }

    async fn stream(&self) -> u64 {
        bare::create_stream(&self.channel, self.lease, 0).await
    }

    async fn cancel(&self, stream: u64) {
        let mut streams = StreamServiceClient::new(self.channel.clone());
        let cancel = streams.cancel_stream(under(self.lease, pb::CancelStreamRequest { stream }));
        tokio::time::timeout(TIMEOUT, cancel).await.unwrap().unwrap();
    }
}

/// Returns the value of a series, which is 0 until the series exists.
async fn metric(channel: &Channel, series: &str) -> u64 {
    let mut admin = pb::admin_service_client::AdminServiceClient::new(channel.clone());
    let text = admin.get_metrics(pb::GetMetricsRequest {}).await.unwrap().into_inner().text;
    text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).unwrap_or(0)
}

async fn wait_for_calls(channel: &Channel, method: &str, count: u64) {
    let series = format!("npud_calls_total{{method=\"{method}\"}}");
    within(3 * TIMEOUT, &series, async || metric(channel, &series).await >= count).await;
}

fn peak_mib(daemon: &Daemon) -> u64 {
    let status = daemon.proc_file("status");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    peak.unwrap().trim().parse::<u64>().unwrap() / 1024
}

#[track_caller]
fn over_limit<T>(outcome: Result<T, impl Into<npud_client::Error>>) -> String {
    refusal(outcome.map_err(Into::into), ErrorKind::ResourceExhausted, "OVER_LIMIT").to_string()
}
