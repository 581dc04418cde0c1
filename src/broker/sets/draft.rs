//! A set that its lease is still filling, and the one step that commits it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use npud_proto::v1 as pb;
use parking_lot::Mutex;

use super::{Contents, ResidentSet};
use crate::broker::Call;
use crate::broker::fields::duration;
use crate::broker::grants::Grants;
use crate::broker::handles::{Object, Owner, unknown};
use crate::broker::manifest::Manifest;
use crate::broker::share::not_shareable;
use crate::device::BufferKind;
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::quota::{Payer, Resource};

/// Empty once it has been committed.
pub struct Draft(Mutex<Option<Contents>>);

fn as_draft(object: &Object) -> Option<Arc<Draft>> {
    match object {
        Object::Draft(draft) => Some(draft.clone()),
        _ => None,
    }
}

impl Call {
    pub async fn create_set(&self, request: pb::CreateSetRequest) -> Result<u64> {
        let (name, wait) = (self.own_name(request.name)?, duration(request.wait, "wait")?);
        let (names, handles) = (&self.broker.set_names, &self.broker.handles);
        let handle = handles.mint();
        let attempt = || match names.take(&name, handle) {
            Ok(listing) => Some(Ok(listing)),
            Err(holder) => handles.peek(holder, |entry| {
                matches!(entry.object, Object::Set(_)).then(|| Err(name.taken("a committed set")))
            }),
        };
        let listing = self.await_name(names, wait, attempt).await?;
        let listing = listing.ok_or_else(|| name.taken("another creator's draft"))??;
        limits::SETS.check(names.count())?;
        let _charge = self.peer.charge(Resource::Sets, 1)?;
        let contents =
            Contents { listing, buffers: Vec::new(), manifest: Manifest::default(), _charge };
        let draft = Object::Draft(Arc::new(Draft(Mutex::new(Some(contents)))));
        self.add_as(handle, draft)
    }

    pub fn extend_set(&self, request: pb::ExtendSetRequest) -> Result<()> {
        let draft = self.draft(request.set)?;
        let mut contents = draft.0.lock();
        let contents = contents.as_mut().ok_or_else(already_committed)?;
        limits::SET_BUFFERS.check(contents.buffers.len() + request.buffers.len())?;
        let mut buffers = contents.buffers.clone();
        for handle in request.buffers {
            if buffers.iter().any(|buffer| buffer.buffer == handle) {
                return Err(Error::invalid(
                    "buffers",
                    format_args!("adds buffer {handle} a second time"),
                ));
            }
            buffers.push(self.reachable_buffer(
                handle,
                |held, owner| match held.buffer.kind {
                    _ if owner != Owner::Lease(self.lease.id) => {
                        Err(self.not_the_owner("add a buffer to a set, and only to one"))
                    }
                    BufferKind::Shareable => Ok(held.info(handle)),
                    BufferKind::Private => Err(not_shareable()),
                    BufferKind::Published | BufferKind::Remote => {
                        Err(Code::FailedPrecondition.because(
                            "NOT_RESIDENT",
                            "a set can only hold memory that this daemon allocated",
                        ))
                    }
                },
            )??);
        }
        let sizes: Vec<_> = buffers.iter().map(|buffer| buffer.size_bytes).collect();
        contents.manifest.extend(request.tensors, &sizes)?;
        contents.buffers = buffers;
        Ok(())
    }

    pub async fn commit_set(&self, request: pb::CommitSetRequest) -> Result<()> {
        limits::METADATA_BYTES.check(npud_proto::metadata_bytes(&request.metadata))?;
        let set = self.commit(request.set, request.metadata, Grants::new(&request.grants)?)?;
        self.audit_grants(("set", set.handle), &request.grants);
        self.broker.set_names.announce_change();
        set.log("set committed");
        // The set's grants have replaced those of its buffers.
        self.enforce(&set.grants, &set.shares).await
    }

    /// The lease's lock keeps a `Free` or the lease's end from coming in between.
    fn commit(
        &self,
        handle: u64,
        metadata: BTreeMap<String, String>,
        grants: Arc<Grants>,
    ) -> Result<Arc<ResidentSet>> {
        let draft = self.draft(handle)?;
        let mut slot = draft.0.lock();
        let mut owned = self.lease.handles.lock();
        let owned = owned
            .as_mut()
            .filter(|owned| owned.contains(&handle))
            .ok_or_else(|| unknown("set", handle))?;
        let buffers = &slot.as_ref().ok_or_else(already_committed)?.buffers;
        if buffers.is_empty() {
            return Err(Code::FailedPrecondition.because("EMPTY_SET", "the draft has no buffer"));
        }
        if let Some(gone) = buffers.iter().find(|buffer| !owned.contains(&buffer.buffer)) {
            let message = format!(
                "the draft's buffer {} has been freed, or has gone to another set",
                gone.buffer
            );
            return Err(Code::FailedPrecondition.because("BUFFER_FREED", message));
        }
        let mut contents = slot.take().ok_or_else(already_committed)?;
        contents.manifest = contents.manifest.finished();

        let (handles, owner) = (&self.broker.handles, Owner::User(self.peer.user()));
        let mut shares = Vec::new();
        for info in &contents.buffers {
            owned.remove(&info.buffer);
            shares.extend(handles.change(info.buffer, |entry| {
                let Object::Buffer(held) = &mut entry.object else { return None };
                // An attach that is under way may still hold these.
                held.grants.clear();
                (entry.owner, held.grants) = (owner, grants.clone());
                held.share.clone()
            }));
        }
        let set = Arc::new(ResidentSet {
            handle,
            contents,
            metadata,
            commit_time: SystemTime::now(),
            grants,
            shares,
        });
        owned.remove(&handle);
        handles.change(handle, |entry| {
            entry.owner = owner;
            Some(std::mem::replace(&mut entry.object, Object::Set(set.clone())))
        });
        Ok(set)
    }

    pub fn discard_set(&self, handle: u64) -> Result<()> {
        self.draft(handle)?;
        self.take("set", handle, as_draft).map(drop)
    }

    pub(super) fn draft(&self, handle: u64) -> Result<Arc<Draft>> {
        self.owned("set", handle, |object| match object {
            Object::Set(_) => Some(Err(already_committed())),
            other => as_draft(other).map(Ok),
        })?
    }
}

fn already_committed() -> Error {
    Code::FailedPrecondition
        .because("COMMITTED", "the set has been committed, and can only be evicted")
}
