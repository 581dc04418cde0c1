//! Who can still write a buffer. When nobody can, the waits on the buffer end.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::buffer::Buffer;
use crate::error::{Because, Error, Reason};

#[derive(Default)]
pub struct Writers {
    /// The number of [`Writer`]s, plus the number of queued writes.
    all: AtomicUsize,
    /// The number of [`Writer`]s.
    holders: AtomicUsize,
    /// The number of queued writes that are behind a wait on this buffer.
    blocked: AtomicUsize,
    /// All the remaining writes were found behind such waits, so none of them can ever run.
    is_deadlocked: AtomicBool,
    /// Some command that can write the buffer has been queued.
    is_written: AtomicBool,
}

/// A holder through which the buffer can still be written: a handle, an attachment or a transfer.
pub struct Writer {
    buffer: Arc<Buffer>,
    has_ended: AtomicBool,
}

impl Writer {
    pub fn new(buffer: Arc<Buffer>) -> Self {
        buffer.writers.holders.fetch_add(1, Ordering::Relaxed);
        buffer.writers.all.fetch_add(1, Ordering::Relaxed);
        Self { buffer, has_ended: false.into() }
    }

    /// Stops counting as a writer. Dropping the value does this too.
    pub fn end(&self) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.buffer.writers.holders.fetch_sub(1, Ordering::Relaxed);
            self.buffer.remove_writer();
        }
    }
}

impl Deref for Writer {
    type Target = Arc<Buffer>;

    fn deref(&self) -> &Arc<Buffer> {
        &self.buffer
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.end();
    }
}

/// The writes of a buffer that one lane has queued behind a wait on that same buffer.
pub struct BlockedWriters(Arc<Buffer>, usize);

impl BlockedWriters {
    pub fn new(buffer: Arc<Buffer>, count: usize) -> Self {
        buffer.writers.blocked.fetch_add(count, Ordering::Relaxed);
        Self(buffer, count)
    }

    /// Returns the number of the buffer's writers, if all of them are blocked, in any lane.
    pub fn all_writers(&self) -> Option<usize> {
        let Writers { all, blocked, .. } = &self.0.writers;
        Some(all.load(Ordering::Acquire)).filter(|&all| all == blocked.load(Ordering::Relaxed))
    }
}

impl Drop for BlockedWriters {
    fn drop(&mut self) {
        self.0.writers.blocked.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Buffer {
    /// Counts a command that can write the buffer.
    pub(in crate::device) fn add_writer(&self) {
        self.writers.all.fetch_add(1, Ordering::Relaxed);
        self.note_written();
    }

    pub fn note_written(&self) {
        self.writers.is_written.store(true, Ordering::Relaxed);
    }

    /// Whether the buffer may hold anything but the zeros that it began with.
    pub(super) fn is_written(&self) -> bool {
        self.writers.is_written.load(Ordering::Relaxed)
    }

    /// Call this when the buffer has been zeroed, and before anyone else can use it.
    pub fn note_zeroed(&self) {
        self.writers.is_written.store(false, Ordering::Relaxed);
    }

    pub(in crate::device) fn remove_writer(&self) {
        self.writers.all.fetch_sub(1, Ordering::Release);
    }

    /// Whether a handle, an attachment or an unfinished command can still write the buffer.
    pub fn has_writers(&self) -> bool {
        self.writers.all.load(Ordering::Acquire) > 0
    }

    /// Whether no new command can write the buffer.
    pub(in crate::device) fn is_freed(&self) -> bool {
        self.writers.holders.load(Ordering::Relaxed) == 0
    }

    pub(in crate::device) fn mark_deadlocked(&self) {
        self.writers.is_deadlocked.store(true, Ordering::Release);
    }

    /// Returns why a pending wait on the buffer can never be satisfied. Call this before reading
    /// the word, so that the last write is seen.
    pub fn end_of_waits(&self) -> Option<Error> {
        let Writers { all, is_deadlocked, .. } = &self.writers;
        let is_final = all.load(Ordering::Acquire) == 0 || is_deadlocked.load(Ordering::Acquire);
        let freed = || {
            Reason::BufferFreed
                .because("the word's buffer was freed or parked, so nothing can signal it")
        };
        self.waits_ended.get().cloned().or_else(|| is_final.then(freed))
    }
}
