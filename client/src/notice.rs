//! What the daemon tells a client unasked.

use std::collections::BTreeMap;

use futures_util::Stream;
use npud_proto::v1 as pb;
use tokio::sync::watch;

use crate::{Client, Error};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A mapping of this process can no longer be relied on: stop using it, and drop it. The
    /// cause's reason is `OWNER_GONE`, `REVOKED`, `EVICTED`, `DEVICE_UNAVAILABLE`, `DEVICE_RESET`
    /// or `STOPPING`.
    AttachmentLost { buffer: u64, attachment: u64, cause: Error },
    /// The lease has ended, and no notice follows. If the daemon has gone, so have its buffers and
    /// resident sets.
    Disconnected { cause: Error },
}

impl From<pb::Notice> for Notice {
    fn from(pb::Notice { buffer, attachment, cause }: pb::Notice) -> Self {
        Self::AttachmentLost { buffer, attachment, cause: cause.unwrap_or_default().into() }
    }
}

/// Those that still apply, so that a late reader misses none.
#[derive(Default)]
pub(crate) struct Notices(watch::Sender<Log>);

#[derive(Default)]
struct Log {
    posted: u64,
    current: BTreeMap<u64, Notice>,
}

impl Notices {
    pub fn post(&self, notice: Notice) {
        self.0.send_modify(|log| {
            log.posted += 1;
            log.current.insert(log.posted, notice);
        });
    }

    pub fn forget(&self, detached: u64) {
        self.0.send_if_modified(|log| {
            log.current.retain(|_, notice| !matches!(notice, Notice::AttachmentLost { attachment, .. } if *attachment == detached));
            false
        });
    }
}

impl Client {
    /// The notices that still apply, and then each new one. It ends after
    /// [`Disconnected`](Notice::Disconnected).
    pub fn notices(&self) -> impl Stream<Item = Notice> + Send + Unpin + use<> {
        Box::pin(futures_util::stream::unfold(
            Some((self.0.notices.0.subscribe(), 0)),
            |state| async move {
                let (mut log, seen) = state?;
                let next = |log: &Log| {
                    log.current
                        .range(seen + 1..)
                        .next()
                        .map(|(serial, notice)| (*serial, notice.clone()))
                };
                let (serial, notice) = next(&*log.wait_for(|log| next(log).is_some()).await.ok()?)?;
                let rest =
                    (!matches!(notice, Notice::Disconnected { .. })).then_some((log, serial));
                Some((notice, rest))
            },
        ))
    }
}
