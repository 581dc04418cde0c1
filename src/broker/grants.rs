//! Grants: an owner lets another lease, user or group reach a buffer or a resident set.

use std::sync::Arc;

use futures_util::future::join_all;
use npud_proto::v1::{self as pb, Access, grantee::Who};
use parking_lot::RwLock;

use super::Call;
use super::fields::required;
use super::handles::{Object, Owner};
use super::identity::{Subject, User};
use super::share::Share;
use crate::error::{Code, Error, Result};
use crate::limits;

/// All that a grant can name a caller by.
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
        let checked = Self::default();
        for &grant in grants {
            checked.add(grant)?;
        }
        Ok(Arc::new(checked))
    }

    pub fn allow(&self, caller: Grantee<'_>, needed: Access) -> bool {
        self.0.read().iter().any(|&(who, access)| {
            access >= needed
                && match who {
                    Who::Lease(lease) => lease == caller.lease,
                    Who::Uid(uid) => caller.subject.user == User::Uid(uid),
                    Who::Gid(gid) => caller.subject.is_in_group(gid),
                }
        })
    }

    pub fn clear(&self) {
        self.0.write().clear();
    }

    fn add(&self, grant: pb::Grant) -> Result<()> {
        let who = who(grant.grantee)?;
        let access = match Access::try_from(grant.access) {
            Ok(access @ (Access::Use | Access::Attach)) => access,
            _ => {
                return Err(Error::invalid(
                    "access",
                    format_args!("is {}, not ACCESS_USE or ACCESS_ATTACH", grant.access),
                ));
            }
        };
        let mut grants = self.0.write();
        grants.retain(|(other, _)| *other != who);
        limits::GRANTS.check(grants.len() + 1)?;
        grants.push((who, access));
        Ok(())
    }
}

fn who(grantee: Option<pb::Grantee>) -> Result<Who> {
    required(grantee.and_then(|grantee| grantee.who), "grantee")
}

fn describe(who: Option<Who>) -> String {
    match who {
        // A lease's id is a secret.
        Some(Who::Lease(_)) => "a lease".to_owned(),
        Some(Who::Uid(uid)) => format!("uid {uid}"),
        Some(Who::Gid(gid)) => format!("gid {gid}"),
        None => "every importer".to_owned(),
    }
}

/// A buffer or a set, with everything that its grants open.
struct Target {
    named: (&'static str, u64),
    grants: Arc<Grants>,
    shares: Vec<Arc<Share>>,
}

impl Target {
    fn is_ended_publication(&self) -> bool {
        self.shares.iter().any(|share| share.publication.is_some() && share.is_closed())
    }
}

impl Call {
    pub(super) fn grantee(&self) -> Grantee<'_> {
        Grantee { lease: self.lease.id, subject: &self.peer.subject }
    }

    pub(super) fn not_the_owner(&self, act: &str) -> Error {
        let message = format!("only the owner may {act}");
        self.peer.refused(act, Code::PermissionDenied.because("NOT_THE_OWNER", message))
    }

    /// `target` is a kind and a handle.
    pub(super) fn audit_grants(&self, (kind, handle): (&str, u64), grants: &[pb::Grant]) {
        for grant in grants {
            let access = if grant.access() == Access::Attach { "attach" } else { "use" };
            let grantee = describe(grant.grantee.and_then(|grantee| grantee.who));
            self.peer.audit_grant("grant", format_args!("{grantee} may {access} {kind} {handle}"));
        }
    }

    pub async fn grant(&self, request: pb::GrantRequest) -> Result<pb::GrantResponse> {
        let target = match required(request.target, "buffer")? {
            pb::grant_request::Target::Buffer(buffer) => self.buffer_target(buffer),
            pb::grant_request::Target::Set(set) => self.set_target(set),
        }?;
        let grant = required(request.grant, "grant")?;
        if target.shares.is_empty() && grant.access() == Access::Attach {
            return Err(super::share::not_shareable());
        }
        target.grants.add(grant)?;
        self.audit_grants(target.named, &[grant]);
        self.broker.publication_names.announce_change();
        self.broker.set_names.announce_change();
        // It may have replaced a wider one.
        self.enforce(&target.grants, &target.shares).await?;
        Ok(pb::GrantResponse { publication_ended: target.is_ended_publication() })
    }

    pub async fn revoke(&self, request: pb::RevokeRequest) -> Result<pb::RevokeResponse> {
        let target = match required(request.target, "buffer")? {
            pb::revoke_request::Target::Buffer(buffer) => self.buffer_target(buffer),
            pb::revoke_request::Target::Set(set) => self.set_target(set),
        }?;
        if request.grantee.is_some() || !request.destroy_name {
            let who = who(request.grantee)?;
            target.grants.0.write().retain(|(other, _)| *other != who);
        }
        let (grantee, (kind, handle)) =
            (describe(request.grantee.and_then(|it| it.who)), target.named);
        self.peer.audit_grant("revoke", format_args!("{grantee} loses {kind} {handle}"));
        if request.destroy_name {
            target.shares.iter().for_each(|share| share.taint_name());
        }
        self.enforce(&target.grants, &target.shares).await?;
        Ok(pb::RevokeResponse { publication_ended: target.is_ended_publication() })
    }

    /// Shuts out the processes that were admitted by grants that are gone.
    pub(super) async fn enforce(&self, grants: &Grants, shares: &[Arc<Share>]) -> Result<()> {
        let destructions: Vec<_> =
            shares.iter().filter_map(|share| share.enforce(&self.broker, grants)).collect();
        join_all(destructions).await.into_iter().collect()
    }

    fn buffer_target(&self, handle: u64) -> Result<Target> {
        self.reachable_buffer(handle, |held, owner| match owner {
            _ if !self.owns(owner) => Err(self.not_the_owner("change a buffer's grants")),
            Owner::User(_) => Err(in_a_set("change the set's grants")),
            Owner::Lease(_) => Ok(Target {
                named: ("buffer", handle),
                grants: held.grants.clone(),
                shares: held.share.iter().cloned().collect(),
            }),
        })?
    }

    fn set_target(&self, handle: u64) -> Result<Target> {
        self.owned("set", handle, |object| match object {
            Object::Set(set) => Some(Target {
                named: ("set", handle),
                grants: set.grants.clone(),
                shares: set.shares.clone(),
            }),
            _ => None,
        })
    }
}

pub fn in_a_set(instead: &str) -> Error {
    Code::FailedPrecondition
        .because("IN_A_SET", format!("the buffer belongs to a resident set; {instead}"))
}
