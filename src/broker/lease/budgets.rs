//! Finds the budget of host memory of each user, and of each default lease.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::bounds::Budget;
use crate::broker::access::{Identity, Peer, User};
use crate::limits::{LEASE_MEMORY, USER_MEMORY};

pub struct Budgets {
    pub daemon: Arc<Budget>,
    users: Table<User>,
    defaults: Table<Identity>,
}

/// A budget lasts for as long as anything is charged to it, or could be.
struct Table<Key>(Mutex<HashMap<Key, Weak<Budget>>>);

impl<Key: Hash + Eq> Table<Key> {
    fn find(&self, key: Key, make: impl FnOnce() -> Arc<Budget>) -> Arc<Budget> {
        let mut table = self.0.lock();
        if table.len() == table.capacity() {
            table.retain(|_, budget| budget.strong_count() > 0);
        }
        let entry = table.entry(key).or_default();
        let budget = entry.upgrade().unwrap_or_else(make);
        *entry = Arc::downgrade(&budget);
        budget
    }
}

impl Default for Budgets {
    fn default() -> Self {
        let (users, defaults) = (Table(Mutex::default()), Table(Mutex::default()));
        Self { daemon: Budget::of_daemon(), users, defaults }
    }
}

impl Budgets {
    /// Makes the budget of a new lease or connection.
    pub fn new_for(&self, peer: &Peer) -> Arc<Budget> {
        self.of_user(peer.user()).child(LEASE_MEMORY)
    }

    pub fn of_user(&self, user: User) -> Arc<Budget> {
        self.users.find(user, || self.daemon.child(USER_MEMORY))
    }

    /// A request takes memory before its call begins the default lease, so this budget exists first.
    pub fn default_of(&self, peer: &Peer) -> Arc<Budget> {
        self.defaults.find(peer.identity.clone(), || self.new_for(peer))
    }
}
