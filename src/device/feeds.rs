//! Sources of commands that a worker polls while they are busy, such as clients' rings.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::worker::{Inbox, Message};

/// A feed that is quiet for this long is let go, even by a busy worker.
const QUIET: Duration = Duration::from_millis(10);

/// Its methods run on the worker, so they must not block.
pub trait Feed: Send + Sync {
    /// Does a little work. Returns whether there was any. `is_busy` tells that the worker has other work.
    fn pump(&self, is_busy: bool) -> bool;
    /// Arranges to be [watched](Watcher::watch) again when it has work. Returns false if it must
    /// be kept instead.
    fn release(&self) -> bool;
}

pub struct Watcher(pub(super) Inbox);

impl Watcher {
    pub fn watch(&self, feed: Arc<dyn Feed>) {
        self.0.send(Message::Watch(feed));
    }
}

#[derive(Default)]
pub struct Feeds(Vec<(Arc<dyn Feed>, Instant)>);

impl Feeds {
    pub fn add(&mut self, feed: Arc<dyn Feed>) {
        self.0.push((feed, Instant::now()));
    }

    /// Returns whether anything moved.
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

    /// Call it straight after a [`pump`](Self::pump) that moved nothing. Returns whether the
    /// worker may sleep.
    pub fn release_all(&mut self) -> bool {
        self.0.retain(|(feed, _)| !feed.release());
        self.0.is_empty()
    }
}
