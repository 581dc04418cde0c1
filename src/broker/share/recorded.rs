//! Attachments of a keeper's memory, which pass from one daemon to the next through its records.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Shares;
use super::attachments::{Attachment, LONGEST_TIME_LIMIT};
use super::state::Share;
use crate::broker::access::{Accounts, Identity, Process, ProcessKey};
use crate::device::{Buffer, Writer};
use crate::error::{Reason, Result};
use crate::quota::Resource;
use crate::records::{self, Key, StoredBlock};
use crate::trace::Origin;

impl Attachment {
    pub(super) fn record(&self, id: u64, time_limit: Duration) {
        let Some(kept) = self.share.kept() else { return };
        let record = records::Attachment {
            process: self.process.map(Into::into),
            caller: (&self.caller).into(),
            is_for_another: self.is_for_another,
            time_limit_millis: time_limit.as_millis().try_into().unwrap_or(u64::MAX),
            attempt: self.attempt,
        };
        kept.write(&Key::Attachment(id), &record);
    }
}

/// Sends a detach or a renewal to the share's keeper, if it has one. A keeper that has ended needs none.
pub fn save(share: &Share) -> impl Future<Output = Result<()>> + use<> {
    OptionFuture::from(share.kept().map(|kept| kept.send_changes())).map(|outcome| match outcome {
        Some(Err(error)) if error.reason() != Reason::KeeperGone => Err(error),
        _ => Ok(()),
    })
}

impl Shares {
    /// Takes over the attachments and admissions of a block that an earlier daemon has left.
    pub fn restore(
        self: &Arc<Self>,
        share: &Arc<Share>,
        buffer: &Arc<Buffer>,
        stored: &mut StoredBlock,
        accounts: &Accounts,
    ) {
        share.restore_admissions(&stored.admissions);
        for (id, record) in stored.attachments.drain(..) {
            self.leases.handles.skip_past(id);
            let (process, caller) =
                (record.process.map(ProcessKey::from), Identity::from(record.caller));
            share.restore_attachment(
                id,
                Writer::new(buffer.clone()),
                process,
                stored.losses.get(&id).cloned(),
            );
            let limit = Duration::from_millis(record.time_limit_millis).min(LONGEST_TIME_LIMIT);
            let (expiry, renewals) =
                watch::channel(process.is_none().then(|| Instant::now() + limit));
            let counted = self.tally.restore(caller.user, process.map(|process| process.pid));
            let _charge = (accounts.restore(caller.user, Resource::Handles, 1), counted);
            let (share, is_for_another, attempt) =
                (share.clone(), record.is_for_another, record.attempt);
            let traced = (buffer.chip().id, Origin::default());
            self.add_attachment(
                id,
                Attachment {
                    share,
                    process,
                    caller,
                    is_for_another,
                    attempt,
                    expiry,
                    traced,
                    _charge,
                },
            );
            match process.map(Process::resume) {
                Some(None) => drop(self.end_attachment(id)),
                watched => drop(tokio::spawn(self.clone().watch_attachment(
                    id,
                    watched.flatten(),
                    renewals,
                ))),
            }
        }
    }

    /// This is the last step of a stop. A keeper's memory stays attached, and its records stay too.
    pub fn leave_attachments(&self) {
        self.attachments.retain(|&id, Attachment { share, .. }| {
            share.kept().inspect(|kept| kept.leave_to_keeper());
            share.detach(id);
            false
        });
    }
}

/// A daemon that fails after its recovery must not free what processes have attached.
impl Drop for Shares {
    fn drop(&mut self) {
        self.leave_attachments();
    }
}
