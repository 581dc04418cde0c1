//! Grants, by which an owner lets another lease, user or group use a buffer or a resident set.

use std::sync::Arc;

use npud_proto::v1::{self as pb, Access, grantee::Who};
use parking_lot::RwLock;

use super::identity::{Subject, User};
use crate::broker::fields::required;
use crate::error::{Error, Result};
use crate::limits;

/// Everything by which a grant can name a caller.
#[derive(Clone, Copy)]
pub struct Grantee<'a> {
    pub lease: u64,
    pub subject: &'a Subject,
}

#[derive(Default)]
pub struct Grants(RwLock<Vec<(Who, Access)>>);

impl Grants {
    pub fn new(grants: &[pb::Grant]) -> Result<Arc<Self>> {
        limits::GRANTS.check(grants.len())?;
        let checked = Arc::new(Self::default());
        grants.iter().try_for_each(|&grant| checked.add(grant)).map(|()| checked)
    }

    /// Takes grants that an earlier daemon has accepted, whatever the limits are now.
    pub fn of_record(grants: &[pb::Grant]) -> Arc<Self> {
        let grants = grants.iter().filter_map(|it| Some((it.grantee?.who?, it.access())));
        Arc::new(Self(RwLock::new(grants.collect())))
    }

    pub fn allow(&self, caller: Grantee<'_>, needed: Access) -> bool {
        let names_caller = |who| match who {
            Who::Lease(lease) => lease == caller.lease,
            Who::Uid(uid) => caller.subject.user == User::Uid(uid),
            Who::Gid(gid) => caller.subject.is_in_group(gid),
        };
        self.0.read().iter().any(|&(who, access)| access >= needed && names_caller(who))
    }

    pub fn name_lease(&self, lease: u64) -> bool {
        self.0.read().iter().any(|&(who, _)| who == Who::Lease(lease))
    }

    /// The grant replaces an earlier grant for the same grantee.
    pub fn add(&self, grant: pb::Grant) -> Result<()> {
        let (who, access) = (who(grant.grantee)?, grant.access());
        if access == Access::Unspecified {
            return Err(Error::not_one_of("access", grant.access, "ACCESS_USE or ACCESS_ATTACH"));
        }
        let mut grants = self.0.write();
        grants.retain(|(other, _)| *other != who);
        limits::GRANTS.check(grants.len() + 1).map(|_| grants.push((who, access)))
    }

    /// Adds all of the other grants, or none.
    pub fn add_all(&self, others: &Self) -> Result<()> {
        let (others, mut grants) = (others.0.read().clone(), self.0.write());
        let is_kept = |(who, _): &&(Who, Access)| others.iter().all(|(other, _)| other != who);
        let all: Vec<_> = grants.iter().filter(is_kept).chain(&others).copied().collect();
        limits::GRANTS.check(all.len()).map(|_| *grants = all)
    }

    pub fn remove(&self, grantee: Option<pb::Grantee>) -> Result<()> {
        who(grantee).map(|who| self.0.write().retain(|(other, _)| *other != who))
    }

    /// The grants cannot change while `look` runs, so records that it writes keep their order.
    pub fn with_list(&self, look: impl FnOnce(Vec<pb::Grant>)) {
        let grants = self.0.read();
        look(grants.iter().map(|&(who, access)| pb::Grant::new(who, access)).collect());
    }

    pub fn clear(&self) {
        self.0.write().clear();
    }
}

fn who(grantee: Option<pb::Grantee>) -> Result<Who> {
    required(grantee.and_then(|grantee| grantee.who), "grantee")
}
