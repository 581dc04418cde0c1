//! A log line for each grant, refusal and admin act. Each field is a string that the log escapes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;

use npud_proto::v1::{self as pb, Access, grantee::Who};
use parking_lot::Mutex;

use super::identity::User;
use super::peer::Peer;
use crate::error::Error;
use crate::names::{DISPLAY_PATIENCE, Id, NAMES};

/// At most this many refusals of one user are logged in a second, so that nobody can flood the log.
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
        user_name = user.and_then(User::name_for_log),
        pid,
        address = address.map(|address| address.to_string()),
        detail = detail.to_string(),
        "audit"
    );
}

pub async fn report_each_second() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        report_omitted();
    }
}

/// Logs how many refusals got no line, and resets the counts.
pub fn report_omitted() {
    let refusals = std::mem::take(&mut *REFUSALS.lock());
    for (user, count) in refusals.into_iter().filter(|(_, count)| *count > MOST_REFUSALS) {
        let detail = format_args!("{} more refusals have no line", count - MOST_REFUSALS);
        line("refusal", "many", (user, None, None), detail);
    }
}

pub fn refused_unauthenticated(address: SocketAddr, why: impl Display) {
    if has_room(None) {
        line("refusal", "connect", (None, None, Some(address)), why);
    }
}

fn describe(grantee: Option<pb::Grantee>) -> String {
    match grantee.and_then(|grantee| grantee.who) {
        // A lease's id is a secret.
        Some(Who::Lease(_)) => "a lease".to_owned(),
        Some(Who::Uid(uid)) => format!("uid {}", Id::User(uid)),
        Some(Who::Gid(gid)) => format!("gid {}", Id::Group(gid)),
        None => "every importer".to_owned(),
    }
}

/// Waits briefly, so that the audit lines of these grants can name their users and groups.
pub async fn look_up_grantees(grants: &[pb::Grant]) {
    let id_of = |grant: &pb::Grant| match grant.grantee?.who? {
        Who::Uid(uid) => Some(Id::User(uid)),
        Who::Gid(gid) => Some(Id::Group(gid)),
        Who::Lease(_) => None,
    };
    NAMES.refresh(&grants.iter().filter_map(id_of).collect::<Vec<_>>(), DISPLAY_PATIENCE).await;
}

impl Peer {
    fn audit(&self, event: &'static str, act: &str, detail: impl Display) {
        let pid = self.process.as_ref().map(|process| process.key().pid);
        line(event, act, (Some(self.user()), pid, self.address), detail);
    }

    pub fn audit_admin(&self, act: &str, detail: impl Display) {
        self.audit("admin", act, detail);
    }

    pub fn audit_grant(&self, act: &str, detail: impl Display) {
        self.audit("grant", act, detail);
    }

    /// `target` is the kind and the handle of the granted object.
    pub fn audit_grants(&self, (kind, handle): (&str, u64), grants: &[pb::Grant]) {
        for grant in grants {
            let access = if grant.access() == Access::Attach { "attach" } else { "use" };
            let grantee = describe(grant.grantee);
            self.audit_grant("grant", format_args!("{grantee} may {access} {kind} {handle}"));
        }
    }

    pub fn audit_revoke(&self, (kind, handle): (&str, u64), grantee: Option<pb::Grantee>) {
        self.audit_grant("revoke", format_args!("{} loses {kind} {handle}", describe(grantee)));
    }

    pub fn audit_refusal(&self, act: &str, detail: impl Display) {
        if has_room(Some(self.user())) {
            self.audit("refusal", act, detail);
        }
    }

    /// Logs the refusal, and returns `error`.
    pub fn refused(&self, act: &str, error: Error) -> Error {
        self.audit_refusal(act, format_args!("{}: {error}", error.reason().as_str()));
        error
    }
}
