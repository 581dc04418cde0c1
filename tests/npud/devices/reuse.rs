//! A lease's freed blocks serve its next allocations, and nobody else can tell.

use npud_client::{Access, Grant, Grantee, Signal, Transfer};

use crate::support::*;

#[tokio::test]
async fn a_freed_block_is_reused_with_no_call_to_allocate_or_free() {
    let daemon = Setup::default().args(&["--chip-idle-time=1h"]).start().await;
    let device = daemon.client().await.physical_device(0);
    device.allocate(1).await.unwrap();
    daemon.inject("");
    for size in [4096, 3 * MIB].repeat(100) {
        device.allocate(size).await.unwrap().free().await.unwrap();
    }
    let calls = daemon.disarm();
    // A pause of the test lets a block expire.
    for function in ["aclrtMalloc", "aclrtFree", "aclrtMemset"] {
        assert!(calls.get(function).is_none_or(|&count| count < 20), "{calls:?}");
    }
    daemon.stop().await;
}

#[tokio::test]
async fn reused_memory_reads_as_zeros_whoever_has_written_it() {
    let daemon = Daemon::start().await;
    let (client, guest) = (daemon.client().await, daemon.client().await);
    let device = client.physical_device(0);
    let (kernels, ones) = (Kernels::load(&device).await, device.allocate(4).await.unwrap());
    ones.write(0, floats(&[1.0])).await.unwrap();
    for size in [4, 16 << 10, (16 << 10) + 4, 4 * MIB, 4 * MIB + 4] {
        for way in (0..7).cycle().take(15) {
            let buffer = device.allocate(size).await.unwrap();
            assert!(
                buffer.read(0, size).await.unwrap() == vec![0; size.try_into().unwrap()],
                "{size}, {way}"
            );
            let end = buffer.at(size - 4);
            let add = kernels.add().arg(end).args([&ones; 2]).arg(1_u64);
            match way {
                0 => buffer.write(0, pattern(1, size)).await,
                1 => buffer.fill(0, size, 7).await,
                2 => client.copy(&[Transfer::new(end, &ones, 4)]).await,
                3 => client.launch(add).await,
                4 => client.signal(Signal::add(end, 5)).await,
                5 => {
                    let mut steps = npud_client::Recorder::default();
                    steps.launch(add);
                    client.replay(&device.record(steps).await.unwrap(), []).await
                }
                _ => {
                    let who = Grantee::Lease(guest.identity().lease);
                    buffer.grant(Grant::new(who, Access::Use)).await.unwrap();
                    guest.buffer(buffer.handle()).await.unwrap().fill(0, size, 9).await
                }
            }
            .unwrap();
        }
    }
    daemon.stop().await;
}

#[tokio::test]
async fn spare_blocks_go_back_before_anyone_is_refused() {
    let setup = Setup::default().env("NPUD_SIM_MEMORY", "64MiB").args(&["--chip-idle-time=1h"]);
    for setup in [setup.clone(), setup.with_keepers()] {
        let daemon = setup.start().await;
        let [first, second] =
            [daemon.client().await, daemon.client().await].map(|it| it.physical_device(0));
        for shareable in [false, true] {
            let blocks =
                futures_util::future::try_join_all([4 * MIB; 8].map(|it| first.allocate(it)));
            for block in blocks.await.unwrap() {
                block.free().await.unwrap();
            }
            let large = match shareable {
                true => second.allocate_shareable(48 * MIB).await,
                false => second.allocate(48 * MIB).await,
            };
            large.unwrap().free().await.unwrap();
        }
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_quota_covers_the_spare_blocks_of_all_a_users_leases_and_chips() {
    let server = TlsServer::start("[[quotas]]\nothers = true\ndevice-memory = '4 MiB'").await;
    let first = server.client("alice").await.physical_device(0);
    let second = server.client("alice").await.physical_device(1);
    for device in [&first, &second].repeat(10) {
        let buffer = device.allocate(4 * MIB).await.unwrap();
        assert_eq!(server.daemon.live("memory"), 1);
        over_quota(device.allocate(1).await, "device-memory");
        buffer.free().await.unwrap();
    }
    // A quota that is lowered applies to a spare block too.
    assert!(server.reload("[[quotas]]\nothers = true\ndevice-memory = '1 MiB'").await);
    over_quota(second.allocate(4 * MIB).await, "device-memory");
    server.daemon.stop().await;
}

#[tokio::test]
async fn spare_blocks_show_in_no_figure_and_keep_no_chip_open() {
    let daemon = Setup::default().args(&["--chip-idle-time=200ms"]).start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let held = device.allocate(1).await.unwrap();
    let free_bytes = async || device.memory(npud_client::MemoryKind::Hbm).await.unwrap().free_bytes;
    let before = free_bytes().await;
    device.allocate(4 * MIB).await.unwrap().free().await.unwrap();
    assert_eq!((used(&client, "device-memory").await, free_bytes().await), (1, before));

    // A listing would give the block back, so this watches the log.
    held.free().await.unwrap();
    within(TIMEOUT, "the chip's close", async || daemon.log().contains("closed")).await;
    device.allocate(8).await.unwrap().free().await.unwrap();
    device.reset(false).await.unwrap();
    daemon.stop().await;
}
