//! A connection's backlog does not come before another connection's call.

use rustix::process::Signal;

use super::raw_http2::RawHttp2;
use super::*;
use crate::support::millis;

#[tokio::test]
async fn a_call_overtakes_most_of_another_connections_backlog() {
    const BACKLOG: u64 = 4000;
    let daemon = Daemon::start().await;
    let (tenant, polite) = (Tenant::new(daemon.channel().await, 4).await, daemon.channel().await);
    let series = "npud_calls_total{method=\"describe_buffer\"}";
    metric(&polite, series).await;
    let mut rude = RawHttp2::connect(&daemon, "MemoryService/DescribeBuffer", tenant.lease).await;
    daemon.signal(Signal::STOP);
    (0..BACKLOG).for_each(|_| _ = rude.call(&pb::DescribeBufferRequest { buffer: 1 }));
    rude.send().await;
    let resume = async {
        tokio::time::sleep(millis(200)).await;
        daemon.signal(Signal::CONT);
    };
    let (served_first, ()) = tokio::join!(metric(&polite, series), resume);
    assert!(served_first < BACKLOG / 8, "{served_first}");
    wait_for_calls(&polite, "describe_buffer", BACKLOG).await;
    daemon.stop().await;
}

#[tokio::test]
async fn calls_are_answered_while_another_clients_long_request_is_checked() {
    let daemon = Daemon::start().await;
    let (client, polite) = (daemon.channel().await, daemon.channel().await);
    let request = pb::AllocateRequest { device: Some(0), size_bytes: 1, shareable: true };
    let buffer = MemoryServiceClient::new(client.clone()).allocate(request).await.unwrap();
    let mut sets = pb::set_service_client::SetServiceClient::new(client);
    let create = pb::CreateSetRequest { name: Some("set".into()), wait: None };
    let set = sets.create_set(create).await.unwrap().into_inner().set;
    let scalar = |index: u32| pb::Tensor {
        name: index.to_string(),
        size_bytes: 1,
        dtype: "U8".to_owned(),
        ..Default::default()
    };
    let (buffers, tensors) = (vec![buffer.into_inner().buffer], (0..200_000).map(scalar).collect());
    let extend = sets.extend_set(pb::ExtendSetRequest { set, buffers, tensors });
    let look = async {
        wait_for_calls(&polite, "extend_set", 1).await;
        metric(&polite, "npud_call_duration_seconds_count{method=\"extend_set\"}").await
    };
    let (extended, finished_before) = tokio::join!(extend, look);
    extended.unwrap();
    assert_eq!(finished_before, 0);
    daemon.stop().await;
}
