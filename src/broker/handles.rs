//! The table of handles. Someone else's handle looks the same as one that does not exist.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use dashmap::DashMap;
use npud_proto::v1::{self as pb, Access};

use super::Call;
use super::grants::Grants;
use super::identity::User;
use super::lease::Lease;
use super::publications::Withdrawal;
use super::sets::{Draft, ResidentSet};
use super::share::Share;
use super::streams::NamedStream;
use super::teams::Member;
use crate::device::{Buffer, Event, Function, HostBuffer, Profiler};
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::quota::{Charge, Payer, Resource};

/// Handles count on from the time in nanoseconds, so a lower number never was one.
const OLDEST_HANDLE: u64 = 1 << 60;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Lease(u64),
    /// Of a resident set and its buffers.
    User(User),
}

#[derive(Clone)]
pub enum Object {
    Buffer(HeldBuffer),
    HostBuffer(Arc<HostBuffer>),
    Module(Arc<[pb::Function]>),
    Profiler(Arc<Profiler>),
    Function(Arc<Function>),
    Stream(Arc<NamedStream>),
    Event(Arc<Event>),
    Withdrawal(Arc<Withdrawal>),
    Draft(Arc<Draft>),
    Set(Arc<ResidentSet>),
    Member(Arc<Member>),
}

impl Object {
    /// The chip that it keeps open by itself.
    pub fn device(&self) -> Option<u32> {
        match self {
            Self::Buffer(held) => Some(held.buffer.chip().id),
            Self::HostBuffer(buffer) => Some(buffer.chip().id),
            Self::Function(function) => Some(function.chip().id),
            Self::Stream(named) => Some(named.stream.chip().id),
            Self::Event(event) => Some(event.chip().id),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct HeldBuffer {
    pub buffer: Arc<Buffer>,
    pub grants: Arc<Grants>,
    /// Present if other processes can attach it.
    pub share: Option<Arc<Share>>,
}

pub struct Entry {
    pub owner: Owner,
    pub object: Object,
    _charge: Charge,
}

pub struct Handles {
    entries: DashMap<u64, Entry, foldhash::fast::RandomState>,
    /// It also names this run of the daemon.
    pub first: u64,
    next: AtomicU64,
}

impl Handles {
    pub fn new() -> Self {
        // Making a handle takes over a nanosecond, so a restarted daemon begins past all the old ones.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let first = u64::try_from(now).unwrap_or(0).max(1);
        Self { entries: DashMap::default(), first, next: AtomicU64::new(first) }
    }

    pub fn mint(&self) -> u64 {
        self.next.fetch_add(1, Ordering::Relaxed)
    }

    /// Adds all of `objects` to the call's lease, or none.
    pub fn insert(
        &self,
        Call { lease, peer, .. }: &Call,
        objects: impl ExactSizeIterator<Item = (u64, Object)>,
    ) -> Result<()> {
        let mut charge = peer.charge(Resource::Handles, objects.len() as u64)?;
        let mut owned = lease.handles.lock();
        let owned = owned.as_mut().ok_or_else(|| lease.ending())?;
        limits::LEASE_HANDLES.check(owned.len() + objects.len())?;
        for (handle, object) in objects {
            owned.insert(handle);
            let owner = Owner::Lease(lease.id);
            self.entries.insert(handle, Entry { owner, object, _charge: charge.split_one() });
        }
        Ok(())
    }

    /// Looks at an entry, whoever owns it. `look` must not use the table.
    pub fn peek<T>(&self, handle: u64, look: impl FnOnce(&Entry) -> Option<T>) -> Option<T> {
        look(&*self.entries.get(&handle)?)
    }

    /// Changes an entry, whoever owns it. `change` must not use the table.
    pub fn change<T>(
        &self,
        handle: u64,
        change: impl FnOnce(&mut Entry) -> Option<T>,
    ) -> Option<T> {
        change(&mut *self.entries.get_mut(&handle)?)
    }

    /// For an entry that is in no lease.
    pub fn remove(&self, handle: u64) -> Option<Object> {
        self.entries.remove(&handle).map(|(_, entry)| entry.object)
    }

    pub fn remove_from(&self, lease: &Lease, handle: u64) {
        if lease.handles.lock().as_mut().is_some_and(|owned| owned.remove(&handle)) {
            self.remove(handle);
        }
    }

    /// `look` must not use the table.
    pub fn for_each(&self, mut look: impl FnMut(u64, &Entry)) {
        self.entries.iter().for_each(|entry| look(*entry.key(), entry.value()));
    }

    pub fn remove_all_of(&self, lease: &Lease) -> Vec<Object> {
        let owned = lease.handles.lock().take().unwrap_or_default();
        owned.into_iter().filter_map(|handle| self.remove(handle)).collect()
    }

    pub fn clear(&self) {
        self.entries.clear();
    }
}

pub fn unknown(kind: &'static str, handle: u64) -> Error {
    if handle == 0 {
        return Error::missing(kind);
    }
    let message = format!("there is no {kind} {handle}: it has been released, or is not yours");
    Code::NotFound.because("UNKNOWN_HANDLE", message).with(kind, handle)
}

impl Call {
    pub(super) fn add(&self, object: Object) -> Result<u64> {
        self.add_as(self.broker.handles.mint(), object)
    }

    /// For an object that had to know its handle first.
    pub(super) fn add_as(&self, handle: u64, object: Object) -> Result<u64> {
        self.broker.handles.insert(self, std::iter::once((handle, object)))?;
        Ok(handle)
    }

    /// Says why a handle matches nothing, where the caller may know.
    fn unknown(&self, kind: &'static str, handle: u64) -> Error {
        if let Some(cause) = self.lease.destroyed.lock().get(&handle) {
            return cause.clone().with(kind, handle);
        }
        let error = unknown(kind, handle);
        if !(OLDEST_HANDLE..self.broker.handles.first).contains(&handle) {
            return error;
        }
        let started = humantime::format_rfc3339_seconds(self.broker.started);
        error
            .during(format_args!("the handle is older than the daemon, which started at {started}"))
            .with("daemon_start_time", started)
    }

    pub(super) fn owns(&self, owner: Owner) -> bool {
        owner == Owner::Lease(self.lease.id) || owner == Owner::User(self.peer.user())
    }

    /// What `pick` takes from an object of the caller's, if it is of the right kind.
    pub(super) fn owned<T>(
        &self,
        kind: &'static str,
        handle: u64,
        pick: impl FnOnce(&Object) -> Option<T>,
    ) -> Result<T> {
        let picked = self
            .broker
            .handles
            .peek(handle, |entry| self.owns(entry.owner).then(|| pick(&entry.object))?);
        picked.ok_or_else(|| self.out_of_reach(kind, handle))
    }

    /// Removes an object of the caller's lease, if `pick` accepts it.
    pub(super) fn take<T>(
        &self,
        kind: &'static str,
        handle: u64,
        pick: impl FnOnce(&Object) -> Option<T>,
    ) -> Result<T> {
        let mut owned = self.lease.handles.lock();
        let owned = owned
            .as_mut()
            .filter(|owned| owned.contains(&handle))
            .ok_or_else(|| self.out_of_reach(kind, handle))?;
        let picked = self.owned(kind, handle, pick)?;
        owned.remove(&handle);
        self.broker.handles.remove(handle);
        Ok(picked)
    }

    fn reaches(&self, held: &HeldBuffer, owner: Owner) -> bool {
        self.owns(owner) || held.grants.allow(self.grantee(), Access::Use)
    }

    /// For a look-up that is tried again and again, and whose misses are no refusals.
    pub(super) fn visible_buffer(&self, handle: u64) -> Option<pb::BufferInfo> {
        self.broker.handles.peek(handle, |entry| match &entry.object {
            Object::Buffer(held) if self.reaches(held, entry.owner) => Some(held.info(handle)),
            _ => None,
        })
    }

    /// What `pick` takes from a buffer that the caller owns or was granted.
    pub(super) fn reachable_buffer<T>(
        &self,
        handle: u64,
        pick: impl FnOnce(&HeldBuffer, Owner) -> T,
    ) -> Result<T> {
        let picked = self.broker.handles.peek(handle, |entry| match &entry.object {
            Object::Buffer(held) if self.reaches(held, entry.owner) => {
                Some(pick(held, entry.owner))
            }
            _ => None,
        });
        picked.ok_or_else(|| self.out_of_reach("buffer", handle))
    }

    /// Only the audit log learns whether the handle is another's.
    #[cold]
    fn out_of_reach(&self, kind: &'static str, handle: u64) -> Error {
        let error = self.unknown(kind, handle);
        match self.broker.handles.peek(handle, |entry| Some(self.owns(entry.owner))) {
            Some(false) => self.peer.refused("reach another's handle", error),
            _ => error,
        }
    }
}
