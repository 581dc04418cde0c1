//! Ways to act as another user, or from a container.

use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::support::{Actor, Daemon};

/// A second uid, in addition to `ALICE`.
pub const BOB: u32 = 60_002;

/// Runs `work` as another user with no groups. It changes only this thread, which runs the test.
pub async fn as_user<T>(uid: u32, work: impl Future<Output = T>) -> T {
    let groups = rustix::process::getgroups().unwrap();
    set_thread_groups(&[]).unwrap();
    set_thread_res_gid(None, Gid::from_raw(uid), None).unwrap();
    set_thread_res_uid(None, Uid::from_raw(uid), None).unwrap();
    let outcome = work.await;
    set_thread_res_uid(None, Uid::ROOT, None).unwrap();
    set_thread_res_gid(None, rustix::process::getgid(), None).unwrap();
    set_thread_groups(&groups).unwrap();
    outcome
}

impl Actor {
    pub async fn as_user(daemon: &Daemon, uid: u32, gids: &str) -> Self {
        Self::start_with(daemon, &[], &[("ACTOR_UID", &uid.to_string()), ("ACTOR_GIDS", gids)])
            .await
    }

    pub async fn in_container(daemon: &Daemon) -> Self {
        Self::start_with(daemon, &["unshare", "-pf", "--mount-proc", "--kill-child"], &[]).await
    }
}
