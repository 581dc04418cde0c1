//! Tables from opaque handles to objects. A handle is never a pointer and is never reused.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;

use crate::{Failure, Result, failure};

pub type Handle = usize;

/// Handles are aligned, like the pointers that they replace.
const STEP: usize = 16;

pub struct Handles<T> {
    kind: &'static str,
    first: Handle,
    next: AtomicUsize,
    live: RwLock<BTreeMap<Handle, Arc<T>>>,
}

impl<T> Handles<T> {
    /// Each table gets its own range, so a handle of the wrong kind is never found.
    pub fn new(kind: &'static str) -> Self {
        static TABLES: AtomicUsize = AtomicUsize::new(0);
        let first = (0x130 + TABLES.fetch_add(1, Ordering::Relaxed)) << 44;
        Self { kind, first, next: AtomicUsize::new(first), live: RwLock::default() }
    }

    pub fn reserve(&self) -> Handle {
        self.next.fetch_add(STEP, Ordering::Relaxed)
    }

    pub fn insert(&self, handle: Handle, object: Arc<T>) {
        self.live.write().insert(handle, object);
    }

    pub fn add(&self, object: Arc<T>) -> Handle {
        let handle = self.reserve();
        self.insert(handle, object);
        handle
    }

    pub fn find(&self, handle: Handle) -> Option<Arc<T>> {
        self.live.read().get(&handle).cloned()
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        self.find(handle).ok_or_else(|| self.unknown(handle))
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        let removed = self.live.write().remove(&handle);
        removed.ok_or_else(|| self.unknown(handle))
    }

    pub fn remove_where(&self, matches: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        let mut live = self.live.write();
        live.extract_if(.., |_, object| matches(object)).map(|(_, object)| object).collect()
    }

    pub fn all_where(&self, matches: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.live.read().values().filter(|o| matches(o)).cloned().collect()
    }

    pub fn count(&self, matches: impl Fn(&T) -> bool) -> usize {
        self.live.read().values().filter(|o| matches(o)).count()
    }

    pub fn was_issued(&self, handle: Handle) -> bool {
        (self.first..self.next.load(Ordering::Relaxed)).contains(&handle)
    }

    fn unknown(&self, handle: Handle) -> Failure {
        failure!(RT_INVALID_HANDLE, "{handle:#x} is not a live {}", self.kind)
    }
}
