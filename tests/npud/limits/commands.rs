//! The sizes of one command, and how many may be unfinished.

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use npud_client::{Argument, Client, Comparison, Launch, Quorum, Signal, Transfer, Wait};
use npud_proto::v1::signal_service_client::SignalServiceClient;
use npud_proto::v1::stream_service_client::StreamServiceClient;
use npud_proto::v1::trace_service_client::TraceServiceClient;
use prost::Message;

use super::*;
use crate::support::{Kernels, TIMEOUT, assert_same, millis, pattern, stays_pending, used, within};

fn ones(count: usize) -> Bytes {
    vec![1; count].into()
}

async fn lease_with_kernels(daemon: &Daemon) -> (Client, Kernels) {
    let client = daemon.client().await;
    let kernels = Kernels::load(&client.physical_device(0)).await;
    (client, kernels)
}

fn copy_of(transfers: Vec<pb::Transfer>) -> pb::CopyRequest {
    pb::CopyRequest { transfers, ..Default::default() }
}

#[tokio::test]
async fn bytes_in_a_request_and_in_its_pieces() {
    let (daemon, channel) = start(Setup::default()).await;
    let buffer = allocate(&channel, 6 * MIB).await;
    let mut memory = MemoryServiceClient::new(channel);
    let (dst, piece) = (at(buffer, 0), 2 << 20);
    let put = |offset, size| pb::Transfer {
        dst: at(buffer, offset),
        data: ones(size),
        ..Default::default()
    };
    edge(piece, async |size| {
        memory.write(pb::WriteRequest { dst, data: ones(size), stream: 0 }).await
    })
    .await;
    edge(piece, async |size| {
        memory.read(pb::ReadRequest { src: dst, size_bytes: size as u64, stream: 0 }).await
    })
    .await;
    edge(piece, async |size| memory.copy(copy_of(vec![put(0, size)])).await).await;
    edge(piece, async |size| {
        let chunk = pb::UploadRequest { dst, size_bytes: size as u64, data: ones(size) };
        memory.upload(stream::iter([chunk])).await
    })
    .await;
    edge(4 << 20, async |size| {
        let request = |rest| copy_of(vec![put(0, piece), put(piece, rest)]);
        let framing = request(piece - 100).encoded_len() - (2 * piece - 100);
        memory.copy(request(size - piece - framing)).await
    })
    .await;
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn transfers_in_a_command() {
    const MOST: usize = 65_536;
    let (daemon, channel) = start(Setup::default()).await;
    let (from, to) = (allocate(&channel, MIB).await, allocate(&channel, MIB).await);
    let (mut memory, data) = (MemoryServiceClient::new(channel), pattern(1, MOST as u64));
    let write = pb::WriteRequest { dst: at(from, 0), data: data.clone().into(), stream: 0 };
    memory.write(write).await.unwrap();
    let byte = |offset| pb::Transfer {
        dst: at(to, offset),
        src: at(from, offset),
        size_bytes: 1,
        data: Bytes::new(),
    };
    edge(MOST, async |count| memory.copy(copy_of((0..count).map(byte).collect())).await).await;
    let read = pb::ReadRequest { src: at(to, 0), size_bytes: MOST as u64, stream: 0 };
    assert_same(&memory.read(read).await.unwrap().into_inner().data, &data, "the copy");
    // An empty one takes two bytes of a request, and a hundred once it is decoded.
    let flood = copy_of(vec![pb::Transfer::default(); 2 << 20]);
    over(MOST, 2 << 20, memory.copy(flood)).await;
    stop(daemon).await;
}

#[tokio::test]
async fn sizes_of_a_launch() {
    let (daemon, _) = start(Setup::default()).await;
    let (client, kernels) = lease_with_kernels(&daemon).await;
    let nop = || kernels.plain("nop");
    let tiling = |size| Argument::tiling(ones(size));
    edge(4096, async |size| client.launch(nop().arg(Argument::raw(ones(size - 8), 1))).await).await;
    edge(32, async |count| client.launch((0..count).fold(nop(), |it, _| it.arg(tiling(1)))).await)
        .await;
    edge(32 << 10, async |size| client.launch(nop().arg(tiling(9)).arg(tiling(size - 9))).await)
        .await;
    let timings = edge(1000, async |count| client.time(nop().repeat(narrow(count))).await).await;
    assert_eq!(timings.len(), 1000);
    client.launch(nop().arg(Argument::raw(ones(1), 64))).await.unwrap();
    let misaligned = client.launch(nop().arg(Argument::raw(ones(1), 128))).await;
    let error = refusal(misaligned, ErrorKind::InvalidArgument, "INVALID_FIELD");
    says(&error.to_string(), &["128", "64"]);
    stop(daemon).await;
}

#[tokio::test]
async fn the_largest_launch_fits_each_path() {
    for path in npud_acl::LaunchPath::ALL {
        let (daemon, _) = start(Setup::default().args(&["--launch-path", path.function()])).await;
        let (client, kernels) = lease_with_kernels(&daemon).await;
        let largest = |size: usize| {
            let launch = Launch::new(&kernels.function("nop"), 65_535);
            let launch = launch.arg(Argument::raw(ones(size - 32 * 8), 8));
            (0..32).fold(launch, |it, _| it.arg(Argument::tiling(ones(1 << 10))))
        };
        if path.function() == "rtLaunch" {
            client.launch(largest(2624)).await.unwrap();
            let error = refusal(
                client.launch(largest(2632)).await,
                ErrorKind::Unimplemented,
                "LAUNCH_PATH",
            );
            says(&error.to_string(), &["2632", "2624"]);
        } else {
            client.launch(largest(4096)).await.unwrap();
        }
        stop(daemon).await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn repeats_of_a_launch() {
    let (daemon, _) = start(Setup::default()).await;
    let (client, kernels) = lease_with_kernels(&daemon).await;
    edge(1 << 20, async |count| client.launch(kernels.plain("nop").repeat(narrow(count))).await)
        .await;
    stop(daemon).await;
}

fn set_to_one(word: Option<pb::Address>, request_id: String) -> pb::SignalRequest {
    let update = Some(pb::SignalUpdate { word, op: pb::SignalOp::Set.into(), value: 1 });
    pb::SignalRequest { update, request_id, ..Default::default() }
}

#[tokio::test]
async fn conditions_request_ids_markers_and_batches() {
    let (daemon, channel) = start(Setup::default()).await;
    let buffer = allocate(&channel, MIB).await;
    let mut signals = SignalServiceClient::new(channel.clone());
    let tested = edge(4096, async |count| {
        let comparison = pb::Comparison::Eq.into();
        let is_zero = |index| pb::Condition { word: at(buffer, 4 * index), comparison, value: 0 };
        let conditions = (0..count).map(is_zero).collect();
        signals.test(pb::TestRequest { conditions, stream: 0 }).await
    });
    assert_eq!(tested.await.into_inner().satisfied.len(), 4096);
    edge(128, async |size| signals.signal(set_to_one(at(buffer, 0), text(size))).await).await;

    let mut streams = StreamServiceClient::new(channel.clone());
    let lowest = pb::CreateStreamRequest { device: Some(0), priority: 7, ..Default::default() };
    let stream = streams.create_stream(lowest).await.unwrap().into_inner().stream;
    let (mut traces, kind) = (TraceServiceClient::new(channel), pb::MarkKind::Instant.into());
    let marker = |size| pb::MarkRequest { stream, kind, text: text(size), id: 0 };
    edge(254, async |size| traces.mark(marker(size)).await).await;
    let completed = edge(8192, async |count| {
        streams.acknowledge(pb::AcknowledgeRequest { stream }).await?;
        let command =
            pb::Command { kind: Some(pb::command::Kind::Mark(marker(1))), external_id: 0 };
        let batch =
            pb::SubmitRequest { stream, commands: vec![command; count], ..Default::default() };
        let mut reports = streams.submit(stream::iter([batch])).await?.into_inner();
        let mut completed = 0;
        while let Some(report) = reports.message().await? {
            completed = report.completed_through;
        }
        Ok::<_, tonic::Status>(completed)
    });
    assert_eq!(completed.await, 8192);
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn unfinished_calls_of_a_lease() {
    let (daemon, _) = start(Setup::default()).await;
    let (owner, other) = (daemon.client().await, daemon.client().await);
    let word = owner.physical_device(0).allocate(4).await.unwrap();
    let grant =
        pb::Grant::new(npud_client::Grantee::Lease(other.identity().lease), pb::Access::Use);
    word.grant(grant).await.unwrap();
    let wait = || owner.wait(npud_client::Wait::until(&word, pb::Comparison::Eq, 1));
    let mut waits: FuturesUnordered<_> = (0..=4096).map(|_| wait()).collect();
    over(4096, 4097, async { waits.next().await.unwrap() }).await;
    other.buffer(word.handle()).await.unwrap().write(0, vec![1]).await.unwrap();
    assert_eq!(waits.map(Result::unwrap).collect::<Vec<_>>().await, [1; 4096]);
    stop(daemon).await;
}

#[tokio::test]
async fn launches_with_no_stream_wait_for_their_lease_and_their_chip() {
    let (daemon, _) = start(Setup::default()).await;
    let mut leases = Vec::new();
    for _ in 0..17 {
        leases.push(lease_with_kernels(&daemon).await);
    }
    let idle = daemon.live("stream");
    let launch = |lease: usize, name| {
        let (client, launch) = (leases[lease].0.clone(), leases[lease].1.plain(name));
        async move { client.launch(launch).await }
    };
    let hang = |lease| (0..16).for_each(|_| drop(tokio::spawn(launch(lease, "hang"))));
    let running = async |count| {
        within(TIMEOUT, "the kernels", async || daemon.live("stream") == idle + count).await
    };
    hang(0);
    running(16).await;
    stays_pending(launch(0, "nop")).await;
    launch(1, "nop").await.unwrap();
    (1..16).for_each(hang);
    running(256).await;
    stays_pending(launch(16, "nop")).await;
    assert_eq!(daemon.live("stream"), idle + 256);
    stop(daemon).await;
}

#[tokio::test]
async fn copies_with_no_stream_wait_for_their_lease_and_their_chip() {
    let (daemon, _) = start(Setup::default().env("NPUD_SIM_LATENCY", "1h")).await;
    let mut leases = Vec::new();
    for _ in 0..5 {
        let client = daemon.client().await;
        leases.push((client.physical_device(0).allocate(2 * MIB).await.unwrap(), client));
    }
    let idle = daemon.live("stream");
    for ((buffer, client), running) in leases.iter().zip([4, 8, 12, 16, 16]) {
        for (buffer, client) in vec![(buffer.clone(), client.clone()); 5] {
            tokio::spawn(async move {
                client.copy(&[Transfer::new(&buffer, buffer.at(MIB), MIB)]).await
            });
        }
        within(TIMEOUT, "the copies", async || daemon.live("stream") >= idle + running).await;
        tokio::time::sleep(millis(100)).await;
        assert_eq!(daemon.live("stream"), idle + running);
    }
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn conditions_that_a_lease_waits_for() {
    let (daemon, _) = start(Setup::default()).await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let word = device.allocate(4).await.unwrap();
    let (waits, mut pending) = (vec![Wait::until(&word, Comparison::Eq, 1); 4096], Vec::new());
    for _ in 0..64 {
        let stream = device.create_stream().await.unwrap();
        pending.push((stream.wait_many(Quorum::All, &waits).await.unwrap(), stream));
    }
    within(TIMEOUT, "the waits", async || used(&client, "waits").await == 262_144).await;
    // An earlier probe would take the room that the last wait needs.
    tokio::time::sleep(millis(5000)).await;
    over(262_144, 262_145, client.wait(waits[0])).await;
    assert_eq!(client.fetch(&word).await.unwrap(), 0);
    client.signal(Signal::set(&word, 1)).await.unwrap();
    for (all, _stream) in pending {
        assert_eq!(all.await.unwrap().len(), 4096);
    }
    stop(daemon).await;
}
