//! Notices: messages that the daemon sends to a client without a request.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::Stream;
use npud_proto::v1 as pb;
use tokio::sync::watch;

use crate::{Client, Error};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A mapping of this process is no longer valid: stop using it, and drop it. The cause's reason
    /// is `OWNER_GONE`, `REVOKED`, `EVICTED`, `DEVICE_UNAVAILABLE`, `DEVICE_RESET`, `KEEPER_GONE`
    /// or `STOPPING`.
    AttachmentLost { buffer: u64, attachment: u64, cause: Error },
    /// The lease has ended, and no notice follows. If the daemon has exited, its buffers and
    /// resident sets are lost too, except for memory that a keeper holds. For such memory,
    /// [`Attachment::lost`](crate::Attachment::lost) continues to wait.
    Disconnected { cause: Error },
}

impl From<pb::Notice> for Notice {
    fn from(pb::Notice { buffer, attachment, cause }: pb::Notice) -> Self {
        Self::AttachmentLost { buffer, attachment, cause: cause.unwrap_or_default().into() }
    }
}

/// The notices that still apply. They are kept so that a late reader misses none.
#[derive(Clone, Default)]
pub(crate) struct Notices(watch::Sender<Log>);

#[derive(Default)]
struct Log {
    posted: u64,
    current: BTreeMap<u64, Notice>,
    /// The attachments whose sets have newer versions. A program may take any `Notice` for a loss.
    superseded: BTreeSet<u64>,
}

impl Log {
    fn loss_of(&self, id: u64) -> Option<&Error> {
        self.current.values().find_map(|notice| match notice {
            Notice::AttachmentLost { attachment, cause, .. } if *attachment == id => Some(cause),
            _ => None,
        })
    }
}

impl Notices {
    pub fn has_loss(&self, attachment: u64) -> bool {
        self.0.borrow().loss_of(attachment).is_some()
    }

    /// Waits for a notice about the attachment, even after the lease has ended.
    pub async fn loss_of(&self, attachment: u64) -> Error {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(cause) = changes.borrow_and_update().loss_of(attachment) {
                return cause.clone();
            }
            // This cannot fail while `self` has the sender.
            let _ = changes.changed().await;
        }
    }

    pub fn post_superseded(&self, attachment: u64) {
        self.0.send_if_modified(|log| log.superseded.insert(attachment));
    }

    pub async fn until_superseded(&self, attachment: u64) {
        let _ = self.0.subscribe().wait_for(|log| log.superseded.contains(&attachment)).await;
    }

    pub fn post(&self, notice: Notice) {
        self.0.send_modify(|log| {
            log.posted += 1;
            log.current.insert(log.posted, notice);
        });
    }

    pub fn forget(&self, detached: u64) {
        self.0.send_if_modified(|log| {
            log.superseded.remove(&detached);
            log.current.retain(|_, notice| match notice {
                Notice::AttachmentLost { attachment, .. } => *attachment != detached,
                Notice::Disconnected { .. } => true,
            });
            false
        });
    }
}

impl Client {
    /// Yields the notices that still apply, and then each new notice. The stream ends after
    /// [`Disconnected`](Notice::Disconnected).
    pub fn notices(&self) -> impl Stream<Item = Notice> + Send + Unpin + use<> {
        let start = Some((self.0.notices.0.subscribe(), 0));
        Box::pin(futures_util::stream::unfold(start, |state| async move {
            let (mut log, seen) = state?;
            let next = |log: &Log| {
                let (serial, notice) = log.current.range(seen + 1..).next()?;
                Some((*serial, notice.clone()))
            };
            let (serial, notice) = next(&*log.wait_for(|log| next(log).is_some()).await.ok()?)?;
            let rest = (!matches!(notice, Notice::Disconnected { .. })).then_some((log, serial));
            Some((notice, rest))
        }))
    }
}
