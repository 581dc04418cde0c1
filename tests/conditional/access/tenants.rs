//! The rights of local users, and what one user can learn of another.

use npud_client::{ErrorKind, Grant};
use npud_proto::v1 as pb;

use crate::support::rights::*;
use crate::support::*;
use crate::users::{BOB, as_user};

pub async fn every_rpc_refuses_a_local_user_without_its_right() {
    check_the_right_of_each_rpc(async |daemon| as_user(ALICE, daemon.channel()).await).await;
}

pub async fn rights_go_by_uid_or_group_and_by_chip() {
    let server = start_with_rights_by_chip().await;
    let alice = async {
        let client = server.daemon.client().await;
        let host = client.physical_device(0).allocate_host(1).await;
        refusal(host, ErrorKind::PermissionDenied, "MISSING_RIGHT");
        assert_may_use_only_chip_1(client).await;
    };
    as_user(ALICE, alice).await;
    let mut member = Actor::as_user(&server.daemon, BOB, "60002,70000").await;
    assert_eq!(member.ask("is-admin").await, "true");
    let mut other = Actor::as_user(&server.daemon, BOB, "60002").await;
    other.must("allocate 1").await;
    assert_eq!(other.ask("load").await, "MISSING_RIGHT");
    says(&server.daemon.audited("refusal").pop().unwrap(), &["60002", "`launch` right"]);
    server.daemon.stop().await;
}

pub async fn root_in_another_container_is_no_admin_whatever_the_rules_say() {
    let server =
        TlsServer::start("[[rights]]\nusers = 0\ngroups = 0\nothers = true\nallow = 'admin'").await;
    for wrapper in [&["unshare", "-m"][..], &["unshare", "-pf", "--kill-child"]] {
        let mut root = Actor::start_with(&server.daemon, wrapper, &[]).await;
        assert_eq!(root.ask("is-admin").await, "false");
        assert_eq!(root.ask("load").await, "MISSING_RIGHT");
    }
    assert!(server.daemon.client().await.identity().admin);
    server.daemon.stop().await;
}

pub async fn a_reload_reaches_an_open_ring_and_a_bad_file_changes_nothing() {
    let rule = |allow| format!("[[rights]]\nusers = {ALICE}\nallow = {allow}");
    let server = TlsServer::start(&rule("'launch'")).await;
    let (client, stream) = as_user(ALICE, async {
        let client = server.daemon.client().await;
        let stream = client.physical_device(0).create_stream().await.unwrap();
        (client, stream)
    })
    .await;
    assert!(stream.uses_ring());
    let device = client.physical_device(0);
    let (kernels, _held) = (Kernels::load(&device).await, device.allocate(MIB).await.unwrap());
    let launch = async || {
        stream.launch(kernels.plain("nop")).await?;
        stream.synchronize().await
    };

    assert!(!server.reload(&rule("'lunch'")).await);
    says(&server.daemon.log(), &["line 8", "did you mean `launch`?"]);
    launch().await.unwrap();
    assert!(server.reload(&rule("'use'")).await);
    refusal(launch().await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    assert!(server.reload(&rule("[]")).await);
    wait_until_memory_is_freed(&server.daemon.client().await.physical_device(0)).await;
    server.daemon.stop().await;
}

pub async fn one_local_user_cannot_read_free_attach_list_or_trace_anothers() {
    let server = TlsServer::start("").await;
    let alice = as_user(ALICE, server.daemon.client()).await;
    assert_isolated(&alice, &as_user(BOB, server.daemon.client()).await).await;

    let owned = alice.physical_device(0).allocate_shareable(8).await.unwrap();
    let (buffer, bob) = (owned.handle(), as_user(BOB, server.daemon.channel()).await);
    let mut memory = pb::memory_service_client::MemoryServiceClient::new(bob.clone());
    let mut shares = pb::share_service_client::ShareServiceClient::new(bob);
    let src = Some(pb::Address { base: Some(pb::address::Base::Buffer(buffer)), offset_bytes: 0 });
    let read = pb::ReadRequest { src, size_bytes: 1, stream: 0 };
    let before = server.daemon.audited("refusal").len();
    for status in [
        memory.read(read).await.unwrap_err(),
        memory.read(bare::under(alice.identity().lease, read)).await.unwrap_err(),
        memory.free(pb::FreeRequest { buffer }).await.unwrap_err(),
        shares.attach(pb::AttachRequest { buffer, ..Default::default() }).await.unwrap_err(),
    ] {
        assert_eq!(status.code(), tonic::Code::NotFound);
    }
    assert_eq!(server.daemon.audited("refusal").len(), before + 4);

    owned.grant(Grant::attach_by_user(BOB)).await.unwrap();
    says(&server.daemon.audited("grant").pop().unwrap(), &["uid 60002 may attach buffer"]);
    memory.read(read).await.unwrap();
    server.daemon.stop().await;
}

pub async fn a_refused_detach_of_anothers_attachment_is_audited() {
    let server = TlsServer::start("").await;
    use pb::share_service_client::ShareServiceClient as Shares;
    let owned =
        server.daemon.client().await.physical_device(0).allocate_shareable(8).await.unwrap();
    let mut importer = Actor::start(&server.daemon).await;
    owned.grant(Grant::attach_by_lease(importer.lease)).await.unwrap();
    importer.must(format!("attach {}", owned.handle())).await;
    // Handles are minted in order.
    let request = pb::DetachRequest { attachment: owned.handle() + 1 };
    let detached = Shares::new(as_user(BOB, server.daemon.channel()).await).detach(request).await;
    assert_eq!(detached.unwrap_err().code(), tonic::Code::NotFound);
    says(&server.daemon.audited("refusal").pop().unwrap(), &["another's attachment", "60002"]);
    server.daemon.stop().await;
}
