//! Who is calling, under which lease, and so which handles the call may use.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, MutexGuard};
use tokio::time::Instant;

use super::handles::{Ending, Entry, Object, Owner, unknown_handle};
use super::state::Lease;
use crate::broker::access::{Grantee, Peer};
use crate::device::WorkOwner;
use crate::error::{Error, Result};
use crate::limits;
use crate::quota::{Payer, Resource};
use crate::trace::Origin;

/// A lease does not count as idle while one of its calls exists.
pub struct Call {
    pub peer: Arc<Peer>,
    pub lease: Arc<Lease>,
    pub origin: Origin,
    /// The call has one of the spare places of its connection, and must not keep it for long.
    pub is_spare: bool,
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut calls = self.lease.calls.lock();
        *calls = (calls.0 - 1, Instant::now());
    }
}

impl Call {
    pub(super) fn new(peer: Arc<Peer>, lease: Arc<Lease>, origin: Origin) -> Self {
        lease.calls.lock().0 += 1;
        Self { peer, origin: Origin { lease: lease.id, ..origin }, lease, is_spare: false }
    }

    /// The call's work takes this owner's turns.
    pub fn owner(&self) -> &Arc<WorkOwner> {
        &self.lease.group.owner
    }

    pub fn grantee(&self) -> Grantee<'_> {
        Grantee { lease: self.lease.id, subject: &self.peer.subject }
    }

    pub fn owns(&self, owner: Owner) -> bool {
        owner == Owner::Lease(self.lease.id) || owner == Owner::User(self.peer.user())
    }

    /// Use this for work that waits outside a worker, so that the work ends if the lease does.
    pub async fn while_leased<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            cause = self.lease.ended.wait() => Err(cause.clone()),
        }
    }

    /// Gives an object to the lease, and returns its new handle. `make` gets that handle first.
    pub fn add<T: Object>(&self, make: impl FnOnce(u64) -> T) -> Result<u64> {
        let handle = self.lease.handles.next_handle();
        self.add_all(&[(handle, Arc::new(make(handle)))]).map(|()| handle)
    }

    /// Gives all of `objects` to the lease, or else ends them all.
    pub fn add_all(&self, objects: &[(u64, Arc<dyn Object>)]) -> Result<()> {
        let insert = || {
            let mut charge = self.peer.charge(Resource::Handles, objects.len() as u64)?;
            let mut owned = self.lease.owned.lock();
            let ended = || self.lease.ended.get().cloned().unwrap_or_else(Error::stopping);
            let owned = owned.as_mut().ok_or_else(ended)?;
            limits::LEASE_HANDLES.check(owned.len() + objects.len())?;
            for (handle, object) in objects.iter().cloned() {
                let (owner, _charge) = (Owner::Lease(self.lease.id), charge.split_one());
                owned.insert(handle);
                self.lease.handles.entries.insert(handle, Entry { owner, object, _charge });
            }
            Ok(())
        };
        insert().inspect_err(|_| objects.iter().for_each(|(_, it)| it.end(Ending::Abandoned)))
    }

    /// Returns the object if the caller owns it and it is a `T`. A miss is not audited.
    #[inline]
    pub fn find<T: Object>(&self, handle: u64) -> Option<Arc<T>> {
        self.lease.handles.peek(handle, |entry| self.owns(entry.owner).then(|| entry.to_kind())?)
    }

    #[inline]
    pub fn get<T: Object>(&self, handle: u64) -> Result<Arc<T>> {
        self.find(handle).ok_or_else(|| self.handle_error(T::kind(), handle))
    }

    /// Releases an object of the caller's lease.
    pub fn release<T: Object>(&self, handle: u64) -> Result<Arc<T>> {
        let object = self.find(handle).filter(|_| self.lease.remove(handle, Ending::Released));
        object.ok_or_else(|| self.handle_error(T::kind(), handle))
    }

    /// Keeps the lease's handles from changing. It fails with the first handle that the lease lacks.
    pub fn lock_handles(
        &self,
        first: u64,
        more: &[u64],
    ) -> std::result::Result<LockedHandles<'_>, u64> {
        let owned =
            MutexGuard::try_map(self.lease.owned.lock(), Option::as_mut).map_err(|_| first)?;
        let missing = [first].iter().chain(more).copied().find(|handle| !owned.contains(handle));
        missing.map_or(Ok(LockedHandles { call: self, owned }), Err)
    }

    /// The error for a handle that the caller cannot use. Only the audit log learns whether the
    /// handle belongs to someone else.
    #[cold]
    pub fn handle_error(&self, kind: &'static str, handle: u64) -> Error {
        if let Some(cause) = self.lease.destroyed.lock().get(&handle) {
            return cause.clone().with(kind, handle);
        }
        let error = self.lease.handles.explain(handle, unknown_handle(kind, handle));
        match self.lease.handles.peek(handle, |entry| Some(self.owns(entry.owner))) {
            Some(false) => self.peer.refused("reach another's handle", error),
            _ => error,
        }
    }
}

pub struct LockedHandles<'a> {
    call: &'a Call,
    owned: MappedMutexGuard<'a, HashSet<u64>>,
}

impl LockedHandles<'_> {
    /// Moves a handle from the lease to its user, so that it outlives the lease.
    pub fn give_to_user(&mut self, handle: u64, successor: Arc<dyn Object>) {
        self.owned.remove(&handle);
        self.call.lease.handles.replace(handle, Owner::User(self.call.peer.user()), successor);
    }
}
