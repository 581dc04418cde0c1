//! However many calls a program starts at once, the library makes them wait for room.

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{StreamExt, TryStreamExt};
use npud_client::{Client, Comparison, Signal, Wait};

use crate::support::*;

/// Unlike `try_join_all`, this starts every call before it looks at any result.
async fn at_once<T>(count: usize, call: impl AsyncFn() -> npud_client::Result<T>) {
    let calls: FuturesUnordered<_> = (0..count).map(|_| call()).collect();
    let ended = calls.map(Result::unwrap).count();
    assert_eq!(tokio::time::timeout(6 * TIMEOUT, ended).await.unwrap(), count);
}

async fn on_socket_and_tcp(test: impl AsyncFn(&Daemon, Client)) {
    let server = TlsServer::on_all_transports(Setup::default()).await;
    let daemon = &server.daemon;
    test(daemon, daemon.client().await).await;
    test(daemon, Client::connect_plain_tcp(daemon.tcp_address()).await.unwrap()).await;
    server.daemon.stop().await;
}

#[tokio::test]
async fn large_writes_reads_and_modules_wait_for_room() {
    on_socket_and_tcp(async |daemon, client| {
        let device = client.physical_device(0);
        let (buffer, data) = (device.allocate(3 * MIB).await.unwrap(), pattern(1, 3 * MIB));
        let data = Bytes::from(data);
        // The first copy of each burst is late, so that all the calls are unfinished together.
        let delay = || daemon.inject("aclrtMemcpyAsync:1:delay=200ms");
        delay();
        at_once(100, async || buffer.write(0, data.clone()).await).await;
        delay();
        at_once(150, async || buffer.write(0, data.slice(..2 << 20)).await).await;
        at_once(100, async || buffer.upload(0, 3 * MIB, stream::iter([data.clone()])).await).await;
        delay();
        at_once(100, async || buffer.read(0, 3 * MIB).await.map(|it| assert!(it == data))).await;
        at_once(100, async || {
            buffer.download(0, 3 * MIB).await?.try_for_each(async |_| Ok(())).await
        })
        .await;
        at_once(300, async || device.load_module(npud_sim::kernel_object(), None).await).await;
    })
    .await;
}

#[tokio::test]
async fn ten_thousand_small_calls_wait_for_room() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let buffer = client.physical_device(0).allocate(64).await.unwrap();
    daemon.inject("aclrtMemcpy:1:delay=2s");
    at_once(10_000, async || buffer.read(0, 64).await).await;
    daemon.stop().await;
}

#[tokio::test]
async fn pending_waits_leave_room_for_their_signal_and_its_data() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let word = client.physical_device(0).allocate(8).await.unwrap();
    let waits = at_once(3000, async || client.wait(Wait::until(&word, Comparison::Eq, 1)).await);
    tokio::join!(waits, async {
        within(TIMEOUT, "the waits", async || used(&client, "waits").await == 3000).await;
        word.write(4, vec![1; 4]).await.unwrap();
        client.signal(Signal::set(&word, 1)).await.unwrap();
    });
    daemon.stop().await;
}

#[tokio::test]
async fn downloads_that_their_caller_has_not_read_block_no_later_call() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate(6 * MIB).await.unwrap();
    let downloads = try_join_all((0..20).map(|_| buffer.download(0, 6 * MIB)));
    let downloads = tokio::time::timeout(TIMEOUT, downloads).await.unwrap().unwrap();
    tokio::time::timeout(TIMEOUT, buffer.read(0, 6 * MIB)).await.unwrap().unwrap();
    for download in downloads.into_iter().rev() {
        let size = download.fold(0, async |size, chunk| size + chunk.unwrap().len() as u64);
        assert_eq!(size.await, 6 * MIB);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn blocked_streams_share_their_room_and_an_idle_stream_still_runs() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (word, buffer) = (device.allocate(4).await.unwrap(), device.allocate(MIB).await.unwrap());
    let streams = try_join_all((0..41).map(|_| device.create_stream())).await.unwrap();
    let (producer, consumers) = streams.split_first().unwrap();
    // Their credits alone would let them queue more than a lease may hold.
    let mut consumed = std::pin::pin!(try_join_all(consumers.iter().map(async |stream| {
        drop(stream.wait(Wait::until(&word, Comparison::Eq, 1)).await?);
        for _ in 0..15 {
            drop(stream.read(&buffer, MIB).await?);
        }
        stream.synchronize().await
    })));
    within(TIMEOUT, "the reads", async || {
        stays_pending(&mut consumed).await;
        device.info().await.unwrap().queued_commands >= 40 + 310
    })
    .await;
    stays_pending(&mut consumed).await;
    assert!(device.info().await.unwrap().queued_commands < 40 + 352);
    let produce = async {
        producer.write(&buffer, pattern(1, MIB)).await?;
        producer.signal(Signal::set(&word, 1)).await
    };
    let both = async { tokio::try_join!(consumed, produce) };
    tokio::time::timeout(6 * TIMEOUT, both).await.unwrap().unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn calls_that_their_caller_does_not_poll_block_no_later_call() {
    on_socket_and_tcp(async |_, client| {
        let device = client.physical_device(0);
        let buffer = device.allocate(3 * MIB).await.unwrap();
        // `buffered` polls none of its calls while the body of the loop runs.
        let pipelines = async {
            for (size, count) in [(2 * MIB, 40), (3 * MIB, 12)] {
                let mut reads = stream::iter(0..count).map(|_| buffer.read(0, size)).buffered(32);
                while let Some(data) = reads.next().await {
                    buffer.write(0, data.unwrap()).await.unwrap();
                    buffer.read(0, size).await.unwrap();
                }
            }
            let mut events = stream::iter(0..200).map(|_| device.create_event()).buffered(200);
            let mut listings = stream::iter(0..200).map(|_| client.devices()).buffered(200);
            while let Some(event) = events.next().await {
                assert_eq!(listings.next().await.unwrap().unwrap().len(), 2);
                drop((event.unwrap(), device.allocate(4).await.unwrap()));
            }
        };
        tokio::time::timeout(3 * TIMEOUT, pipelines).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn one_task_can_fill_many_streams_behind_a_wait_and_then_signal() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (word, buffer) =
        (device.allocate(4).await.unwrap(), device.allocate(15 * MIB).await.unwrap());
    let (streams, data) = (
        try_join_all((0..8).map(|_| device.create_stream())).await.unwrap(),
        Bytes::from(pattern(1, 15 * MIB)),
    );
    let fill = async {
        for stream in &streams {
            drop(stream.wait(Wait::until(&word, Comparison::Eq, 1)).await.unwrap());
            stream.write(&buffer, data.clone()).await.unwrap();
        }
    };
    tokio::time::timeout(TIMEOUT, fill).await.unwrap();
    client.signal(Signal::set(&word, 1)).await.unwrap();
    try_join_all(streams.iter().map(|stream| stream.synchronize())).await.unwrap();
    assert_same(&buffer.read(0, 15 * MIB).await.unwrap(), &data, "the buffer");
    daemon.stop().await;
}
