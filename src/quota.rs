//! What a user holds, over all their leases and resident sets. The broker knows the limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Result;
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    DeviceMemory,
    PinnedMemory,
    Handles,
    Streams,
    Waits,
    Connections,
    Leases,
    Sets,
    Subscriptions,
}

pub type PerResource<T> = [T; Resource::ALL.len()];

impl Resource {
    pub const ALL: [Self; 9] = [
        Self::DeviceMemory,
        Self::PinnedMemory,
        Self::Handles,
        Self::Streams,
        Self::Waits,
        Self::Connections,
        Self::Leases,
        Self::Sets,
        Self::Subscriptions,
    ];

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
        matches!(self, Self::DeviceMemory | Self::PinnedMemory)
    }
}

/// The user who is charged for what a command needs.
pub trait Payer: Send + Sync {
    fn charge(&self, resource: Resource, amount: u64) -> Result<Charge>;
}

#[derive(Default)]
pub struct Account(PerResource<AtomicU64>);

/// A share of a quota. It is returned when this is dropped.
pub struct Charge {
    account: Arc<Account>,
    resource: Resource,
    amount: u64,
}

impl Account {
    pub fn used(&self, resource: Resource) -> u64 {
        self.0[resource as usize].load(Ordering::Relaxed)
    }

    /// Fails with the amount in use, if the charge would pass `limit`.
    pub fn charge(
        self: &Arc<Self>,
        resource: Resource,
        amount: u64,
        limit: u64,
    ) -> std::result::Result<Charge, u64> {
        let add = |used: u64| used.checked_add(amount).filter(|&sum| sum <= limit || amount == 0);
        self.0[resource as usize].fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)?;
        Ok(Charge { account: self.clone(), resource, amount })
    }
}

impl Charge {
    /// Moves one unit into a charge of its own.
    pub fn split_one(&mut self) -> Self {
        let amount = self.amount.min(1);
        self.amount -= amount;
        Self { account: self.account.clone(), resource: self.resource, amount }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.0[self.resource as usize].fetch_sub(self.amount, Ordering::Relaxed);
    }
}
