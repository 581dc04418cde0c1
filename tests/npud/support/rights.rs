//! Checks of rights that the tests run both for remote callers and for local users.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use npud_client::{Client, ErrorKind, Eviction, MarkKind, TraceFilter};
use prost::Message;
use tonic::transport::Channel;
use tonic_reflection::pb::v1 as reflection;

use super::{ALICE, Daemon, Kernels, TlsServer, commit_set, refusal, says};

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

/// Lists the daemon's methods, each as `npud.v1.Service/Method`.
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

/// Calls each method with an empty request. Returns the right that each refusal names.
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

/// Checks which right each RPC needs, for the caller that `connect` gives.
pub async fn check_the_right_of_each_rpc(connect: impl AsyncFnOnce(&Daemon) -> Channel) {
    // A new RPC fails this test until it is listed.
    const NEEDS: [(&str, &str); 4] = [
        ("none", "DescribeCaller"),
        ("admin", "SelectGroup StartProfiler Drain Undrain Reset Diagnose GetMetrics Reload"),
        (
            "launch",
            "LoadModule UploadModule Launch RevealAddress EnablePeerAccess GetEventTime SetFaultMode \
             AskCann",
        ),
        (
            "use",
            "ListDevices GetMemoryInfo ListGroups Hold Release WhoAmI Allocate Free DescribeBuffer \
             Write Read Copy Fill CopyHost Upload Download FindFunction UnloadModule Signal \
             PutSignal Wait WaitMany Test Fetch JoinTeam LeaveTeam AllocateSymmetric FreeSymmetric \
             Fence Quiet Barrier CreateEvent DestroyEvent RecordEvent WaitEvent ElapsedTime \
             CreateStream DescribeStream DestroyStream Synchronize CancelStream Acknowledge Submit \
             Attach Detach RenewAttachment CheckAttachment Grant Revoke Publish AnswerWhitelist \
             PublishRange Withdraw Lookup \
             Import CreateSet ExtendSet CommitSet DiscardSet LookupSet ReadManifest ListSets \
             CreateRecording DestroyRecording Replay \
             CopyBlocks BeginSet AddHashes FindSet VerifySet ParkSet RestoreSet \
             EvictSet Subscribe Mark StopProfiler ListHolders ListUsers EndLease",
        ),
    ];
    let needs = |method: &str| {
        let name = method.split_once('/').unwrap().1;
        NEEDS.iter().find(|(_, names)| names.split(' ').any(|it| it == name)).expect(method).0
    };
    let rule =
        |allow| format!("plain-tcp = '127.0.0.1:0'\n[[rights]]\nothers = true\nallow = {allow}");
    let server = TlsServer::start(&rule("[]")).await;
    let channel = connect(&server.daemon).await;
    let methods = reflected_methods(&channel).await;
    let connected =
        Client::connect_tls(server.daemon.address("listen"), &server.tls("alice")).await;
    refusal(connected, ErrorKind::PermissionDenied, "MISSING_RIGHT");

    for allow in ["[]", "['use']", "['use', 'launch']"] {
        assert!(server.reload(&rule(allow)).await);
        let lacked = |method: &String| {
            let right = if allow == "[]" { "use" } else { needs(method) };
            (needs(method) != "none" && !allow.contains(right))
                .then(|| (method.clone(), right.to_owned()))
        };
        let expected: BTreeMap<_, _> = methods.iter().filter_map(lacked).collect();
        assert_eq!(missing_rights(&channel, &methods).await, expected, "{allow}");
    }
    server.daemon.stop().await;
}

/// Checks that `other` can neither use, list nor trace the objects of `owner`.
pub async fn assert_isolated(owner: &Client, other: &Client) {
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

/// Starts a daemon on which Alice may use only chip 1, and group 70000 is an admin.
pub async fn start_with_rights_by_chip() -> TlsServer {
    TlsServer::start(&format!(
        "[[rights]]\nusers = {ALICE}\ncertificates = 'alice'\nallow = 'launch'\ndevices = 1\n\
         [[rights]]\ngroups = 70000\nallow = ['launch', 'admin']\n\
         [[rights]]\nusers = 'container-root'\ngroups = 0\nallow = 'use'\ndevices = 1"
    ))
    .await
}

pub async fn assert_may_use_only_chip_1(client: Client) {
    let (barred, allowed) = (client.physical_device(0), client.physical_device(1));
    assert_eq!(client.devices().await.unwrap().iter().map(|it| it.id).collect::<Vec<_>>(), [1]);
    client.launch(Kernels::load(&allowed).await.plain("nop")).await.unwrap();
    let error = refusal(barred.allocate(1).await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
    says(&error.to_string(), &["`use` right on device 0"]);
    refusal(barred.create_stream().await, ErrorKind::PermissionDenied, "MISSING_RIGHT");
}
