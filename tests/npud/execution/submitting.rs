//! The `Submit` protocol, with no client library.

use futures_util::stream;
use npud_client::ErrorKind;
use npud_proto::v1::stream_service_client::StreamServiceClient;
use npud_proto::v1::{self as pb, command::Kind, memory_service_client::MemoryServiceClient};

use crate::support::*;

/// A stream and a buffer under the default lease, as grpcurl would have them.
struct Bare {
    memory: MemoryServiceClient<tonic::transport::Channel>,
    streams: StreamServiceClient<tonic::transport::Channel>,
    stream: u64,
    buffer: u64,
}

impl Bare {
    async fn new(daemon: &Daemon) -> Self {
        let (mut memory, mut streams) = (
            MemoryServiceClient::new(daemon.channel().await),
            StreamServiceClient::new(daemon.channel().await),
        );
        let allocate =
            pb::AllocateRequest { device: Some(0), size_bytes: 2 * MIB, shareable: false };
        let buffer = memory.allocate(allocate).await.unwrap().into_inner().buffer;
        let stream = streams
            .create_stream(pb::CreateStreamRequest { device: Some(0), ..Default::default() })
            .await
            .unwrap()
            .into_inner()
            .stream;
        Self { memory, streams, stream, buffer }
    }

    fn fill(&self, offset: u64, value: u32) -> pb::FillRequest {
        pb::FillRequest {
            dst: Some(pb::Address::new(self.buffer, offset)),
            size_bytes: 1,
            value,
            stream: self.stream,
        }
    }

    fn read(&self, size_bytes: u64) -> pb::ReadRequest {
        pb::ReadRequest { src: Some(pb::Address::new(self.buffer, 0)), size_bytes, stream: 0 }
    }

    fn batch(&self, commands: impl IntoIterator<Item = Kind>) -> pb::SubmitRequest {
        let commands = commands
            .into_iter()
            .map(|kind| pb::Command { kind: Some(kind), external_id: 0 })
            .collect();
        pb::SubmitRequest { stream: self.stream, commands, ..Default::default() }
    }
}

#[tokio::test]
async fn a_failure_outlives_its_submit_call_until_it_is_acknowledged() {
    let daemon = Daemon::start().await;
    let mut bare = Bare::new(&daemon).await;
    let first = bare.batch([bare.fill(0, 1), bare.fill(1, 256), bare.fill(2, 3)].map(Kind::Fill));
    let later = bare.batch([Kind::Fill(bare.fill(3, 4))]);
    let mut responses =
        bare.streams.submit(stream::iter([first, later])).await.unwrap().into_inner();
    let mut failures = Vec::new();
    let ending = loop {
        match responses.message().await {
            Ok(response) => {
                failures.extend(response.expect("the call ends with the failure").failure)
            }
            Err(status) => break status,
        }
    };
    assert_eq!(ending.code(), tonic::Code::InvalidArgument);
    assert_eq!(
        failures.iter().map(|it| (it.completed_through, it.command)).collect::<Vec<_>>(),
        [(1, 2)]
    );

    let behind = bare.memory.fill(bare.fill(3, 4)).await;
    refusal(behind.map_err(Into::into), ErrorKind::FailedPrecondition, "STREAM_FAILED");
    let acknowledged =
        bare.streams.acknowledge(pb::AcknowledgeRequest { stream: bare.stream }).await.unwrap();
    assert_eq!(acknowledged.into_inner().error.unwrap().reason, "INVALID_FIELD");
    // A refused call of its own changes nothing, so it fails no stream.
    bare.memory.fill(bare.fill(1, 256)).await.unwrap_err();
    bare.memory.fill(bare.fill(4, 5)).await.unwrap();
    assert_eq!(
        bare.memory.read(bare.read(5)).await.unwrap().into_inner().data,
        [1, 0, 0, 0, 5].as_slice()
    );
    daemon.stop().await;
}

#[tokio::test]
async fn a_client_that_ignores_its_credits_and_its_results_cannot_fill_the_daemon() {
    let daemon = Daemon::start().await;
    let mut bare = Bare::new(&daemon).await;
    let (before, batch) =
        (daemon.anonymous_kib(), bare.batch((0..200).map(|_| Kind::Read(bare.read(2 * MIB)))));
    let mut responses =
        bare.streams.submit(stream::iter([batch.clone()])).await.unwrap().into_inner();
    tokio::time::sleep(millis(500)).await;
    assert!(daemon.anonymous_kib() < before + 64 * 1024);
    let mut second = bare.streams.submit(stream::iter([batch])).await.unwrap().into_inner();
    refusal(
        second.message().await.map_err(Into::into),
        ErrorKind::FailedPrecondition,
        "STREAM_BOUND",
    );

    let mut numbers = Vec::new();
    while let Some(response) = responses.message().await.unwrap() {
        numbers.extend(response.results.iter().map(|result| result.number));
        assert_eq!(response.completed_through, numbers.len() as u64);
    }
    assert_eq!(numbers, (1..=200).collect::<Vec<_>>());
    daemon.stop().await;
}

#[tokio::test]
async fn a_refused_batch_fails_its_stream() {
    let daemon = Daemon::start().await;
    let mut bare = Bare::new(&daemon).await;
    let misnumbered =
        pb::SubmitRequest { first_number: 7, ..bare.batch([Kind::Fill(bare.fill(0, 1))]) };
    let too_long = bare.batch(vec![Kind::Fill(bare.fill(0, 1)); 8193]);
    for (batch, kind, reason) in [
        (misnumbered, ErrorKind::InvalidArgument, "INVALID_FIELD"),
        (too_long, ErrorKind::ResourceExhausted, "OVER_LIMIT"),
    ] {
        let mut responses = bare.streams.submit(stream::iter([batch])).await.unwrap().into_inner();
        refusal(responses.message().await.map_err(Into::into), kind, reason);
        refusal(
            bare.memory.fill(bare.fill(1, 1)).await.map_err(Into::into),
            ErrorKind::FailedPrecondition,
            "STREAM_FAILED",
        );
        bare.streams.acknowledge(pb::AcknowledgeRequest { stream: bare.stream }).await.unwrap();
    }
    assert_eq!(bare.memory.read(bare.read(2)).await.unwrap().into_inner().data, [0, 0].as_slice());
    daemon.stop().await;
}
