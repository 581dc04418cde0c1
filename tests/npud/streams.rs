//! Order on a stream, events, and the `Submit` protocol.

use futures_util::stream;
use npud_client::{Comparison, ErrorKind, Signal, Transfer, Wait};
use npud_proto::v1::stream_service_client::StreamServiceClient;
use npud_proto::v1::{self as pb, command::Kind, memory_service_client::MemoryServiceClient};

use crate::support::*;

#[tokio::test]
async fn commands_run_in_order_under_random_latency_on_each_cann() {
    for cann in ["9.1", "8.1"] {
        let daemon = Setup::default()
            .env("NPUD_SIM_CANN", cann)
            .env("NPUD_SIM_LATENCY", "0us..100us")
            .start()
            .await;
        let client = daemon.client().await;
        let device = client.physical_device(0);
        let (kernels, stream) =
            (Kernels::load(&device).await, device.create_stream().await.unwrap());
        let (total, step) =
            (device.allocate(MIB).await.unwrap(), device.allocate(4).await.unwrap());
        let elsewhere = client.physical_device(1).allocate(8).await.unwrap();
        let mut reads = Vec::new();
        for round in 1..=200_u16 {
            stream.write(&step, floats(&[round.into()])).await.unwrap();
            stream
                .launch(kernels.add().arg(&total).arg(&total).arg(&step).arg(1_u64))
                .await
                .unwrap();
            stream.fill(&step, 4, 0xFF).await.unwrap();
            stream.copy(&[Transfer::new(&elsewhere, &total, 4)]).await.unwrap();
            // Large and small, on this chip and on the other.
            let (source, size) =
                [(&total, MIB), (&total, 4), (&elsewhere, 4)][usize::from(round % 3)];
            reads.push((round, stream.read(source, size).await.unwrap()));
        }
        for (round, read) in reads {
            assert_eq!(read.await.unwrap()[..4], floats(&[f32::from(round * (round + 1) / 2)]));
        }
        daemon.stop().await;
    }
}

#[tokio::test]
async fn more_launches_than_the_queue_or_the_credits_hold_do_not_block_the_worker() {
    let daemon = Daemon::start().await;
    let (client, other) = (daemon.client().await, daemon.client().await);
    let device = client.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    let counter = device.allocate(8).await.unwrap();
    counter.write(4, floats(&[1.0])).await.unwrap();
    let probe = other.physical_device(0).allocate(4).await.unwrap();
    stream.launch(kernels.sleep_ms(1000)).await.unwrap();
    let flood = async {
        for _ in 0..20_000 {
            stream
                .launch(kernels.add().arg(&counter).arg(&counter).arg(counter.at(4)).arg(1_u64))
                .await
                .unwrap();
        }
        stream.read(&counter, 4).await.unwrap().await.unwrap()
    };
    let meanwhile = async {
        tokio::time::sleep(millis(200)).await;
        probe.read(0, 4).await.unwrap();
        assert_eq!(
            counter.read(0, 4).await.unwrap(),
            floats(&[0.0]),
            "the answer waited for the kernel"
        );
    };
    assert_eq!(tokio::join!(flood, meanwhile).0, floats(&[20_000.0]));
    daemon.stop().await;
}

#[tokio::test]
async fn events_order_streams_and_measure_device_time() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let (first, second) = (client.physical_device(0), client.physical_device(1));
    let (producer, consumer) =
        (first.create_stream().await.unwrap(), second.create_stream().await.unwrap());
    let (start, end) = (first.create_event().await.unwrap(), first.create_event().await.unwrap());
    let (kernels, buffer) = (Kernels::load(&first).await, first.allocate(1).await.unwrap());
    refusal(end.since(&start).await, ErrorKind::FailedPrecondition, "EVENT_NOT_COMPLETE");
    refusal(end.wait(Some(millis(10))).await, ErrorKind::DeadlineExceeded, "WAIT_TIMEOUT");
    for round in 1..=3 {
        producer.record(&start).await.unwrap();
        producer.launch(kernels.sleep_ms(30)).await.unwrap();
        producer.fill(&buffer, 1, round).await.unwrap();
        producer.record(&end).await.unwrap();
        consumer.wait_event(&end, None).await.unwrap();
        assert_eq!(consumer.read(&buffer, 1).await.unwrap().await.unwrap(), [round].as_slice());
        assert!(end.since(&start).await.unwrap() >= millis(30));
    }
    refusal(start.since(&end).await, ErrorKind::FailedPrecondition, "EVENTS_REVERSED");

    producer.launch(kernels.plain("fault")).await.unwrap();
    producer.record(&end).await.unwrap();
    consumer.wait_event(&end, None).await.unwrap();
    refusal(consumer.synchronize().await, ErrorKind::Aborted, "EVENT_FAILED");
    daemon.stop().await;
}

#[tokio::test]
async fn cancelling_ends_a_wait_or_a_kernel_and_the_stream_recovers() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    let word = device.allocate(4).await.unwrap();
    for blocked_by_kernel in [false, true] {
        if blocked_by_kernel {
            stream.launch(kernels.plain("hang")).await.unwrap();
        } else {
            drop(stream.wait(Wait::until(&word, Comparison::Eq, 1)).await.unwrap());
        }
        stream.signal(Signal::set(&word, 9)).await.unwrap();
        stays_pending(stream.synchronize()).await;
        stream.cancel().await;
        refusal(stream.synchronize().await, ErrorKind::Cancelled, "CANCELLED");
        assert!(stream.acknowledge().is_some());
        stream.launch(kernels.plain("nop")).await.unwrap();
        assert_eq!(stream.read(&word, 4).await.unwrap().await.unwrap(), [0; 4].as_slice());
    }
    daemon.stop().await;
}

#[tokio::test]
async fn arguments_are_packed_at_their_natural_alignment() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (kernels, vector) = (Kernels::load(&device).await, device.allocate(12).await.unwrap());
    vector.write(0, floats(&[1.0; 3])).await.unwrap();
    // Two 32-bit values make up the kernel's 64-bit count, and so do one and the padding behind it.
    let add = kernels.add().arg(&vector).arg(&vector).arg(&vector);
    client.launch(add.clone().arg(2).arg(0.0_f32)).await.unwrap();
    client.launch(add.arg(1).arg(u64::MAX)).await.unwrap();
    assert_eq!(vector.read(0, 12).await.unwrap(), floats(&[4.0, 2.0, 1.0]));
    daemon.stop().await;
}

#[tokio::test]
async fn a_cancel_does_not_overtake_an_acknowledgement() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    for _ in 0..5 {
        stream.launch(kernels.plain("hang")).await.unwrap();
        tokio::time::timeout(PATIENCE, stream.cancel()).await.unwrap();
        stream.acknowledge();
    }
    daemon.stop().await;
}

#[tokio::test]
async fn an_event_outlives_its_streams_and_keeps_none_of_their_contexts() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (kernels, event) = (Kernels::load(&device).await, device.create_event().await.unwrap());
    let dropped = device.create_stream().await.unwrap();
    dropped.launch(kernels.plain("hang")).await.unwrap();
    stays_pending(dropped.synchronize()).await;
    dropped.record(&event).await.unwrap();
    drop(dropped);
    refusal(event.wait(Some(PATIENCE)).await, ErrorKind::Aborted, "EVENT_FAILED");

    let stream = device.create_stream().await.unwrap();
    stream.record(&event).await.unwrap();
    event.wait(Some(PATIENCE)).await.unwrap();
    stream.launch(kernels.plain("fault")).await.unwrap();
    stream.failure().await;
    within(PATIENCE, "the contexts' end", async || daemon.live("context") == 1).await;
    assert_eq!(event.since(&event).await.unwrap(), millis(0));
    daemon.stop().await;
}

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
