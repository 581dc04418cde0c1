//! Memory that a client owns.

use npud_client::{Comparison, ErrorKind, Name, Signal, Transfer, Wait};
use rustix::process::Signal as OsSignal;

use crate::support::*;

/// An owner of `pattern(1)` named `job/weights`, and a process that has it attached.
async fn owner_and_importer(daemon: &Daemon) -> (Actor, Actor) {
    let (mut owner, mut importer) = (Actor::start(daemon).await, Actor::start(daemon).await);
    // The look-up waits for the name.
    importer.tell("attach-named job weights").await;
    owner.must("publish job weights 5000 1").await;
    assert_eq!(importer.answer().await, "ok");
    importer.must("holds 1").await;
    (owner, importer)
}

#[tokio::test]
async fn a_publication_is_reached_by_importers_copies_and_signals() {
    on_each_profile(async |daemon| {
        let (mut owner, mut importer) = owner_and_importer(daemon).await;
        importer.must("put 2").await;
        owner.must("publication-holds 2").await;

        let client = daemon.client().await;
        let published = client.lookup(Name::new("job", "weights"), None).await.unwrap();
        assert_eq!(published.size(), 8192, "what was really exported");
        assert_eq!(allocated(&client.physical_device(0)).await, 0);
        let source = client.physical_device(1).allocate(8192).await.unwrap();
        let data = pattern(3, 8192);
        source.write(0, data.clone()).await.unwrap();
        let last_word = i32::from_le_bytes(data[8188..].try_into().unwrap());
        client
            .put_signal(
                &[Transfer::new(&published, &source, 8188)],
                Signal::set(published.at(8188), last_word),
            )
            .await
            .unwrap();
        owner.must("publication-holds 3").await;
    })
    .await;
}

#[tokio::test]
async fn memory_inside_a_page_is_attached_only_by_importers_that_apply_its_offset() {
    on_each_profile(async |daemon| {
        let (mut owner, mut importer) = (Actor::start(daemon).await, Actor::start(daemon).await);
        let handle: u64 = owner.get(format!("publish-part part {} 5000", MIB + 512)).await;
        assert_eq!(importer.ask(format!("attach-and-disconnect {handle}")).await, "OFFSET_IGNORED");
        importer.must(format!("attach {handle}")).await;
        importer.must("holds 1").await;
        importer.must("put 2").await;
        owner.must("publication-holds 2").await;
        let published = daemon.client().await.lookup("part", None).await.unwrap();
        assert_eq!(published.size(), 5000);
        assert_same(&published.read(0, 5000).await.unwrap(), &pattern(2, 5000), "the part");
    })
    .await;
}

#[tokio::test]
async fn two_jobs_that_publish_the_same_name_do_not_meet() {
    let daemon = Daemon::start().await;
    let mut owners = [Actor::start(&daemon).await, Actor::start(&daemon).await];
    owners[0].must("publish first rank0 4096 1").await;
    assert_eq!(owners[1].ask("publish first rank0 4096 2").await, "NAME_TAKEN");
    owners[1].must("publish second rank0 4096 2").await;
    let mut importer = Actor::start(&daemon).await;
    for (job, seed) in [("first", 1), ("second", 2)] {
        importer.must(format!("attach-named {job} rank0")).await;
        importer.must(format!("holds {seed}")).await;
    }
    refusal(daemon.client().await.lookup("rank0", None).await, ErrorKind::NotFound, "UNKNOWN_NAME");
    assert_eq!(owners[0].ask("attach-named first rank0").await, "OWN_PUBLICATION");
    daemon.stop().await;
}

#[tokio::test]
async fn withdrawing_waits_for_importers() {
    on_each_profile(async |daemon| {
        let (mut owner, mut importer) = owner_and_importer(daemon).await;
        assert_eq!(owner.ask("withdraw 50").await, "STILL_IN_USE");
        refusal(
            daemon.client().await.lookup(Name::new("job", "weights"), None).await,
            ErrorKind::NotFound,
            "UNKNOWN_NAME",
        );
        owner.tell("withdraw 20000").await;
        importer.must("holds 1").await;
        importer.must("detach").await;
        assert_eq!(owner.answer().await, "ok");
        assert_eq!(daemon.live("ipc_import"), 0);
        owner.must("publication-holds 1").await;
    })
    .await;
}

#[tokio::test]
async fn a_dropped_publication_stays_until_its_importer_has_left() {
    let daemon = Daemon::start().await;
    let (mut owner, mut importer) = owner_and_importer(&daemon).await;
    owner.must("drop-publication").await;
    tokio::time::sleep(millis(100)).await;
    importer.must("holds 1").await;
    importer.kill().await;
    let owners_objects =
        || npud_sim::inspect::live_objects(&daemon.path("sim"), owner.bare_tgid).unwrap();
    within(TIMEOUT, "the owner's clean-up", async || owners_objects().is_empty()).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_stopped_owner_gives_a_timely_error_and_a_dead_one_is_announced() {
    on_each_profile(async |daemon| {
        let (owner, mut importer) = owner_and_importer(daemon).await;
        let (client, mut latecomer) = (daemon.client().await, Actor::start(daemon).await);
        let published = client.lookup(Name::new("job", "weights"), None).await.unwrap();
        let mut wait = Box::pin(client.wait(Wait::until(&published, Comparison::Eq, 0)));
        stays_pending(&mut wait).await;
        owner.signal(OsSignal::STOP);
        if daemon.has("910B") {
            assert_eq!(latecomer.ask("attach-named job weights").await, "OWNER_SILENT");
        }
        latecomer.tell("attach-named job weights").await;
        stays_pending(latecomer.answer()).await;
        owner.kill().await;
        assert_eq!([importer.ask("lost").await, latecomer.answer().await], ["OWNER_GONE"; 2]);
        refusal(wait.await, ErrorKind::Aborted, "OWNER_GONE");
        importer.must("detach").await;
        within(TIMEOUT, "the daemon's import closing", async || daemon.live("ipc_import") == 0)
            .await;
    })
    .await;
}

#[tokio::test]
async fn revoking_ends_a_publication() {
    let daemon = Daemon::start().await;
    let (mut owner, mut importer) = owner_and_importer(&daemon).await;
    owner.must("revoke").await;
    assert_eq!(
        [importer.ask("lost").await, importer.ask("holds 1").await],
        ["REVOKED", "LOCAL_CANN"]
    );
    importer.must("detach").await;
    owner.must("withdraw 20000").await;
    owner.must("publication-holds 1").await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_overstated_size_is_refused_where_cann_can_tell() {
    for cann in ["9.1", "8.5", "8.1"] {
        let daemon = Setup::default().env("NPUD_SIM_CANN", cann).start().await;
        let mut owner = Actor::start(&daemon).await;
        assert_eq!(owner.ask("overstate 4096 8192").await, "SIZE_OVERSTATED", "{cann}");
        for (range, reason) in [
            ("4000 97", "SIZE_OVERSTATED"),
            ("1048576 8", "SIZE_OVERSTATED"),
            ("18446744073709551615 8", "INVALID_FIELD"),
        ] {
            assert_eq!(owner.ask(format!("overstate 4096 {range}")).await, reason, "{cann}");
        }
        daemon.stop().await;
    }
}

#[tokio::test]
async fn elsewhere_an_overrun_harms_only_its_own_stream() {
    let daemon = Setup::default().env("NPUD_SIM_CANN", "8.1").start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let source = device.allocate(MIB).await.unwrap();
    source.write(0, pattern(1, MIB)).await.unwrap();
    let mut liar = Actor::start(&daemon).await;
    // The read of the last byte succeeds, as it does if other memory is mapped there.
    daemon.inject("aclrtMemcpy:1+:skip");
    let overstated = client.buffer(liar.get(format!("overstate 4096 {MIB}")).await).await.unwrap();
    daemon.disarm();
    let (unlucky, bystander) =
        (device.create_stream().await.unwrap(), device.create_stream().await.unwrap());
    bystander.launch(Kernels::load(&device).await.sleep_ms(50)).await.unwrap();
    unlucky.copy(&[Transfer::new(&overstated, &source, MIB)]).await.unwrap();
    assert!(unlucky.synchronize().await.is_err());
    assert_same(
        &bystander.read(&source, MIB).await.unwrap().await.unwrap(),
        &pattern(1, MIB),
        "the bystander",
    );

    // Whether or not the next import lands within the stated range, it cannot be read through it.
    let mut victim = Actor::start(&daemon).await;
    victim.must("publish job secret 4096 1").await;
    for offset in (4096..MIB).step_by(4096) {
        assert!(overstated.read(offset, 1).await.is_err(), "{offset}");
    }
    daemon.stop().await;
}

#[tokio::test]
async fn nobody_can_publish_anothers_name_or_block_one_that_is_yet_to_come() {
    let daemon = Daemon::start().await;
    let (mut owner, mut thief) = (Actor::start(&daemon).await, Actor::start(&daemon).await);
    // This owner's name lives on after its publication, with the daemon on its whitelist.
    owner.get::<u64>("overstate 4096 4096").await;
    let name: Vec<u8> =
        owner.ask("name").await.split(',').map(|byte| byte.parse().unwrap()).collect();
    owner.must("lose-lease").await;
    within(TIMEOUT, "the daemon's import closing", async || daemon.live("ipc_import") == 0).await;
    assert_eq!(thief.ask(format!("publish-name {}", name_as_word(&name))).await, "IPC_NAME_IN_USE");

    // A name's 9th to 24th digits count up.
    let counter = u64::from_str_radix(str::from_utf8(&name[8..24]).unwrap(), 16).unwrap();
    let next = [&name[..8], format!("{:016x}", counter + 1).as_bytes(), &name[24..]].concat();
    assert_eq!(thief.ask(format!("publish-name {}", name_as_word(&next))).await, "IMPORT_REFUSED");
    owner.must("publish job weights 4096 1").await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_copy_that_is_on_the_device_when_its_owner_dies_says_so() {
    let daemon = Daemon::start().await;
    let (mut owner, client) = (Actor::start(&daemon).await, daemon.client().await);
    owner.must("publish job weights 65536 1").await;
    let buffer = client.lookup(Name::new("job", "weights"), None).await.unwrap();
    let device = client.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    // The first read gets the stream its staging memory, so the second is queued at once.
    stream.read(&buffer, 65_536).await.unwrap().await.unwrap();
    stream.launch(kernels.sleep_ms(1000)).await.unwrap();
    let mut read = stream.read(&buffer, 65_536).await.unwrap();
    stays_pending(&mut read).await;
    owner.kill().await;
    refusal(stream.synchronize().await, ErrorKind::Aborted, "OWNER_GONE");
    daemon.stop().await;
}
