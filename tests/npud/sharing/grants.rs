//! Who may reach another's buffer.

use npud_client::{Access, ErrorKind, Grant, Grantee, Importer};

use crate::support::*;

#[tokio::test]
async fn a_grant_gives_its_access_and_no_say_over_the_buffer() {
    let daemon = Daemon::start().await;
    let (owner, guest) = (daemon.client().await, daemon.client().await);
    let who = Grantee::Lease(guest.identity().lease);
    let buffer = owner.physical_device(0).allocate_shareable(4).await.unwrap();
    buffer.grant(Grant::new(who, Access::Use)).await.unwrap();
    let granted = guest.buffer(buffer.handle()).await.unwrap();
    granted.write(0, vec![1, 2]).await.unwrap();
    assert_eq!(buffer.read(0, 2).await.unwrap(), [1, 2].as_slice());

    refusal(
        granted.whitelist(Importer::ThisProcess).await,
        ErrorKind::PermissionDenied,
        "NOT_GRANTED",
    );
    refusal(
        granted.grant(Grant::new(who, Access::Attach)).await,
        ErrorKind::PermissionDenied,
        "NOT_THE_OWNER",
    );
    refusal(granted.revoke(who).await, ErrorKind::PermissionDenied, "NOT_THE_OWNER");
    buffer.grant(Grant::new(who, Access::Attach)).await.unwrap();
    refusal(
        granted.whitelist(Importer::Process { bare_tgid: 1 }).await,
        ErrorKind::PermissionDenied,
        "NOT_THE_OWNER",
    );

    buffer.revoke(who).await.unwrap();
    refusal(granted.read(0, 1).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    daemon.stop().await;
}

#[tokio::test]
async fn revoking_destroys_the_name_for_all_and_keeps_the_memory_until_they_are_gone() {
    on_each_profile(async |daemon| {
        let device = daemon.client().await.physical_device(0);
        let buffer = device.allocate_shareable(64).await.unwrap();
        buffer.write(0, pattern(1, 64)).await.unwrap();
        let (mut revoked, mut innocent) = (Actor::start(daemon).await, Actor::start(daemon).await);
        for importer in [&mut revoked, &mut innocent] {
            buffer.grant(Grant::attach_by_lease(importer.lease)).await.unwrap();
            attach(importer, &buffer).await;
        }
        // A grant that admitted nobody goes quietly.
        buffer.grant(Grant::attach_by_group(5000)).await.unwrap();
        buffer.revoke(Grantee::Gid(5000)).await.unwrap();
        innocent.must("holds 1").await;

        buffer.revoke(Grantee::Lease(revoked.lease)).await.unwrap();
        assert_eq!([revoked.ask("lost").await, innocent.ask("lost").await], ["REVOKED"; 2]);
        assert_eq!(
            revoked.ask("holds 1").await,
            if daemon.has("950") { "ok" } else { "LOCAL_CANN" }
        );
        assert_eq!(revoked.ask(format!("attach {}", buffer.handle())).await, "UNKNOWN_HANDLE");
        innocent.must("detach").await;
        attach(&mut innocent, &buffer).await;
        innocent.must("detach").await;

        buffer.free().await.unwrap();
        assert_eq!(allocated(&device).await, 64);
        revoked.kill().await;
        wait_until_memory_is_freed(&device).await;
    })
    .await;
}

#[tokio::test]
async fn a_process_that_detached_cannot_open_the_name_again_after_a_revoke() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate_shareable(64).await.unwrap();
    buffer.write(0, pattern(1, 64)).await.unwrap();
    let mut importer = Actor::start(&daemon).await;
    buffer.grant(Grant::attach_by_lease(importer.lease)).await.unwrap();
    attach(&mut importer, &buffer).await;
    importer.must("detach").await;
    let name = name_as_word(&buffer.whitelist(Importer::ThisProcess).await.unwrap().ipc_name());

    // A revoke that the driver fails says so, and can be repeated.
    daemon.inject("aclrtIpcMemClose:1:fail=507899");
    refusal(buffer.revoke(Grantee::Lease(importer.lease)).await, ErrorKind::Internal, "CANN_ERROR");
    buffer.revoke(Grantee::Lease(importer.lease)).await.unwrap();
    assert_eq!(importer.ask(format!("open {name} 64")).await, "code 507899");
    daemon.stop().await;
}

#[tokio::test]
async fn a_revoke_ends_a_transfer_that_is_under_way() {
    let daemon = Daemon::start().await;
    let (owner, guest) = (daemon.client().await, daemon.client().await);
    let (device, who) = (owner.physical_device(0), Grantee::Lease(guest.identity().lease));
    let buffer = device.allocate(64 * MIB).await.unwrap();
    buffer.grant(Grant::new(who, Access::Use)).await.unwrap();
    let granted = guest.buffer(buffer.handle()).await.unwrap();
    let (chunks, receiver) = tokio::sync::mpsc::channel(1);
    let mut upload =
        Box::pin(granted.upload(0, 1, tokio_stream::wrappers::ReceiverStream::new(receiver)));
    let download = granted.download(0, buffer.size()).await.unwrap();
    stays_pending(&mut upload).await;

    buffer.revoke(who).await.unwrap();
    chunks.send(vec![1].into()).await.unwrap();
    refusal(upload.await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    assert_eq!(buffer.read(0, 1).await.unwrap(), [0].as_slice());
    buffer.free().await.unwrap();
    wait_until_memory_is_freed(&device).await;
    refusal(
        futures_util::TryStreamExt::try_collect::<Vec<_>>(download).await,
        ErrorKind::NotFound,
        "UNKNOWN_HANDLE",
    );
    daemon.stop().await;
}

#[tokio::test]
async fn destroying_the_name_shuts_out_a_process_that_the_owner_named() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate_shareable(64).await.unwrap();
    let mut importer = Actor::start(&daemon).await;
    let attachment =
        buffer.whitelist(Importer::Process { bare_tgid: importer.bare_tgid }).await.unwrap();
    let open = format!("open {} 64", name_as_word(&attachment.ipc_name()));
    assert_eq!(importer.ask(&open).await, "0 set");
    buffer.destroy_name().await.unwrap();
    assert_eq!(importer.ask(&open).await, "code 507899");
    daemon.stop().await;
}
