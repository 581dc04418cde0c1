//! Granting, verifying, parking and evicting a committed set.

use ::npud_client::Eviction;

use super::set::npud_set;
use crate::boundary::arguments::{Output, check_flags};
use crate::boundary::error::{npud_status, report};
use crate::boundary::handles::call;
use crate::boundary::time;
use crate::client::npud_client;
use crate::names::{self, npud_grant, npud_grantee, npud_name, read_grant, read_name};

/// For `npud_set_evict`: does not wait, so that the set's importers lose its memory.
pub const NPUD_FORCE: u64 = 16;

/// Gives access to all versions of the set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_grant(
    set: *mut npud_set,
    grant: *const npud_grant,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let grant = unsafe { read_grant(grant) }?;
        call(set, async move |set| Ok(set.resident.grant(grant).await?))
    })
}

/// Removes a grant. If a running process has attached through it, all importers lose the memory.
#[unsafe(no_mangle)]
pub extern "C" fn npud_set_revoke(
    set: *mut npud_set,
    grantee: npud_grantee,
    id: u64,
) -> npud_status {
    report(|| {
        let grantee = names::grantee(grantee, id)?;
        call(set, async move |set| Ok(set.resident.revoke(grantee).await?))
    })
}

/// Hashes each tensor again, and counts those that have changed since the commit. If any has
/// changed, attaching the set then needs `NPUD_ACCEPT_CHANGED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_verify(
    client: *mut npud_client,
    name: *const npud_name,
    changed_tensors: *mut u64,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, name) =
            unsafe { (Output::new(changed_tensors, "changed_tensors")?, read_name(name)?) };
        let found = call(client, async |client| Ok(client.session.verify_set(name).await?))?;
        output.write(found.changed_count);
        Ok(())
    })
}

/// Moves a set that no process has attached into host memory. The next attach restores it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_park(
    client: *mut npud_client,
    name: *const npud_name,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let name = unsafe { read_name(name) }?;
        call(client, async |client| Ok(client.session.park_set(name).await?)).map(drop)
    })
}

/// Removes a set once its importers have detached. After a timeout, the set stays. `flags` is 0 or
/// `NPUD_FORCE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_evict(
    client: *mut npud_client,
    name: *const npud_name,
    timeout_ms: i64,
    flags: u64,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let name = unsafe { read_name(name) }?;
        check_flags(flags, NPUD_FORCE, "flags")?;
        let timeout = time::timeout(timeout_ms, "timeout_ms")?;
        let eviction = if flags == 0 { Eviction::Wait(timeout) } else { Eviction::Force };
        call(client, async move |client| Ok(client.session.evict_set(name, eviction).await?))
    })
}
