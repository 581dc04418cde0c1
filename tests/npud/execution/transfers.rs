//! Large remote transfers, each on a connection of its own.

use std::time::Duration;

use futures_util::future::try_join_all;
use npud_client::{Buffer, Client, ErrorKind};
use npud_proto::v1::lease_service_client::LeaseServiceClient;
use npud_proto::v1::memory_service_client::MemoryServiceClient;
use npud_proto::v1::{self as pb, hold_response::Event};
use npud_ring::handshake::{self, Request, Resource};
use npud_ring::transfer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::rings::Bystander;
use crate::support::*;

/// This is large enough for a connection of its own, and ends within a chunk.
const SIZE: u64 = 32 * MIB + 5;

async fn start() -> (TlsServer, Client, Buffer) {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let client = Client::connect_plain_tcp(server.daemon.tcp_address()).await.unwrap();
    let buffer = client.physical_device(0).allocate(SIZE + 3).await.unwrap();
    (server, client, buffer)
}

async fn open(server: &TlsServer, lease: u64, resource: Resource) -> Result<TcpStream, pb::Error> {
    let mut socket = TcpStream::connect(server.daemon.tcp_address()).await.unwrap();
    let request = Request { version: handshake::VERSION, lease, resource: Some(resource) };
    handshake::ask_remote(&mut socket, &request).await.unwrap().map(|()| socket)
}

fn upload(buffer: &Buffer, size_bytes: u64) -> Resource {
    let dst = Some(pb::Address::new(buffer.handle(), 0));
    Resource::Upload(pb::UploadRequest { dst, size_bytes, ..Default::default() })
}

fn download(buffer: &Buffer) -> Resource {
    let src = Some(pb::Address::new(buffer.handle(), 0));
    Resource::Download(pb::DownloadRequest { src, size_bytes: SIZE })
}

#[tokio::test]
async fn the_bytes_and_the_errors_are_those_of_the_rpcs() {
    let (server, plain, _buffer) = start().await;
    let data = pattern(1, SIZE);
    for client in [plain, server.client("alice").await] {
        let buffer = client.physical_device(0).allocate(SIZE + 3).await.unwrap();
        buffer.write(3, data.clone()).await.unwrap();
        assert_same(&buffer.read(3, SIZE).await.unwrap(), &data, "the buffer");
        refusal(buffer.write(4, data.clone()).await, ErrorKind::OutOfRange, "OUT_OF_BOUNDS");
        let outcome = buffer.read_to_slice(4, &mut vec![0; data.len()]).await;
        refusal(outcome, ErrorKind::OutOfRange, "OUT_OF_BOUNDS");
        // No transfer has opened gRPC's connection for bulk data, and each has closed its own.
        within(TIMEOUT, "one connection", async || used(&client, "connections").await == 1).await;
        for read in try_join_all([buffer.read(3, SIZE), buffer.read(3, SIZE)]).await.unwrap() {
            assert_same(&read, &data, "a concurrent read");
        }
    }
    let metrics = server.daemon.client().await.metrics().await.unwrap();
    assert_eq!(sample(&metrics, "npud_calls_total{method=\"upload\"}"), 4.0);
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_cancelled_upload_never_overwrites_a_later_write() {
    let (server, client, buffer) = start().await;
    let (ones, twos) = (bytes::Bytes::from(vec![1; 32 << 20]), vec![2; 32 << 20]);
    for milliseconds in [1, 3, 10, 30] {
        let upload = buffer.write(0, ones.clone());
        let _ = tokio::time::timeout(Duration::from_millis(milliseconds), upload).await;
        buffer.fill(0, 32 * MIB, 2).await.unwrap();
        within(TIMEOUT, "one connection", async || used(&client, "connections").await == 1).await;
        assert_same(&buffer.read(0, 32 * MIB).await.unwrap(), &twos, "the buffer");
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_transfer_is_refused_for_what_is_not_the_callers() {
    let (server, client, buffer) = start().await;
    let alice = server.client("alice").await;
    let refused = open(&server, alice.identity().lease, download(&buffer)).await;
    assert_eq!(refused.unwrap_err().reason, "UNKNOWN_LEASE");
    let (others, lease) =
        (alice.physical_device(0).allocate(SIZE).await.unwrap(), client.identity().lease);
    let mut socket = open(&server, lease, upload(&others, 4)).await.unwrap();
    socket.write_all(&[1; 4]).await.unwrap();
    let outcome = transfer::read_outcome(&mut socket).await.unwrap();
    assert_eq!(outcome.unwrap_err().reason, "UNKNOWN_HANDLE");
    let mut socket = open(&server, lease, download(&others)).await.unwrap();
    let outcome = transfer::read_chunks(&mut socket, &mut []).await.unwrap();
    assert_eq!(outcome.unwrap_err().reason, "UNKNOWN_HANDLE");
    assert_eq!(others.read(0, 4).await.unwrap(), [0; 4][..]);
    server.daemon.stop().await;
}

#[tokio::test]
async fn too_few_or_too_many_bytes_write_nothing_past_the_stated_size() {
    let (server, client, buffer) = start().await;
    for (sent, is_whole, expected) in [(3, false, [0; 6]), (1 << 20, true, [7, 7, 7, 7, 0, 0])] {
        let mut socket = open(&server, client.identity().lease, upload(&buffer, 4)).await.unwrap();
        socket.write_all(&vec![7; sent]).await.unwrap();
        socket.shutdown().await.unwrap();
        assert_eq!(transfer::read_outcome(&mut socket).await.unwrap().is_ok(), is_whole);
        assert_eq!(buffer.read(0, 6).await.unwrap(), expected[..]);
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn stalled_transfers_harm_nobody_and_end_with_their_lease() {
    let (server, client, buffer) = start().await;
    let (bystander, lease) = (Bystander::new(&server.daemon).await, client.identity().lease);
    let mut writer = open(&server, lease, upload(&buffer, SIZE)).await.unwrap();
    writer.write_all(&vec![1; 3 << 20]).await.unwrap();
    let mut reader = open(&server, lease, download(&buffer)).await.unwrap();
    reader.peek(&mut [0]).await.unwrap();
    bystander.is_unharmed().await;
    drop(bystander);
    let admin = server.daemon.client().await;
    admin.end_lease(lease).await.unwrap();
    wait_until_memory_is_freed(&admin.physical_device(0)).await;
    let outcome = transfer::read_outcome(&mut writer).await.unwrap();
    assert_eq!(outcome.unwrap_err().reason, "LEASE_ENDED");
    let outcome = transfer::read_chunks(&mut reader, &mut vec![0; 33 << 20]).await.unwrap();
    assert_eq!(outcome.unwrap_err().reason, "LEASE_ENDED");
    assert_eq!(reader.read(&mut [0]).await.unwrap(), 0);
    server.daemon.stop().await;
}

#[tokio::test]
async fn any_bytes_in_a_request_harm_nobody() {
    use prost::Message;

    let (server, client, buffer) = start().await;
    let (bystander, lease) = (Bystander::new(&server.daemon).await, client.identity().lease);
    for seed in 0..200_u64 {
        let resource = Some(if seed % 2 == 0 { upload(&buffer, 64) } else { download(&buffer) });
        let mut request = Request { version: handshake::VERSION, lease, resource }.encode_to_vec();
        let mut random = fastrand::Rng::with_seed(seed);
        let at = random.usize(..request.len());
        request[at] = random.u8(..);
        let sent = [&[0, 0, request.len().try_into().unwrap()], &request[..], &[0; 65]].concat();
        let mut socket = TcpStream::connect(server.daemon.tcp_address()).await.unwrap();
        socket.write_all(&sent).await.unwrap();
        let _ = tokio::time::timeout(TIMEOUT, socket.read_u8()).await.unwrap();
    }
    bystander.is_unharmed().await;
    within(TIMEOUT, "one connection", async || used(&client, "connections").await == 1).await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_resumption_ends_the_rings_and_the_transfers_of_before() {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let first = server.plain_channel().await;
    let hold = pb::HoldRequest { resume: 0, resumable: true };
    let mut events = LeaseServiceClient::new(first.clone()).hold(hold).await.unwrap().into_inner();
    let Some(Event::Lease(lease)) = events.message().await.unwrap().unwrap().event else {
        panic!("the first event is not the lease");
    };
    let wanted = pb::AllocateRequest { device: Some(0), size_bytes: 4, shareable: false };
    let allocated = MemoryServiceClient::new(first).allocate(bare::under(lease, wanted)).await;
    let dst = Some(pb::Address::new(allocated.unwrap().into_inner().buffer, 0));
    let upload =
        || Resource::Upload(pb::UploadRequest { dst, size_bytes: 4, ..Default::default() });
    let mut old_upload = open(&server, lease, upload()).await.unwrap();
    let mut old_ring = server.ring(None, lease, Resource::Calls(0)).await.unwrap();
    let mut leases = LeaseServiceClient::new(server.plain_channel().await);
    leases.who_am_i(pb::WhoAmIRequest {}).await.unwrap();
    let mut new_upload = open(&server, lease, upload()).await.unwrap();
    let _hold = leases.hold(pb::HoldRequest { resume: lease, resumable: true }).await.unwrap();
    says(&old_ring.wait_for_end().await.message, &["resumed"]);
    let outcome = transfer::read_outcome(&mut old_upload).await.unwrap();
    says(&outcome.unwrap_err().message, &["resumed"]);
    new_upload.write_all(&[1; 4]).await.unwrap();
    transfer::read_outcome(&mut new_upload).await.unwrap().unwrap();
    server.daemon.stop().await;
}
