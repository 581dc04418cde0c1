//! Turns a draft into a resident set: hashes it, records it, and only then gives it the name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::{join, try_join_all};
use npud_proto::v1 as pb;

use super::Sets;
use super::draft::{self, Contents, Draft, charge_memory};
use super::family::Family;
use super::hashes::{self, Source};
use super::place::{Part, Place};
use super::resident::{Description, ResidentSet};
use crate::bounds::wire;
use crate::broker::access::{Grants, audit};
use crate::broker::lease::{Call, Ending, unknown_handle};
use crate::broker::memory::BufferEntry;
use crate::broker::share::{Listing, enforce, record_grants};
use crate::device::Buffer;
use crate::error::{Because, Code, Error, Reason, Result};
use crate::limits;
use crate::quota::{Payer, Resource};
use crate::records::{Hashes, Key};

/// What was done for a draft of this size. Another call may extend the draft meanwhile.
struct Preparation {
    size: (usize, usize),
    hashes: Vec<u32>,
}

/// A set that its user owns, and that does not yet have its name.
struct Committed {
    set: Arc<ResidentSet>,
    reservation: Listing,
    /// The grants of a replacement. They must not reach the earlier versions if the commit fails.
    more_grants: Option<Arc<Grants>>,
}

pub fn metadata_memory(metadata: &BTreeMap<String, String>) -> usize {
    npud_proto::metadata_bytes(metadata) + metadata.len() * wire::MAP_ENTRY_BYTES
}

fn size_of_draft(contents: &Contents) -> (usize, usize) {
    (contents.buffers.len(), contents.manifest.tensor_count())
}

fn buffer_freed(buffer: u64) -> Error {
    let message = format!("the draft's buffer {buffer} has been freed, or has gone to another set");
    Reason::BufferFreed.because(message).with_code(Code::FailedPrecondition)
}

/// One write to the keeper of its first buffer commits a set. The other keepers must first learn
/// where that is, so that no later daemon frees their part.
pub async fn announce_home(buffers: &[Arc<Buffer>]) -> Result<()> {
    let Some(home) = buffers.first().map(|buffer| buffer.chip().id) else { return Ok(()) };
    let others = buffers.iter().filter_map(|it| it.kept()).filter(|it| it.chip.id != home);
    others.clone().for_each(|kept| kept.write(&Key::Home(home), &()));
    let saves: Vec<_> = others.map(|kept| kept.save()).collect();
    try_join_all(saves).await.map(drop)
}

async fn prepare(call: &Call, draft: &Draft, handle: u64) -> Result<Preparation> {
    let (size, infos, spans, mut hashes) = match &*draft.0.lock() {
        None => return Err(unknown_handle("set", handle)),
        Some(it) if it.buffers.is_empty() => {
            return Err(Reason::EmptySet.because("the draft has no buffer"));
        }
        Some(it) if ![0, it.manifest.tensor_count()].contains(&it.hashes.len()) => {
            return Err(it.wrong_hash_count(it.hashes.len()));
        }
        Some(it) => (size_of_draft(it), it.buffers.clone(), it.manifest.spans(), it.hashes.clone()),
    };
    let buffer_of = |info: &pb::BufferInfo| {
        let entry = call.find::<BufferEntry>(info.buffer);
        entry.map(|it| it.buffer.clone()).ok_or_else(|| buffer_freed(info.buffer))
    };
    let buffers = infos.iter().map(buffer_of).collect::<Result<Vec<_>>>()?;
    if hashes.len() < spans.len() {
        let sources = buffers.iter().cloned().map(Source::OnChip).collect();
        let computed = hashes::compute(call, spans, sources).await;
        hashes = computed.map_err(|error| error.during("could not hash the set's tensors"))?;
    }
    announce_home(&buffers).await.map(|()| Preparation { size, hashes })
}

impl Sets {
    pub async fn commit(
        self: &Arc<Self>,
        call: &Call,
        request: pb::CommitSetRequest,
    ) -> Result<()> {
        limits::METADATA_BYTES.check(npud_proto::metadata_bytes(&request.metadata))?;
        let (handle, mut metadata) = (request.set, request.metadata);
        let grants = Grants::new(&request.grants)?;
        audit::look_up_grantees(&request.grants).await;
        let committed = loop {
            let draft = draft::find(call, handle)?;
            let prepared = prepare(call, &draft, handle).await?;
            let mut slot = draft.0.lock();
            if slot.as_ref().is_some_and(|it| size_of_draft(it) == prepared.size) {
                break self.give_to_user(
                    call,
                    handle,
                    &mut slot,
                    prepared,
                    &mut metadata,
                    &grants,
                )?;
            }
        };
        call.peer.audit_grants(("set", handle), &request.grants);
        // The user owns the set now, so this must finish even if the caller leaves.
        tokio::spawn(self.clone().publish(committed)).await?
    }

    fn give_to_user(
        &self,
        call: &Call,
        handle: u64,
        slot: &mut Option<Contents>,
        prepared: Preparation,
        metadata: &mut BTreeMap<String, String>,
        grants: &Arc<Grants>,
    ) -> Result<Committed> {
        let changed = || Error::internal("a locked draft has changed");
        let contents = slot.as_mut().ok_or_else(changed)?;
        let buffers: Vec<_> = contents.buffers.iter().map(|info| info.buffer).collect();
        let metadata_memory = charge_memory(call, metadata_memory(metadata))?;
        // The lease's lock keeps a `Free`, or the lease's end, from happening in between.
        let mut owned = call.lock_handles(handle, &buffers).map_err(|missing| match missing {
            _ if missing == handle => unknown_handle("set", handle),
            _ => buffer_freed(missing),
        })?;
        let (old, all_grants) = (self.latest(&contents.reservation.name), Grants::default());
        old.iter().try_for_each(|old| all_grants.add_all(&old.family.grants))?;
        all_grants.add_all(grants)?;
        let more_grants = old.is_some().then(|| grants.clone());
        let (family, replaced) = match old {
            Some(old) => (old.family.clone(), old.description.replaced + 1),
            None => {
                let charge = contents.charge.take();
                let charge = charge.map_or_else(|| call.peer.charge(Resource::Sets, 1), Ok)?;
                (Family::new(handle, grants.clone(), charge), 0)
            }
        };
        let mut parts = Vec::new();
        for old in buffers.into_iter().filter_map(|buffer| call.find::<BufferEntry>(buffer)) {
            parts.extend(Part::of(&old, &self.shares));
            owned.give_to_user(old.handle, Arc::new(old.successor(&family.grants)));
            // An attach that has already begun may still check the old grants.
            old.grants.clear();
        }
        let Contents { reservation, fingerprint, mut manifest, mut memory, .. } =
            slot.take().ok_or_else(changed)?;
        manifest.finish();
        memory.merge(metadata_memory);
        memory.give_to_user();
        let description = Description {
            manifest,
            metadata: std::mem::take(metadata),
            fingerprint,
            replaced,
            commit_time: SystemTime::now(),
            subject: call.peer.subject.clone(),
            _memory: memory,
        };
        let (name, handles) = (reservation.name.clone(), &self.leases.handles);
        let hashes = Hashes { tensors: prepared.hashes, ..Hashes::default() };
        let place = Place::on_chips(handles.next_handle(), parts);
        let set = ResidentSet::new(handle, handles, name, description, &family, place, hashes);
        set.record(&set.place(), &all_grants);
        owned.give_to_user(handle, set.clone());
        Ok(Committed { set, reservation, more_grants })
    }

    /// The earlier version keeps the name until a later daemon would find the new one.
    async fn publish(self: Arc<Self>, committed: Committed) -> Result<()> {
        let Committed { set, reservation, more_grants } = committed;
        let grants = &set.family.grants;
        // A keeper that has ended just now may have been noticed before the set existed.
        let saved = set.save().await.and_then(|()| set.place().check_usable());
        if let Err(cause) =
            saved.and_then(|()| more_grants.iter().try_for_each(|it| grants.add_all(it)))
        {
            self.shares.check_not_stopping()?;
            self.leases.handles.remove(set.handle, Ending::Reset(&cause));
            return Err(cause);
        }
        // The set's grants have replaced those of its buffers, and may have narrowed earlier ones.
        let scope = set.family.scope();
        let enforced = enforce(grants, &scope.shares);
        if more_grants.is_some() {
            scope.homes.iter().for_each(|home| record_grants(home, grants));
            scope.homes.iter().for_each(|home| drop(home.save()));
        }
        let superseding = self.install(&set)?;
        set.log("set committed");
        drop((reservation, scope, set));
        let (superseded, enforced) = join(superseding, enforced).await;
        superseded.and(enforced)
    }
}
