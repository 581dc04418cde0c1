//! Allocations, frees and small commands that go through a ring of calls.

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use npud_client::{Buffer, Client, ErrorKind, Signal};
use npud_proto::v1::{self as pb, command::Kind, command_result::Value};
use npud_ring::calls::{Action, Reply, Request};
use npud_ring::handshake::Resource;

use super::remote_rings::Forged;
use super::rings::{Bystander, on_each_ring, read};
use crate::support::raw_ring::RawRing;
use crate::support::*;

fn run(id: u64, kind: Kind) -> Request {
    Request { id, action: Some(Action::Run(pb::Command { kind: Some(kind), external_id: 0 })) }
}

fn hang(kernels: &Kernels) -> Kind {
    let arguments = vec![pb::Argument { value: Some(pb::argument::Value::U64(0)) }];
    let function = kernels.function("hang").handle();
    Kind::Launch(pb::LaunchRequest { function, block_dim: 1, arguments, ..Default::default() })
}

async fn ring_of(daemon: &Daemon, client: &Client) -> RawRing {
    RawRing::local(daemon, client.identity().lease, Resource::Calls(0)).await
}

/// Makes calls until the daemon has mapped one more ring.
async fn warm_up(daemon: &Daemon, buffer: &Buffer) {
    let rings = || daemon.proc_file("maps").matches("memfd:npud-ring").count();
    let before = rings();
    within(TIMEOUT, "a ring of calls", async || {
        buffer.read(0, 1).await.is_ok() && rings() > before
    })
    .await;
    for _ in 0..10 {
        buffer.read(0, 1).await.unwrap();
    }
}

#[tokio::test]
async fn calls_have_the_same_results_and_errors_as_over_grpc() {
    on_each_ring(async |client| {
        let device = client.physical_device(0);
        let (buffer, kernels) = (device.allocate(64).await.unwrap(), Kernels::load(&device).await);
        let in_use = used(&client, "device-memory").await;
        for _ in 0..40 {
            buffer.write(0, floats(&[2.0])).await.unwrap();
            client.launch(kernels.add().args([&buffer; 3]).arg(1_u64)).await.unwrap();
            assert_eq!(buffer.read(0, 4).await.unwrap(), floats(&[4.0]));
            buffer.fill(8, 4, 0).await.unwrap();
            // These are more than a ring takes at once.
            let adds = (0..100).map(|_| client.signal(Signal::add(buffer.at(8), 1)));
            try_join_all(adds).await.unwrap();
            assert_eq!(client.fetch(buffer.at(8)).await.unwrap(), 100);
            refusal(buffer.read(64, 1).await, ErrorKind::OutOfRange, "OUT_OF_BOUNDS");
            refusal(device.allocate(0).await, ErrorKind::InvalidArgument, "INVALID_FIELD");
            device.allocate(100).await.unwrap().free().await.unwrap();
        }
        refusal(client.launch(kernels.plain("fault")).await, ErrorKind::Aborted, "DEVICE_FAULT");
        assert_eq!(used(&client, "device-memory").await, in_use);
        buffer.free().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn each_call_is_checked_and_counted_as_its_rpc() {
    let daemon = Daemon::start().await;
    let (client, other) = (daemon.client().await, daemon.client().await);
    let others = other.physical_device(0).allocate(8).await.unwrap();
    let mut ring = ring_of(&daemon, &client).await;
    let mut ask = async |request: Request| {
        ring.channel.send(&request).unwrap();
        Some(ring.receive::<Reply>().await).filter(|reply| reply.id == request.id).unwrap()
    };
    let wanted = pb::AllocateRequest { device: Some(0), size_bytes: 8, shareable: false };
    let buffer = ask(Request { id: 7, action: Some(Action::Allocate(wanted)) }).await.buffer;
    let result = ask(run(8, read(&client.buffer(buffer).await.unwrap(), 8))).await.result;
    assert_eq!(result.unwrap().value, Some(Value::Data(vec![0; 8].into())));
    let free = |buffer| Request { id: 9, action: Some(Action::Free(buffer)) };
    assert_eq!(ask(free(buffer)).await.error, None);
    for request in [free(buffer), free(others.handle()), run(1, read(&others, 8))] {
        assert_eq!(ask(request).await.error.unwrap().reason, "UNKNOWN_HANDLE");
    }
    let metrics = client.metrics().await.unwrap();
    assert_eq!(sample(&metrics, "npud_calls_total{method=\"free\"}"), 3.0);
    assert_eq!(sample(&metrics, "npud_calls_total{method=\"read\"}"), 2.0);
    daemon.stop().await;
}

#[tokio::test]
async fn a_caller_who_leaves_leaves_nothing_behind() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (buffer, kernels) = (device.allocate(4).await.unwrap(), Kernels::load(&device).await);
    warm_up(&daemon, &buffer).await;
    let in_use = used(&client, "device-memory").await;
    for size in 1..200 {
        drop(device.allocate(size * MIB / 16).now_or_never());
        device.allocate(size).await.unwrap().free().now_or_never();
    }
    drop(device.allocate(1).await.unwrap());
    assert_eq!(used(&client, "device-memory").await, in_use);
    // The later launches wait for a pooled stream, and never start.
    let launches = (0..16).map(|_| client.launch(kernels.sleep_ms(300)));
    let doubling = client.launch(kernels.add().args([&buffer; 3]).arg(1_u64));
    buffer.write(0, floats(&[1.0])).await.unwrap();
    let mut launches = Box::pin(join_all(launches));
    stays_pending(&mut launches).await;
    drop(doubling.now_or_never());
    assert!(launches.await.iter().all(Result::is_ok));
    assert_eq!(buffer.read(0, 4).await.unwrap(), floats(&[1.0]));
    daemon.stop().await;
}

#[tokio::test]
async fn a_client_that_breaks_the_rules_loses_that_ring_alone() {
    let daemon = Daemon::start().await;
    let (client, bystander) = (daemon.client().await, Bystander::new(&daemon).await);
    let device = client.physical_device(0);
    let (buffer, kernels) = (device.allocate(MIB).await.unwrap(), Kernels::load(&device).await);
    let many = |count, kind: Kind| (0..count).map(|id| run(id, kind.clone())).collect();
    let forbidden: [(Vec<Request>, _); 4] = [
        (many(1, read(&buffer, MIB)), "does not suit"),
        (many(1, Kind::Wait(Default::default())), "does not suit"),
        (vec![Request::default()], "does not suit"),
        (many(33, hang(&kernels)), "too many calls"),
    ];
    for (requests, expected) in forbidden {
        let mut ring = ring_of(&daemon, &client).await;
        requests.iter().for_each(|request| ring.channel.queue(request));
        says(&ring.wait_for_end().await.message, &["broke its ring", expected]);
        bystander.is_unharmed().await;
    }
    let mut ring = ring_of(&daemon, &client).await;
    ring.channel.queue(&Forged(1, vec![0; 1 << 20]));
    says(&ring.wait_for_end().await.message, &["too large"]);

    // Each of these is refused with a message, which the client never reads.
    let mut ring = ring_of(&daemon, &client).await;
    let free = Request { id: 1, action: Some(Action::Free(1)) };
    (0..20_000).for_each(|_| ring.channel.queue(&free));
    says(&ring.wait_for_end().await.message, &["does not read"]);

    let mut older = ring_of(&daemon, &client).await;
    older.channel.send(&free).unwrap();
    older.receive::<Reply>().await;
    let _newer = ring_of(&daemon, &client).await;
    says(&older.wait_for_end().await.message, &["a newer ring"]);
    bystander.is_unharmed().await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_stuck_chip_fails_its_own_calls_and_no_others() {
    let daemon =
        Setup::default().args(&["--chip-stuck-time=1s"]).expecting_warnings().start().await;
    let client = daemon.client().await;
    let [stuck, healthy] = [0, 1].map(|id| client.physical_device(id));
    let (first, second) = (stuck.allocate(4).await.unwrap(), healthy.allocate(4).await.unwrap());
    warm_up(&daemon, &first).await;
    warm_up(&daemon, &second).await;
    daemon.inject("aclrtMemcpy:1:delay=3s");
    refusal(first.write(0, vec![1]).await, ErrorKind::Unavailable, "DEVICE_STUCK");
    second.write(0, vec![1]).await.unwrap();
    first.free().await.unwrap();
    within(TIMEOUT, "the chip's return", async || stuck.allocate(4).await.is_ok()).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_ring_keeps_neither_its_lease_nor_its_memory_after_its_client() {
    let daemon = Daemon::start().await;
    let has_ring = || daemon.proc_file("maps").contains("memfd:npud-ring");
    let buffer = daemon.client().await.physical_device(0).allocate(4).await.unwrap();
    warm_up(&daemon, &buffer).await;
    assert!(has_ring());
    drop(buffer);
    within(TIMEOUT, "the ring's end", async || !has_ring()).await;
    wait_until_quotas_are_unused(&daemon.client().await).await;
    daemon.stop().await;
}

/// A debug build copies a future on the stack many times, so a large one overflows its caller's stack.
#[tokio::test]
async fn the_futures_of_the_usual_calls_are_small() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let buffer = device.allocate(4).await.unwrap();
    let sizes = [
        size_of_val(&device.allocate(4)),
        size_of_val(&device.allocate_host(4)),
        size_of_val(&device.create_stream()),
        size_of_val(&buffer.write(0, vec![1])),
        size_of_val(&buffer.read(0, 4)),
        size_of_val(&buffer.clone().free()),
    ];
    assert!(sizes.iter().all(|&size| size < 16 << 10), "{sizes:?}");
    daemon.stop().await;
}
