//! Connections, and their calls and leases.

use npud_proto::v1::lease_service_client::LeaseServiceClient;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::*;
use crate::support::{TIMEOUT, TlsServer, stays_pending};

/// The tester runs the daemon, so no quota stands before these limits.
async fn check_connections(limit: usize, open_files: u64) {
    let (daemon, _first) =
        start(Setup::default().with_open_files(open_files).expecting_warnings()).await;
    let greet = async || {
        let mut socket = UnixStream::connect(daemon.socket()).await.unwrap();
        socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
        socket.read_u8().await.unwrap();
        socket
    };
    let mut sockets = Vec::new();
    for _ in 1..limit {
        sockets.push(tokio::time::timeout(TIMEOUT, greet()).await.unwrap());
    }
    {
        let mut one_more = std::pin::pin!(greet());
        stays_pending(&mut one_more).await;
        sockets.pop();
        tokio::time::timeout(TIMEOUT, one_more).await.unwrap();
    }
    says(&daemon.log(), &["the limit on connections is reached", &format!("limit={limit}")]);
    drop(sockets);
    stop(daemon).await;
}

#[tokio::test]
async fn connections_within_few_open_files() {
    check_connections(64, 256).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn connections() {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    check_connections(4096, 9216).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn leases_and_the_open_calls_of_a_connection() {
    let (daemon, full) = start(Setup::default().expecting_warnings()).await;
    let other = daemon.channel().await;
    let hold = async |channel: &Channel| {
        LeaseServiceClient::new(channel.clone()).hold(pb::HoldRequest::default()).await
    };
    let mut holds =
        fill(8192, async |index| hold(if index < 8192 { &full } else { &other }).await).await;
    stays_pending(hold(&full)).await;
    holds.truncate(8000);
    crate::support::within(TIMEOUT, "room for a call", async || hold(&full).await.is_ok()).await;
    drop(holds);
    stop(daemon).await;
}

async fn silent_callers(address: std::net::SocketAddr, count: usize) -> Vec<TcpStream> {
    stream::iter(0..count).then(|_| TcpStream::connect(address)).map(Result::unwrap).collect().await
}

#[tokio::test]
async fn the_oldest_handshake_gives_way() {
    let server = TlsServer::start("").await;
    cap(&server.daemon);
    let mut callers = silent_callers(server.daemon.address("listen"), 256).await;
    stays_pending(callers[0].read_u8()).await;
    let _client = server.client("alice").await;
    callers[0].read_u8().await.unwrap_err();
    stays_pending(callers[1].read_u8()).await;
    says(&server.daemon.log(), &["gave way"]);
    stop(server.daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_handshake_has_ten_seconds() {
    let (server, start) = (TlsServer::start("").await, Instant::now());
    let mut caller = silent_callers(server.daemon.address("listen"), 1).await.remove(0);
    tokio::time::timeout(TIMEOUT, caller.read_u8()).await.unwrap().unwrap_err();
    assert!(start.elapsed().as_secs() >= 10);
    stop(server.daemon).await;
}

/// A caller who sends nothing keeps its place for two seconds.
#[tokio::test]
#[ignore = "slow"]
async fn connections_to_the_metrics_port() {
    let (daemon, _) = start(Setup::default().args(&["--metrics", "127.0.0.1:0"])).await;
    let start = Instant::now();
    let mut callers = silent_callers(daemon.address("metrics"), 33).await;
    callers[32].write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    assert_eq!(callers[32].read_u8().await.unwrap(), b'H');
    assert!(start.elapsed().as_secs() >= 2);
    stop(daemon).await;
}
