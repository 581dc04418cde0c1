//! All the leases: how one begins, how a call finds its lease, and how one ends.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dashmap::DashMap;
use parking_lot::Mutex;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::sync::{Semaphore, SetOnce, mpsc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::budgets::Budgets;
use super::call::Call;
use super::handles::{Ending, Handles};
use super::notices::NoticeBoard;
use super::request_ids::RequestIds;
use super::state::{Keepalive, Lease, LeaseHolder};
use crate::bounds::{Budget, Turns};
use crate::broker::access::{Identity, Peer, Subject, User};
use crate::busy::BusyByUser;
use crate::device::{SchedulingGroup, Workers};
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::logging::Throttle;
use crate::quota::{Payer, Resource};
use crate::trace::Origin;

/// Ending more handles than this at once would delay the other clients.
const QUICK_HANDLES: usize = 1024;

pub struct Leases {
    by_id: DashMap<u64, Arc<Lease>>,
    defaults: Mutex<HashMap<Identity, Arc<Lease>>>,
    pub handles: Arc<Handles>,
    pub notices: Arc<NoticeBoard>,
    pub budgets: Budgets,
    pub busy: BusyByUser<User>,
    /// This is cancelled when the daemon stops.
    pub stopping: CancellationToken,
    workers: Workers,
    pub(super) grace_time: Duration,
}

impl Leases {
    /// Also starts the task that ends each default lease that has had no call for `idle_time`.
    pub fn start(workers: &Workers, idle_time: Duration, grace_time: Duration) -> Arc<Self> {
        let (by_id, defaults, notices, budgets, stopping) = Default::default();
        let (handles, workers) = (Arc::new(Handles::new()), workers.clone());
        let leases = Arc::new(Self {
            by_id,
            defaults,
            handles,
            notices,
            budgets,
            busy: BusyByUser::new(workers.devices()),
            stopping,
            workers,
            grace_time,
        });
        let task = leases.clone().end_idle_leases(idle_time);
        tokio::spawn(leases.stopping.clone().run_until_cancelled_owned(task));
        leases
    }

    pub fn all(&self) -> Vec<Arc<Lease>> {
        self.by_id.iter().map(|lease| lease.clone()).collect()
    }

    pub fn find(&self, id: u64) -> Option<Arc<Lease>> {
        self.by_id.get(&id).map(|lease| lease.clone())
    }

    /// Returns the budget of a lease, if the lease is the peer's.
    pub fn budget_of(&self, peer: &Peer, id: u64) -> Option<Arc<Budget>> {
        self.by_id.get(&id).filter(|it| it.identity == peer.identity).map(|it| it.budget.clone())
    }

    pub fn default_lease_of(&self, peer: &Peer) -> Option<u64> {
        self.defaults.lock().get(&peer.identity).map(|lease| lease.id)
    }

    /// Starts a call under the lease that it names, or else under its caller's default lease.
    pub fn call(&self, peer: Arc<Peer>, lease: Option<u64>, origin: Origin) -> Result<Call> {
        if self.stopping.is_cancelled() {
            return Err(Error::stopping());
        }
        if let Some(id) = lease {
            return self.lease_of(&peer, id).map(|lease| Call::new(peer, lease, origin));
        }
        let mut defaults = self.defaults.lock();
        if defaults.get(&peer.identity).is_none_or(|lease| lease.ended.initialized()) {
            defaults.insert(peer.identity.clone(), self.begin(&peer, None, None)?);
        }
        let lease = defaults[&peer.identity].clone();
        Ok(Call::new(peer, lease, origin))
    }

    pub(super) fn lease_of(&self, peer: &Peer, id: u64) -> Result<Arc<Lease>> {
        let lease = self.find(id).ok_or_else(|| unknown_lease(id))?;
        if lease.identity != peer.identity {
            // The id is a secret, so the audit line leaves it out.
            peer.audit_refusal("reach another's lease", Reason::UnknownLease.as_str());
            return Err(unknown_lease(id));
        }
        Ok(lease)
    }

    pub(super) fn begin(
        &self,
        peer: &Peer,
        keepalive: Option<&Keepalive>,
        resumptions: Option<mpsc::UnboundedSender<Keepalive>>,
    ) -> Result<Arc<Lease>> {
        if self.by_id.len() >= limits::LEASES.most {
            static WARNING: Throttle = Throttle::new();
            if WARNING.allows() {
                let limit = limits::LEASES.most;
                tracing::warn!(limit, "the limit on leases is reached; new ones are refused");
            }
            return Err(limits::LEASES.reached());
        }
        let budget = match keepalive {
            Some(_) => self.budgets.new_for(peer),
            None => self.budgets.default_of(peer),
        };
        let lease = Arc::new(Lease {
            id: unguessable_id()?,
            identity: peer.identity.clone(),
            subject: peer.subject.clone(),
            process: keepalive.and(peer.process.as_ref()).map(|process| process.key()),
            address: peer.address.map(|address| address.ip()),
            began: SystemTime::now(),
            group: SchedulingGroup::new(&self.workers),
            handles: self.handles.clone(),
            owned: Mutex::new(Some(HashSet::new())),
            destroyed: Mutex::default(),
            blocking_commands: Arc::new(Semaphore::new(limits::LEASE_CALLS.most)),
            posted_commands: Arc::new(Semaphore::new(limits::LEASE_CALLS.most)),
            waits: Arc::new(Semaphore::new(limits::LEASE_CALLS.most)),
            spare_signals: Arc::new(Semaphore::new(limits::SPARE_SIGNALS.most)),
            request_ids: Mutex::new(RequestIds::new(&budget)),
            revealed: Default::default(),
            call_rings: Mutex::default(),
            resumed_on: Default::default(),
            budget,
            turns: Turns::default(),
            events: keepalive.map(|keepalive| keepalive.events.downgrade()),
            resumptions,
            ended: SetOnce::new(),
            charge: Mutex::new(Some(peer.charge(Resource::Leases, 1)?)),
            calls: Mutex::new((0, Instant::now())),
        });
        let holder = LeaseHolder {
            lease: lease.id,
            identity: lease.identity.clone(),
            process: lease.process,
        };
        lease.group.owner.description.get_or_init(|| Box::new(holder));
        lease.group.user_busy.get_or_init(|| self.busy.of(peer.user()));
        self.by_id.insert(lease.id, lease.clone());
        peer.audit_grant("begin a lease", peer.describe_rights());
        Ok(lease)
    }

    /// Cancels the lease's work and ends its objects. Only the first cause counts.
    pub fn end(&self, lease: &Lease, cause: &Error) {
        if lease.ended.set(cause.clone()).is_err() {
            return;
        }
        self.by_id.remove(&lease.id);
        lease.charge.lock().take();
        lease.group.end(cause);
        let owned = lease.owned.lock().take().unwrap_or_default();
        tracing::debug!(user = ?lease.identity.user, handles = owned.len(), %cause, "lease ended");
        let is_quick = owned.len() <= QUICK_HANDLES;
        let end_all =
            || owned.into_iter().for_each(|it| self.handles.remove(it, Ending::Abandoned));
        if is_quick { end_all() } else { Turns::blocking(end_all) }
    }

    pub fn end_where(&self, applies: &dyn Fn(&Subject) -> bool, cause: &Error) {
        self.all().iter().filter(|it| applies(&it.subject)).for_each(|it| self.end(it, cause));
    }

    pub fn release(&self, call: &Call) {
        self.end(&call.lease, &lease_ended("it was released"));
    }

    async fn end_idle_leases(self: Arc<Self>, idle_time: Duration) {
        let is_idle =
            |lease: &Lease| matches!(*lease.calls.lock(), (0, last) if last.elapsed() >= idle_time);
        loop {
            tokio::time::sleep(
                (idle_time / 8).clamp(Duration::from_millis(10), Duration::from_secs(5)),
            )
            .await;
            let idle: Vec<_> = self.defaults.lock().extract_if(|_, it| is_idle(it)).collect();
            idle.iter().for_each(|(_, it)| self.end(it, &lease_ended("it was idle for too long")));
        }
    }
}

pub fn unknown_lease(id: u64) -> Error {
    Reason::UnknownLease.because(format!("lease {id} has ended, or is not yours")).with("lease", id)
}

pub fn lease_ended(why: &str) -> Error {
    Reason::LeaseEnded.because(format!("the lease has ended: {why}"))
}

/// Callers over plain TCP share one identity, so only the ids keep their leases apart.
fn unguessable_id() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(|it| Reason::NoRandomness.because(format!("could not make a lease id: {it}")))?;
    // The id fits in an i64, for languages that have no unsigned type.
    Ok((u64::from_ne_bytes(bytes) >> 1).max(1))
}
