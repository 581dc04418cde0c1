//! Cancelling a call ends that call alone.

use futures_util::future::join_all;
use rustix::process::Signal;

use super::raw_http2::RawHttp2;
use super::*;
use crate::support::{TlsServer, millis};

#[tokio::test]
async fn calls_that_time_out_before_the_daemon_reads_them_leave_the_lease() {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let daemon = &server.daemon;
    let plain = Channel::from_shared(format!("http://{}", daemon.tcp_address())).unwrap();
    let channels =
        [daemon.channel().await, plain.connect().await.unwrap(), server.channel("alice").await];
    for channel in channels {
        let tenant = Tenant::new(channel, 64).await;
        let read = || tenant.call(0, Kind::Read(tenant.read(64)));
        daemon.signal(Signal::STOP);
        join_all((0..300).map(|_| tokio::time::timeout(millis(300), read()))).await;
        tokio::time::sleep(millis(200)).await;
        daemon.signal(Signal::CONT);
        read().await.unwrap();
        read().await.unwrap();
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_flood_of_resets_keeps_the_connection_and_takes_little_memory() {
    let daemon = Daemon::start().await;
    let tenant = Tenant::new(daemon.channel().await, 64).await;
    let mut client = RawHttp2::connect(&daemon, "MemoryService/Read", tenant.lease).await;
    let before = peak_mib(&daemon);
    for _ in 0..20_000 {
        let stream = client.call(&tenant.read(64));
        client.cancel(stream);
    }
    client.ping().await;
    assert!(peak_mib(&daemon) < before + 32);
    daemon.stop().await;
}

#[tokio::test]
async fn small_frames_for_calls_that_have_ended_keep_the_connection() {
    let daemon = Daemon::start().await;
    let mut client = RawHttp2::connect(&daemon, "MemoryService/Upload", 1).await;
    // The daemon refuses this call, because there is no such lease, and then ignores its frames.
    let refused = client.open();
    client.ping().await;
    (0..140_000).for_each(|_| client.data(refused, &[0]));
    client.ping().await;
    daemon.stop().await;
}
