//! Follows the keepers: takes over what they hold, and ends what a dead keeper held.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use npud_proto::v1 as pb;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout, timeout_at};

use super::Admin;
use crate::broker::lease::Holding;
use crate::broker::sets::{Recovery, ResidentSet};
use crate::checkup::Check;
use crate::device::{Buffer, KeeperEvent, Session};

/// After this time the daemon serves without the keepers that are silent.
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// The daemon checks this often whether a keeper that it waits for has ended.
const RECHECK_TIME: Duration = Duration::from_secs(2);

impl Admin {
    /// Returns when the sets can be served. After an error, nothing in any keeper has changed.
    pub async fn follow_keepers(
        self: &Arc<Self>,
        mut recovery: Recovery,
        mut events: UnboundedReceiver<KeeperEvent>,
    ) -> anyhow::Result<()> {
        let links: Vec<_> = self.host.chips.iter().filter_map(|chip| chip.keeper.clone()).collect();
        links.iter().try_for_each(|link| link.resume()).context("could not start a thread")?;
        let (mut early, deadline) = (Vec::new(), Instant::now() + ANSWER_TIME);
        let is_answer = |event: &&KeeperEvent| matches!(event, KeeperEvent::Answered(..));
        while early.iter().filter(is_answer).count() < links.len()
            && let Ok(Some(event)) = timeout_at(deadline, events.recv()).await
        {
            if let KeeperEvent::Refused(_, error) = event {
                anyhow::bail!("{error}. Nothing that it holds was changed");
            }
            early.push(event);
        }
        early.into_iter().for_each(|event| self.handle(&mut recovery, event));
        *self.unanswered.lock() = links.iter().map(|link| link.files.clone()).collect();
        self.decide(&mut recovery);
        for device in self.unanswered.lock().iter().map(|files| files.device) {
            tracing::warn!(device, "a keeper has not answered; its sets appear when it does");
        }
        let (admin, following) = (self.clone(), self.following.clone().lock_owned().await);
        tokio::spawn(self.leases.stopping.clone().run_until_cancelled_owned(async move {
            let _following = following;
            loop {
                let patience = if recovery.is_waiting() { RECHECK_TIME } else { Duration::MAX };
                match timeout(patience, events.recv()).await {
                    Ok(Some(event)) => admin.handle(&mut recovery, event),
                    Ok(None) => return,
                    Err(_) => {}
                }
                admin.decide(&mut recovery);
            }
        }));
        Ok(())
    }

    fn decide(&self, recovery: &mut Recovery) {
        recovery.decide();
        self.unanswered.lock().retain(|files| !recovery.has_answered(files.device));
    }

    /// The chips whose keepers run, and may hold sets that this daemon does not know yet.
    pub fn silent_keepers(&self) -> Vec<u32> {
        let unanswered = self.unanswered.lock().clone();
        unanswered.iter().filter(|files| files.may_have_keeper()).map(|it| it.device).collect()
    }

    /// A stop must wait for this before it removes any handle. A recovery that is under way would take
    /// the missing buffers for lost ones.
    pub async fn finish_recovery(&self) {
        drop(self.following.lock().await);
    }

    fn handle(&self, recovery: &mut Recovery, event: KeeperEvent) {
        match event {
            KeeperEvent::Answered(device, keeper) => recovery.take_over(device, keeper),
            KeeperEvent::Refused(device, error) => {
                tracing::error!(device, %error, "keeper refused")
            }
            KeeperEvent::Ended(session) => self.end_memory_of(&session),
        }
    }

    /// The driver has unmapped the importers, or soon will. The chip itself still serves.
    fn end_memory_of(&self, session: &Arc<Session>) {
        let (device, lost_bytes) = (session.welcome.device, session.held_bytes());
        if let count @ 1.. = session.parked_sets() {
            let problem =
                "a keeper has ended; restore its parked sets, or they end with the daemon";
            tracing::warn!(device, count, "{problem}");
        }
        let (Err(cause), true) = (session.check_alive(), session.holds_blocks()) else { return };
        tracing::error!(device, lost_bytes, %cause, "a keeper's memory is lost");
        let is_lost = |it: &Buffer| it.kept().is_some_and(|it| Arc::ptr_eq(&it.session, session));
        let has_lost = |set: &ResidentSet| {
            set.shares().iter().filter_map(|it| it.buffer()).any(|it| is_lost(&it))
        };
        for share in self.shares.on(Some(device)) {
            if share.buffer().is_some_and(|it| is_lost(&it)) {
                share.end(&cause);
                tokio::spawn(share.destroy_name());
            }
        }
        // The sets go first, because a set is found through its buffers.
        self.destroy_where(&cause, |entry| entry.as_kind().is_some_and(has_lost));
        self.destroy_where(
            &cause,
            |entry| matches!(entry.object.holding(), Holding::Buffer(it) if is_lost(it)),
        );
    }

    pub(super) fn check_keepers(&self) -> Vec<pb::Finding> {
        let (check, own) = (Check("keepers"), env!("CARGO_PKG_VERSION"));
        let Some(link) = self.host.chips.iter().find_map(|chip| chip.keeper.as_ref()) else {
            return vec![
                check.ok("none are used, so resident sets end with the daemon; see --keeper-dir"),
            ];
        };
        let (mut running, mut findings) = (0, Vec::new());
        for pb::Device { id, keeper, .. } in self.devices_as_last_seen() {
            let pb::Keeper { bare_tgid, version, error, .. } = keeper.unwrap_or_default();
            running += usize::from(bare_tgid.is_some());
            if let Some(error) = error {
                let remedy = format!(
                    "See `journalctl -u npud-keeper@{id}`, or npu{id}.log in the keepers' folder. The \
                     next shareable allocation tries again."
                );
                findings.push(check.failure(error.message, remedy));
            } else if bare_tgid.is_some() && version != own {
                findings.push(check.warning(
                    format!("the keeper of device {id} runs version {version}, and the daemon runs {own}"),
                    "It keeps working. Once its sets are evicted it exits, and a new keeper takes its place.",
                ));
            }
        }
        findings
            .insert(0, check.ok(format!("{running} running, in {}", link.files.folder.display())));
        findings
    }
}
