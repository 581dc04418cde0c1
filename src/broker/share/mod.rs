//! Sharing device memory with other processes: attachments, grants, publications and their names.

mod admissions;
mod attachments;
mod claims;
mod granting;
mod names;
mod publications;
mod recorded;
mod relay;
mod state;
mod tally;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use futures_util::future::join_all;

pub use attachments::AttachOptions;
pub use granting::{GrantScope, GrantTarget, enforce, record_grants};
pub use names::{Directory, Listing, Name};
pub use state::{Share, not_shareable};

use super::access::{Identity, Process};
use super::lease::{Call, Leases};
use super::memory::BufferEntry;
use crate::device::{BufferKind, Host};
use crate::error::{Error, Result};

/// CANN wants importers to close a name before it is destroyed, so a stop gives them this long.
const IMPORTERS_TIME: Duration = Duration::from_millis(500);

pub struct Shares {
    host: Arc<Host>,
    leases: Arc<Leases>,
    attachments: DashMap<u64, attachments::Attachment>,
    /// The attachment that each caller made with each `npud-attempt` number.
    attempts: DashMap<(Identity, u64), u64>,
    tally: Arc<tally::Tally>,
    relay: Arc<relay::Relay>,
    claims: Arc<claims::Claims>,
    publication_names: Arc<Directory>,
}

impl Shares {
    pub fn new(host: Arc<Host>, leases: Arc<Leases>) -> Self {
        let (attachments, attempts, tally, relay, claims, publication_names) = Default::default();
        Self { host, leases, attachments, attempts, tally, relay, claims, publication_names }
    }

    /// Returns `None` for a buffer that no other process can attach.
    pub fn share_of(&self, entry: &BufferEntry) -> Option<Arc<Share>> {
        if entry.buffer.kind == BufferKind::Shareable {
            entry.sharing.get_or_init(|| Share::new(entry, self.leases.notices.clone(), None));
        }
        (entry.sharing.get()?.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Returns the shares of one chip or of all chips, including freed buffers that are still attached.
    pub fn on(&self, device: Option<u32>) -> Vec<Arc<Share>> {
        let mut shares = HashMap::new();
        self.leases.handles.for_each(|handle, entry| {
            shares.extend(entry.as_kind().and_then(|it| self.share_of(it)).map(|it| (handle, it)));
        });
        shares.extend(self.attachments.iter().map(|it| (it.share.handle, it.share.clone())));
        let is_wanted = |share: &Arc<Share>| {
            share.buffer().is_some_and(|it| device.is_none_or(|device| it.chip().id == device))
        };
        shares.into_values().filter(is_wanted).collect()
    }

    /// This is the first step of a stop. It tells the importers, waits briefly for them to detach,
    /// and then destroys each name, even if a hung kernel still holds the memory. A keeper's memory
    /// is not affected.
    pub async fn dismiss_importers(&self) {
        let mut shares = self.on(None);
        shares.retain(|share| share.kept().is_none());
        shares.iter().for_each(|share| share.end(&Error::stopping()));
        let _ = tokio::time::timeout(
            IMPORTERS_TIME,
            join_all(shares.iter().map(|it| it.all_detached())),
        )
        .await;
        shares.iter().for_each(|share| drop(share.destroy_name()));
    }

    pub fn check_not_stopping(&self) -> Result<()> {
        if self.leases.stopping.is_cancelled() { Err(Error::stopping()) } else { Ok(()) }
    }

    /// Returns the caller's process, whose pid is its bare TGID.
    fn local_process<'a>(&self, call: &'a Call) -> Result<&'a Arc<Process>> {
        call.peer.user().uid().map(|_| self.host.check_pid_namespace()).transpose()?;
        call.peer.live_process()
    }
}
