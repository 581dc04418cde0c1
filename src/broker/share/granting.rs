//! `Grant` and `Revoke`, and what they do to the processes that have attached the memory.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use npud_proto::v1::{self as pb, Access};

use super::Shares;
use super::names::Directory;
use super::state::{Share, not_shareable};
use crate::broker::access::Grants;
use crate::broker::lease::{Call, Owner};
use crate::broker::memory::{BufferEntry, in_a_set};
use crate::device::Home;
use crate::error::Result;
use crate::records::{self, Key};

/// The memory that grants give access to, and the places where keepers hold those grants.
#[derive(Default)]
pub struct GrantScope {
    pub shares: Vec<Arc<Share>>,
    pub homes: Vec<Arc<Home>>,
}

/// A buffer or a set.
pub struct GrantTarget<'a> {
    /// The kind and the handle, for the audit log.
    pub named: (&'static str, u64),
    pub grants: Arc<Grants>,
    pub is_shareable: bool,
    /// A set can move at any time, so its scope is read after its grants have changed.
    pub scope: Box<dyn Fn() -> GrantScope + Send + Sync>,
    /// A new grant may satisfy a look-up that is waiting in this directory.
    pub names: &'a Directory,
}

impl Shares {
    pub fn grant_target(&self, call: &Call, handle: u64) -> Result<GrantTarget<'_>> {
        BufferEntry::reach(call, handle, |entry, owner| match owner {
            _ if !call.owns(owner) => Err(call.peer.not_the_owner("change a buffer's grants")),
            Owner::User(_) => Err(in_a_set("change the set's grants")),
            Owner::Lease(_) => {
                let shares = Vec::from_iter(self.share_of(entry));
                Ok(GrantTarget {
                    named: ("buffer", handle),
                    grants: entry.grants.clone(),
                    is_shareable: !shares.is_empty(),
                    scope: Box::new(move || GrantScope { shares: shares.clone(), homes: vec![] }),
                    names: &self.publication_names,
                })
            }
        })?
    }
}

impl GrantTarget<'_> {
    pub async fn grant(self, call: &Call, grant: pb::Grant) -> Result<pb::GrantResponse> {
        if !self.is_shareable && grant.access() == Access::Attach {
            return Err(not_shareable());
        }
        // A grant that cannot be recorded must not take effect. A revoke always does.
        (self.scope)().homes.iter().try_for_each(|home| home.chip.health.check_not_stuck())?;
        self.grants.add(grant)?;
        call.peer.audit_grants(self.named, &[grant]);
        self.names.announce_change();
        // The grant may have replaced a wider one.
        self.apply().await?;
        Ok(pb::GrantResponse { publication_ended: self.is_ended_publication() })
    }

    pub async fn revoke(
        self,
        call: &Call,
        grantee: Option<pb::Grantee>,
        destroy_name: bool,
    ) -> Result<pb::RevokeResponse> {
        if grantee.is_some() || !destroy_name {
            self.grants.remove(grantee)?;
        }
        call.peer.audit_revoke(self.named, grantee);
        if destroy_name {
            (self.scope)().shares.iter().for_each(|share| share.require_new_name());
        }
        self.apply().await?;
        Ok(pb::RevokeResponse { publication_ended: self.is_ended_publication() })
    }

    /// Records the grants, and then enforces them. Both go on if the caller leaves.
    async fn apply(&self) -> Result<()> {
        let GrantScope { shares, homes } = (self.scope)();
        homes.iter().for_each(|home| record_grants(home, &self.grants));
        let saves: Vec<_> = homes.iter().map(|home| home.save_if_alive()).collect();
        enforce(&self.grants, &shares).await?;
        try_join_all(saves).await.map(drop)
    }

    fn is_ended_publication(&self) -> bool {
        (self.scope)().shares.iter().any(|share| share.publication.is_some() && share.is_closed())
    }
}

/// Takes access away from the processes that were whitelisted through grants that no longer exist.
/// This begins at once, and goes on if the future is dropped.
pub fn enforce(grants: &Grants, shares: &[Arc<Share>]) -> impl Future<Output = Result<()>> + use<> {
    let destructions: Vec<_> = shares.iter().filter_map(|share| share.enforce(grants)).collect();
    join_all(destructions).map(|outcomes| outcomes.into_iter().collect())
}

pub fn record_grants(home: &Home, grants: &Grants) {
    grants.with_list(|grants| home.write(&Key::Grants, &records::Grants { grants }));
}
