//! What a client has dropped is released for its next call.

use futures_util::FutureExt;
use npud_client::{Comparison, Quorum, TeamShape, Wait};
use rustix::process::Signal;

use crate::support::*;

const ROUNDS: usize = 50;

#[tokio::test(flavor = "multi_thread")]
async fn each_kind_of_object_is_released_for_the_next_call() {
    // Each quota has room for one object of its kind.
    let server = TlsServer::start(
        "[[quotas]]\nothers = true\ndevice-memory = '3 MiB'\npinned-memory = '7 MiB'\n\
         streams = 1\nsets = 1\nhandles = 100\n[[rights]]\nothers = true\nallow = ['launch']",
    )
    .await;
    for client in [server.daemon.client().await, server.client("alice").await] {
        let device = client.physical_device(0);
        macro_rules! repeat {
            ($make:expr) => {
                for _ in 0..ROUNDS {
                    drop($make.await.expect(stringify!($make)));
                }
                assert_eq!(used(&client, "handles").await, 0, stringify!($make));
            };
        }
        let shape = TeamShape { pe_count: 1, heap_bytes: 2 * MIB };
        repeat!(device.allocate(2 * MIB));
        repeat!(device.allocate_host(4 * MIB));
        repeat!(device.create_stream());
        repeat!(device.create_event());
        repeat!(device.load_module(npud_sim::kernel_object(), None));
        repeat!(client.create_set("set", None));
        repeat!(device.join_team("team", 0, shape, TIMEOUT));
    }
    server.daemon.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_fits_again_whichever_thread_dropped_it_and_whatever_used_it() {
    let daemon = Setup::default().env("NPUD_SIM_MEMORY", "64MiB").start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    for round in 0..5 * ROUNDS {
        let buffer = device.allocate_shareable(40 * MIB).await;
        let buffer = buffer.unwrap_or_else(|error| panic!("round {round}: {error}"));
        let never = Wait::until(&buffer, Comparison::Eq, 1);
        match round % 5 {
            0 => std::thread::spawn(|| drop(buffer)).join().unwrap(),
            1 => drop(buffer.whitelist(npud_client::Importer::ThisProcess).await.unwrap()),
            2 => drop(tokio::time::timeout(millis(2), client.wait(never)).await.unwrap_err()),
            3 => {
                let now = Wait::until(buffer.at(4), Comparison::Eq, 0);
                client.wait_many(Quorum::Any, &[never, now]).await.unwrap();
            }
            _ => drop(device.create_stream().await.unwrap().wait(never).await.unwrap()),
        }
    }
    daemon.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_wait_or_allocation_leaves_nothing_for_the_next_call() {
    let server =
        TlsServer::start("[[quotas]]\nothers = true\nwaits = 1\ndevice-memory = '3 MiB'").await;
    let client = server.daemon.client().await;
    let device = client.physical_device(0);
    let word = device.allocate(4).await.unwrap();
    for _ in 0..ROUNDS {
        tokio::select! {
            outcome = client.wait(Wait::until(&word, Comparison::Eq, 1)) => panic!("{outcome:?}"),
            () = within(TIMEOUT, "the wait", async || used(&client, "waits").await == 1) => {}
        }
        client.wait(Wait::until(&word, Comparison::Eq, 0)).await.unwrap();
        drop(device.allocate(2 * MIB).now_or_never());
        device.allocate(2 * MIB).await.unwrap().free().await.unwrap();
    }
    server.daemon.stop().await;
}

#[tokio::test]
async fn a_streams_next_command_waits_for_a_release_but_not_for_ever() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (kept, dropped) = (device.allocate(4).await.unwrap(), device.allocate(4).await.unwrap());
    let stream = device.create_stream().await.unwrap();
    stream.synchronize().await.unwrap();
    daemon.signal(Signal::STOP);
    within(TIMEOUT, "the stop", async || daemon.proc_file("status").contains("stopped")).await;
    let fill = || stream.fill(&kept, 4, 1);
    fill().now_or_never().expect("nothing was dropped").unwrap();
    drop(dropped);
    stays_pending(fill()).await;
    tokio::time::timeout(TIMEOUT, fill()).await.unwrap().unwrap();
    fill().now_or_never().expect("the release was given up").unwrap();
    daemon.signal(Signal::CONT);
    stream.synchronize().await.unwrap();
    daemon.stop().await;
}
