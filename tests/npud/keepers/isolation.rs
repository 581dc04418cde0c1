//! The daemon is an importer of its keepers' memory. No tenant may gain from that, or suffer from it.

use npud_client::{Comparison, ErrorKind, Importer, Launch, Signal, Transfer, Wait};

use crate::support::*;

#[tokio::test]
async fn a_kernel_that_is_given_an_idle_sets_former_address_faults_and_changes_nothing() {
    let daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let (device, set) =
        (client.physical_device(0), client.lookup_set("model", None).await.unwrap());
    let (module, scratch) = (
        device.load_module(npud_sim::probe_object(), None).await.unwrap(),
        device.allocate(64).await.unwrap(),
    );
    let echo = Launch::new(&module.function("echo_args").unwrap(), 1);
    client.launch(echo.arg(&scratch).arg(24_u64).arg(&set.buffers[0])).await.unwrap();
    let address = u64::from_le_bytes(scratch.read(16, 8).await.unwrap()[..].try_into().unwrap());
    assert!(address > 4096 && address < 1 << 63, "{address:#x}");

    within(TIMEOUT, "the set's unmapping", async || daemon.live("ipc_import") == 0).await;
    let stray = Launch::new(&module.function("copy_bytes").unwrap(), 1).arg(address).arg(&scratch);
    refusal(client.launch(stray.arg(64_u64)).await, ErrorKind::Aborted, "DEVICE_FAULT");
    assert_weights(&client, "model", &[0]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_keepers_key_cannot_be_published_or_imported_even_after_a_restart() {
    let pod = tempfile::tempdir().unwrap();
    let setup = Setup::default()
        .env("NPUD_SIM_SOC", "910_93")
        .env("NPUD_SIM_SERVER_ID", 1)
        .env("NPUD_SIM_POD_DIR", pod.path().display());
    let mut daemon = setup.with_keepers().start().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let buffer = client.lookup_set("model", None).await.unwrap().buffers.remove(0);
    let key = buffer.whitelist(Importer::ThisProcess).await.unwrap().ipc_name();
    for _ in 0..2 {
        let (client, mut tenant) = (daemon.client().await, Actor::start(&daemon).await);
        // The second attempt comes after a read, which has put this daemon on the key's whitelist.
        for _ in 0..2 {
            assert_eq!(
                tenant.ask(format!("publish-name {}", name_as_word(&key))).await,
                "IPC_NAME_IN_USE"
            );
            for chip in [0, 1] {
                let imported = client.physical_device(chip).import(key.clone(), 4096).await;
                refusal(imported, ErrorKind::AlreadyExists, "IPC_NAME_IN_USE");
            }
            assert_weights(&client, "model", &[0]).await;
        }
        daemon.restart(rustix::process::Signal::KILL).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn revokes_do_not_disturb_the_owners_queued_copies_kernels_and_waits() {
    const SIZE: u64 = 4 * MIB;
    for (name, value) in &PROFILES[..3] {
        let setup = Setup::default().env(name, value).env("NPUD_SIM_LATENCY", "0us..2ms");
        let daemon = setup.with_keepers().start().await;
        let (client, mut reader) = (daemon.client().await, Actor::start(&daemon).await);
        let (device, buffer) = (client.physical_device(0), shared(&client, SIZE).await);
        let (word, copy) =
            (device.allocate_shareable(4).await.unwrap(), device.allocate(SIZE).await.unwrap());
        let (kernels, stream) =
            (Kernels::load(&device).await, device.create_stream().await.unwrap());
        let object = npud_sim::kernel_object_naming(&["copy_bytes"]);
        let copy_bytes =
            device.load_module(object, None).await.unwrap().function("copy_bytes").unwrap();
        attach(&mut reader, &buffer).await;

        const ROUNDS: i32 = 12;
        let work = async {
            for round in 0..ROUNDS {
                let data = pattern(round.unsigned_abs().into(), MIB);
                stream.write(buffer.at(MIB), data.clone()).await.unwrap();
                stream.launch(kernels.sleep_ms(10).arg(&buffer)).await.unwrap();
                stream.copy(&[Transfer::new(&copy, buffer.at(MIB), MIB)]).await.unwrap();
                stream.fill(&buffer, 2 * MIB, 0).await.unwrap();
                stream
                    .launch(Launch::new(&copy_bytes, 1).arg(buffer.at(64)).arg(&copy).arg(MIB))
                    .await
                    .unwrap();
                let read = stream.read(buffer.at(64), MIB).await.unwrap();
                stream.signal(Signal::add(&word, 1)).await.unwrap();
                assert_same(&read.await.unwrap(), &data, round);
            }
        };
        let revokes = async {
            for count in 0.. {
                [&buffer, &word][count % 2].destroy_name().await.unwrap();
                tokio::time::sleep(millis(3)).await;
            }
        };
        let wait = client.wait(Wait::until(&word, Comparison::Eq, ROUNDS).timeout(TIMEOUT));
        tokio::select! {
            ((), sum) = async { tokio::join!(work, wait) } => assert_eq!(sum.unwrap(), ROUNDS),
            () = revokes => {}
        }
        assert_eq!(reader.ask("lost").await, "REVOKED");
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_hung_kernel_delays_a_revoke_only_for_the_stated_time() {
    let daemon = Daemon::with_keepers().await;
    let (client, mut reader) = (daemon.client().await, Actor::start(&daemon).await);
    let (device, buffer) = (client.physical_device(0), shared(&client, 4096).await);
    attach(&mut reader, &buffer).await;
    let stream = device.create_stream().await.unwrap();
    stream.launch(Kernels::load(&device).await.plain("hang").arg(&buffer)).await.unwrap();
    stays_pending(stream.synchronize()).await;
    tokio::time::timeout(TIMEOUT, buffer.destroy_name()).await.unwrap().unwrap();
    assert_eq!(reader.ask("holds 1").await, "LOCAL_CANN");
    assert_eq!(buffer.read(0, 4096).await.unwrap(), pattern(1, 4096));
    stream.cancel().await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_second_daemon_cannot_take_a_live_daemons_keepers() {
    let daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let second = async || {
        let mut second = npud();
        second.args(["serve", "--sim", "--socket"]).arg(daemon.path("second.sock"));
        second
            .arg("--keeper-dir")
            .arg(daemon.path("keepers"))
            .env("NPUD_SIM_DIR", daemon.path("sim"));
        let output = second.output().await.unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    says(
        &second().await,
        &[&format!("another daemon, process {}, already has device 0", daemon.pid())],
    );
    // The keeper also refuses by itself.
    for chip in [0, 1] {
        std::fs::remove_file(daemon.path(&format!("keepers/npu{chip}.daemon.lock"))).unwrap();
    }
    says(&second().await, &["keeper of device 0", "already serves another daemon"]);
    assert_weights(&client, "model", &[0]).await;
    commit_weights(&client, "next", &[0]).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn on_a_950_no_other_spelling_of_a_keepers_or_a_publishers_key_can_be_published() {
    let daemon = Setup::default().env("NPUD_SIM_SOC", "950").with_keepers().start().await;
    let (client, mut publisher) = (daemon.client().await, Actor::start(&daemon).await);
    let buffer = shared(&client, 4096).await;
    let mut tenant = Actor::start(&daemon).await;
    let kept = buffer.whitelist(Importer::Process { bare_tgid: tenant.bare_tgid }).await.unwrap();
    let kept = name_as_word(&kept.ipc_name());
    publisher.get::<u64>("overstate 4096 4096").await;
    let spellings =
        |key: &str| [format!("{key},65"), format!("7,{}", key.split_once(',').unwrap().1)];
    // The driver opens such a spelling.
    assert!(tenant.ask(format!("open {} 64", spellings(&kept)[0])).await.ends_with("set"));
    for spelling in spellings(&kept).into_iter().chain(spellings(&publisher.ask("name").await)) {
        assert_eq!(tenant.ask(format!("publish-name {spelling}")).await, "IPC_NAME_IN_USE");
    }
    daemon.stop().await;
}
