//! A log line for each grant, refusal and admin act.

use std::fmt::Display;

use super::Peer;

impl Peer {
    /// The fields are strings, which the log quotes and escapes.
    fn audit(&self, event: &'static str, act: &str, detail: impl Display) {
        tracing::info!(
            target: "audit",
            event,
            act,
            user = self.user().to_string(),
            pid = self.process.as_ref().map(|process| process.key().pid),
            detail = detail.to_string(),
            "audit"
        );
    }

    pub fn audit_admin(&self, act: &str, detail: impl Display) {
        self.audit("admin", act, detail);
    }

    pub(super) fn audit_refusal(&self, act: &str, detail: impl Display) {
        self.audit("refusal", act, detail);
    }
}
