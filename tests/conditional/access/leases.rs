//! The leases and default rights of other users, and of containers.

use npud_client::ErrorKind;
use npud_proto::v1::{self as pb, memory_service_client::MemoryServiceClient};

use crate::support::*;

pub async fn a_lease_serves_only_the_identity_that_made_it() {
    let daemon = Daemon::start().await;
    let mut other = Actor::as_user(&daemon, 4001, "4001").await;
    let request = pb::AllocateRequest { device: Some(0), size_bytes: 1, shareable: false };
    let request = bare::under(other.lease, request);
    let outcome = MemoryServiceClient::new(daemon.channel().await).allocate(request).await;
    refusal(outcome.map_err(Into::into), ErrorKind::NotFound, "UNKNOWN_LEASE");

    other.must("allocate 1").await;
    assert_eq!(other.ask("load").await, "MISSING_RIGHT");
    daemon.stop().await;
}

pub async fn root_in_a_container_may_not_load_kernels_by_default() {
    let daemon = Daemon::start().await;
    assert_eq!(Actor::in_container(&daemon).await.ask("load").await, "MISSING_RIGHT");
    daemon.stop().await;
}
