//! Leases, which own what clients make, and the calls that run under them.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use dashmap::DashMap;
use npud_proto::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SetOnce, mpsc};

use super::holds::Resumptions;
use super::identity::{Identity, Subject};
use super::process::ProcessKey;
use super::request_ids::RequestIds;
use super::{Broker, Peer};
use crate::device::Tenant;
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::logging::Throttle;
use crate::quota::{Charge, Payer, Resource};
use crate::trace::Origin;

pub type HoldEvents = mpsc::Sender<Result<pb::HoldResponse>>;

#[derive(Default)]
pub struct Leases {
    by_id: DashMap<u64, Arc<Lease>>,
    defaults: Mutex<HashMap<Identity, Arc<Lease>>>,
}

pub struct Lease {
    pub id: u64,
    subject: Subject,
    pub identity: Identity,
    /// The local process that holds it, if one does.
    pub process: Option<ProcessKey>,
    /// Where it was made from, if over TCP.
    pub address: Option<IpAddr>,
    pub began: SystemTime,
    /// The handles that a chip's reset took, so that their use can be explained.
    pub destroyed: Mutex<HashMap<u64, Error>>,
    pub tenant: Arc<Tenant>,
    /// `None` once the lease has ended, so that nothing can be added behind the clean-up.
    pub handles: Mutex<Option<HashSet<u64>>>,
    pub commands: Arc<Semaphore>,
    pub posted_commands: Arc<Semaphore>,
    pub request_ids: Mutex<RequestIds>,
    /// Absent for a default lease.
    pub hold: Option<mpsc::WeakSender<Result<pb::HoldResponse>>>,
    pub(super) resumptions: Option<Resumptions>,
    pub ended: SetOnce<Error>,
    charge: Mutex<Option<Charge>>,
    activity: Mutex<Activity>,
}

struct Activity {
    calls: usize,
    last_call: Instant,
}

/// One call's view of the broker. Its lease is not idle while this lives.
pub struct Call {
    pub(super) broker: Arc<Broker>,
    pub(super) peer: Arc<Peer>,
    pub(super) lease: Arc<Lease>,
    pub(super) origin: Origin,
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut activity = self.lease.activity.lock();
        *activity = Activity { calls: activity.calls - 1, last_call: Instant::now() };
    }
}

impl Leases {
    pub fn all(&self) -> Vec<Arc<Lease>> {
        self.by_id.iter().map(|lease| lease.clone()).collect()
    }

    pub fn find(&self, id: u64) -> Option<Arc<Lease>> {
        self.by_id.get(&id).map(|lease| lease.clone())
    }
}

impl Lease {
    /// Why it takes no more calls.
    pub fn ending(&self) -> Error {
        self.ended.get().cloned().unwrap_or_else(Error::stopping)
    }
}

impl Broker {
    /// Starts a call under the lease that it names, or else under its caller's default lease.
    pub fn call(
        self: &Arc<Self>,
        peer: Arc<Peer>,
        lease: Option<u64>,
        origin: Origin,
    ) -> Result<Call> {
        if self.stopping.is_cancelled() {
            return Err(Error::stopping());
        }
        let begin = |lease: &Arc<Lease>| {
            lease.activity.lock().calls += 1;
            Call {
                broker: self.clone(),
                peer: peer.clone(),
                lease: lease.clone(),
                origin: Origin { lease: lease.id, ..origin },
            }
        };
        if let Some(id) = lease {
            return self.lease_of(&peer, id).map(|lease| begin(&lease));
        }
        let mut defaults = self.leases.defaults.lock();
        if let Some(lease) = defaults.get(&peer.identity).filter(|it| !it.ended.initialized()) {
            return Ok(begin(lease));
        }
        let lease = self.new_lease(&peer, None, None)?;
        defaults.insert(peer.identity.clone(), lease.clone());
        Ok(begin(&lease))
    }

    pub(super) fn lease_of(&self, peer: &Peer, id: u64) -> Result<Arc<Lease>> {
        match self.leases.find(id) {
            Some(lease) if lease.identity == peer.identity => Ok(lease),
            Some(_) => {
                // The id is a secret, so the line leaves it out.
                peer.audit_refusal("reach another's lease", "UNKNOWN_LEASE");
                Err(unknown_lease(id))
            }
            None => Err(unknown_lease(id)),
        }
    }

    pub fn default_lease_of(&self, peer: &Peer) -> Option<u64> {
        self.leases.defaults.lock().get(&peer.identity).map(|lease| lease.id)
    }

    pub(super) fn new_lease(
        &self,
        peer: &Peer,
        hold: Option<&HoldEvents>,
        resumptions: Option<Resumptions>,
    ) -> Result<Arc<Lease>> {
        if self.leases.by_id.len() >= limits::LEASES.most {
            static WARNING: Throttle = Throttle::new();
            if WARNING.allows() {
                let limit = limits::LEASES.most;
                tracing::warn!(limit, "the limit on leases is reached; new ones are refused");
            }
            return Err(limits::LEASES.reached());
        }
        let lease = Arc::new(Lease {
            id: unguessable_id()?,
            identity: peer.identity.clone(),
            subject: peer.subject.clone(),
            process: hold.and(peer.process.as_ref()).map(|process| process.key()),
            address: peer.address.map(|address| address.ip()),
            began: SystemTime::now(),
            destroyed: Mutex::default(),
            tenant: Tenant::new(),
            handles: Mutex::new(Some(HashSet::new())),
            commands: Arc::new(Semaphore::new(limits::LEASE_CALLS.most)),
            posted_commands: Arc::new(Semaphore::new(limits::LEASE_CALLS.most)),
            request_ids: Mutex::default(),
            hold: hold.map(HoldEvents::downgrade),
            resumptions,
            ended: SetOnce::new(),
            charge: Mutex::new(Some(peer.charge(Resource::Leases, 1)?)),
            activity: Mutex::new(Activity { calls: 0, last_call: Instant::now() }),
        });
        self.leases.by_id.insert(lease.id, lease.clone());
        peer.audit_grant("begin a lease", peer.describe_rights());
        Ok(lease)
    }

    pub(super) fn end_lease(&self, lease: &Lease, cause: &Error) {
        if lease.ended.set(cause.clone()).is_err() {
            return;
        }
        self.leases.by_id.remove(&lease.id);
        lease.charge.lock().take();
        lease.tenant.end(&self.host, cause.clone());
        let objects = self.handles.remove_all_of(lease);
        tracing::debug!(user = ?lease.identity.user, handles = objects.len(), %cause, "lease ended");
        for object in objects {
            self.announce_owner_gone(&object);
        }
    }

    pub(super) fn end_idle_leases(&self) {
        let is_idle = |lease: &Lease| {
            let activity = lease.activity.lock();
            activity.calls == 0 && activity.last_call.elapsed() >= self.settings.lease_idle_time
        };
        let idle: Vec<_> =
            self.leases.defaults.lock().extract_if(|_, lease| is_idle(lease)).collect();
        for (_, lease) in idle {
            self.end_lease(&lease, &lease_ended("it was idle for too long"));
        }
    }

    pub(super) fn end_leases_of(&self, whose: impl Fn(&Subject) -> bool, why: &str) {
        for lease in self.leases.all().iter().filter(|lease| whose(&lease.subject)) {
            self.end_lease(lease, &lease_ended(why));
        }
    }

    pub(super) fn end_all_leases(&self, cause: &Error) {
        for lease in self.leases.all() {
            self.end_lease(&lease, cause);
        }
    }
}

impl Call {
    /// For work that waits outside a worker: it ends early if the lease does.
    pub(super) async fn while_leased<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            cause = self.lease.ended.wait() => Err(cause.clone()),
        }
    }
}

pub fn unknown_lease(id: u64) -> Error {
    Code::NotFound
        .because("UNKNOWN_LEASE", format!("lease {id} has ended, or is not yours"))
        .with("lease", id)
}

pub fn lease_ended(why: &str) -> Error {
    Code::Aborted.because("LEASE_ENDED", format!("the lease has ended: {why}"))
}

/// Callers over plain TCP share one identity, so only its id keeps their leases apart.
fn unguessable_id() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).map_err(
        |error| {
            Code::Internal.because("NO_RANDOMNESS", format!("could not make a lease id: {error}"))
        },
    )?;
    // Within i64, for languages with no unsigned type.
    Ok((u64::from_ne_bytes(bytes) >> 1).max(1))
}
