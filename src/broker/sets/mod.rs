//! Resident sets: named tensors that outlive the lease that made them.

mod draft;
mod manifest;
mod recovery;
mod resident;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use npud_proto::v1::{self as pb, Access};

pub use manifest::Manifest;
pub use recovery::Recovery;
pub use resident::ResidentSet;

use super::fields::{duration, within};
use super::lease::Call;
use super::share::{Directory, GrantTarget, Name, Share, Shares};
use crate::error::{Because, Reason, Result};

pub struct Sets {
    names: Arc<Directory>,
    shares: Arc<Shares>,
}

/// Returns a committed set that the caller owns or has a grant for. An admin sees every set, but
/// cannot use its memory.
fn visible_set(call: &Call, handle: u64) -> Option<Arc<ResidentSet>> {
    let (set, owner) =
        call.lease.handles.peek(handle, |it| Some((it.to_kind::<ResidentSet>()?, it.owner)))?;
    let is_granted = || set.grants.allow(call.grantee(), Access::Use);
    (call.owns(owner) || set.is_administered_by(&call.peer) || is_granted()).then_some(set)
}

impl Sets {
    pub fn new(shares: Arc<Shares>) -> Self {
        Self { names: Arc::default(), shares }
    }

    pub async fn lookup(
        &self,
        call: &Call,
        request: pb::LookupSetRequest,
    ) -> Result<pb::LookupSetResponse> {
        let (name, wait) = (Name::parse(call, request.name)?, duration(request.wait, "wait")?);
        let set = self
            .names
            .look_up(call, &name, "committed set", wait, |it| visible_set(call, it))
            .await?;
        // A caller must not rely on a set that a crash could still undo.
        set.save().await?;
        let (buffers, metadata) = (set.contents.buffers.clone(), set.metadata.clone());
        Ok(pb::LookupSetResponse { summary: Some(set.summary()), buffers, metadata })
    }

    pub fn read_manifest(
        &self,
        call: &Call,
        request: &pb::ReadManifestRequest,
    ) -> Result<pb::ReadManifestResponse> {
        let Some(set) = visible_set(call, request.set) else {
            draft::find(call, request.set)?;
            return Err(Reason::NotCommitted.because("the set is still a draft"));
        };
        set.contents.manifest.page(&request.page_token, request.page_size)
    }

    pub fn list(&self, call: &Call, namespace: &str) -> Vec<pb::SetSummary> {
        let sets = self.names.handles().into_iter().filter_map(|handle| visible_set(call, handle));
        sets.filter(|set| namespace.is_empty() || set.contents.listing.name.namespace == namespace)
            .map(|set| set.summary())
            .collect()
    }

    pub fn grant_target(&self, call: &Call, handle: u64) -> Result<GrantTarget<'_>> {
        let set = call.get::<ResidentSet>(handle)?;
        let (grants, shares) = (set.grants.clone(), set.shares.clone());
        Ok(GrantTarget {
            named: ("set", handle),
            grants,
            shares,
            names: &self.names,
            home: set.home(),
        })
    }

    pub async fn evict(&self, call: &Call, request: pb::EvictSetRequest) -> Result<()> {
        let (name, timeout) =
            (Name::parse(call, request.name)?, duration(request.timeout, "timeout")?);
        let set = self.names.find(&name).and_then(|handle| visible_set(call, handle));
        let set = set.ok_or_else(|| name.unknown("committed set"))?;
        if name.owner != call.peer.user() && !set.is_administered_by(&call.peer) {
            return Err(call.peer.not_the_owner("evict a set, or an admin"));
        }
        let _evicting: Vec<_> = set.shares.iter().map(Share::begin_eviction).collect();
        let may_evict = async {
            tokio::select! {
                _ = join_all(set.shares.iter().map(|share| share.all_detached())) => {}
                // A forced eviction may remove the set while this one waits.
                () = self.names.until(|| visible_set(call, set.handle).is_none().then_some(())) => {}
            }
        };
        if !request.force && call.while_leased(within(timeout, may_evict).map(Ok)).await?.is_none()
        {
            let importers = set.summary().importers;
            let message =
                format!("the set stays, since processes still have it attached ({importers})");
            return Err(Reason::StillInUse.because(message));
        }
        // A stop also ends the wait, but it must not remove a keeper's set. If a stop begins after
        // this check, the blocks are still here for the records to be erased.
        let _blocks: Vec<_> = set.shares.iter().filter_map(|share| share.kept()).collect();
        self.shares.check_not_stopping()?;
        let cause = Reason::Evicted.because(format!("the set {name} was evicted"));
        let destructions = set.evict(&cause, request.force);
        if name.owner != call.peer.user() {
            call.peer.audit_admin("evict a set", format_args!("{name}, of user {}", name.owner));
        }
        join_all(destructions).await.into_iter().try_for_each(|outcome| outcome?)
    }
}
