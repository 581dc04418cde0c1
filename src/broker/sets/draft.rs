//! A set that its lease is still filling. Only one draft at a time can have a name.

use std::sync::Arc;

use npud_proto::v1 as pb;
use parking_lot::Mutex;

use super::Sets;
use super::manifest::{Manifest, TENSOR_BYTES};
use super::resident::ResidentSet;
use crate::bounds::wire::{self, Split};
use crate::bounds::{Held, Priority};
use crate::broker::fields::duration;
use crate::broker::lease::{Call, Ending, Holding, Object, Owner};
use crate::broker::memory::BufferEntry;
use crate::broker::share::{Listing, Name, not_shareable};
use crate::device::BufferKind;
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::quota::{Charge, Payer, Resource};

/// The contents are `None` after a commit or a discard.
pub struct Draft(pub(super) Mutex<Option<Contents>>);

pub(super) struct Contents {
    pub reservation: Listing,
    pub fingerprint: String,
    pub buffers: Vec<pb::BufferInfo>,
    pub manifest: Manifest,
    pub hashes: Vec<u32>,
    /// The host memory of all these.
    pub memory: Held,
    /// A draft that replaces a set needs no share of the `sets` quota.
    pub charge: Option<Charge>,
}

pub fn find(call: &Call, handle: u64) -> Result<Arc<Draft>> {
    if call.find::<ResidentSet>(handle).is_some() {
        return Err(
            Reason::Committed.because("the set has been committed, and can only be evicted")
        );
    }
    call.get(handle)
}

pub fn charge_memory(call: &Call, bytes: usize) -> Result<Held> {
    call.lease.budget.charge(bytes, Priority::Small.for_size(bytes))
}

fn edit(call: &Call, handle: u64, edit: impl FnOnce(&mut Contents) -> Result<()>) -> Result<()> {
    // Another call may have committed or discarded the draft just now.
    let outcome = find(call, handle)?.0.lock().as_mut().map(edit);
    outcome.unwrap_or_else(|| find(call, handle).map(drop))
}

impl Sets {
    pub async fn create(&self, call: &Call, request: pb::CreateSetRequest) -> Result<u64> {
        let pb::CreateSetRequest { name, wait } = request;
        let draft = self.begin(call, pb::BeginSetRequest { name, wait, ..Default::default() });
        draft.await?.ok_or_else(|| Error::internal("a new set needed no draft"))
    }

    /// Returns `None` if the set to replace is already what the draft would become.
    pub async fn begin(&self, call: &Call, request: pb::BeginSetRequest) -> Result<Option<u64>> {
        let pb::BeginSetRequest { name, wait, fingerprint, replace } = request;
        let (name, wait) = (Name::owned_by(call, name)?, duration(wait, "wait")?);
        limits::FINGERPRINT_BYTES.check(fingerprint.len())?;
        let handle = self.leases.handles.next_handle();
        let without_draft = || match self.named(&name)? {
            _ if !replace => Some(Err(name.taken("a committed set"))),
            set => set.is_intact_copy_of(&fingerprint).then_some(Ok(None)),
        };
        let attempt = || {
            without_draft().or_else(|| {
                let reservation = self.drafts.take(&name, handle).ok()?;
                // The last draft may have been committed just now.
                Some(without_draft().unwrap_or(Ok(Some(reservation))))
            })
        };
        let outcome = self.names.retry(call, wait, attempt).await?;
        let Some(reservation) = outcome.ok_or_else(|| name.taken("another creator's draft"))??
        else {
            return Ok(None);
        };
        let mut charge = None;
        if self.latest(&name).is_none() {
            limits::SETS.check(self.names.count() + self.drafts.count())?;
            charge = Some(call.peer.charge(Resource::Sets, 1)?);
        }
        let (memory, (buffers, manifest, hashes)) =
            (charge_memory(call, fingerprint.len())?, Default::default());
        let contents =
            Contents { reservation, fingerprint, buffers, manifest, hashes, memory, charge };
        call.add_all(&[(handle, Arc::new(Draft(Mutex::new(Some(contents)))))])?;
        Ok(Some(handle))
    }

    pub fn extend(&self, call: &Call, request: Split<pb::ExtendSetRequest>) -> Result<()> {
        let Split { head: request, entries: tensors } = request;
        edit(call, request.set, |contents| {
            limits::SET_BUFFERS.check(contents.buffers.len() + request.buffers.len())?;
            limits::SET_TENSORS.check(contents.manifest.tensor_count() + tensors.len())?;
            let bytes = tensors.encoded_bytes()
                + tensors.len() * TENSOR_BYTES
                + request.buffers.len() * size_of::<pb::BufferInfo>();
            let (memory, mut buffers) = (charge_memory(call, bytes)?, contents.buffers.clone());
            for handle in request.buffers {
                if buffers.iter().any(|buffer| buffer.buffer == handle) {
                    let problem = format!("adds buffer {handle} a second time");
                    return Err(Error::invalid("buffers", problem));
                }
                buffers.push(describe_new_buffer(call, handle)?);
            }
            let sizes: Vec<_> = buffers.iter().map(|buffer| buffer.size_bytes).collect();
            contents.manifest.extend(tensors.map(|it| wire::decode(wire::TENSOR, it)), &sizes)?;
            contents.buffers = buffers;
            contents.memory.merge(memory);
            Ok(())
        })
    }

    pub fn add_hashes(&self, call: &Call, request: pb::AddHashesRequest) -> Result<()> {
        edit(call, request.set, |contents| {
            let count = contents.hashes.len() + request.hashes.len();
            if count > contents.manifest.tensor_count() {
                return Err(contents.wrong_hash_count(count));
            }
            contents.hashes.extend(request.hashes);
            Ok(())
        })
    }

    pub fn discard(&self, call: &Call, handle: u64) -> Result<()> {
        find(call, handle).and_then(|_| call.release::<Draft>(handle)).map(drop)
    }
}

fn describe_new_buffer(call: &Call, handle: u64) -> Result<pb::BufferInfo> {
    BufferEntry::reach(call, handle, |entry, owner| match entry.buffer.kind {
        _ if owner != Owner::Lease(call.lease.id) => {
            Err(call.peer.not_the_owner("add a buffer to a set, and only to one"))
        }
        BufferKind::Shareable => Ok(entry.info()),
        BufferKind::Private => Err(not_shareable()),
        BufferKind::Published | BufferKind::Remote => {
            Err(Reason::NotResident
                .because("a set can only hold memory that this daemon allocated"))
        }
    })?
}

impl Contents {
    pub fn wrong_hash_count(&self, count: usize) -> Error {
        let tensors = self.manifest.tensor_count();
        Error::invalid(
            "hashes",
            format_args!("add up to {count}, but the draft has {tensors} tensors"),
        )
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
