//! Whose work something is, and a queue that serves those owners in turns.

use std::any::Any;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use tokio::sync::Semaphore;

use crate::error::{Error, Result};

/// A lease, a team or the daemon itself. Each queue that they share gives each of them a turn.
pub struct WorkOwner {
    pub id: u64,
    /// Once this is set, none of the owner's queued work starts.
    pub(super) ended: OnceLock<Error>,
    /// The broker's description of the owner, for listings. It outlives a lease that has ended.
    pub description: OnceLock<Box<dyn Any + Send + Sync>>,
    blocking: Arc<Semaphore>,
}

impl WorkOwner {
    pub fn new() -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let (id, (ended, description)) = (NEXT.fetch_add(1, Ordering::Relaxed), Default::default());
        Arc::new(Self { id, ended, description, blocking: Arc::new(Semaphore::new(1)) })
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    /// An owner has one piece of slow host work at a time, so its backlog delays no other owner.
    pub async fn take_turn(&self) -> impl Send + use<> {
        self.blocking.clone().acquire_owned().await
    }

    /// Runs slow host work outside the runtime's threads.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let turn = self.take_turn().await;
        self.check_alive()?;
        Ok(tokio::task::spawn_blocking(move || (work(), turn).0).await?)
    }
}

/// Each owner's items keep their order, and the owners take turns.
pub struct FairQueue<T> {
    by_owner: HashMap<u64, VecDeque<T>>,
    rotation: VecDeque<u64>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { by_owner: HashMap::default(), rotation: VecDeque::new() }
    }
}

impl<T> FairQueue<T> {
    /// Returns the owner's queue, which the caller may shorten but must not empty.
    pub fn push(&mut self, owner: u64, item: T) -> &mut VecDeque<T> {
        let items = self.by_owner.entry(owner).or_insert_with(|| {
            self.rotation.push_back(owner);
            VecDeque::new()
        });
        items.push_back(item);
        items
    }

    pub fn pop(&mut self) -> Option<T> {
        let owner = self.rotation.pop_front()?;
        let Entry::Occupied(mut items) = self.by_owner.entry(owner) else { return None };
        let item = items.get_mut().pop_front();
        if items.get().is_empty() {
            items.remove();
        } else {
            self.rotation.push_back(owner);
        }
        item
    }

    /// Puts an owner first in the rotation, or last. This does nothing if it has no items.
    pub fn move_owner(&mut self, owner: u64, to_front: bool) {
        if let Some(index) = self.rotation.iter().rposition(|&other| other == owner) {
            self.rotation.remove(index);
            self.rotation.insert(if to_front { 0 } else { self.rotation.len() }, owner);
        }
    }

    pub fn next_owner(&self) -> Option<u64> {
        self.rotation.front().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.rotation.is_empty()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.by_owner.values_mut().flatten()
    }
}

#[test]
fn an_item_waits_for_one_item_of_each_other_owner() {
    let mut queue = FairQueue::default();
    for (owner, item) in [(1, "a1"), (1, "a2"), (1, "a3"), (2, "b1"), (3, "c1"), (2, "b2")] {
        queue.push(owner, item);
    }
    let order: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
    assert_eq!(order, ["a1", "b1", "c1", "a2", "b2", "a3"]);
    assert!(queue.is_empty() && queue.by_owner.is_empty());
}

#[test]
fn an_owner_can_continue_its_turn_or_yield_to_later_arrivals() {
    let mut queue = FairQueue::default();
    for item in ["a1", "a2", "a3"] {
        queue.push(1, item);
    }
    assert_eq!(queue.pop(), Some("a1"));
    for item in ["b1", "b2"] {
        queue.push(2, item);
    }
    queue.move_owner(1, false);
    assert_eq!((queue.next_owner(), queue.pop()), (Some(2), Some("b1")));
    queue.move_owner(2, true);
    assert_eq!([queue.pop(), queue.pop()], [Some("b2"), Some("a2")]);
}
