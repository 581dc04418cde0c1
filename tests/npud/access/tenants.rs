//! Rights, and what one tenant can learn of another.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use npud_client::{Client, ErrorKind, Eviction, Grant, MarkKind, TraceFilter};
use npud_proto::v1 as pb;
use prost::Message;
use tonic::transport::Channel;
use tonic_reflection::pb::v1 as reflection;

use crate::support::*;

async fn ask_reflection(
    channel: &Channel,
    question: reflection::server_reflection_request::MessageRequest,
) -> reflection::server_reflection_response::MessageResponse {
    let request = reflection::ServerReflectionRequest {
        message_request: Some(question),
        ..Default::default()
    };
    let mut client =
        reflection::server_reflection_client::ServerReflectionClient::new(channel.clone());
    let mut answers = client.server_reflection_info(stream::iter([request])).await.unwrap();
    answers.get_mut().message().await.unwrap().unwrap().message_response.unwrap()
}

/// Each as `npud.v1.Service/Method`.
async fn reflected_methods(channel: &Channel) -> Vec<String> {
    use reflection::server_reflection_request::MessageRequest as Question;
    use reflection::server_reflection_response::MessageResponse as Answer;
    let Answer::ListServicesResponse(list) =
        ask_reflection(channel, Question::ListServices(String::new())).await
    else {
        panic!("no services")
    };
    let mut methods = Vec::new();
    for name in list.service.into_iter().map(|it| it.name).filter(|it| !it.starts_with("grpc.")) {
        let Answer::FileDescriptorResponse(files) =
            ask_reflection(channel, Question::FileContainingSymbol(name.clone())).await
        else {
            panic!("no file for {name}")
        };
        let file = prost_types::FileDescriptorProto::decode(&files.file_descriptor_proto[0][..]);
        let service = file.unwrap().service.remove(0);
        assert!(name.ends_with(service.name()));
        methods.extend(service.method.iter().map(|method| format!("{name}/{}", method.name())));
    }
    methods
}

/// Calls each method with an empty request. Gives the right that each refusal names.
async fn missing_rights(channel: &Channel, methods: &[String]) -> BTreeMap<String, String> {
    let mut missing = BTreeMap::new();
    for method in methods {
        let mut client = tonic::client::Grpc::new(channel.clone());
        client.ready().await.unwrap();
        let (request, path) = (tonic::Request::new(stream::iter([()])), format!("/{method}"));
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        let error = client.streaming(request, path.parse().unwrap(), codec).await.err();
        if let Some(error) = error.map(npud_client::Error::from)
            && error.reason() == "MISSING_RIGHT"
        {
            assert_eq!(error.kind(), ErrorKind::PermissionDenied);
            missing.insert(method.clone(), error.metadata()["right"].clone());
        }
    }
    missing
}

#[tokio::test]
async fn every_rpc_refuses_a_caller_without_its_right() {
    // A new RPC fails this test until it is listed.
    const NEEDS: [(&str, &str); 3] = [
        ("admin", "SelectGroup StartProfiler Drain Undrain Reset Diagnose GetMetrics"),
        ("launch", "LoadModule UploadModule Launch"),
        (
            "use",
            "ListDevices GetMemoryInfo ListGroups Hold Release WhoAmI Allocate Free DescribeBuffer \
             Write Read Copy Fill CopyHost Upload Download FindFunction UnloadModule Signal \
             PutSignal Wait WaitMany Test Fetch JoinTeam LeaveTeam AllocateSymmetric FreeSymmetric \
             Fence Quiet Barrier CreateEvent DestroyEvent RecordEvent WaitEvent ElapsedTime \
             CreateStream DescribeStream DestroyStream Synchronize CancelStream Acknowledge Submit \
             Attach Detach RenewAttachment Grant Revoke Publish AnswerWhitelist Withdraw Lookup \
             Import CreateSet ExtendSet CommitSet DiscardSet LookupSet ReadManifest ListSets \
             EvictSet Subscribe Mark StopProfiler ListHolders EndLease",
        ),
    ];
    let needs = |method: &str| {
        let name = method.split_once('/').unwrap().1;
        NEEDS.iter().find(|(_, names)| names.split(' ').any(|it| it == name)).expect(method).0
    };
    let rule =
        |allow| format!("plain-tcp = '127.0.0.1:0'\n[[rights]]\nothers = true\nallow = {allow}");
    let site = Site::start(&rule("[]")).await;
    let plain = format!("http://{}", site.daemon.tcp_address());
    let mut channels = vec![Channel::from_shared(plain).unwrap().connect().await.unwrap()];
    if is_root() {
        channels.push(as_user(ALICE, site.daemon.channel()).await);
    }
    let methods = reflected_methods(&channels[0]).await;
    let connected = Client::connect_tls(site.daemon.address("listen"), &site.tls("alice")).await;
    refusal(connected, ErrorKind::PermissionDenied, "MISSING_RIGHT");

    for allow in ["[]", "['use']", "['use', 'launch']"] {
        assert!(site.reload(&rule(allow)).await);
        let lacked = |method: &String| {
            let right = if allow == "[]" { "use" } else { needs(method) };
            (!allow.contains(right)).then(|| (method.clone(), right.to_owned()))
        };
        let expected: BTreeMap<_, _> = methods.iter().filter_map(lacked).collect();
        for channel in &channels {
            assert_eq!(missing_rights(channel, &methods).await, expected, "{allow}");
        }
    }
    site.daemon.stop().await;
}

#[tokio::test]
async fn rights_go_by_uid_group_or_certificate_and_by_chip() {
    let site = Site::start(&format!(
        "[[rights]]\nusers = {ALICE}\ncertificates = 'alice'\nallow = 'launch'\ndevices = 1\n\
         [[rights]]\ngroups = 70000\nallow = ['launch', 'admin']\n\
         [[rights]]\nusers = 'container-root'\ngroups = 0\nallow = 'use'\ndevices = 1"
    ))
    .await;
    let on_chip_1_alone = async |client: Client| {
        let (barred, allowed) = (client.physical_device(0), client.physical_device(1));
        assert_eq!(client.devices().await.unwrap().iter().map(|it| it.id).collect::<Vec<_>>(), [1]);
        client.launch(Kernels::load(&allowed).await.plain("nop")).await.unwrap();
        let error = refusal(barred.allocate(1).await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
        says(&error.to_string(), &["`use` right on device 0"]);
        refusal(barred.create_stream().await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    };
    on_chip_1_alone(site.client("alice").await).await;
    if is_root() {
        let alice = async {
            let client = site.daemon.client().await;
            let host = client.physical_device(0).allocate_host(1).await;
            refusal(host, ErrorKind::PermissionDenied, "MISSING_RIGHT");
            on_chip_1_alone(client).await;
        };
        as_user(ALICE, alice).await;
        let mut member = Actor::as_user(&site.daemon, BOB, "60002,70000").await;
        assert_eq!(member.ask("is-admin").await, "true");
        let mut other = Actor::as_user(&site.daemon, BOB, "60002").await;
        other.must("allocate 1").await;
        assert_eq!(other.ask("load").await, "MISSING_RIGHT");
        says(&site.daemon.audited("refusal").pop().unwrap(), &["60002", "`launch` right"]);
    }
    site.daemon.stop().await;
}

#[tokio::test]
async fn root_in_another_container_is_no_admin_whatever_the_rules_say() {
    let site =
        Site::start("[[rights]]\nusers = 0\ngroups = 0\nothers = true\nallow = 'admin'").await;
    if can_unshare() {
        for wrapper in [&["unshare", "-m"][..], &["unshare", "-pf", "--kill-child"]] {
            let mut root = Actor::start_with(&site.daemon, wrapper, &[]).await;
            assert_eq!(root.ask("is-admin").await, "false");
            assert_eq!(root.ask("load").await, "MISSING_RIGHT");
        }
    }
    assert!(site.daemon.client().await.identity().admin);
    site.daemon.stop().await;
}

#[tokio::test]
async fn a_reload_reaches_an_open_ring_and_a_bad_file_changes_nothing() {
    if !is_root() {
        return;
    }
    let rule = |allow| format!("[[rights]]\nusers = {ALICE}\nallow = {allow}");
    let site = Site::start(&rule("'launch'")).await;
    let (client, stream) = as_user(ALICE, async {
        let client = site.daemon.client().await;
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

    assert!(!site.reload(&rule("'lunch'")).await);
    says(&site.daemon.log(), &["line 8", "did you mean `launch`?"]);
    launch().await.unwrap();
    assert!(site.reload(&rule("'use'")).await);
    refusal(launch().await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    assert!(site.reload(&rule("[]")).await);
    memory_returns(&site.daemon.client().await.physical_device(0)).await;
    site.daemon.stop().await;
}

async fn cannot_reach(owner: &Client, other: &Client) {
    let mut records = other.subscribe(TraceFilter::default()).await.unwrap();
    let buffer = owner.physical_device(0).allocate_shareable(8).await.unwrap();
    let resident = commit_set(owner, "secret", 8).await;
    let name = owner.sets(None).await.unwrap().remove(0).name.unwrap();
    for handle in [buffer.handle(), resident] {
        refusal(other.buffer(handle).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
    }
    assert!(other.sets(None).await.unwrap().is_empty());
    refusal(other.lookup_set(name.clone(), None).await, ErrorKind::NotFound, "UNKNOWN_NAME");
    refusal(other.evict_set(name, Eviction::Force).await, ErrorKind::NotFound, "UNKNOWN_NAME");

    let stream = other.physical_device(1).create_stream().await.unwrap();
    stream.mark(MarkKind::Instant, "done", 0).await.unwrap();
    let mut leases = BTreeSet::new();
    let mut done = false;
    while !done {
        for record in records.next().await.unwrap().unwrap().records {
            done |= record.name == "done";
            leases.extend((record.lease != 0).then_some(record.lease));
        }
    }
    assert_eq!(leases, [other.identity().lease].into());
}

#[tokio::test]
async fn one_tenant_cannot_read_free_attach_list_or_trace_anothers() {
    let site = Site::start("").await;
    cannot_reach(&site.client("alice").await, &site.client("bob").await).await;
    if is_root() {
        let alice = as_user(ALICE, site.daemon.client()).await;
        cannot_reach(&alice, &as_user(BOB, site.daemon.client()).await).await;

        let owned = alice.physical_device(0).allocate_shareable(8).await.unwrap();
        let (buffer, bob) = (owned.handle(), as_user(BOB, site.daemon.channel()).await);
        let mut memory = pb::memory_service_client::MemoryServiceClient::new(bob.clone());
        let mut shares = pb::share_service_client::ShareServiceClient::new(bob);
        let src =
            Some(pb::Address { base: Some(pb::address::Base::Buffer(buffer)), offset_bytes: 0 });
        let read = pb::ReadRequest { src, size_bytes: 1, stream: 0 };
        let before = site.daemon.audited("refusal").len();
        for status in [
            memory.read(read).await.unwrap_err(),
            memory.read(bare::under(alice.identity().lease, read)).await.unwrap_err(),
            memory.free(pb::FreeRequest { buffer }).await.unwrap_err(),
            shares.attach(pb::AttachRequest { buffer, ..Default::default() }).await.unwrap_err(),
        ] {
            assert_eq!(status.code(), tonic::Code::NotFound);
        }
        assert_eq!(site.daemon.audited("refusal").len(), before + 4);

        owned.grant(Grant::attach_by_user(BOB)).await.unwrap();
        says(&site.daemon.audited("grant").pop().unwrap(), &["uid 60002 may attach buffer"]);
        memory.read(read).await.unwrap();
    }
    site.daemon.stop().await;
}

#[tokio::test]
async fn a_refusal_is_audited_and_says_which_rule_is_lacking() {
    let rule = "[[rights]]\ncertificates = 'bob'\nallow = 'admin'\ndevices = [0, 1]";
    let site = Site::start(rule).await;
    let (alice, bob) = (site.client("alice").await, site.client("bob").await);
    refusal(bob.end_lease(alice.identity().lease).await, ErrorKind::NotFound, "UNKNOWN_LEASE");
    says(&site.daemon.audited("refusal").join("\n"), &["kill another's lease", "cert:bob"]);
    let error = refusal(bob.metrics().await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    says(&error.to_string(), &["rule with no `devices`"]);

    if is_root() {
        use pb::share_service_client::ShareServiceClient as Shares;
        let owned =
            site.daemon.client().await.physical_device(0).allocate_shareable(8).await.unwrap();
        let mut importer = Actor::start(&site.daemon).await;
        owned.grant(Grant::attach_by_lease(importer.lease)).await.unwrap();
        importer.must(format!("attach {}", owned.handle())).await;
        // Handles are minted in order.
        let request = pb::DetachRequest { attachment: owned.handle() + 1 };
        let detached = Shares::new(as_user(BOB, site.daemon.channel()).await).detach(request).await;
        assert_eq!(detached.unwrap_err().code(), tonic::Code::NotFound);
        says(&site.daemon.audited("refusal").pop().unwrap(), &["another's attachment", "60002"]);
    }
    site.daemon.stop().await;
}
