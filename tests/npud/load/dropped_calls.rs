//! No limit of the library's own HTTP/2 ends a connection whose calls are dropped.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use npud_client::Client;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use crate::support::*;

/// Connects through a proxy that holds back the daemon's bytes while the flag is false.
async fn connect_with_valve(daemon: &Daemon) -> (Client, watch::Sender<bool>) {
    let (listener, socket) = (UnixListener::bind(daemon.path("valve")).unwrap(), daemon.socket());
    let (valve, mut is_open) = watch::channel(true);
    tokio::spawn(async move {
        let (mut requests, mut to_client) = listener.accept().await.unwrap().0.into_split();
        let (mut replies, mut to_daemon) = UnixStream::connect(socket).await.unwrap().into_split();
        tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_daemon).await });
        let mut held = Vec::with_capacity(1 << 20);
        loop {
            let may_send = *is_open.borrow_and_update();
            if may_send && to_client.write_all(&held).await.is_ok() {
                held.clear();
            }
            tokio::select! {
                read = replies.read_buf(&mut held) => if !matches!(read, Ok(1..)) { return },
                changed = is_open.changed() => if changed.is_err() { return },
            }
        }
    });
    (Client::connect_unix(daemon.path("valve")).await.unwrap(), valve)
}

#[tokio::test]
async fn replies_that_arrive_long_after_their_cancellation_end_nothing() {
    let daemon = Daemon::start().await;
    let ((client, valve), other) = (connect_with_valve(&daemon).await, daemon.client().await);
    let buffer = client.physical_device(0).allocate(MIB).await.unwrap();
    let completed = async || {
        sample(&other.metrics().await.unwrap(), "npud_commands_completed_total{device=\"0\"}")
    };
    let before = completed().await;
    valve.send_replace(false);
    let fetches = join_all((0..128).map(|_| client.fetch(&buffer)));
    let reads = join_all((0..512).map(|_| buffer.read(0, 4096)));
    let waits =
        join_all((0..1000).map(|_| {
            client.wait(npud_client::Wait::until(&buffer, npud_client::Comparison::Eq, 0))
        }));
    tokio::select! {
        _ = async { tokio::join!(fetches, reads, waits) } => unreachable!("no reply has arrived"),
        () = within(TIMEOUT, "the replies", async || completed().await >= before + 1640.0) => {}
    }
    // h2 remembers a cancelled call for 5 s.
    tokio::time::sleep(Duration::from_millis(5500)).await;
    let next = tokio::join!(buffer.read(0, 4), async {
        tokio::time::sleep(millis(100)).await;
        valve.send_replace(true)
    });
    next.0.unwrap();
    buffer.read(0, MIB).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn bursts_of_large_transfers_can_be_dropped_at_any_point() {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let tcp = Client::connect_plain_tcp(server.daemon.tcp_address()).await.unwrap();
    for client in [server.daemon.client().await, tcp] {
        let buffer = client.physical_device(0).allocate(8 * MIB).await.unwrap();
        let data = Bytes::from(pattern(1, 8 * MIB));
        buffer.write(0, data.clone()).await.unwrap();
        for round in 0..12 {
            let transfer = async |index: u64| match index % 5 {
                0 => drop(buffer.read(0, 2 * MIB).await.unwrap()),
                1 => drop(buffer.read(0, 8 * MIB).await.unwrap()),
                2 => buffer.write(0, data.clone()).await.unwrap(),
                3 => buffer.upload(0, 8 * MIB, stream::iter([data.clone()])).await.unwrap(),
                _ => drop(buffer.download(0, 8 * MIB).await.unwrap().next().await),
            };
            let burst = join_all((0..500).map(transfer));
            let _ = tokio::time::timeout(millis(round * round), burst).await;
            buffer.read(0, 4).await.unwrap();
        }
        assert_same(&buffer.read(0, 8 * MIB).await.unwrap(), &data, "the buffer");
    }
    server.daemon.stop().await;
}
