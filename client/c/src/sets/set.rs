//! Finding and attaching a set, and following what happens to it.

use std::ffi::{c_char, c_int};

use ::npud_client::{AttachOptions, AttachedSet, FindOptions, Name, Reason, ResidentSet};

use super::contents::Contents;
use crate::boundary::arguments::{Output, check_flags, optional_text};
use crate::boundary::error::npud_status::{NPUD_DEADLINE_EXCEEDED, NPUD_FAILED_PRECONDITION};
use crate::boundary::error::{Error, Result, npud_status, report};
use crate::boundary::handles::{self, Object, call};
use crate::boundary::structs::{Growing, read_options};
use crate::boundary::time::{self, within};
use crate::client::{Session, npud_client};
use crate::loss::{self, Attached};
use crate::names::{npud_name, read_name};

/// For `npud_set_attach`: attaches the set even if a verification has found changes in it.
pub const NPUD_ACCEPT_CHANGED: u64 = 4;
/// For `npud_set_lookup`: does not restore a parked set, and does not count as a use of the set.
pub const NPUD_LEAVE_PARKED: u64 = 8;

/// One version of a resident set, as it was when it was looked up. It may be attached.
pub struct npud_set {
    pub(super) session: Session,
    pub(super) resident: ResidentSet,
    pub(super) attached: Option<AttachedSet>,
    pub(super) contents: Contents,
}

impl npud_set {
    fn attached(&self) -> Result<&AttachedSet> {
        let message = "the set was only looked up; `npud_set_attach` gives one that is attached";
        let refusal = || Error::new(NPUD_FAILED_PRECONDITION, Reason::InvalidField, message);
        self.attached.as_ref().ok_or_else(refusal)
    }
}

impl Object for npud_set {
    const KIND: &str = "set";

    async fn release(self) -> Result<()> {
        let detached = match self.attached {
            Some(attached) => attached.detach().await,
            None => Ok(()),
        };
        self.session.leave(detached).await
    }
}

impl Attached for npud_set {
    fn loss(&self) -> Result<impl Future<Output = ::npud_client::Error> + Send> {
        Ok(self.attached()?.lost())
    }
}

#[repr(C)]
pub struct npud_set_options {
    pub struct_size: usize,
    /// A set with another fingerprint gives the reason "FINGERPRINT_MISMATCH". NULL accepts any.
    pub fingerprint: *const c_char,
    /// How long to wait for the set to appear.
    pub wait_ms: i64,
    pub flags: u64,
}

// SAFETY: each field is an integer or a pointer of 8 bytes.
unsafe impl Growing for npud_set_options {
    const FIRST_SIZE: usize = 32;
}

/// Returns whether the options have `flag`, which is the only one that they may have.
///
/// # Safety
///
/// Both pointers must follow the header's rules.
unsafe fn read_request(
    name: *const npud_name,
    options: *const npud_set_options,
    flag: u64,
) -> Result<(Name, FindOptions, bool)> {
    // SAFETY: the caller's promise.
    let (name, options) = unsafe { (read_name(name)?, read_options(options)?) };
    // SAFETY: the caller's promise.
    let fingerprint = unsafe { optional_text(options.fingerprint, "options->fingerprint") }?;
    check_flags(options.flags, flag, "options->flags")?;
    let find = FindOptions { wait: time::wait(options.wait_ms)?, fingerprint, leave_parked: false };
    Ok((name, find, options.flags != 0))
}

/// Finds a set and maps all of it into this process. No tensor is copied. A parked set is restored
/// first. `options` may be NULL, and its flags are 0 or `NPUD_ACCEPT_CHANGED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_attach(
    client: *mut npud_client,
    name: *const npud_name,
    options: *const npud_set_options,
    set: *mut *mut npud_set,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, (name, FindOptions { wait, fingerprint, .. }, accept_changed)) = unsafe {
            (Output::for_handle(set, "set")?, read_request(name, options, NPUD_ACCEPT_CHANGED)?)
        };
        output.write_handle(call(client, async move |client| {
            let options = AttachOptions { wait, fingerprint, accept_changed };
            let (resident, mut attached) = client.session.attach_set(name, options).await?;
            let contents = Contents::new(&resident, std::mem::take(&mut attached.tensors));
            let (session, attached) = (client.session.clone(), Some(attached));
            Ok(npud_set { session, resident, attached, contents })
        })?)
    })
}

/// Finds a set and reads its manifest, but maps nothing. This needs no CANN, and also works over a
/// network. `options` may be NULL, and its flags are 0 or `NPUD_LEAVE_PARKED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_lookup(
    client: *mut npud_client,
    name: *const npud_name,
    options: *const npud_set_options,
    set: *mut *mut npud_set,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, (name, options, leave_parked)) = unsafe {
            (Output::for_handle(set, "set")?, read_request(name, options, NPUD_LEAVE_PARKED)?)
        };
        output.write_handle(call(client, async move |client| {
            let options = FindOptions { leave_parked, ..options };
            let resident = client.session.find_set(name, options).await?;
            let contents = Contents::new(&resident, resident.manifest().await?);
            Ok(npud_set { session: client.session.clone(), resident, attached: None, contents })
        })?)
    })
}

/// Waits until an attached set's memory is lost, and then returns `NPUD_MEMORY_LOST`. The error's
/// reason is the cause, such as "EVICTED". It returns `NPUD_OK` if no loss is known after
/// `timeout_ms`. If a keeper holds the memory, the end of the daemon is no loss.
#[unsafe(no_mangle)]
pub extern "C" fn npud_set_watch(set: *mut npud_set, timeout_ms: i64) -> npud_status {
    loss::watch(set, timeout_ms)
}

/// Opens a descriptor for `poll` or `epoll`, which becomes readable when an attached set's memory
/// is lost. `npud_set_watch` then gives the cause. The caller must `close` the descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_open_loss_fd(set: *mut npud_set, fd: *mut c_int) -> npud_status {
    // SAFETY: the header's rules for pointers.
    unsafe { loss::open_fd(set, fd) }
}

/// Waits until a newer version has taken an attached set's name. This version stays valid. The
/// call can also end with `NPUD_DEADLINE_EXCEEDED` or `NPUD_MEMORY_LOST`.
#[unsafe(no_mangle)]
pub extern "C" fn npud_set_wait_superseded(set: *mut npud_set, timeout_ms: i64) -> npud_status {
    report(|| {
        let timeout = time::timeout(timeout_ms, "timeout_ms")?;
        call(set, async move |set| match within(timeout, set.attached()?.superseded()).await {
            Some(outcome) => outcome.map_err(Error::of_loss),
            None => {
                let message = format!("the set had no newer version within {timeout_ms} ms");
                Err(Error::new(NPUD_DEADLINE_EXCEEDED, Reason::WaitTimeout, message))
            }
        })
    })
}

/// Closes the handle, and detaches if the set is attached. First wait for the device's work that
/// uses its tensors. The set stays resident.
#[unsafe(no_mangle)]
pub extern "C" fn npud_set_close(set: *mut npud_set) -> npud_status {
    handles::close(set)
}
