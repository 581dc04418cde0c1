//! Resident sets: named tensors that outlive the lease that made them.

mod draft;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::join_all;
use npud_proto::v1::{self as pb, Access};
use tokio::task::JoinHandle;

pub use draft::Draft;

use super::directory::{Listing, Name, not_found};
use super::fields::{duration, within};
use super::grants::Grants;
use super::handles::Object;
use super::manifest::Manifest;
use super::share::Share;
use super::{Broker, Call};
use crate::error::{Code, Error, Result};
use crate::quota::Charge;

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
    /// Takes it out of the daemon. With `force`, its names are destroyed under their importers, in
    /// tasks that run to their end whether or not anyone waits for them.
    pub fn evict(
        &self,
        broker: &Broker,
        cause: &Error,
        force: bool,
    ) -> Vec<JoinHandle<Result<()>>> {
        let mut expulsions = Vec::new();
        for share in &self.shares {
            if force {
                share.end(broker, cause);
                expulsions.push(tokio::spawn(share.expel()));
            }
            share.stop_admitting(cause.clone());
            broker.handles.remove(share.handle);
        }
        broker.handles.remove(self.handle);
        self.contents.listing.release();
        self.log(if force { "set evicted by force" } else { "set evicted" });
        expulsions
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

impl Call {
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
                    "the set stays, since processes still have it attached ({})",
                    set.summary().importers
                );
                return Err(Code::DeadlineExceeded.because("STILL_IN_USE", message));
            }
        }
        let cause = Code::Aborted.because("EVICTED", format!("the set {name} was evicted"));
        let expulsions = set.evict(broker, &cause, request.force);
        if name.owner != self.peer.user() {
            self.peer.audit_admin("evict a set", format_args!("{name}, of user {}", name.owner));
        }
        join_all(expulsions)
            .await
            .into_iter()
            .try_for_each(|outcome| outcome.unwrap_or_else(|_| Err(Error::stopping())))
    }
}
