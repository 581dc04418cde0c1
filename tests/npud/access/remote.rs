//! Mutual TLS, and leases that outlast a break in the network.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use npud_client::{Client, ErrorKind, Importer, Notice};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Network {
    Up,
    /// Connections are closed.
    Down,
    /// Connections stay, and carry nothing.
    Silent,
}

/// A relay to `target` that the test can break.
async fn relay(target: SocketAddr) -> (SocketAddr, watch::Sender<Network>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (network, state)) = (listener.local_addr().unwrap(), watch::channel(Network::Up));
    tokio::spawn(async move {
        loop {
            let (mut near, mut state) = (listener.accept().await.unwrap().0, state.clone());
            tokio::spawn(async move {
                let Ok(mut far) = TcpStream::connect(target).await else { return };
                tokio::select! {
                    biased;
                    _ = state.wait_for(|it| *it != Network::Up) => {}
                    _ = tokio::io::copy_bidirectional(&mut near, &mut far) => return,
                }
                let _ = state.wait_for(|it| *it != Network::Silent).await;
            });
        }
    });
    (address, network)
}

async fn disconnection(client: &Client) -> npud_client::Error {
    match tokio::time::timeout(TIMEOUT, client.notices().next()).await.unwrap() {
        Some(Notice::Disconnected { cause }) => cause,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_certificate_is_a_user_who_has_no_tgid() {
    let server = TlsServer::start("").await;
    let client = server.client("alice").await;
    let identity = client.identity();
    assert_eq!(
        (&*identity.user, identity.admin, identity.may_launch),
        ("cert:alice", false, false)
    );
    let buffer = client.physical_device(1).allocate_shareable(20 * MIB).await.unwrap();
    buffer.write(0, pattern(1, 20 * MIB)).await.unwrap();
    assert_same(&buffer.read(0, 20 * MIB).await.unwrap(), &pattern(1, 20 * MIB), "over TLS");
    let attached = buffer.whitelist(Importer::ThisProcess).await;
    says(&refusal(attached, ErrorKind::FailedPrecondition, "NO_TGID").to_string(), &["over TCP"]);
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_missing_expired_foreign_or_malformed_certificate_gets_nothing() {
    let TlsServer { daemon, authority } = TlsServer::start("").await;
    let (address, foreign) = (daemon.address("listen"), Authority::new());
    authority.issue("expired", "alice", 2020);
    authority.issue("forger", "alice\n\x1b[2J", 2100);
    foreign.issue("alice", "alice", 2100);
    for (tls, told) in [
        (authority.tls("expired", &authority), "CertificateExpired"),
        (foreign.tls("alice", &authority), "refused this client's certificate"),
        (authority.tls("forger", &authority), "audit log"),
        (authority.tls("server", &foreign), "invalid peer certificate"),
    ] {
        let connected = Client::connect_tls(address, &tls).await;
        says(&refusal(connected, ErrorKind::Unavailable, "UNREACHABLE").to_string(), &[told]);
    }
    assert!(Client::connect_plain_tcp(address).await.is_err());

    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(authority.path("ca.pem")).unwrap()).unwrap();
    #[allow(deprecated, reason = "there is one provider")]
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    let socket = TcpStream::connect(address).await.unwrap();
    let mut stream = connector.connect(ServerName::from(address.ip()), socket).await.unwrap();
    let _ = stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;
    says(&stream.read_u8().await.unwrap_err().to_string(), &["CertificateRequired"]);

    within(TIMEOUT, "six audit lines", async || daemon.audited("refusal").len() == 6).await;
    assert!(daemon.audited("grant").is_empty() && !daemon.log().contains('\x1b'));
    daemon.stop().await;
}

#[tokio::test]
async fn an_open_connection_ends_when_its_certificate_is_revoked_or_expires() {
    let server = TlsServer::start("lease-grace-time = '200ms'").await;
    let (alice, bob) = (server.client("alice").await, server.client("bob").await);
    server.authority.issue_briefly("brief", Duration::from_secs(3));
    let brief = server.authority.tls("brief", &server.authority);
    let brief = Client::connect_tls(server.daemon.address("listen"), &brief).await.unwrap();
    let _held = alice.physical_device(0).allocate(MIB).await.unwrap();

    server.authority.revoke(&["alice"]);
    assert!(server.reload("lease-grace-time = '200ms'").await);
    says(&disconnection(&alice).await.to_string(), &["CertificateRevoked"]);
    wait_until_memory_is_freed(&bob.physical_device(0)).await;
    says(&disconnection(&brief).await.to_string(), &["CertificateExpired"]);
    bob.who_am_i().await.unwrap();
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_reload_replaces_the_certificates_unless_one_is_bad() {
    let server = TlsServer::start("").await;
    let (address, old, new) =
        (server.daemon.address("listen"), server.tls("alice"), Authority::new());
    new.issue("alice", "alice", 2100);
    let replace = |file| std::fs::copy(new.path(file), server.authority.path(file)).unwrap();

    replace("server.pem");
    assert!(!server.reload("").await);
    says(&server.daemon.log(), &["server.key cannot serve as the key of"]);
    Client::connect_tls(address, &old).await.unwrap();

    _ = ["server.key", "ca.pem", "crl.pem"].map(replace);
    assert!(server.reload("").await);
    Client::connect_tls(address, &new.tls("alice", &new)).await.unwrap();
    assert!(Client::connect_tls(address, &old).await.is_err());
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_lease_outlasts_a_short_break_and_goes_with_its_client() {
    let server = TlsServer::start("[[quotas]]\ncertificates = 'alice'\nconnections = 1").await;
    let (address, network) = relay(server.daemon.address("listen")).await;
    let client = Client::connect_tls(address, &server.tls("alice")).await.unwrap();
    let device = client.physical_device(0);
    let (buffer, stream) =
        (device.allocate(4).await.unwrap(), device.create_stream().await.unwrap());
    buffer.write(0, vec![1, 2, 3, 4]).await.unwrap();

    network.send(Network::Down).unwrap();
    assert_eq!(stream.failure().await.reason(), "DISCONNECTED");
    let (read, ()) = tokio::join!(buffer.read(0, 4), async {
        tokio::time::sleep(millis(300)).await;
        network.send(Network::Up).unwrap();
    });
    assert_eq!(read.unwrap(), vec![1, 2, 3, 4]);
    assert_eq!(client.who_am_i().await.unwrap().lease, client.identity().lease);

    let lease = client.identity().lease;
    drop((client, device, buffer, stream));
    let again = server.daemon.client().await;
    wait_until_memory_is_freed(&again.physical_device(0)).await;
    assert_ne!(again.identity().lease, lease);
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_silent_remote_peer_loses_its_lease_but_a_stopped_local_one_does_not() {
    let server = TlsServer::start("keepalive-time = '1s'\nlease-grace-time = '200ms'").await;
    let mut local = Actor::start(&server.daemon).await;
    local.signal(rustix::process::Signal::STOP);
    let (address, network) = relay(server.daemon.address("listen")).await;
    let client = Client::connect_tls(address, &server.tls("alice")).await.unwrap();
    let _held = client.physical_device(0).allocate(MIB).await.unwrap();

    network.send(Network::Silent).unwrap();
    let device = server.daemon.client().await.physical_device(0);
    within(TIMEOUT, "the lease's end", async || allocated(&device).await == 0).await;
    network.send(Network::Up).unwrap();
    assert_eq!(disconnection(&client).await.reason(), "UNKNOWN_LEASE");
    local.signal(rustix::process::Signal::CONT);
    local.must("allocate 1").await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn large_transfers_take_a_second_connection_where_the_quota_has_room() {
    let server = TlsServer::start("[[quotas]]\ncertificates = 'alice'\nconnections = 1").await;
    for (user, connections) in [("alice", 1), ("bob", 2)] {
        let (address, network) = relay(server.daemon.address("listen")).await;
        let client = Client::connect_tls(address, &server.tls(user)).await.unwrap();
        let in_use = async || {
            let quotas = client.who_am_i().await.unwrap().quotas;
            quotas.into_iter().find(|quota| quota.resource == "connections").unwrap().used
        };
        let buffer = client.physical_device(0).allocate(3 * MIB).await.unwrap();
        buffer.write(0, pattern(1, 2 * MIB)).await.unwrap();
        assert_eq!(in_use().await, 1);
        buffer.write(0, pattern(2, 3 * MIB)).await.unwrap();
        assert_eq!(in_use().await, connections);

        network.send(Network::Down).unwrap();
        tokio::time::sleep(millis(100)).await;
        let (read, ()) = tokio::join!(buffer.read(0, 3 * MIB), async {
            tokio::time::sleep(millis(200)).await;
            network.send(Network::Up).unwrap();
        });
        assert!(read.unwrap() == pattern(2, 3 * MIB));
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn certificates_that_will_not_do_their_job_are_named() {
    let authority = Authority::new();
    authority.issue("server", "server", 2020);
    let server = TlsServer::start_with(Setup::default().expecting_warnings(), authority, "").await;
    says(&server.daemon.log(), &["server.pem expired at 2020"]);
    assert!(!server.daemon.log().contains("revokes nothing"));

    let list = server.authority.path("crl.pem");
    std::fs::copy(Authority::named("stranger").path("crl.pem"), &list).unwrap();
    assert!(server.reload("").await);
    says(&server.daemon.log(), &["CN=stranger", "revokes nothing"]);

    assert!(!server.reload_whole("").await);
    says(&server.daemon.log(), &["`listen` must stay set"]);

    std::fs::write(list, "-----BEGIN X509 CRL-----\nMAA=\n-----END X509 CRL-----\n").unwrap();
    assert!(!server.reload("").await);
    says(&server.daemon.log(), &["version 2", "crlnumber"]);
    server.daemon.stop().await;
}
