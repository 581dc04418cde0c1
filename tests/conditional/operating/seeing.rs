//! Containers in the operator's listings.

use serde_json::json;

use crate::support::*;

pub async fn a_container_is_listed_and_cannot_kill_the_lease_of_another() {
    let server = TlsServer::start("").await;
    let (alice, bob) = (server.client("alice").await, server.client("bob").await);
    let _held =
        [alice.physical_device(0).allocate(1).await, bob.physical_device(1).allocate(1).await];
    let (mut one, mut other) =
        (Actor::in_container(&server.daemon).await, Actor::in_container(&server.daemon).await);
    one.must("allocate 9").await;
    assert_eq!(other.ask(format!("kill {}", one.lease)).await, "UNKNOWN_LEASE");
    let row = &listing(&server.daemon, &["ps"]).await[0];
    assert_eq!((&row["user"], &row["pid"]), (&json!("container-root"), &json!(one.bare_tgid)));
    assert!(row["container"].is_string());
    server.daemon.stop().await;
}
