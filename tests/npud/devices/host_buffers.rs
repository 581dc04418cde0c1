//! Shared host buffers, and the large transfers that go through one by themselves.

use npud_client::{Client, ErrorKind};
use npud_proto::v1::{self as pb, memory_service_client::MemoryServiceClient};
use npud_ring::handshake::{self, Request, Resource};

use crate::support::bare::under;
use crate::support::*;

const SIZE: u64 = 17 * MIB + 13;

/// To and from its own chip and another, as calls and on a stream.
async fn copies_every_way(client: &Client, is_shared: bool) {
    let (device, other) = (client.physical_device(0), client.physical_device(1));
    let stream = device.create_stream().await.unwrap();
    let mut host = device.allocate_host(SIZE).await.unwrap();
    assert_eq!(host.is_shared(), is_shared);
    assert_same(&host, &vec![0; host.len()], "new memory");
    for (seed, device) in [(1, &device), (3, &other)] {
        let buffer = device.allocate(SIZE + 7).await.unwrap();
        host.copy_from_slice(&pattern(seed, SIZE));
        buffer.write_from(7, &host).await.unwrap();
        host.fill(0);
        host = stream.read_into(buffer.at(7), host).await.unwrap().await.unwrap();
        assert_same(&host, &pattern(seed, SIZE), "a call, then a stream");

        host.copy_from_slice(&pattern(seed + 1, SIZE));
        host = stream.write_from(&buffer, host).await.unwrap().await.unwrap();
        host.fill(0);
        host = buffer.read_into(0, host).await.unwrap();
        assert_same(&host, &pattern(seed + 1, SIZE), "a stream, then a call");

        host.select(5, 3).unwrap();
        host.fill(9);
        buffer.write_from(1, &host).await.unwrap();
        let around = pattern(seed + 1, 5);
        assert_eq!(buffer.read(0, 5).await.unwrap(), [around[0], 9, 9, 9, around[4]][..]);
        host.select(0, host.capacity()).unwrap();
        refusal(buffer.write_from(8, &host).await, ErrorKind::OutOfRange, "OUT_OF_BOUNDS");
    }
    refusal(host.select(1, host.capacity()), ErrorKind::OutOfRange, "OUT_OF_BOUNDS");
    refusal(device.allocate_host(0).await, ErrorKind::InvalidArgument, "INVALID_FIELD");
    assert_eq!(
        device.allocate_host(u64::MAX).await.unwrap_err().kind(),
        ErrorKind::ResourceExhausted
    );
}

#[tokio::test]
async fn the_same_code_works_registered_staged_and_over_tcp() {
    let daemon = Setup::default().args(&["--plain-tcp", "127.0.0.1:0"]).start().await;
    copies_every_way(&daemon.client().await, true).await;
    copies_every_way(&Client::connect_plain_tcp(daemon.tcp_address()).await.unwrap(), false).await;
    daemon.stop().await;
    // This chip registers nothing.
    let daemon = Setup::default().env("NPUD_SIM_SOC", "310P").start().await;
    copies_every_way(&daemon.client().await, true).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_staged_write_sees_the_read_that_was_queued_before_it() {
    let daemon = Setup::default().env("NPUD_SIM_SOC", "310P").start().await;
    let client = daemon.client().await;
    let (device, lease) = (client.physical_device(0), client.identity().lease);
    let buffer = device.allocate(2 * MIB).await.unwrap();
    buffer.write(0, pattern(1, MIB)).await.unwrap();
    let host_buffer = raw_host_buffer(&daemon, lease).await;
    let mut ring = raw_ring::RawRing::on_new_stream(&daemon, &client).await;
    for (offset, to_host) in [(0, true), (MIB, false)] {
        let device = Some(pb::Address::new(buffer.handle(), offset));
        let copy = pb::CopyHostRequest {
            device,
            host_buffer,
            size_bytes: MIB,
            to_host,
            ..Default::default()
        };
        ring.send(pb::command::Kind::CopyHost(copy));
    }
    while ring.report().await.completed_through < 2 {}
    assert_same(&buffer.read(MIB, MIB).await.unwrap(), &pattern(1, MIB), "the second half");
    daemon.stop().await;
}

async fn raw_host_buffer(daemon: &Daemon, lease: u64) -> u64 {
    let size = pb::AllocateRequest { device: Some(0), size_bytes: MIB, shareable: false };
    let request =
        Request { version: handshake::VERSION, lease, resource: Some(Resource::HostBuffer(size)) };
    handshake::send_request(&daemon.socket(), &request).await.unwrap().1.host_buffer
}

#[tokio::test]
async fn the_daemon_checks_a_host_buffers_owner_and_bounds() {
    let daemon = Daemon::start().await;
    let (client, other) = (daemon.client().await, daemon.client().await);
    let (buffer, lease) =
        (client.physical_device(0).allocate(2 * MIB).await.unwrap(), client.identity().lease);
    let (own, foreign) = (
        raw_host_buffer(&daemon, lease).await,
        raw_host_buffer(&daemon, other.identity().lease).await,
    );
    let cases = [
        (own, 0, MIB, tonic::Code::Ok),
        (own, MIB, 0, tonic::Code::Ok),
        (own, 1, MIB, tonic::Code::OutOfRange),
        (own, u64::MAX, 2, tonic::Code::OutOfRange),
        (foreign, 0, 1, tonic::Code::NotFound),
        (buffer.handle(), 0, 1, tonic::Code::NotFound),
    ];
    let mut memory = MemoryServiceClient::new(daemon.channel().await);
    for (host_buffer, host_offset_bytes, size_bytes, code) in cases {
        let device = Some(pb::Address::new(buffer.handle(), 0));
        let copy = pb::CopyHostRequest {
            device,
            host_buffer,
            host_offset_bytes,
            size_bytes,
            to_host: true,
            stream: 0,
        };
        let outcome = memory.copy_host(under(lease, copy)).await;
        assert_eq!(
            outcome.map_or_else(|status| status.code(), |_| tonic::Code::Ok),
            code,
            "{copy:?}"
        );
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_large_local_transfer_of_odd_pieces_arrives_whole() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate(SIZE + 1).await.unwrap();
    let data = bytes::Bytes::from(pattern(5, SIZE));
    let pieces = |data: &bytes::Bytes| {
        let cuts = [0, 0, 1, 2 << 20, (2 << 20) + 5, 9 << 20, data.len()];
        futures_util::stream::iter(
            cuts.windows(2).map(|cut| data.slice(cut[0]..cut[1])).collect::<Vec<_>>(),
        )
    };
    buffer.upload(1, SIZE, pieces(&data)).await.unwrap();
    assert_same(&buffer.read(1, SIZE).await.unwrap(), &data, "the bytes");
    for size in [SIZE - 1, SIZE + 1] {
        refusal(
            buffer.upload(0, size, pieces(&data)).await,
            ErrorKind::InvalidArgument,
            "INVALID_FIELD",
        );
    }
    daemon.stop().await;
}
