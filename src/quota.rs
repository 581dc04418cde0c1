//! What a user holds, over all their leases and resident sets. The broker knows the limits.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::error::{Because, Reason, Result};
use crate::limits;

/// A call waits this long for the next of its user's releases to finish.
const RELEASE_TIME: Duration = Duration::from_secs(5);

/// Declares the enum together with the list of its variants, so that the list cannot miss one.
macro_rules! resources {
    ($($name:ident),*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Resource { $($name),* }

        impl Resource {
            pub const ALL: [Self; [$(Resource::$name),*].len()] = [$(Self::$name),*];
        }
    };
}

resources!(
    DeviceMemory,
    PinnedMemory,
    Handles,
    Streams,
    Waits,
    Connections,
    Leases,
    Sets,
    Subscriptions,
    ParkedMemory
);

pub type PerResource<T> = [T; Resource::ALL.len()];

impl Resource {
    /// The name in the configuration and in errors.
    pub fn name(self) -> &'static str {
        match self {
            Self::DeviceMemory => "device-memory",
            Self::PinnedMemory => "pinned-memory",
            Self::Handles => "handles",
            Self::Streams => "streams",
            Self::Waits => "waits",
            Self::Connections => "connections",
            Self::Leases => "leases",
            Self::Sets => "sets",
            Self::Subscriptions => "subscriptions",
            Self::ParkedMemory => "parked-memory",
        }
    }

    /// The limit if no rule states one. An admin must be able to connect even if one user leaks.
    pub fn default_limit(self) -> u64 {
        match self {
            Self::Connections => limits::CONNECTION_SLOTS.div_ceil(2) as u64,
            Self::Leases => limits::LEASES.most as u64 / 2,
            _ => u64::MAX,
        }
    }

    /// Formats an amount of the resource for a person to read.
    pub fn spell(self, amount: u64) -> String {
        if self.is_bytes() { bytesize::ByteSize(amount).to_string() } else { amount.to_string() }
    }

    pub fn is_bytes(self) -> bool {
        matches!(self, Self::DeviceMemory | Self::PinnedMemory | Self::ParkedMemory)
    }
}

/// The user who is charged for what a command needs.
pub trait Payer: Send + Sync {
    fn charge(&self, resource: Resource, amount: u64) -> Result<Charge>;
}

/// Something that delays releases, so that it can reuse what was released.
pub trait Reclaim: Send + Sync {
    /// Lets all those releases proceed.
    fn reclaim(&self);
}

#[derive(Default)]
pub struct Account {
    used: PerResource<AtomicU64>,
    /// What the user has released, and the driver has not freed yet. This does not count as used.
    releasing: PerResource<AtomicU64>,
    released: Notify,
    /// There is at most one for each chip.
    reclaimers: Mutex<Vec<Weak<dyn Reclaim>>>,
}

/// A share of a quota. It is returned when this is dropped.
pub struct Charge {
    account: Arc<Account>,
    resource: Resource,
    amount: u64,
    limit: u64,
    is_releasing: AtomicBool,
}

impl Account {
    pub fn used(&self, resource: Resource) -> u64 {
        self.used[resource as usize].load(Ordering::Relaxed)
    }

    /// Fails with the amount in use, if the charge would pass `limit`.
    pub fn charge(
        self: &Arc<Self>,
        resource: Resource,
        amount: u64,
        limit: u64,
    ) -> std::result::Result<Charge, u64> {
        let add = |used: u64| used.checked_add(amount).filter(|&sum| sum <= limit || amount == 0);
        self.used[resource as usize].fetch_update(Ordering::AcqRel, Ordering::Relaxed, add)?;
        Ok(Charge { account: self.clone(), resource, amount, limit, is_releasing: false.into() })
    }

    /// Charges for something that already exists.
    pub fn force(self: &Arc<Self>, resource: Resource, amount: u64) -> Charge {
        self.used[resource as usize].fetch_add(amount, Ordering::AcqRel);
        Charge {
            account: self.clone(),
            resource,
            amount,
            limit: u64::MAX,
            is_releasing: false.into(),
        }
    }
}

impl Charge {
    /// Moves one unit into a charge of its own.
    pub fn split_one(&mut self) -> Self {
        let amount = self.amount.min(1);
        self.amount -= amount;
        Self { account: self.account.clone(), amount, is_releasing: false.into(), ..*self }
    }

    /// Makes the amount available to the user's next call, although the thing still exists. That
    /// call waits in [`until_covered`](Self::until_covered), so the user never really has too much.
    pub fn begin_release(&self) {
        if !self.is_releasing.swap(true, Ordering::Relaxed) {
            self.account.releasing[self.resource as usize]
                .fetch_add(self.amount, Ordering::Relaxed);
            self.account.used[self.resource as usize].fetch_sub(self.amount, Ordering::Release);
        }
    }

    /// Notes that `holder` delays this release, until a call of the user needs the room.
    pub fn delay_release(&self, holder: &Arc<impl Reclaim + 'static>) {
        let mut reclaimers = self.account.reclaimers.lock();
        if !reclaimers.iter().any(|it| std::ptr::addr_eq(it.as_ptr(), Arc::as_ptr(holder))) {
            reclaimers.push(Arc::downgrade(holder) as _);
        }
    }

    /// Waits until the things that the user has released leave room for this one.
    pub async fn until_covered(self) -> Result<Arc<Self>> {
        let Self { account, resource, limit, .. } = &self;
        loop {
            let released = account.released.notified();
            let releasing = account.releasing[*resource as usize].load(Ordering::Relaxed);
            if releasing == 0 || account.used(*resource).saturating_add(releasing) <= *limit {
                break;
            }
            let reclaimers = account.reclaimers.lock().clone();
            reclaimers.iter().filter_map(Weak::upgrade).for_each(|it| it.reclaim());
            if tokio::time::timeout(RELEASE_TIME, released).await.is_err() {
                let (name, amount) = (resource.name(), resource.spell(releasing));
                let message = format!(
                    "{amount} of the `{name}` quota was released, but the chip still holds it"
                );
                return Err(Reason::OverQuota
                    .because(message)
                    .with("quota", name)
                    .with("limit", limit));
            }
        }
        Ok(Arc::new(self))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if *self.is_releasing.get_mut() {
            self.account.releasing[self.resource as usize]
                .fetch_sub(self.amount, Ordering::Relaxed);
            self.account.released.notify_waiters();
        } else {
            self.account.used[self.resource as usize].fetch_sub(self.amount, Ordering::Relaxed);
        }
    }
}
