//! What stays when the daemon ends, and what the next daemon makes of it.

use npud_client::{ErrorKind, Eviction};
use npud_proto::v1 as pb;
use npud_proto::v1::share_service_client::ShareServiceClient;
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_set_is_the_same_after_each_kind_of_restart() {
    let setups = PROFILES.map(|(name, value)| Setup::default().env(name, value));
    for setup in setups.into_iter().chain([Setup::default().through_loader()]) {
        let mut daemon = setup.with_keepers().start().await;
        Actor::start(&daemon).await.must("create-set model").await;
        let before = daemon.client().await.lookup_set("model", None).await.unwrap();
        for signal in [Signal::KILL, Signal::TERM] {
            daemon.restart(signal).await;
            let set = daemon.client().await.lookup_set("model", None).await.unwrap();
            assert_ne!(set.summary.set, before.summary.set);
            let summary = npud_client::SetSummary {
                set: before.summary.set,
                importers: 0,
                ..set.summary.clone()
            };
            assert_eq!((summary, &set.metadata), (before.summary.clone(), &before.metadata));
            assert_eq!(set.buffers[1].read(0, 15).await.unwrap(), pattern(3, 15));
            Actor::start(&daemon).await.must(format!("attach-set model {}", own_uid())).await;
        }
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_reader_sees_no_error_and_no_wrong_byte_through_100_restarts() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0]).await.unwrap();
    let mut reader = reader_of(&daemon, "model").await;
    reader.must("watch 1").await;
    for signal in [Signal::KILL, Signal::TERM].repeat(50) {
        daemon.restart(signal).await;
        reader_of(&daemon, "model").await.kill().await;
    }
    assert!(reader.get::<u64>("end-watch").await > 100);
    let client = daemon.client().await;
    client.evict_set("model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
    daemon.wait_for_blocks(0, 0).await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_eviction_waits_for_a_reader_of_an_earlier_daemon_but_not_for_one_that_died_meanwhile() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0, 1]).await.unwrap();
    let (mut alive, dying) = (reader_of(&daemon, "model").await, reader_of(&daemon, "model").await);
    daemon.end(Signal::KILL).await;
    dying.kill().await;
    daemon.start_again().await;
    let client = daemon.client().await;
    assert_eq!(client.sets(None).await.unwrap()[0].importers, 1);
    let evicted = client.evict_set("model", Eviction::Wait(Some(millis(50)))).await;
    refusal(evicted, ErrorKind::DeadlineExceeded, "STILL_IN_USE");
    let mut eviction = Box::pin(client.evict_set("model", Eviction::Wait(None)));
    stays_pending(&mut eviction).await;
    alive.must("holds 1").await;
    alive.kill().await;
    eviction.await.unwrap();
    for chip in [0, 1] {
        daemon.wait_for_blocks(chip, 0).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn drafts_and_the_buffers_of_leases_go_once_no_process_has_them_attached() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut daemon = Daemon::with_keepers().await;
        let (mut reader, mut creator) = (Actor::start(&daemon).await, Actor::start(&daemon).await);
        let client = daemon.client().await;
        let buffers = [shared(&client, 5000).await, shared(&client, 9000).await];
        attach(&mut reader, &buffers[0]).await;
        creator.must("draft model").await;
        daemon.restart(signal).await;
        let client = daemon.client().await;
        daemon.wait_for_blocks(0, 1).await;
        daemon.wait_for_blocks(1, 0).await;
        assert!(client.sets(None).await.unwrap().is_empty());
        assert_eq!(
            (allocated(&client.physical_device(0)).await, used(&client, "device-memory").await),
            (5000, 8192)
        );
        reader.must("holds 1").await;
        reader.kill().await;
        daemon.wait_for_blocks(0, 0).await;
        wait_until_quotas_are_unused(&client).await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_recovered_set_counts_against_its_quotas_even_if_they_have_been_lowered() {
    let mut daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0, 1]).await.unwrap();
    let _reader = reader_of(&daemon, "model").await;
    let usage = async |client: &npud_client::Client| {
        [
            used(client, "device-memory").await,
            used(client, "sets").await,
            used(client, "handles").await,
        ]
    };
    let before = usage(&client).await;
    let file = daemon.path("npud.toml");
    std::fs::write(&file, "[[quotas]]\nothers = true\ndevice-memory = '4 KiB'\n").unwrap();
    daemon.change_setup(|setup| setup.args(&["--config", file.to_str().unwrap()]));
    daemon.restart(Signal::KILL).await;
    let client = daemon.client().await;
    assert_eq!(usage(&client).await, before);
    over_quota(client.physical_device(0).allocate(64).await, "device-memory");
    assert_weights(&client, "model", &[0, 1]).await;
    client.evict_set("model", Eviction::Force).await.unwrap();
    client.physical_device(0).allocate(64).await.unwrap();
    daemon.stop().await;
}

/// This sends what a client library of the first release sends.
#[tokio::test]
async fn an_attachment_is_detached_under_the_run_and_the_lease_that_made_it() {
    let mut daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let buffer = client.lookup_set("model", None).await.unwrap().buffers[0].handle();
    let (lease, run) = (client.identity().lease, client.identity().daemon_run);
    fn of_run<T>(run: u64, lease: u64, message: T) -> tonic::Request<T> {
        let mut request = bare::under(lease, message);
        request.metadata_mut().insert(npud_proto::RUN_KEY, run.into());
        request
    }
    let request = pb::AttachRequest { buffer, ..Default::default() };
    let attached =
        ShareServiceClient::new(daemon.channel().await).attach(of_run(run, lease, request)).await;
    let pb::AttachResponse { attachment, keeper_bare_tgid, .. } = attached.unwrap().into_inner();
    assert_eq!(keeper_bare_tgid, Some(daemon.keeper_pid(0)));

    daemon.restart(Signal::TERM).await;
    let mut shares = ShareServiceClient::new(daemon.channel().await);
    let again = shares.attach(of_run(run, lease, request)).await.map_err(Into::into);
    let error = refusal(again, ErrorKind::NotFound, "DAEMON_RESTARTED");
    says(&error.to_string(), &["look up your resident sets again"]);
    let checked = shares
        .check_attachment(of_run(run, lease, pb::CheckAttachmentRequest { attachment }))
        .await;
    assert_eq!(checked.unwrap().into_inner().loss, None);
    shares.detach(of_run(run, lease, pb::DetachRequest { attachment })).await.unwrap();
    daemon.restart(Signal::KILL).await;
    daemon.client().await.evict_set("model", Eviction::Wait(Some(millis(0)))).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn an_attachment_of_another_server_keeps_its_renewal_and_still_expires() {
    let mut daemon = Setup::default().env("NPUD_SIM_SOC", "910_93").with_keepers().start().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let buffer = client.lookup_set("model", None).await.unwrap().buffers[0].handle();
    let sdid = client.physical_device(1).info().await.unwrap().sdid;
    let request = pb::AttachRequest { buffer, bare_tgid: Some(1), sdid, time_limit: None };
    let attached = ShareServiceClient::new(daemon.channel().await).attach(request).await;
    let attachment = attached.unwrap().into_inner().attachment;
    daemon.restart(Signal::KILL).await;
    assert_eq!(daemon.client().await.sets(None).await.unwrap()[0].importers, 1);
    let renewal =
        pb::RenewAttachmentRequest { attachment, time_limit: millis(700).try_into().ok() };
    ShareServiceClient::new(daemon.channel().await).renew_attachment(renewal).await.unwrap();
    daemon.restart(Signal::KILL).await;
    daemon.client().await.evict_set("model", Eviction::Wait(Some(TIMEOUT))).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn a_loss_that_was_reported_is_reported_by_the_next_daemon_too() {
    let mut daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    let buffer = shared(&client, 64).await;
    let request = pb::AttachRequest { buffer: buffer.handle(), ..Default::default() };
    let attached = ShareServiceClient::new(daemon.channel().await).attach(request).await;
    let attachment = attached.unwrap().into_inner().attachment;
    buffer.revoke(npud_client::Grantee::Uid(own_uid())).await.unwrap();
    daemon.restart(Signal::KILL).await;
    let channel = daemon.channel().await;
    let event = bare::hold(&channel).await.1.message().await.unwrap().unwrap().event;
    let Some(pb::hold_response::Event::Notice(notice)) = event else { panic!("{event:?}") };
    assert_eq!((notice.attachment, &*notice.cause.unwrap().reason), (attachment, "REVOKED"));
    daemon.stop().await;
}

#[tokio::test]
async fn a_daemon_that_serves_only_one_of_a_sets_chips_frees_no_part_of_it() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0, 1]).await.unwrap();
    for visible in ["0", "1"] {
        daemon.change_setup(|setup| setup.env("ASCEND_RT_VISIBLE_DEVICES", visible));
        daemon.restart(Signal::TERM).await;
        assert!(daemon.client().await.sets(None).await.unwrap().is_empty());
    }
    daemon.change_setup(|setup| setup.env("ASCEND_RT_VISIBLE_DEVICES", "0,1"));
    daemon.restart(Signal::TERM).await;
    assert_weights(&daemon.client().await, "model", &[0, 1]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_stop_ends_a_waiting_eviction_and_the_set_stays() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0, 1]).await.unwrap();
    let mut reader = reader_of(&daemon, "model").await;
    for _ in 0..10 {
        let client = daemon.client().await;
        let watcher = client.clone();
        let eviction =
            tokio::spawn(async move { client.evict_set("model", Eviction::Wait(None)).await });
        within(TIMEOUT, "the eviction", async || watcher.sets(None).await.unwrap()[0].evicting)
            .await;
        daemon.restart(Signal::TERM).await;
        eviction.await.unwrap().unwrap_err();
        assert_weights(&daemon.client().await, "model", &[0, 1]).await;
    }
    reader.must("holds 1").await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_detach_during_a_stop_is_never_told_that_its_attachment_has_gone() {
    let mut daemon = Daemon::with_keepers().await;
    let client = daemon.client().await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    let buffer = client.lookup_set("model", None).await.unwrap().buffers[0].handle();
    let (mut shares, mut attachments) =
        (ShareServiceClient::new(daemon.channel().await), Vec::new());
    for _ in 0..60 {
        let attached = shares.attach(pb::AttachRequest { buffer, ..Default::default() }).await;
        attachments.push(attached.unwrap().into_inner().attachment);
    }
    daemon.signal(Signal::TERM);
    let mut outcomes = Vec::new();
    for attachment in attachments {
        outcomes.push((attachment, shares.detach(pb::DetachRequest { attachment }).await));
    }
    daemon.restart(Signal::TERM).await;
    let mut shares = ShareServiceClient::new(daemon.channel().await);
    for (attachment, outcome) in outcomes {
        let is_attached =
            shares.check_attachment(pb::CheckAttachmentRequest { attachment }).await.is_ok();
        match outcome {
            Ok(_) => assert!(!is_attached),
            Err(status) => assert_ne!(status.code(), tonic::Code::NotFound),
        }
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_start_that_fails_after_its_recovery_frees_nothing() {
    let mut daemon = Daemon::with_keepers().await;
    let (client, mut reader) = (daemon.client().await, Actor::start(&daemon).await);
    let buffer = shared(&client, 64).await;
    attach(&mut reader, &buffer).await;
    commit_weights(&client, "model", &[0]).await.unwrap();
    daemon.end(Signal::KILL).await;
    daemon.change_setup(|setup| setup.env("NOTIFY_SOCKET", "/no/such/socket"));
    for _ in 0..3 {
        says(&daemon.try_start_again().await.unwrap_err(), &["set recovered", "NOTIFY_SOCKET"]);
    }
    reader.must("holds 1").await;
    assert_eq!(daemon.kept_objects(0)["memory"], 2);
}

#[tokio::test]
async fn a_keeper_whose_lock_file_was_removed_is_still_found() {
    let mut daemon = Daemon::with_keepers().await;
    commit_weights(&daemon.client().await, "model", &[0, 1]).await.unwrap();
    daemon.end(Signal::TERM).await;
    let (lock, aside) = (daemon.path("keepers/npu1.lock"), daemon.path("aside"));
    std::fs::rename(&lock, &aside).unwrap();
    let started = daemon.try_start_again().await;
    std::fs::rename(aside, lock).unwrap();
    started.unwrap();
    assert_weights(&daemon.client().await, "model", &[0, 1]).await;
    daemon.stop().await;
}
