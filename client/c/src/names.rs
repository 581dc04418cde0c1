//! Names and grants.

use std::ffi::c_char;

use ::npud_client::{Access, Grant, Grantee, Name, SharedUser};

use crate::boundary::arguments::{array, check_pointer, optional_text, text};
use crate::boundary::error::{Error, Result};

/// The name of a set or of a publication.
#[repr(C)]
pub struct npud_name {
    pub name: *const c_char,
    /// NULL means "default".
    pub name_space: *const c_char,
    /// The user whose namespace it is: a uid in decimal, `cert:NAME`, `container-root` or
    /// `plain-tcp`. NULL means the caller.
    pub owner: *const c_char,
}

/// Who receives a grant: `NPUD_USER`, `NPUD_GROUP` or `NPUD_LEASE`.
pub type npud_grantee = u32;
/// A user, by the uid on the host. Root in a container is not uid 0.
pub const NPUD_USER: npud_grantee = 1;
/// A group, by the gid on the host.
pub const NPUD_GROUP: npud_grantee = 2;
/// One client, by the `lease` of its `npud_client_info`.
pub const NPUD_LEASE: npud_grantee = 3;

/// What a grant allows: `NPUD_USE` or `NPUD_ATTACH`.
pub type npud_access = u32;
/// The grantee may read, write, signal and wait through the daemon.
pub const NPUD_USE: npud_access = 1;
/// The grantee may also map the memory.
pub const NPUD_ATTACH: npud_access = 2;

/// Gives others access. A grant replaces any earlier grant to the same grantee.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct npud_grant {
    pub grantee: npud_grantee,
    pub access: npud_access,
    /// The uid, the gid or the lease.
    pub id: u64,
}

/// # Safety
///
/// `name` must follow the header's rules for pointers.
pub(crate) unsafe fn read_name(name: *const npud_name) -> Result<Name> {
    check_pointer(name, "name")?;
    // SAFETY: the caller's promise, and the check above.
    let (namespace, owner, name) = unsafe {
        let npud_name { name, name_space, owner } = name.read();
        let namespace = optional_text(name_space, "name->name_space")?;
        (namespace, optional_text(owner, "name->owner")?, text(name, "name->name")?)
    };
    let mut name = Name::new(namespace.unwrap_or_default(), name);
    let Some(owner) = owner else { return Ok(name) };
    match (owner.as_str(), owner.strip_prefix("cert:"), owner.parse()) {
        ("container-root", ..) => name.set_owner_shared(SharedUser::ContainerRoot),
        ("plain-tcp", ..) => name.set_owner_shared(SharedUser::PlainTcp),
        (_, Some(common), _) if !common.is_empty() => name.owner_certificate = common.to_owned(),
        (.., Ok(uid)) => name.owner_uid = Some(uid),
        _ => {
            return Err(Error::invalid(format!(
                "`name->owner` is {owner:?}, and not a uid, cert:NAME, container-root or plain-tcp"
            )));
        }
    }
    Ok(name)
}

pub(crate) fn grantee(grantee: npud_grantee, id: u64) -> Result<Grantee> {
    let narrow = || u32::try_from(id).map_err(|_| Error::invalid(format!("{id} is no uid or gid")));
    match grantee {
        NPUD_USER => narrow().map(Grantee::Uid),
        NPUD_GROUP => narrow().map(Grantee::Gid),
        NPUD_LEASE => Ok(Grantee::Lease(id)),
        _ => Err(Error::invalid(format!(
            "`grantee` is {grantee}, and not NPUD_USER, NPUD_GROUP or NPUD_LEASE"
        ))),
    }
}

impl npud_grant {
    fn decode(self) -> Result<Grant> {
        let access = match self.access {
            NPUD_USE => Access::Use,
            NPUD_ATTACH => Access::Attach,
            other => {
                let message = format!("`access` is {other}, and not NPUD_USE or NPUD_ATTACH");
                return Err(Error::invalid(message));
            }
        };
        Ok(Grant::new(grantee(self.grantee, self.id)?, access))
    }
}

/// # Safety
///
/// `grant` must follow the header's rules for pointers.
pub(crate) unsafe fn read_grant(grant: *const npud_grant) -> Result<Grant> {
    // SAFETY: the caller's promise.
    unsafe { array(grant, 1, "grant") }?[0].decode()
}

/// # Safety
///
/// `grants` must follow the header's rules for pointers.
pub(crate) unsafe fn read_grants(grants: *const npud_grant, count: usize) -> Result<Vec<Grant>> {
    // SAFETY: the caller's promise.
    unsafe { array(grants, count, "grants") }?.iter().map(|grant| grant.decode()).collect()
}
