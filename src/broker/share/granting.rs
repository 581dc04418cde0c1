//! `Grant` and `Revoke`, and what they do to the processes that have attached the memory.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join_all};
use npud_proto::v1::{self as pb, Access};

use super::Shares;
use super::names::Directory;
use super::state::{Share, not_shareable};
use crate::broker::access::Grants;
use crate::broker::lease::{Call, Owner};
use crate::broker::memory::{BufferEntry, in_a_set};
use crate::device::Kept;
use crate::error::Result;
use crate::records::{self, Key};

/// A buffer or a set, with all the memory that its grants give access to.
pub struct GrantTarget<'a> {
    /// The kind and the handle, for the audit log.
    pub named: (&'static str, u64),
    pub grants: Arc<Grants>,
    pub shares: Vec<Arc<Share>>,
    /// A new grant may satisfy a look-up that is waiting in this directory.
    pub names: &'a Directory,
    /// The block whose records hold the grants. Only a resident set in a keeper has one.
    pub home: Option<Arc<Kept>>,
}

impl Shares {
    pub fn grant_target(&self, call: &Call, handle: u64) -> Result<GrantTarget<'_>> {
        BufferEntry::reach(call, handle, |entry, owner| match owner {
            _ if !call.owns(owner) => Err(call.peer.not_the_owner("change a buffer's grants")),
            Owner::User(_) => Err(in_a_set("change the set's grants")),
            Owner::Lease(_) => Ok(GrantTarget {
                named: ("buffer", handle),
                grants: entry.grants.clone(),
                shares: Vec::from_iter(self.share_of(entry)),
                names: &self.publication_names,
                home: None,
            }),
        })?
    }
}

impl GrantTarget<'_> {
    pub async fn grant(self, call: &Call, grant: pb::Grant) -> Result<pb::GrantResponse> {
        if self.shares.is_empty() && grant.access() == Access::Attach {
            return Err(not_shareable());
        }
        // A grant that cannot be recorded must not take effect. A revoke always does.
        self.home.iter().try_for_each(|home| home.chip.health.check_not_stuck())?;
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
            self.shares.iter().for_each(|share| share.require_new_name());
        }
        self.apply().await?;
        Ok(pb::RevokeResponse { publication_ended: self.is_ended_publication() })
    }

    /// Records the grants, and then enforces them. Both go on if the caller leaves.
    async fn apply(&self) -> Result<()> {
        let saving = self.home.as_ref().map(|home| {
            record_grants(home, &self.grants);
            home.save()
        });
        enforce(&self.grants, &self.shares).await?;
        OptionFuture::from(saving).await.unwrap_or(Ok(()))
    }

    fn is_ended_publication(&self) -> bool {
        self.shares.iter().any(|share| share.publication.is_some() && share.is_closed())
    }
}

/// Takes access away from the processes that were whitelisted through grants that no longer exist.
/// This begins at once, and goes on if the future is dropped.
pub fn enforce(grants: &Grants, shares: &[Arc<Share>]) -> impl Future<Output = Result<()>> + use<> {
    let destructions: Vec<_> = shares.iter().filter_map(|share| share.enforce(grants)).collect();
    join_all(destructions).map(|outcomes| outcomes.into_iter().collect())
}

pub fn record_grants(home: &Kept, grants: &Grants) {
    grants.with_list(|grants| home.write(&Key::Grants, &records::Grants { grants }));
}
