//! The host memory that requests make the daemon hold. Each charge counts against a lease, against
//! the lease's user, and against the daemon.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;

use crate::error::Result;
use crate::limits::{self, Limit};

/// Each budget has a reserve above its limit. It is one part in this many of the limit.
const RESERVE_DIVISOR: usize = 8;
/// A lease that holds no more than these bytes may use this many eighths of its user's reserve and
/// of the daemon's. The second size has room for the largest request.
const LIGHT_LEASES: [(usize, usize); 2] = [(256 << 10, 7), (6 << 20, 5)];
const SMALL_BYTES: usize = 4 << 10;

/// How much of the reserve a charge may use. The value is a number of eighths.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Ordinary = 0,
    /// A small call, which may be the signal that other calls wait for.
    Small = 1,
    /// A call that releases something, or that an admin needs to find what must be released.
    Urgent = 2,
    /// An admin's urgent call.
    Admin = 8,
}

impl Priority {
    /// Returns the priority of `bytes` for a call of this priority.
    pub fn for_size(self, bytes: usize) -> Self {
        if bytes <= SMALL_BYTES { self } else { Self::Ordinary }
    }
}

pub struct Budget {
    used: AtomicUsize,
    limit: Limit,
    parent: Option<Arc<Self>>,
}

impl Budget {
    pub fn of_daemon() -> Arc<Self> {
        Arc::new(Self { used: 0.into(), limit: limits::DAEMON_MEMORY, parent: None })
    }

    pub fn child(self: &Arc<Self>, limit: Limit) -> Arc<Self> {
        Arc::new(Self { used: 0.into(), limit, parent: Some(self.clone()) })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn nothing(self: &Arc<Self>) -> Held {
        Held { budget: self.clone(), bytes: 0 }
    }

    pub fn charge(self: &Arc<Self>, bytes: usize, priority: Priority) -> Result<Held> {
        let mut held = self.nothing();
        held.grow(bytes, priority).map(|()| held)
    }

    /// This ignores the limits. Use it only for memory that has another bound.
    pub fn force(self: &Arc<Self>, bytes: usize) -> Held {
        for level in self.levels() {
            level.used.fetch_add(bytes, Relaxed);
        }
        Held { budget: self.clone(), bytes }
    }

    fn levels(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |level| level.parent.as_deref())
    }

    fn refund(&self, bytes: usize, levels: usize) {
        for level in self.levels().take(levels) {
            level.used.fetch_sub(bytes, Relaxed);
        }
    }
}

/// A share of a budget. It is returned when this is dropped.
pub struct Held {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Held {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn grow(&mut self, bytes: usize, priority: Priority) -> Result<()> {
        let held = self.budget.used().saturating_add(bytes);
        let light = LIGHT_LEASES.iter().find(|(most, _)| held <= *most).map_or(0, |it| it.1);
        let eighths = light.max(priority as usize);
        for (index, Budget { used, limit, .. }) in self.budget.levels().enumerate() {
            let most = limit.most + limit.most / RESERVE_DIVISOR / 8 * eighths;
            let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= most);
            if let Err(used) = used.fetch_update(Relaxed, Relaxed, add) {
                self.budget.refund(bytes, index);
                return Err(limit.passed_by(used.saturating_add(bytes)));
            }
        }
        self.bytes += bytes;
        Ok(())
    }

    pub fn resize(&mut self, bytes: usize, priority: Priority) -> Result<()> {
        if bytes > self.bytes {
            return self.grow(bytes - self.bytes, priority);
        }
        self.shrink_to(bytes);
        Ok(())
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        if bytes < self.bytes {
            self.budget.refund(self.bytes - bytes, usize::MAX);
            self.bytes = bytes;
        }
    }

    /// Moves up to `bytes` into a charge of their own.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), bytes }
    }

    /// Both charges must be of the same budget.
    pub fn merge(&mut self, mut other: Self) {
        debug_assert!(Arc::ptr_eq(&self.budget, &other.budget));
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// Moves a lease's charge to its user, for something that outlives the lease.
    pub fn give_to_user(&mut self) {
        if let Some(user) = self.budget.parent.clone() {
            self.budget.refund(self.bytes, 1);
            self.budget = user;
        }
    }

    /// Makes `charge` last until the last slice of the returned bytes is dropped.
    pub fn attach(charge: impl Send + 'static, data: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Charged<Data, Charge>(Data, Charge);
        impl<Data: AsRef<[u8]>, Charge> AsRef<[u8]> for Charged<Data, Charge> {
            fn as_ref(&self) -> &[u8] {
                self.0.as_ref()
            }
        }
        Bytes::from_owner(Charged(data, charge))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// What a unary command holds of its lease until its job has ended.
pub struct Permit {
    pub _calls: OwnedSemaphorePermit,
    pub _memory: Arc<Held>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::{LEASE_MEMORY, MESSAGE_BYTES, USER_MEMORY};

    fn fill(lease: &Arc<Budget>, priority: Priority) -> Held {
        let mut held = lease.nothing();
        for step in [1 << 20, 1 << 10, 1] {
            while held.grow(step, priority).is_ok() {}
        }
        held
    }

    #[test]
    fn each_priority_has_room_after_the_lower_ones_are_full() {
        let daemon = Budget::of_daemon();
        let lease = daemon.child(USER_MEMORY).child(LEASE_MEMORY);
        let held =
            [Priority::Ordinary, Priority::Small, Priority::Urgent].map(|it| fill(&lease, it));
        let eighth = LEASE_MEMORY.most / RESERVE_DIVISOR / 8;
        assert_eq!(held.each_ref().map(Held::bytes), [LEASE_MEMORY.most, eighth, eighth]);
        drop(held);
        assert_eq!((lease.used(), daemon.used()), (0, 0));
    }

    #[test]
    fn a_light_lease_has_room_when_every_heavy_lease_is_refused() {
        let daemon = Budget::of_daemon();
        let users = [(); 4].map(|()| daemon.child(USER_MEMORY));
        let leases = users.iter().flat_map(|user| [(); 8].map(|()| user.child(LEASE_MEMORY)));
        let held: Vec<_> = leases.map(|lease| fill(&lease, Priority::Urgent)).collect();
        assert_eq!(held.iter().map(Held::bytes).sum::<usize>(), daemon.used());
        let filled = |user: &Arc<Budget>, priority| fill(&user.child(LEASE_MEMORY), priority);
        assert!(users.iter().all(|user| filled(user, Priority::Ordinary).bytes == 6 << 20));
    }

    #[test]
    fn an_admin_has_room_when_all_others_are_refused() {
        let daemon = Budget::of_daemon();
        let users = [(); 3].map(|()| daemon.child(USER_MEMORY));
        let leases = users.iter().flat_map(|user| [(); 600].map(|()| user.child(LEASE_MEMORY)));
        let _held: Vec<_> = leases.map(|lease| fill(&lease, Priority::Urgent)).collect();
        let lease = daemon.child(USER_MEMORY).child(LEASE_MEMORY);
        assert!(lease.charge(1, Priority::Urgent).is_err());
        assert!(lease.charge(MESSAGE_BYTES.most, Priority::Admin).is_ok());
    }

    #[test]
    fn a_charge_follows_its_bytes_and_can_outlive_its_lease() {
        let user = Budget::of_daemon().child(USER_MEMORY);
        let lease = user.child(LEASE_MEMORY);
        let mut held = lease.charge(30, Priority::Ordinary).unwrap();
        let slice = Held::attach(held.split(10), [1, 2, 3]).slice(2..);
        held.give_to_user();
        assert_eq!((lease.used(), user.used()), (10, 30));
        drop((slice, held));
        assert_eq!((lease.used(), user.used()), (0, 0));
    }
}
