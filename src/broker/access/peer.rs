//! Gives each new connection its rights and quotas, and updates them when the policy changes.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use npud_proto::v1::Quota;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::identity::{Credentials, Identity, Subject, User};
use super::policy::{Chips, Policy, Right};
use super::process::Process;
use crate::error::{Because, Error, Reason, Result};
use crate::expiry::Validity;
use crate::names::Id;
use crate::quota::{Account, Charge, Payer, PerResource, Resource};
use crate::trace::{self, Origin};

/// The other end of a connection.
pub struct Peer {
    pub identity: Identity,
    pub subject: Subject,
    /// This is `None` over TCP, and for a process outside the daemon's pid namespace.
    pub process: Option<Arc<Process>>,
    pub address: Option<SocketAddr>,
    /// This is present over TLS.
    pub certificate: Option<Validity>,
    audience: u64,
    /// A reload of the policy overwrites the rights and the limits.
    pub(super) rights: [AtomicU64; 3],
    limits: PerResource<AtomicU64>,
    account: Arc<Account>,
    /// The error for each call, if this connection is over its user's quota.
    pub(super) refusal: Option<Error>,
    /// Cancelling this closes a TCP connection.
    pub disconnect: CancellationToken,
    pub accepted: std::time::Instant,
}

/// The policy, the open connections that it applies to, and what each user holds.
pub struct Accounts(Mutex<State>);

#[derive(Default)]
struct State {
    policy: Policy,
    peers: Vec<Weak<Peer>>,
    accounts: HashMap<User, Weak<Account>>,
    /// Dead entries are removed from both lists when `peers` has grown to this length.
    prune_at: usize,
}

impl State {
    fn account_of(&mut self, user: User) -> Arc<Account> {
        let entry = self.accounts.entry(user).or_default();
        let account = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&account);
        account
    }
}

impl Accounts {
    pub fn new(policy: Policy) -> Self {
        Self(Mutex::new(State { policy, ..State::default() }))
    }

    /// The ids whose names the rules need before this caller is accepted. Usually there are none.
    pub fn ids_to_look_up(&self, credentials: &Credentials) -> Vec<Id> {
        self.0.lock().policy.ids_to_look_up(&credentials.subject)
    }

    /// The oldest connection is first.
    pub fn connected(&self) -> Vec<Arc<Peer>> {
        self.0.lock().peers.iter().filter_map(Weak::upgrade).collect()
    }

    /// The quotas that `subject` would have on a connection now, and their use.
    pub fn quotas_of(&self, subject: &Subject) -> Vec<Quota> {
        let mut state = self.0.lock();
        let account = state.account_of(subject.user);
        let limits = Resource::ALL.into_iter().zip(limits_of(&state.policy, subject));
        limits.map(|(resource, limit)| describe_quota(&account, resource, limit)).collect()
    }

    /// The connection keeps the charge. If there is no charge, all the peer's calls are refused.
    pub fn accept(&self, credentials: Credentials) -> (Arc<Peer>, Option<Charge>) {
        let Credentials { identity, subject, process, address, certificate } = credentials;
        let mut state = self.0.lock();
        if state.peers.len() >= state.prune_at {
            state.peers.retain(|peer| peer.upgrade().is_some());
            state.accounts.retain(|_, account| account.upgrade().is_some());
            state.prune_at = 2 * state.peers.len() + 64;
        }
        let account = state.account_of(subject.user);
        let (audience, (rights, limits, refusal, disconnect)) =
            (identity.audience(), Default::default());
        let mut peer = Peer {
            identity,
            subject,
            process,
            address,
            certificate,
            audience,
            rights,
            limits,
            account,
            refusal,
            disconnect,
            accepted: std::time::Instant::now(),
        };
        peer.apply(&state.policy);
        let charge = peer.charge_quietly(Resource::Connections, 1);
        peer.refusal = charge.as_ref().err().cloned();
        let peer = Arc::new(peer);
        state.peers.push(Arc::downgrade(&peer));
        (peer, charge.ok())
    }

    /// Charges a user for what an earlier daemon has given them, even if that passes their quota now.
    pub fn restore(&self, user: User, resource: Resource, amount: u64) -> Charge {
        self.0.lock().account_of(user).force(resource, amount)
    }

    /// Returns a payer with the quotas that `subject` would have on a connection now.
    pub fn payer_for(&self, subject: &Subject) -> Arc<dyn Payer> {
        let mut state = self.0.lock();
        let limits = Resource::ALL.map(|resource| state.policy.limit_of(subject, resource));
        Arc::new(AbsentUser { user: subject.user, account: state.account_of(subject.user), limits })
    }

    /// `then` gets a function that says whether a subject now has no rights at all.
    pub fn set_policy(&self, policy: Policy, then: impl FnOnce(&dyn Fn(&Subject) -> bool)) {
        let mut state = self.0.lock();
        state.peers.iter().filter_map(Weak::upgrade).for_each(|peer| peer.apply(&policy));
        then(&|subject| policy.rights_of(subject)[Right::Use as usize] == Chips::NONE);
        state.policy = policy;
    }
}

impl Peer {
    fn apply(&self, policy: &Policy) {
        for (slot, chips) in self.rights.iter().zip(policy.rights_of(&self.subject)) {
            slot.store(chips.0, Ordering::Relaxed);
        }
        for (slot, limit) in self.limits.iter().zip(limits_of(policy, &self.subject)) {
            slot.store(limit, Ordering::Relaxed);
        }
    }

    pub fn user(&self) -> User {
        self.identity.user
    }

    pub fn is_over_quota(&self) -> bool {
        self.refusal.is_some()
    }

    pub fn is_remote(&self) -> bool {
        self.address.is_some()
    }

    /// Returns the trace origin of a new call, which may name a lease.
    pub fn origin(&self, lease: Option<u64>, external_id: u64) -> Origin {
        let (lease, correlation_id) = (lease.unwrap_or(0), trace::next_correlation_id());
        // All callers over plain TCP are one user, so each sees only the work of its own lease.
        let audience = self.audience ^ if self.user() == User::PlainTcp { lease } else { 0 };
        Origin { correlation_id, external_id, lease, uid: self.user().uid(), audience }
    }

    /// Checks that the caller's process is still alive: a forked child's socket names its parent.
    pub fn live_process(&self) -> Result<&Arc<Process>> {
        Err(Reason::NoTgid.because(match (&self.process, self.is_remote()) {
            (Some(process), _) if process.is_alive() => return Ok(process),
            (Some(_), _) => "the process that opened this connection has ended",
            (None, true) => "a caller over TCP has no TGID on this host; use the Unix socket",
            (None, _) => "the daemon cannot see the caller's process in /proc",
        }))
    }

    pub fn quota(&self, resource: Resource) -> Quota {
        let limit = self.limits[resource as usize].load(Ordering::Relaxed);
        describe_quota(&self.account, resource, limit)
    }

    /// A wait that cannot block is not charged.
    pub fn charge_wait(&self, timeout: Option<Duration>) -> Result<Option<Charge>> {
        (timeout != Some(Duration::ZERO)).then(|| self.charge(Resource::Waits, 1)).transpose()
    }

    /// This writes no audit line for a refusal.
    fn charge_quietly(&self, resource: Resource, amount: u64) -> Result<Charge> {
        let limit = self.limits[resource as usize].load(Ordering::Relaxed);
        charge_within(&self.account, self.user(), resource, amount, limit)
    }
}

fn limits_of(policy: &Policy, subject: &Subject) -> PerResource<u64> {
    let is_admin = policy.rights_of(subject)[Right::Admin as usize] == Chips::ALL;
    Resource::ALL.map(|resource| match resource {
        // An admin must be able to connect, to see what has filled the quota.
        Resource::Connections | Resource::Leases if is_admin => u64::MAX,
        _ => policy.limit_of(subject, resource),
    })
}

fn describe_quota(account: &Account, resource: Resource, limit: u64) -> Quota {
    let (used, limit) = (account.used(resource), (limit != u64::MAX).then_some(limit));
    Quota { resource: resource.name().to_owned(), used, limit }
}

fn charge_within(
    account: &Arc<Account>,
    user: User,
    resource: Resource,
    amount: u64,
    limit: u64,
) -> Result<Charge> {
    // If there is no quota, the driver refuses an absurd size, with a better message.
    let amount = if limit == u64::MAX { amount.min(1 << 48) } else { amount };
    account.charge(resource, amount, limit).map_err(|used| {
        let ([most, held, more], name) =
            ([limit, used, amount].map(|it| resource.spell(it)), resource.name());
        let user = user.label();
        let error = Reason::OverQuota.because(format!(
            "user {user} has a `{name}` quota of {most} and holds {held}, so {more} more would pass it"
        ));
        error.with("quota", name).with("value", amount).with("used", used).with("limit", limit)
    })
}

/// A user who pays for what another caller does, such as restoring that user's set.
struct AbsentUser {
    user: User,
    account: Arc<Account>,
    limits: PerResource<u64>,
}

impl Payer for AbsentUser {
    fn charge(&self, resource: Resource, amount: u64) -> Result<Charge> {
        charge_within(&self.account, self.user, resource, amount, self.limits[resource as usize])
    }
}

impl Payer for Peer {
    fn charge(&self, resource: Resource, amount: u64) -> Result<Charge> {
        self.charge_quietly(resource, amount).map_err(|error| self.refused("pass a quota", error))
    }
}
