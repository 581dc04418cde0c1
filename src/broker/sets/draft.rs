//! A set that its lease is still filling, and the single step that commits it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::{join, try_join_all};
use npud_proto::v1 as pb;
use parking_lot::Mutex;

use super::Sets;
use super::manifest::{Manifest, TENSOR_BYTES};
use super::resident::{Contents, ResidentSet};
use crate::bounds::Priority;
use crate::bounds::wire::{self, Split};
use crate::broker::access::Grants;
use crate::broker::fields::duration;
use crate::broker::lease::{Call, Ending, Holding, Object, Owner, unknown_handle};
use crate::broker::memory::BufferEntry;
use crate::broker::share::{Name, enforce, not_shareable};
use crate::device::BufferKind;
use crate::error::{Because, Code, Error, Reason, Result};
use crate::limits;
use crate::quota::{Payer, Resource};
use crate::records::Key;

/// The contents are `None` after a commit or a discard.
pub struct Draft(Mutex<Option<Contents>>);

pub fn find(call: &Call, handle: u64) -> Result<Arc<Draft>> {
    if call.find::<ResidentSet>(handle).is_some() {
        return Err(
            Reason::Committed.because("the set has been committed, and can only be evicted")
        );
    }
    call.get(handle)
}

pub fn metadata_memory(metadata: &BTreeMap<String, String>) -> usize {
    npud_proto::metadata_bytes(metadata) + metadata.len() * wire::MAP_ENTRY_BYTES
}

/// One write to the keeper of its first buffer commits a set. The other keepers must first learn
/// where that is, so that no later daemon frees their part. Returns the draft's number of buffers.
async fn prepare_keepers(call: &Call, handle: u64) -> Result<usize> {
    let draft = find(call, handle)?;
    let buffers = draft.0.lock().as_ref().map(|it| it.buffers.clone()).unwrap_or_default();
    let mut saves = HashMap::new();
    for other in buffers.iter().filter(|it| it.device != buffers[0].device) {
        if let Some(kept) =
            call.find::<BufferEntry>(other.buffer).and_then(|it| it.buffer.kept().cloned())
        {
            kept.write(&Key::Home(buffers[0].device), &());
            saves.insert(other.device, kept);
        }
    }
    try_join_all(saves.values().map(|kept| kept.save())).await.map(|_| buffers.len())
}

impl Sets {
    pub async fn create(&self, call: &Call, request: pb::CreateSetRequest) -> Result<u64> {
        let (name, wait) = (Name::owned_by(call, request.name)?, duration(request.wait, "wait")?);
        let (handles, handle) = (&call.lease.handles, call.lease.handles.next_handle());
        let attempt = || match self.names.take(&name, handle) {
            Ok(listing) => Some(Ok(listing)),
            Err(holder) => handles.peek(holder, |entry| {
                entry.as_kind::<ResidentSet>().map(|_| Err(name.taken("a committed set")))
            }),
        };
        let listing = self.names.retry(call, wait, attempt).await?;
        let listing = listing.ok_or_else(|| name.taken("another creator's draft"))??;
        limits::SETS.check(self.names.count())?;
        let _charge = call.peer.charge(Resource::Sets, 1)?;
        let (manifest, memory) = (Manifest::default(), call.lease.budget.nothing());
        let contents = Contents { listing, buffers: vec![], manifest, memory, _charge };
        call.add_all(&[(handle, Arc::new(Draft(Mutex::new(Some(contents)))))]).map(|()| handle)
    }

    pub fn extend(&self, call: &Call, request: Split<pb::ExtendSetRequest>) -> Result<()> {
        let Split { head: request, entries: tensors } = request;
        let draft = find(call, request.set)?;
        let mut contents = draft.0.lock();
        // Another call may have committed or discarded the draft just now.
        let Some(contents) = contents.as_mut() else { return find(call, request.set).map(drop) };
        limits::SET_BUFFERS.check(contents.buffers.len() + request.buffers.len())?;
        limits::SET_TENSORS.check(contents.manifest.tensor_count() + tensors.len())?;
        let bytes = tensors.encoded_bytes()
            + tensors.len() * TENSOR_BYTES
            + request.buffers.len() * size_of::<pb::BufferInfo>();
        let memory = call.lease.budget.charge(bytes, Priority::Small.for_size(bytes))?;
        let mut buffers = contents.buffers.clone();
        for handle in request.buffers {
            if buffers.iter().any(|buffer| buffer.buffer == handle) {
                return Err(Error::invalid(
                    "buffers",
                    format!("adds buffer {handle} a second time"),
                ));
            }
            let info = BufferEntry::reach(call, handle, |entry, owner| match entry.buffer.kind {
                _ if owner != Owner::Lease(call.lease.id) => {
                    Err(call.peer.not_the_owner("add a buffer to a set, and only to one"))
                }
                BufferKind::Shareable => Ok(entry.info()),
                BufferKind::Private => Err(not_shareable()),
                BufferKind::Published | BufferKind::Remote => Err(Reason::NotResident
                    .because("a set can only hold memory that this daemon allocated")),
            });
            buffers.push(info??);
        }
        let sizes: Vec<_> = buffers.iter().map(|buffer| buffer.size_bytes).collect();
        contents.manifest.extend(tensors.map(|it| wire::decode(wire::TENSOR, it)), &sizes)?;
        contents.buffers = buffers;
        contents.memory.merge(memory);
        Ok(())
    }

    pub async fn commit(&self, call: &Call, request: pb::CommitSetRequest) -> Result<()> {
        limits::METADATA_BYTES.check(npud_proto::metadata_bytes(&request.metadata))?;
        let (mut metadata, grants) = (request.metadata, Grants::new(&request.grants)?);
        let set = loop {
            let prepared = prepare_keepers(call, request.set).await?;
            if let Some(set) =
                self.give_to_user(call, request.set, prepared, &mut metadata, &grants)?
            {
                break set;
            }
        };
        call.peer.audit_grants(("set", set.handle), &request.grants);
        self.names.announce_change();
        set.log("set committed");
        // The set's grants have replaced the grants of its buffers.
        let (enforced, saved) = join(enforce(&set.grants, &set.shares), set.save()).await;
        // A keeper that has ended just now may have been noticed before the set existed.
        let alive = set
            .shares
            .iter()
            .filter_map(|it| it.kept())
            .try_for_each(|it| it.session.check_alive());
        alive.inspect_err(|cause| set.handles.remove(set.handle, Ending::Reset(cause)))?;
        saved.and(enforced)
    }

    /// Returns `None` if the draft no longer has exactly the `prepared` number of buffers.
    fn give_to_user(
        &self,
        call: &Call,
        handle: u64,
        prepared: usize,
        metadata: &mut BTreeMap<String, String>,
        grants: &Arc<Grants>,
    ) -> Result<Option<Arc<ResidentSet>>> {
        let draft = find(call, handle)?;
        let mut slot = draft.0.lock();
        let buffers = &slot.as_ref().ok_or_else(|| unknown_handle("set", handle))?.buffers;
        if buffers.is_empty() {
            return Err(Reason::EmptySet.because("the draft has no buffer"));
        }
        if buffers.len() != prepared {
            return Ok(None);
        }
        let buffers: Vec<_> = buffers.iter().map(|info| info.buffer).collect();
        let bytes = metadata_memory(metadata);
        let memory = call.lease.budget.charge(bytes, Priority::Small.for_size(bytes))?;
        // The lease's lock keeps a `Free`, or the lease's end, from happening in between.
        let mut owned = call.lock_handles(handle, &buffers).map_err(|missing| match missing {
            _ if missing == handle => unknown_handle("set", handle),
            _ => {
                let message = format!(
                    "the draft's buffer {missing} has been freed, or has gone to another set"
                );
                Reason::BufferFreed.because(message).with_code(Code::FailedPrecondition)
            }
        })?;
        let mut shares = Vec::new();
        for old in buffers.into_iter().filter_map(|buffer| call.find::<BufferEntry>(buffer)) {
            shares.extend(self.shares.share_of(&old));
            let new = BufferEntry::new(old.handle, old.buffer.clone(), grants.clone());
            owned.give_to_user(
                old.handle,
                Arc::new(BufferEntry { sharing: old.sharing.clone(), ..new }),
            );
            // An attach that has already begun may still check the old grants.
            old.grants.clear();
        }
        let mut contents =
            slot.take().ok_or_else(|| Error::internal("a locked draft has changed"))?;
        contents.manifest.finish();
        contents.memory.merge(memory);
        contents.memory.give_to_user();
        let (handles, commit_time) = (call.lease.handles.clone(), SystemTime::now());
        let set = Arc::new(ResidentSet {
            handle,
            handles,
            contents,
            metadata: std::mem::take(metadata),
            commit_time,
            grants: grants.clone(),
            shares,
        });
        set.record();
        owned.give_to_user(handle, set.clone());
        Ok(Some(set))
    }

    pub fn discard(&self, call: &Call, handle: u64) -> Result<()> {
        find(call, handle).and_then(|_| call.release::<Draft>(handle)).map(drop)
    }
}

impl Object for Draft {
    fn kind() -> &'static str {
        "set"
    }

    /// If a reset destroys one of the draft's buffers, the commit fails.
    fn is_on(&self, _: u32) -> bool {
        false
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Nothing
    }

    /// Dropping the contents frees the name.
    fn end(&self, _: Ending<'_>) {
        self.0.lock().take();
    }
}
