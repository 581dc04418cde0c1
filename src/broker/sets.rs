//! Resident sets: a draft of one lease becomes, in one step, a set that outlives it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::join_all;
use npud_proto::v1::{self as pb, Access};
use parking_lot::Mutex;

use super::directory::{Listing, Name, not_found};
use super::fields::{duration, within};
use super::grants::Grants;
use super::handles::{Object, Owner, unknown};
use super::manifest::Manifest;
use super::share::{Share, not_shareable};
use super::{Broker, Call};
use crate::device::BufferKind;
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::quota::{Charge, Payer, Resource};

/// Empty once it has been committed.
pub struct Draft(Mutex<Option<Contents>>);

struct Contents {
    listing: Listing,
    buffers: Vec<pb::BufferInfo>,
    manifest: Manifest,
    _charge: Charge,
}

pub struct ResidentSet {
    handle: u64,
    contents: Contents,
    metadata: BTreeMap<String, String>,
    commit_time: SystemTime,
    /// Its buffers have these same ones.
    pub grants: Arc<Grants>,
    pub shares: Vec<Arc<Share>>,
}

impl ResidentSet {
    /// Evicts it by force. The names are destroyed in the background.
    pub fn unlist(&self, broker: &Broker, cause: &Error) {
        for share in &self.shares {
            share.end(broker, cause);
            tokio::spawn(share.expel());
            broker.handles.remove(share.handle);
        }
        broker.handles.remove(self.handle);
        self.contents.listing.release();
        self.log("set evicted by force");
    }

    fn log(&self, event: &str) {
        let Name { owner, namespace, name } = &self.contents.listing.name;
        tracing::info!(%owner, namespace, name, "{event}");
    }

    pub fn summary(&self) -> pb::SetSummary {
        let Contents { listing, buffers, manifest, .. } = &self.contents;
        let importers: HashSet<_> =
            self.shares.iter().flat_map(|share| share.importers()).collect();
        pb::SetSummary {
            set: self.handle,
            name: Some((&listing.name).into()),
            devices: buffers
                .iter()
                .map(|buffer| buffer.device)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            size_bytes: buffers.iter().map(|buffer| buffer.size_bytes).sum(),
            tensor_count: manifest.tensor_count() as u64,
            importers: u32::try_from(importers.len()).unwrap_or(u32::MAX),
            commit_time: Some(self.commit_time.into()),
            evicting: self.shares.iter().any(|share| share.is_barred()),
        }
    }
}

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
        handles.insert(self, std::iter::once((handle, draft)))?;
        Ok(handle)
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

    fn draft(&self, handle: u64) -> Result<Arc<Draft>> {
        self.owned("set", handle, |object| match object {
            Object::Set(_) => Some(Err(already_committed())),
            other => as_draft(other).map(Ok),
        })?
    }

    fn administers(&self, set: &ResidentSet) -> bool {
        set.contents.buffers.iter().all(|buffer| self.peer.is_admin_on(buffer.device))
    }

    /// A committed set that the caller owns or was granted. An admin sees all, but not their memory.
    fn visible_set(&self, handle: u64) -> Option<Arc<ResidentSet>> {
        self.broker.handles.peek(handle, |entry| match &entry.object {
            Object::Set(set)
                if self.owns(entry.owner)
                    || self.administers(set)
                    || set.grants.allow(self.grantee(), Access::Use) =>
            {
                Some(set.clone())
            }
            _ => None,
        })
    }

    pub async fn lookup_set(&self, request: pb::LookupSetRequest) -> Result<pb::LookupSetResponse> {
        let (name, wait) = (self.name(request.name)?, duration(request.wait, "wait")?);
        let names = &self.broker.set_names;
        let found = self.await_name(names, wait, || self.visible_set(names.find(&name)?)).await?;
        let set = found.ok_or_else(|| not_found(&name, "committed set", wait))?;
        Ok(pb::LookupSetResponse {
            summary: Some(set.summary()),
            buffers: set.contents.buffers.clone(),
            metadata: set.metadata.clone(),
        })
    }

    pub fn read_manifest(
        &self,
        request: &pb::ReadManifestRequest,
    ) -> Result<pb::ReadManifestResponse> {
        let Some(set) = self.visible_set(request.set) else {
            self.draft(request.set)?;
            return Err(
                Code::FailedPrecondition.because("NOT_COMMITTED", "the set is still a draft")
            );
        };
        set.contents.manifest.page(&request.page_token, request.page_size)
    }

    pub fn list_sets(&self, namespace: &str) -> Vec<pb::SetSummary> {
        let sets = self
            .broker
            .set_names
            .handles()
            .into_iter()
            .filter_map(|handle| self.visible_set(handle));
        sets.filter(|set| namespace.is_empty() || set.contents.listing.name.namespace == namespace)
            .map(|set| set.summary())
            .collect()
    }

    pub async fn evict_set(&self, request: pb::EvictSetRequest) -> Result<()> {
        let (name, timeout) = (self.name(request.name)?, duration(request.timeout, "timeout")?);
        let broker = &self.broker;
        let set = broker.set_names.find(&name).and_then(|handle| self.visible_set(handle));
        let set = set.ok_or_else(|| name.unknown("committed set"))?;
        if name.owner != self.peer.user() && !self.administers(&set) {
            return Err(self.not_the_owner("evict a set, or an admin"));
        }
        let _barred: Vec<_> = set.shares.iter().map(Share::bar).collect();
        if !request.force {
            let emptied = join_all(set.shares.iter().map(|share| share.emptied()));
            // Or a forced eviction has overtaken this one.
            let gone = broker.set_names.retry(Some(std::time::Duration::MAX), || {
                self.visible_set(set.handle).is_none().then_some(())
            });
            let over = async {
                tokio::select! { _ = emptied => {}, _ = gone => {} }
            };
            if self.while_leased(within(timeout, over).map(Ok)).await?.is_none() {
                let message = format!(
                    "{} processes still have the set attached; it stays",
                    set.summary().importers
                );
                return Err(Code::DeadlineExceeded.because("STILL_IN_USE", message));
            }
        }
        let cause = Code::Aborted.because("EVICTED", format!("the set {name} was evicted"));
        let mut expulsions = Vec::new();
        for share in &set.shares {
            if request.force {
                share.end(broker, &cause);
                // In a task, so that it runs to its end even if this call is cancelled.
                expulsions.push(tokio::spawn(share.expel()));
            }
            share.stop_admitting(cause.clone());
            broker.handles.remove(share.handle);
        }
        broker.handles.remove(set.handle);
        set.contents.listing.release();
        if name.owner != self.peer.user() {
            self.peer.audit_admin("evict a set", format_args!("{name}, of user {}", name.owner));
        }
        set.log(if request.force { "set evicted by force" } else { "set evicted" });
        join_all(expulsions)
            .await
            .into_iter()
            .try_for_each(|outcome| outcome.unwrap_or_else(|_| Err(Error::stopping())))
    }
}

fn already_committed() -> Error {
    Code::FailedPrecondition
        .because("COMMITTED", "the set has been committed, and can only be evicted")
}
