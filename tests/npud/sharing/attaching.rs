//! Attachments: who can open a name, and how long the memory stays.

use futures_util::future::join_all;
use npud_client::{ErrorKind, Grant, Importer};
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_process_that_was_not_whitelisted_cannot_open_the_name() {
    on_both_back_ends(async |daemon| {
        let buffer = daemon.client().await.physical_device(0).allocate_shareable(8).await.unwrap();
        buffer.fill(0, 8, 1).await.unwrap();
        let (mut invited, mut stranger) = (Actor::start(daemon).await, Actor::start(daemon).await);
        let attachment =
            buffer.whitelist(Importer::Process { bare_tgid: invited.bare_tgid }).await.unwrap();
        let open = format!("open {} 8", name_as_word(&attachment.ipc_name()));
        assert_eq!(invited.ask(&open).await, "8 set");
        assert_eq!(stranger.ask(&open).await, "code 507899");
        assert_eq!(stranger.ask(format!("attach {}", buffer.handle())).await, "UNKNOWN_HANDLE");
        assert!(!daemon.log().contains(str::from_utf8(&attachment.ipc_name()).unwrap()));
    })
    .await;
}

#[tokio::test]
async fn a_buffer_freed_while_attached_goes_only_afterwards() {
    on_both_back_ends(async |daemon| {
        let client = daemon.client().await;
        let (buffer, mut importer) = (shared(&client, MIB).await, Actor::start(daemon).await);
        attach(&mut importer, &buffer).await;
        buffer.free().await.unwrap();
        assert_eq!(allocated(&client.physical_device(0)).await, MIB);
        importer.must("holds 1").await;
        importer.must("detach").await;
        assert_eq!(allocated(&client.physical_device(0)).await, 0);
    })
    .await;
}

#[tokio::test]
async fn odd_sizes_share_correctly_and_expose_no_neighbour() {
    on_each_profile(async |daemon| {
        let client = daemon.client().await;
        let (device, mut importer) = (client.physical_device(0), Actor::start(daemon).await);
        for (size, pages) in [(1, 4096), (2 * MIB + 1, 4 * MIB)] {
            // Dirty memory before it, and live neighbours on both sides.
            let dirty = async |size| {
                let buffer = device.allocate(size).await.unwrap();
                buffer.fill(0, size, 0xFF).await.unwrap();
                buffer
            };
            dirty(pages).await.free().await.unwrap();
            let (_before, buffer, _after) =
                (dirty(100).await, shared(&client, size).await, dirty(100).await);
            attach(&mut importer, &buffer).await;
            importer.must("put 2").await;
            assert_same(&buffer.read(0, size).await.unwrap(), &pattern(2, size), size);
            importer.must("detach").await;

            buffer.fill(0, size, 1).await.unwrap();
            let attachment = buffer
                .whitelist(Importer::Process { bare_tgid: importer.bare_tgid })
                .await
                .unwrap();
            assert_eq!(str::from_utf8(&attachment.ipc_name()).is_err(), daemon.has("950"));
            assert_eq!(
                importer
                    .ask(format!("open {} {pages}", name_as_word(&attachment.ipc_name())))
                    .await,
                format!("{size} set")
            );
        }
    })
    .await;
}

#[tokio::test]
async fn forty_importers_attach_one_buffer() {
    on_each_profile(async |daemon| {
        let client = daemon.client().await;
        let buffer = shared(&client, 4096).await;
        let mut importers = join_all((0..40).map(|_| Actor::start(daemon))).await;
        join_all(importers.iter_mut().map(|importer| attach(importer, &buffer))).await;
        assert_eq!(daemon.live("ipc_name"), 1);
        buffer.free().await.unwrap();
        let mut last = importers.pop().unwrap();
        join_all(importers.into_iter().map(Actor::kill)).await;
        last.must("holds 1").await;
        last.kill().await;
        wait_until_memory_is_freed(&client.physical_device(0)).await;
    })
    .await;
}

#[tokio::test]
async fn attaching_twice_is_one_mapping_and_any_thread_may_drop_it() {
    on_each_profile(async |daemon| {
        let client = daemon.client().await;
        let (buffer, mut importer) = (shared(&client, 64).await, Actor::start(daemon).await);
        attach(&mut importer, &buffer).await;
        let first = importer.ask("address").await;
        attach(&mut importer, &buffer).await;
        assert_eq!(importer.ask("address").await, first);
        buffer.free().await.unwrap();
        importer.must("drop-on-a-thread").await;
        importer.must("holds 1").await;
        importer.must("drop-on-a-thread").await;
        wait_until_memory_is_freed(&client.physical_device(0)).await;
        assert!(
            npud_sim::inspect::live_objects(&daemon.path("sim"), importer.bare_tgid)
                .unwrap()
                .is_empty()
        );
    })
    .await;
}

#[tokio::test]
async fn an_importer_keeps_its_memory_until_its_process_ends() {
    for setup in [Setup::default(), Setup::default().without_pidfds()] {
        let daemon = setup.args(&["--lease-idle-time", "50ms"]).start().await;
        let client = daemon.client().await;
        let (device, mut importer) = (client.physical_device(0), Actor::start(&daemon).await);
        let buffer = shared(&client, 64).await;
        buffer.fill(0, 64, 1).await.unwrap();
        // That connection closes, and its lease runs out.
        let name = importer.ask(format!("attach-and-disconnect {}", buffer.handle())).await;
        buffer.free().await.unwrap();
        importer.signal(Signal::STOP);
        tokio::time::sleep(millis(600)).await;
        assert_eq!(allocated(&device).await, 64);
        importer.signal(Signal::CONT);
        assert_eq!(importer.ask(format!("open {name} 64")).await, "64 set");
        // It is not waited for, so it stays a zombie.
        importer.signal(Signal::KILL);
        wait_until_memory_is_freed(&device).await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn tgids_that_name_no_process_are_never_whitelisted() {
    let daemon = Daemon::start().await;
    let buffer = shared(&daemon.client().await, 1).await;
    for bare_tgid in [0, u32::MAX] {
        for importer in [
            Importer::Process { bare_tgid },
            Importer::SuperPod { sdid: 1, bare_tgid, time_limit: TIMEOUT },
        ] {
            refusal(buffer.whitelist(importer).await, ErrorKind::InvalidArgument, "INVALID_FIELD");
        }
    }
    refusal(
        buffer.whitelist(Importer::Process { bare_tgid: 1 << 30 }).await,
        ErrorKind::NotFound,
        "UNKNOWN_PROCESS",
    );
    assert_eq!(daemon.live("ipc_name"), 0);
    daemon.stop().await;
}

#[tokio::test]
async fn a_thousand_rounds_return_the_device_to_its_first_free_size() {
    on_each_profile(async |daemon| {
        let client = daemon.client().await;
        let (device, mut importer) = (client.physical_device(0), Actor::start(daemon).await);
        let anchor = shared(&client, 1).await;
        attach(&mut importer, &anchor).await;
        let free = async || device.info().await.unwrap().memory.unwrap().free_bytes;
        let first = free().await;
        for round in 0..1000 {
            let buffer = device.allocate_shareable(1 + round * 4099).await.unwrap();
            buffer.grant(Grant::attach_by_lease(importer.lease)).await.unwrap();
            importer.must(format!("attach {}", buffer.handle())).await;
            buffer.free().await.unwrap();
            importer.must("detach").await;
        }
        within(TIMEOUT, "the first free size", async || free().await == first).await;
        assert_eq!((daemon.live("memory"), daemon.live("ipc_name")), (1, 1));
    })
    .await;
}
