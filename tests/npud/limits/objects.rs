//! How many streams, grants, attachments, subscribers, host buffers, PEs and blocks there may be.

use futures_util::future::join_all;
use npud_proto::v1::share_service_client::ShareServiceClient;
use npud_proto::v1::stream_service_client::StreamServiceClient;
use npud_proto::v1::team_service_client::TeamServiceClient;
use npud_proto::v1::trace_service_client::TraceServiceClient;

use super::*;
use crate::support::{TIMEOUT, within};

#[tokio::test]
async fn streams_on_a_chip() {
    let (daemon, channel) = start(Setup::default()).await;
    let streams = || StreamServiceClient::new(channel.clone());
    let create = async |device| {
        let request = pb::CreateStreamRequest { device: Some(device), ..Default::default() };
        streams().create_stream(request).await
    };
    let stream = fill(512, async |_| create(0).await).await[0].get_ref().stream;
    create(1).await.unwrap();
    streams().destroy_stream(pb::DestroyStreamRequest { stream }).await.unwrap();
    within(TIMEOUT, "the stream's place", async || create(0).await.is_ok()).await;
    stop(daemon).await;
}

#[tokio::test]
async fn grants_on_a_buffer() {
    let (daemon, _) = start(Setup::default()).await;
    let buffer = daemon.client().await.physical_device(0).allocate(1).await.unwrap();
    let grant = async |uid| {
        buffer.grant(pb::Grant::new(npud_client::Grantee::Uid(narrow(uid)), pb::Access::Use)).await
    };
    fill(1024, &grant).await;
    grant(0).await.expect("one that replaces another takes no more room");
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn attachments_of_a_buffer() {
    let (daemon, channel) = start(Setup::default()).await;
    let request = pb::AttachRequest { buffer: allocate(&channel, 1).await, ..Default::default() };
    fill(32_768, async |_| ShareServiceClient::new(channel.clone()).attach(request).await).await;
    kill(daemon).await;
}

#[tokio::test]
async fn an_attachments_time_limit() {
    let pod = tempfile::tempdir().unwrap();
    let setup = Setup::default().env("NPUD_SIM_POD_DIR", pod.path().display());
    let (daemon, channel) =
        start(setup.env("NPUD_SIM_SOC", "910_93").env("NPUD_SIM_SERVER_ID", 1)).await;
    let device = daemon.client().await.physical_device(0);
    let request = |buffer, sdid, nanos| pb::AttachRequest {
        buffer,
        bare_tgid: Some(std::process::id()),
        sdid,
        time_limit: Some(prost_types::Duration { seconds: 3600, nanos }),
    };
    let (buffer, sdid) = (allocate(&channel, 1).await, device.info().await.unwrap().sdid);
    let mut shares = ShareServiceClient::new(channel);
    let too_long = shares.attach(request(buffer, sdid, 1_000_000)).await.map_err(Into::into);
    let error = refusal(too_long, ErrorKind::InvalidArgument, "INVALID_FIELD");
    says(&error.to_string(), &["3600.001s", "an hour"]);
    shares.attach(request(buffer, sdid, 0)).await.unwrap();
    stop(daemon).await;
}

#[tokio::test]
async fn subscribers_their_filters_and_a_profilers_folder() {
    let folder = tempfile::tempdir().unwrap();
    let setup = Setup::default().args(&["--profile-dir", folder.path().to_str().unwrap()]);
    let (daemon, channel) = start(setup).await;
    let traces = || TraceServiceClient::new(channel.clone());
    let filter = |count| pb::SubscribeRequest { leases: vec![1; count], ..Default::default() };
    over(64, 65, traces().subscribe(filter(65))).await;
    let _subscribers = fill(64, async |_| traces().subscribe(filter(64)).await).await;
    edge(255, async |size| {
        let (devices, folder) = (vec![0], text(size));
        traces()
            .start_profiler(pb::StartProfilerRequest { devices, folder, ..Default::default() })
            .await
    })
    .await;
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn host_buffers() {
    let (daemon, _) = start(Setup::default()).await;
    let device = daemon.client().await.physical_device(0);
    // Only from above: to take half of a machine's memory is no test.
    let host = rustix::system::sysinfo();
    let half = usize::try_from(host.totalram / 2 * u64::from(host.mem_unit)).unwrap();
    over(half, half + 1, device.allocate_host(half as u64 + 1)).await;
    let buffers = fill(16_384, async |_| device.allocate_host(1).await).await;
    assert!(buffers.iter().all(|buffer| buffer.is_shared()));
    stop(daemon).await;
}

async fn join(channel: &Channel, pe: usize, pe_count: usize) -> tonic::Result<u64> {
    let request = pb::JoinTeamRequest {
        name: Some("team".into()),
        pe: Some(narrow(pe)),
        pe_count: narrow(pe_count),
        heap_bytes: if pe_count == 1 { 64 * MIB } else { 1 },
        device: Some(narrow(pe % 2)),
        timeout: Some(prost_types::Duration { seconds: 600, nanos: 0 }),
    };
    Ok(TeamServiceClient::new(channel.clone()).join_team(request).await?.into_inner().team)
}

#[tokio::test]
#[ignore = "slow"]
async fn pes_in_a_team() {
    let (daemon, channel) = start(Setup::default()).await;
    over(1024, 1025, join(&channel, 0, 1025)).await;
    let meet = async |pe| {
        let request =
            pb::BarrierRequest { team: join(&channel, pe, 1024).await?, ..Default::default() };
        TeamServiceClient::new(channel.clone()).barrier(request).await
    };
    join_all((0..1024).map(meet)).await.into_iter().for_each(|met| drop(met.unwrap()));
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn blocks_in_a_heap() {
    let (daemon, channel) = start(Setup::default()).await;
    let team = join(&channel, 0, 1).await.unwrap();
    let request = pb::AllocateSymmetricRequest { team, size_bytes: 1, ..Default::default() };
    let mut teams = TeamServiceClient::new(channel);
    // A PE takes part in one collective at a time.
    for _ in 0..65_536 {
        teams.allocate_symmetric(request).await.unwrap();
    }
    over(65_536, 65_537, teams.allocate_symmetric(request)).await;
    stop(daemon).await;
}
