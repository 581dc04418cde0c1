//! Sources of commands, such as clients' rings, that a worker polls while they are busy.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

/// A worker stops polling a feed that has been quiet for this long, even if the worker is busy.
const QUIET: Duration = Duration::from_millis(10);

/// These methods run on the worker, so they must not block.
pub trait Feed: Send + Sync {
    /// Does a little work, and returns whether there was any. `is_busy` means that the worker has other work.
    fn pump(&self, is_busy: bool) -> bool;
    /// Tells the feed that the worker wants to stop polling it. The feed must ask to be watched
    /// again when it has work. If it returns false, the worker continues to poll it.
    fn release(&self) -> bool;
    /// The core on which the feed's client says that it polls for a reply.
    fn client_core(&self) -> Option<usize>;
}

#[derive(Default)]
pub struct Feeds(Vec<(Arc<dyn Feed>, Instant)>);

impl Feeds {
    pub fn add(&mut self, feed: Arc<dyn Feed>) {
        self.0.push((feed, Instant::now()));
    }

    /// Returns whether any feed made progress.
    pub fn pump(&mut self, now: Instant, is_busy: bool) -> bool {
        let mut moved = false;
        self.0.retain_mut(|(feed, last_moved)| {
            if feed.pump(is_busy) {
                (moved, *last_moved) = (true, now);
            }
            now < *last_moved + QUIET || !feed.release()
        });
        moved
    }

    pub fn has_client_on(&self, core: usize) -> bool {
        self.0.iter().any(|(feed, _)| feed.client_core() == Some(core))
    }

    /// Returns whether the worker may sleep. Call it directly after a pump that made no progress.
    pub fn release_all(&mut self) -> bool {
        self.0.retain(|(feed, _)| !feed.release());
        self.0.is_empty()
    }
}
