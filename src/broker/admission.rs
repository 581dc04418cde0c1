//! Gives each new connection its rights and quotas, and keeps them up to date.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Broker;
use super::identity::{Credentials, Identity, Subject, User};
use super::policy::{Chips, Policy, Right};
use super::process::Process;
use crate::error::{Code, Error, Result};
use crate::quota::{Account, Charge, Payer, PerResource, Resource};

/// The other end of a connection.
pub struct Peer {
    pub(super) identity: Identity,
    pub(super) subject: Subject,
    /// Absent over TCP, and for a process that the daemon's pid namespace does not show.
    pub(super) process: Option<Arc<Process>>,
    pub(super) address: Option<std::net::SocketAddr>,
    pub(super) audience: u64,
    /// The policy's verdicts, which a reload overwrites.
    pub(super) rights: [AtomicU64; 3],
    limits: PerResource<AtomicU64>,
    account: Arc<Account>,
    /// What each call gets, if the connection is one too many.
    pub(super) refusal: Option<Error>,
    /// Closes a TCP connection.
    pub cut: CancellationToken,
}

pub struct Admissions(Mutex<State>);

#[derive(Default)]
struct State {
    policy: Policy,
    peers: Vec<Weak<Peer>>,
    accounts: HashMap<User, Weak<Account>>,
    /// Both are cleared of the dead when `peers` has grown to this.
    prune_at: usize,
}

impl Admissions {
    pub fn new(policy: Policy) -> Self {
        Self(Mutex::new(State { policy, ..State::default() }))
    }
}

impl State {
    fn account(&mut self, user: User) -> Arc<Account> {
        let entry = self.accounts.entry(user).or_default();
        let account = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&account);
        account
    }

    fn remember(&mut self, peer: &Arc<Peer>) {
        if self.peers.len() >= self.prune_at {
            self.peers.retain(|peer| peer.strong_count() > 0);
            self.accounts.retain(|_, account| account.strong_count() > 0);
            self.prune_at = 2 * self.peers.len() + 64;
        }
        self.peers.push(Arc::downgrade(peer));
    }
}

impl Broker {
    /// The charge is for the connection to keep. With none, the peer's calls are all refused.
    pub fn admit(&self, credentials: Credentials) -> (Arc<Peer>, Option<Charge>) {
        let Credentials { identity, subject, process, address } = credentials;
        let mut state = self.admissions.0.lock();
        let mut peer = Peer {
            audience: identity.audience(),
            account: state.account(subject.user),
            identity,
            subject,
            process,
            address,
            rights: Default::default(),
            limits: Default::default(),
            refusal: None,
            cut: CancellationToken::new(),
        };
        peer.submit_to(&state.policy);
        let charge = peer.charge_quietly(Resource::Connections, 1);
        peer.refusal = charge.as_ref().err().cloned();
        let peer = Arc::new(peer);
        state.remember(&peer);
        (peer, charge.ok())
    }

    /// It holds for open connections too, from their next command on.
    pub fn set_policy(&self, policy: Policy) {
        let mut state = self.admissions.0.lock();
        state.peers.iter().filter_map(Weak::upgrade).for_each(|peer| peer.submit_to(&policy));
        self.end_leases_of(
            |subject| policy.rights_of(subject)[Right::Use as usize] == Chips::NONE,
            "its user has no rights any more",
        );
        state.policy = policy;
    }
}

impl Peer {
    fn submit_to(&self, policy: &Policy) {
        let rights = policy.rights_of(&self.subject);
        for (slot, chips) in self.rights.iter().zip(rights) {
            slot.store(chips.0, Ordering::Relaxed);
        }
        for resource in Resource::ALL {
            // An admin must be able to get in, to see what has filled the quota.
            let is_exempt =
                self.is_admin() && matches!(resource, Resource::Connections | Resource::Leases);
            let limit = if is_exempt { u64::MAX } else { policy.limit_of(&self.subject, resource) };
            self.limits[resource as usize].store(limit, Ordering::Relaxed);
        }
    }

    pub(super) fn quota(&self, resource: Resource) -> npud_proto::v1::Quota {
        let limit = self.limits[resource as usize].load(Ordering::Relaxed);
        npud_proto::v1::Quota {
            resource: resource.name().to_owned(),
            used: self.account.used(resource),
            limit: (limit != u64::MAX).then_some(limit),
        }
    }

    #[cold]
    fn over_quota(&self, resource: Resource, amount: u64, used: u64, limit: u64) -> Error {
        let (user, name) = (self.user(), resource.name());
        let [most, held, more] = [limit, used, amount].map(|it| resource.spell(it));
        let message = format!(
            "user {user} has a `{name}` quota of {most} and holds {held}, so {more} more would pass it"
        );
        let error = Code::ResourceExhausted.because("OVER_QUOTA", message).with("quota", name);
        error.with("value", amount).with("used", used).with("limit", limit)
    }

    /// A refusal gets no audit line yet.
    fn charge_quietly(&self, resource: Resource, amount: u64) -> Result<Charge> {
        let limit = self.limits[resource as usize].load(Ordering::Relaxed);
        // With no quota, an absurd size is left for the driver to refuse.
        let amount = if limit == u64::MAX { amount.min(1 << 48) } else { amount };
        self.account
            .charge(resource, amount, limit)
            .map_err(|used| self.over_quota(resource, amount, used, limit))
    }
}

impl Payer for Peer {
    fn charge(&self, resource: Resource, amount: u64) -> Result<Charge> {
        self.charge_quietly(resource, amount).map_err(|error| self.refused("pass a quota", error))
    }
}
