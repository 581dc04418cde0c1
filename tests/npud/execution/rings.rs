//! The shared-memory ring: when it is chosen, and what a client that breaks it can harm.

use std::os::unix::fs::FileExt;

use npud_client::{Buffer, Client, Comparison, Stream, Transfer, Wait};
use npud_proto::v1::{self as pb, command::Kind};
use npud_ring::handshake::{self, Request, Resource};
use npud_ring::{ClientMessage, segment};
use tokio::io::AsyncWriteExt;

use crate::support::bare::create_stream;
use crate::support::raw_ring::RawRing;
use crate::support::*;

/// Another client of the same chip, which must notice nothing.
pub struct Bystander(pub Stream, pub Buffer);

impl Bystander {
    pub async fn new(daemon: &Daemon) -> Self {
        Self::of(&daemon.client().await).await
    }

    pub async fn of(client: &Client) -> Self {
        let device = client.physical_device(0);
        let buffer = device.allocate(4096).await.unwrap();
        buffer.write(0, pattern(1, 4096)).await.unwrap();
        Self(device.create_stream().await.unwrap(), buffer)
    }

    pub async fn is_unharmed(&self) {
        assert_eq!(self.0.read(&self.1, 4096).await.unwrap().await.unwrap(), pattern(1, 4096));
    }
}

pub fn read(buffer: &Buffer, size_bytes: u64) -> Kind {
    let src = Some(pb::Address::new(buffer.handle(), 0));
    Kind::Read(pb::ReadRequest { src, size_bytes, stream: 0 })
}

async fn uses_ring(client: Client) -> bool {
    let stream = client.physical_device(0).create_stream().await.unwrap();
    stream.synchronize().await.unwrap();
    stream.uses_ring()
}

#[tokio::test]
async fn only_a_local_stream_with_no_proxy_takes_shared_memory() {
    let daemon = Setup::default().args(&["--plain-tcp", "127.0.0.1:0"]).start().await;
    assert!(uses_ring(daemon.client().await).await);
    assert!(!uses_ring(Client::connect_plain_tcp(daemon.tcp_address()).await.unwrap()).await);

    proxy(&daemon.path("proxy"), daemon.socket());
    let proxied = Client::connect_unix(daemon.path("proxy")).await.unwrap();
    assert!(!proxied.physical_device(0).allocate_host(64).await.unwrap().is_shared());
    assert!(!uses_ring(proxied).await);
    daemon.stop().await;

    let daemon = Setup::default().args(&["--no-shared-memory"]).start().await;
    assert!(!uses_ring(daemon.client().await).await);
    daemon.stop().await;
}

#[tokio::test]
async fn entries_larger_than_the_ring_pass_in_order_both_ways() {
    on_each_ring(pass_large_entries).await;
}

/// Runs `test` with a local client, one over plain TCP, and one over TLS.
pub async fn on_each_ring(test: impl AsyncFn(Client)) {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    test(server.daemon.client().await).await;
    test(Client::connect_plain_tcp(server.daemon.tcp_address()).await.unwrap()).await;
    test(server.client("alice").await).await;
    server.daemon.stop().await;
}

async fn pass_large_entries(client: Client) {
    let device = client.physical_device(0);
    let (buffer, stream) =
        (device.allocate(2 * MIB).await.unwrap(), device.create_stream().await.unwrap());
    let mut reads = Vec::new();
    for (seed, size) in (0..).zip([2 * MIB, 1, 16_380, 16_390, 262_144, 300_001].repeat(8)) {
        stream.write(&buffer, pattern(seed, size)).await.unwrap();
        reads.push((seed, size, stream.read(&buffer, size).await.unwrap()));
    }
    let many: Vec<_> = (0..20_000).map(|at| Transfer::from_host(buffer.at(at), vec![7])).collect();
    stream.copy(&many).await.unwrap();
    for (seed, size, read) in reads {
        assert_same(&read.await.unwrap(), &pattern(seed, size), size);
    }
    assert_eq!(stream.read(&buffer, 20_000).await.unwrap().await.unwrap(), vec![7; 20_000]);
}

#[tokio::test]
async fn no_bell_is_lost_as_either_end_falls_asleep() {
    on_each_ring(read_after_each_pause).await;
}

async fn read_after_each_pause(client: Client) {
    let bystander = Bystander::of(&client).await;
    for pause in (0..1500).map(|round| std::time::Duration::from_micros(round % 500)) {
        let start = std::time::Instant::now();
        while start.elapsed() < pause {}
        let read = bystander.0.read(&bystander.1, 8).await.unwrap();
        assert_eq!(tokio::time::timeout(TIMEOUT, read).await.unwrap().unwrap(), pattern(1, 8));
        // This takes a ring of calls.
        let read = tokio::time::timeout(TIMEOUT, bystander.1.read(0, 8));
        assert_eq!(read.await.unwrap().unwrap(), pattern(1, 8));
    }
}

/// The worker and the ring's task hand a backlog to and fro, and neither may sleep on its tail.
#[tokio::test]
async fn a_cancel_behind_a_backlog_of_any_length_is_seen() {
    on_each_ring(cancel_behind_backlogs).await;
}

async fn cancel_behind_backlogs(client: Client) {
    let device = client.physical_device(0);
    let (word, stream) = (device.allocate(4).await.unwrap(), device.create_stream().await.unwrap());
    for backlog in (0..400).step_by(9) {
        let never = stream.wait(Wait::until(&word, Comparison::Eq, 1)).await.unwrap();
        for _ in 0..backlog {
            stream.fill(&word, 4, 7).await.unwrap();
        }
        tokio::time::timeout(TIMEOUT, stream.cancel()).await.unwrap();
        assert_eq!(never.await.unwrap_err().reason(), "CANCELLED");
        stream.acknowledge().unwrap();
    }
    assert_eq!(word.read(0, 4).await.unwrap(), vec![0; 4]);
}

#[tokio::test]
async fn a_broken_entry_or_position_ends_that_ring_alone() {
    let daemon = Daemon::start().await;
    let (client, bystander) = (daemon.client().await, Bystander::new(&daemon).await);
    let forgeries: [(&[u8], u32, &str); 7] = [
        (&[], u32::MAX, "its position"),
        (&[], (256 << 10) + 1, "its position"),
        (&[], 64, "unknown tag 0"),
        (&[0, 0, 0, 9], 4, "unknown tag 9"),
        (&[0xFF, 0xFF, 0xFF, 1], 4, "claims 16777215 bytes"),
        (&[2, 0, 0, 1, 0x0A, 0x7F], 6, "malformed"),
        (&[0, 0, 0, 4, 0, 0, 0, 3], 8, "follows its last"),
    ];
    for (bytes, position, expected) in forgeries {
        let mut ring = RawRing::on_new_stream(&daemon, &client).await;
        ring.forge(0, bytes, position);
        let cause = ring.wait_for_end().await;
        assert!(cause.reason == "RING_CORRUPT" && cause.message.contains(expected), "{cause:?}");
        bystander.is_unharmed().await;
    }

    // The client's own position in the reports, which the daemon reads when it needs room.
    let buffer = client.physical_device(0).allocate(MIB).await.unwrap();
    let mut ring = RawRing::on_new_stream(&daemon, &client).await;
    let position = (segment::RING_BYTES / 2 + segment::WORD_STRIDE) as u64;
    ring.file().write_all_at(&(1_u32 << 31).to_ne_bytes(), position).unwrap();
    ring.send(read(&buffer, MIB));
    assert_eq!(ring.wait_for_end().await.reason, "RING_CORRUPT");
    bystander.is_unharmed().await;
    daemon.stop().await;
}

#[tokio::test]
async fn scribbling_over_a_busy_ring_harms_nobody_else() {
    let daemon = Daemon::start().await;
    let (client, bystander) = (daemon.client().await, Bystander::new(&daemon).await);
    let buffer = client.physical_device(0).allocate(4096).await.unwrap();
    for seed in 0..60_u32 {
        let mut ring = RawRing::on_new_stream(&daemon, &client).await;
        (0..200).for_each(|_| ring.send(read(&buffer, 4096)));
        // All of it, or a stretch of the entries that are being read.
        let (at, size) = match seed % 3 {
            0 => (0, segment::RING_BYTES as u64),
            _ => (segment::WORDS_BYTES as u64 + u64::from(seed) * 61, u64::from(seed)),
        };
        ring.file().write_all_at(&pattern(seed.into(), size), at).unwrap();
        ring.bell.ring();
        bystander.is_unharmed().await;
    }
    drop((client, buffer, bystander));
    wait_until_memory_is_freed(&daemon.client().await.physical_device(0)).await;
    daemon.stop().await;
}

#[tokio::test]
async fn shared_memory_cannot_be_resized_or_sealed_further() {
    use rustix::fs::{SealFlags, fcntl_add_seals, ftruncate};
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let mut ring = RawRing::on_new_stream(&daemon, &client).await;
    let resource = Resource::HostBuffer(pb::AllocateRequest {
        device: Some(0),
        size_bytes: MIB,
        shareable: false,
    });
    let request = Request {
        version: handshake::VERSION,
        lease: client.identity().lease,
        resource: Some(resource),
    };
    let host = handshake::send_request(&daemon.socket(), &request).await.unwrap().2.unwrap().into();
    for file in [ring.file(), &host] {
        for size in [0, 4096, 1 << 30] {
            assert_eq!(ftruncate(file, size), Err(rustix::io::Errno::PERM));
        }
        assert_eq!(fcntl_add_seals(file, SealFlags::FUTURE_WRITE), Err(rustix::io::Errno::PERM));
    }
    ring.send(Kind::Synchronize(Default::default()));
    assert_eq!(ring.report().await.completed_through, 1);
    daemon.stop().await;
}

#[tokio::test]
async fn a_client_that_ignores_its_credits_is_cut_off() {
    let daemon = Daemon::start().await;
    let (client, bystander) = (daemon.client().await, Bystander::new(&daemon).await);
    let buffer = client.physical_device(0).allocate(2 * MIB).await.unwrap();
    let mut ring = RawRing::on_new_stream(&daemon, &client).await;
    (0..100).for_each(|_| ring.send(read(&buffer, 2 * MIB)));
    assert!(ring.wait_for_end().await.message.contains("credits"));
    bystander.is_unharmed().await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_client_killed_in_mid_write_leaves_nothing_behind() {
    let daemon = Daemon::start().await;
    let bystander = Bystander::new(&daemon).await;
    let mappings = || {
        let maps = daemon.proc_file("maps");
        maps.matches("memfd:npud-ring").count() + maps.matches("memfd:npud-host-buffer").count()
    };
    for round in 0..4 {
        let mut actor = Actor::start(&daemon).await;
        // Its entries are larger than the ring, so one is nearly always half written.
        actor.must("flood").await;
        tokio::time::sleep(millis(3 * round)).await;
        assert!(mappings() > 2);
        actor.kill().await;
        bystander.is_unharmed().await;
        within(TIMEOUT, "the ring's end", async || mappings() == 1).await;
    }
    drop(bystander);
    wait_until_memory_is_freed(&daemon.client().await.physical_device(0)).await;
    daemon.stop().await;
}

#[tokio::test]
async fn half_an_entry_is_never_run() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let (buffer, lease) =
        (client.physical_device(0).allocate(MIB).await.unwrap(), client.identity().lease);
    let stream = create_stream(&daemon.channel().await, lease, 0).await;
    let mut ring = RawRing::open(&daemon, lease, stream).await;
    let dst = Some(pb::Address::new(buffer.handle(), 0));
    ring.send(Kind::Write(pb::WriteRequest { dst, data: vec![1; 1 << 20].into(), stream: 0 }));
    assert!(!ring.channel.is_flushed());
    drop(ring);
    // The stream has failed, since commands may have been lost.
    let mut streams = pb::stream_service_client::StreamServiceClient::new(daemon.channel().await);
    within(TIMEOUT, "the stream's failure", async || {
        let request = bare::under(lease, pb::AcknowledgeRequest { stream });
        streams.acknowledge(request).await.is_ok_and(|reply| reply.into_inner().error.is_some())
    })
    .await;
    assert_same(&buffer.read(0, MIB).await.unwrap(), &vec![0; 1 << 20], "the buffer");
    daemon.stop().await;
}

#[tokio::test]
async fn a_ring_is_refused_for_what_is_not_the_callers() {
    let daemon = Daemon::start().await;
    let (owner, other) = (daemon.client().await, daemon.client().await);
    let (lease, version) = (owner.identity().lease, handshake::VERSION);
    let stream = create_stream(&daemon.channel().await, lease, 0).await;
    let cases = [
        (version, other.identity().lease, "UNKNOWN_HANDLE"),
        (version, 1, "UNKNOWN_LEASE"),
        (version + 1, lease, "NO_SHARED_MEMORY"),
    ];
    for (version, lease, reason) in cases {
        let request = Request { version, lease, resource: Some(Resource::Ring(stream)) };
        let (_, response, file) =
            handshake::send_request(&daemon.socket(), &request).await.unwrap();
        assert_eq!((response.error.unwrap().reason.as_str(), file.is_none()), (reason, true));
    }
    for opening in [&[0][..], &[0, 0, 3, 0xFF, 0xFF, 0xFF], &[0, 0xFF, 0xFF, 1]] {
        let mut socket = tokio::net::UnixStream::connect(daemon.socket()).await.unwrap();
        socket.write_all(opening).await.unwrap();
    }
    let mut ring = RawRing::open(&daemon, lease, stream).await;
    ring.channel.send(&ClientMessage::Cancel).unwrap();
    assert_eq!(ring.report().await.failure.unwrap().error.unwrap().reason, "CANCELLED");
    daemon.stop().await;
}
