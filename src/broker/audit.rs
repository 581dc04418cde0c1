//! A log line for each grant, refusal and admin act. Each field is a string that the log escapes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;

use parking_lot::Mutex;

use super::Peer;
use super::identity::User;
use crate::error::Error;

/// Of one user in a second, so that none can flood the log.
const MOST_REFUSALS: u64 = 100;

/// Callers who failed to authenticate have no user.
static REFUSALS: Mutex<BTreeMap<Option<User>, u64>> = Mutex::new(BTreeMap::new());

fn has_room(user: Option<User>) -> bool {
    let mut refusals = REFUSALS.lock();
    let count = refusals.entry(user).or_default();
    *count += 1;
    *count <= MOST_REFUSALS
}

fn line(
    event: &'static str,
    act: &str,
    (user, pid, address): (Option<User>, Option<u32>, Option<SocketAddr>),
    detail: impl Display,
) {
    tracing::info!(
        target: "audit",
        event,
        act,
        user = user.map(|user| user.to_string()),
        pid,
        address = address.map(|address| address.to_string()),
        detail = detail.to_string(),
        "audit"
    );
}

pub(super) async fn count_by_seconds() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        report_omitted();
    }
}

/// Says how many refusals got no line, and starts counting anew.
pub(super) fn report_omitted() {
    let refusals = std::mem::take(&mut *REFUSALS.lock());
    for (user, count) in refusals.into_iter().filter(|(_, count)| *count > MOST_REFUSALS) {
        let detail = format_args!("{} more refusals have no line", count - MOST_REFUSALS);
        line("refusal", "many", (user, None, None), detail);
    }
}

/// For a remote caller who has not proved who they are.
pub fn refused_stranger(address: SocketAddr, why: impl Display) {
    if has_room(None) {
        line("refusal", "connect", (None, None, Some(address)), why);
    }
}

impl Peer {
    fn audit(&self, event: &'static str, act: &str, detail: impl Display) {
        let pid = self.process.as_ref().map(|process| process.key().pid);
        line(event, act, (Some(self.user()), pid, self.address), detail);
    }

    pub fn audit_admin(&self, act: &str, detail: impl Display) {
        self.audit("admin", act, detail);
    }

    pub(super) fn audit_grant(&self, act: &str, detail: impl Display) {
        self.audit("grant", act, detail);
    }

    pub fn audit_refusal(&self, act: &str, detail: impl Display) {
        if has_room(Some(self.user())) {
            self.audit("refusal", act, detail);
        }
    }

    /// Records `error`, and hands it back.
    pub(super) fn refused(&self, act: &str, error: Error) -> Error {
        self.audit_refusal(act, format_args!("{}: {error}", error.reason()));
        error
    }
}
