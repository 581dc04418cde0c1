//! Grants to other users and groups.

use npud_client::Grant;

use crate::support::*;

pub async fn users_and_groups_are_granted_by_their_credentials() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate_shareable(64).await.unwrap();
    buffer.write(0, pattern(1, 64)).await.unwrap();
    buffer.grant(Grant::attach_by_user(4001)).await.unwrap();
    buffer.grant(Grant::attach_by_group(5000)).await.unwrap();
    for (uid, gids) in [(4001, "4001"), (4002, "5000"), (4003, "4003,77,5000")] {
        attach(&mut Actor::as_user(&daemon, uid, gids).await, &buffer).await;
    }
    let mut outsider = Actor::as_user(&daemon, 5000, "4001").await;
    for order in ["read", "attach"] {
        assert_eq!(outsider.ask(format!("{order} {}", buffer.handle())).await, "UNKNOWN_HANDLE");
    }
    daemon.stop().await;
}

pub async fn a_grant_to_root_or_its_group_leaves_out_containers() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate_shareable(64).await.unwrap();
    buffer.write(0, pattern(1, 64)).await.unwrap();
    buffer.grant(Grant::attach_by_user(0)).await.unwrap();
    buffer.grant(Grant::attach_by_group(0)).await.unwrap();
    let mut contained = Actor::in_container(&daemon).await;
    for order in ["read", "attach"] {
        assert_eq!(contained.ask(format!("{order} {}", buffer.handle())).await, "UNKNOWN_HANDLE");
    }
    attach(&mut Actor::start(&daemon).await, &buffer).await;
    attach(&mut Actor::as_user(&daemon, 4001, "0").await, &buffer).await;
    daemon.stop().await;
}
