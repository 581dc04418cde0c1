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
