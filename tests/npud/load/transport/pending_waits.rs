//! A lease or a connection that is full of waits can still end them.

use tokio::task::JoinSet;

use super::*;

#[tokio::test]
async fn a_lease_with_the_most_waits_can_send_what_ends_them() {
    let daemon = Daemon::start().await;
    let tenant = Tenant::new(daemon.channel().await, MIB).await;
    let waits: JoinSet<_> = (0..4096).map(|_| tenant.call(0, tenant.wait())).collect();
    wait_for_calls(&tenant.channel, "wait", 4096).await;
    over_limit(tenant.call(0, tenant.wait()).await);
    let data = vec![0; 512 << 10].into();
    let write = Kind::Write(pb::WriteRequest { dst: tenant.at(0), data, stream: 0 });
    tenant.call(tenant.stream().await, write).await.unwrap();
    tenant.call(0, tenant.signal()).await.unwrap();
    waits.join_all().await.into_iter().for_each(Result::unwrap);
    daemon.stop().await;
}

#[tokio::test]
async fn a_lease_whose_calls_are_all_behind_a_wait_can_signal_it() {
    let daemon = Daemon::start().await;
    let tenant = Tenant::new(daemon.channel().await, 64).await;
    let (stream, mut calls) = (tenant.stream().await, JoinSet::new());
    calls.spawn(tenant.call(stream, tenant.wait()));
    wait_for_calls(&tenant.channel, "wait", 1).await;
    calls.extend((0..4096).map(|_| tenant.call(stream, Kind::Read(tenant.read(4)))));
    wait_for_calls(&tenant.channel, "read", 4096).await;
    tenant.call(0, tenant.signal()).await.unwrap();
    calls.join_all().await.into_iter().for_each(Result::unwrap);
    daemon.stop().await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_connection_with_the_most_open_calls_can_send_a_signal() {
    let daemon = Daemon::start().await;
    let (channel, observer) = (daemon.channel().await, daemon.channel().await);
    let tenants = [Tenant::new(channel.clone(), 4).await, Tenant::new(channel, 4).await];
    // Each lease also has its `Hold` call.
    let waits = tenants.iter().flat_map(|it| (0..4095).map(|_| it.call(0, it.wait())));
    let waits: JoinSet<_> = waits.collect();
    wait_for_calls(&observer, "wait", 8190).await;
    let one_more = tokio::time::timeout(TIMEOUT, tenants[0].call(0, tenants[0].wait())).await;
    says(&over_limit(one_more.unwrap()), &["open calls on one connection"]);
    for tenant in &tenants {
        tenant.call(0, tenant.signal()).await.unwrap();
    }
    waits.join_all().await.into_iter().for_each(Result::unwrap);
    daemon.stop().await;
}
