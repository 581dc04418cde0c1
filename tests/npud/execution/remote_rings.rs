//! Rings over TCP: when they are chosen, and what a client that breaks one can harm.

use bytes::{Buf, BytesMut};
use npud_client::{Client, Comparison, Wait};
use npud_proto::v1::{self as pb, command::Kind};
use npud_ring::handshake::{self, Request, Resource};
use npud_ring::{Corrupt, Frame};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::rings::{Bystander, read};
use crate::support::bare::create_stream;
use crate::support::raw_ring::RawRing;
use crate::support::*;

/// An entry with any tag and any body.
pub struct Forged(pub u8, pub Vec<u8>);

impl Frame for Forged {
    fn encode(&self, output: &mut BytesMut) -> u8 {
        output.extend_from_slice(&self.1);
        self.0
    }

    fn decode(tag: u8, mut body: impl Buf) -> Result<Self, Corrupt> {
        Ok(Self(tag, body.copy_to_bytes(body.remaining()).to_vec()))
    }
}

async fn start() -> (TlsServer, Client, Bystander) {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let (alice, bystander) = (server.client("alice").await, Bystander::new(&server.daemon).await);
    (server, alice, bystander)
}

async fn ring_of(server: &TlsServer, alice: &Client) -> (RawRing, u64) {
    let lease = alice.identity().lease;
    let stream = create_stream(&server.channel("alice").await, lease, 0).await;
    let ring = server.ring(Some("alice"), lease, Resource::Ring(stream)).await.unwrap();
    (ring.with_credits().await, stream)
}

async fn uses_remote_ring(client: &Client) -> bool {
    let stream = client.physical_device(0).create_stream().await.unwrap();
    stream.synchronize().await.unwrap();
    stream.uses_remote_ring()
}

#[tokio::test]
async fn a_remote_stream_takes_a_ring_unless_a_proxy_or_the_daemon_refuses() {
    let (server, alice, _bystander) = start().await;
    let address = server.daemon.tcp_address();
    assert!(uses_remote_ring(&Client::connect_plain_tcp(address).await.unwrap()).await);
    let _stream = alice.physical_device(0).create_stream().await.unwrap();
    assert!(uses_remote_ring(&alice).await && used(&alice, "connections").await == 1);

    // Like a proxy for HTTP/2, this answers any other protocol with empty settings.
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy_address = proxy.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = proxy.accept().await {
            tokio::spawn(async move {
                if handshake::is_remote_handshake(&near).await? {
                    near.write_all(&[0, 0, 0, 4, 0, 0, 0, 0, 0]).await?;
                    return near.read_to_end(&mut Vec::new()).await.map(drop);
                }
                let mut far = TcpStream::connect(address).await?;
                tokio::io::copy_bidirectional(&mut near, &mut far).await.map(drop)
            });
        }
    });
    assert!(!uses_remote_ring(&Client::connect_plain_tcp(proxy_address).await.unwrap()).await);
    server.daemon.stop().await;

    let server = TlsServer::on_all_transports(Setup::default().args(&["--no-shared-memory"])).await;
    assert!(!uses_remote_ring(&server.client("alice").await).await);
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_command_with_no_result_is_sent_even_if_nothing_follows_it() {
    let (server, alice, _bystander) = start().await;
    let device = alice.physical_device(0);
    let (word, stream) = (device.allocate(4).await.unwrap(), device.create_stream().await.unwrap());
    for value in 1..=50 {
        for _ in 0..value {
            stream.fill(&word, 4, 0).await.unwrap();
        }
        stream.signal(npud_client::Signal::set(&word, value)).await.unwrap();
        alice.wait(Wait::until(&word, Comparison::Eq, value).timeout(TIMEOUT)).await.unwrap();
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_ring_is_refused_for_what_is_not_the_callers() {
    let (server, alice, _bystander) = start().await;
    let (lease, bob) = (alice.identity().lease, server.client("bob").await);
    let stream = create_stream(&server.channel("alice").await, lease, 0).await;
    let host_buffer = pb::AllocateRequest { device: Some(0), size_bytes: 1, shareable: false };
    for (certificate, lease, resource, reason) in [
        (Some("bob"), lease, Resource::Ring(stream), "UNKNOWN_LEASE"),
        (None, lease, Resource::Ring(stream), "UNKNOWN_LEASE"),
        (Some("bob"), lease, Resource::Calls(0), "UNKNOWN_LEASE"),
        (Some("bob"), bob.identity().lease, Resource::Ring(stream), "UNKNOWN_HANDLE"),
        (Some("alice"), lease, Resource::Calls(99), "UNKNOWN_DEVICE"),
        (Some("alice"), lease, Resource::HostBuffer(host_buffer), "NO_SHARED_MEMORY"),
    ] {
        assert_eq!(server.ring(certificate, lease, resource).await.err().unwrap().reason, reason);
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_broken_entry_or_ignored_credits_end_that_ring_alone() {
    let (server, alice, bystander) = start().await;
    let too_large = vec![0; npud_proto::MAX_MESSAGE_BYTES + 1];
    for (entries, expected) in [
        (vec![Forged(0, vec![])], "unknown tag 0"),
        (vec![Forged(1, vec![0x0A, 0x7F])], "malformed"),
        (vec![Forged(1, too_large)], "claims 4194305 bytes"),
        (vec![Forged(4, vec![]), Forged(3, vec![])], "follows its last"),
    ] {
        let (mut ring, _) = ring_of(&server, &alice).await;
        entries.iter().for_each(|entry| ring.channel.queue(entry));
        let cause = ring.wait_for_end().await;
        assert!(cause.reason == "RING_CORRUPT" && cause.message.contains(expected), "{cause:?}");
        bystander.is_unharmed().await;
    }

    let (buffer, (mut ring, _)) =
        (alice.physical_device(0).allocate(2 * MIB).await.unwrap(), ring_of(&server, &alice).await);
    let command = pb::Command { kind: Some(read(&buffer, 2 * MIB)), external_id: 0 };
    (0..100).for_each(|_| ring.channel.queue(&Forged(1, command.encode_to_vec())));
    assert!(ring.wait_for_end().await.message.contains("credits"));
    bystander.is_unharmed().await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn any_bytes_on_a_busy_ring_harm_nobody_else() {
    let (server, _alice, bystander) = start().await;
    let client = Client::connect_plain_tcp(server.daemon.tcp_address()).await.unwrap();
    let (buffer, lease) =
        (client.physical_device(0).allocate(4096).await.unwrap(), client.identity().lease);
    let body = pb::Command { kind: Some(read(&buffer, 4096)), external_id: 0 }.encode_to_vec();
    let entry = [&[body.len().try_into().unwrap(), 0, 0, 1], &body[..]].concat();
    let (channel, descriptors) = (server.plain_channel().await, server.daemon.descriptors());
    for seed in 0..60_u16 {
        let resource = match seed % 4 {
            0 => Resource::Calls(0),
            _ => Resource::Ring(create_stream(&channel, lease, 0).await),
        };
        let request = Request { version: handshake::VERSION, lease, resource: Some(resource) };
        let request = request.encode_to_vec();
        let mut entries = entry.repeat(200);
        let at = usize::from(seed) * 61;
        entries[at..at + usize::from(seed)].copy_from_slice(&pattern(seed.into(), seed.into()));
        let opening = [&[0, 0, request.len().try_into().unwrap()], &request[..], &[0]].concat();
        let mut socket = TcpStream::connect(server.daemon.tcp_address()).await.unwrap();
        socket.write_all(&[opening, entries].concat()).await.unwrap();
        socket.read_u8().await.unwrap();
        bystander.is_unharmed().await;
    }
    within(TIMEOUT, "the rings' end", async || server.daemon.descriptors() <= descriptors + 1)
        .await;
    drop((client, buffer, bystander));
    wait_until_memory_is_freed(&server.daemon.client().await.physical_device(0)).await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn half_an_entry_is_never_run() {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let alice = server.client("alice").await;
    let buffer = alice.physical_device(0).allocate(MIB).await.unwrap();
    let ((mut ring, stream), channel) =
        (ring_of(&server, &alice).await, server.channel("alice").await);
    let dst = Some(pb::Address::new(buffer.handle(), 0));
    ring.send(Kind::Write(pb::WriteRequest { dst, data: vec![1; 1 << 20].into(), stream: 0 }));
    assert!(!ring.channel.is_flushed());
    drop(ring);
    let mut streams = pb::stream_service_client::StreamServiceClient::new(channel);
    within(TIMEOUT, "the stream's failure", async || {
        let request = bare::under(alice.identity().lease, pb::AcknowledgeRequest { stream });
        streams.acknowledge(request).await.is_ok_and(|reply| reply.into_inner().error.is_some())
    })
    .await;
    assert_same(&buffer.read(0, MIB).await.unwrap(), &vec![0; 1 << 20], "the buffer");
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_ring_ends_with_its_certificate_its_rights_and_its_lease() {
    let server = TlsServer::start("").await;
    let (alice, bob) = (server.client("alice").await, server.client("bob").await);
    let (mut ring, _) = ring_of(&server, &alice).await;
    let calls = server.ring(Some("alice"), alice.identity().lease, Resource::Calls(0)).await;
    let bobs = bob.physical_device(0).create_stream().await.unwrap();
    server.authority.revoke(&["alice"]);
    assert!(server.reload("[[rights]]\nothers = true\nallow = 'use'\ndevices = 1").await);
    for ring in [&mut ring, &mut calls.unwrap()] {
        says(&ring.wait_for_end().await.message, &["certificate"]);
    }
    assert_eq!(bobs.synchronize().await.unwrap_err().reason(), "MISSING_RIGHT");

    let stream = bob.physical_device(1).create_stream().await.unwrap();
    server.daemon.client().await.end_lease(bob.identity().lease).await.unwrap();
    assert_eq!(stream.failure().await.reason(), "LEASE_ENDED");
    server.daemon.stop().await;
}
