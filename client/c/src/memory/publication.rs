//! The program's own device memory, offered to other processes.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use ::npud_client::{Buffer, Device, ErrorKind, LocalMemory, Publication};
use tokio::sync::{RwLock, oneshot};

use super::buffer::npud_buffer;
use super::mapping::npud_memory_info;
use crate::boundary::arguments::{Output, check_flags, check_pointer};
use crate::boundary::error::{Error, Result, npud_status, report};
use crate::boundary::handles::{self, Object, call};
use crate::boundary::process::Process;
use crate::boundary::structs::{Growing, StructOutput, read_options};
use crate::boundary::time;
use crate::client::{Session, npud_client};
use crate::names::{self, npud_grant, npud_grantee, npud_name, read_grant, read_grants, read_name};

/// For `npud_publish`: the memory may start inside a page. Importers can then read and write all of
/// the pages that it touches, including whatever the program keeps there, now or later.
pub const NPUD_EXPOSE_PAGES: u64 = 2;

/// How long a close waits for importers whose mappings outlive the name.
const CLOSING_TIME: Duration = Duration::from_secs(5);

/// Device memory of this process that others can use and attach.
pub struct npud_publication {
    session: Session,
    buffer: Buffer,
    memory: Arc<LocalMemory>,
    publication: RwLock<Publication>,
}

impl Object for npud_publication {
    const KIND: &str = "publication";

    async fn release(self) -> Result<()> {
        let mut publication = self.publication.into_inner();
        // The daemon refuses this once a withdrawal has begun. The next call reports other errors.
        let _ = publication.destroy_name().await;
        let outcome = publication.withdraw(Some(CLOSING_TIME)).await;
        let (owner, name_destroyed) = oneshot::channel::<()>();
        publication.withdraw_in_background(owner);
        // With no daemon, that ends at once. The program may free the memory only after it.
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            let _ = name_destroyed.await;
        }
        self.session.leave(outcome).await
    }
}

#[repr(C)]
pub struct npud_publish_options {
    pub struct_size: usize,
    /// The name for `npud_buffer_lookup`, or NULL for none.
    pub name: *const npud_name,
    /// It may be NULL if `grant_count` is 0.
    pub grants: *const npud_grant,
    pub grant_count: usize,
    /// 0 or `NPUD_EXPOSE_PAGES`.
    pub flags: u64,
}

// SAFETY: each field is an integer or a pointer of 8 bytes.
unsafe impl Growing for npud_publish_options {
    const FIRST_SIZE: usize = 40;
}

/// # Safety
///
/// `options` must follow the header's rules for pointers.
unsafe fn publish<F: Future<Output = ::npud_client::Result<LocalMemory>> + Send>(
    client: *mut npud_client,
    (device, size): (i32, u64),
    options: *const npud_publish_options,
    get_memory: impl FnOnce(Device) -> F + Send + 'static,
) -> Result<npud_publication> {
    // SAFETY: the caller's promise.
    let (name, grants, flags) = unsafe {
        let npud_publish_options { name, grants, grant_count, flags, .. } = read_options(options)?;
        let name = (!name.is_null()).then(|| read_name(name)).transpose()?;
        (name, read_grants(grants, grant_count)?, flags)
    };
    check_flags(flags, NPUD_EXPOSE_PAGES, "options->flags")?;
    if size == 0 {
        return Err(Error::invalid("`size` is 0, but a publication cannot be empty"));
    }
    // A close does not cancel this, because the memory could then stay named after the error.
    let client = handles::get(client)?;
    Process::current()?.run(async move {
        let device = client.session.device(device).await?;
        let memory = Arc::new(get_memory(device.clone()).await?);
        let publication = match flags & NPUD_EXPOSE_PAGES {
            0 => device.publish(memory.clone(), name, grants).await,
            _ => device.publish_exposing_pages(memory.clone(), name, grants).await,
        };
        // After an error, the program may free the memory at once, so its name must be gone.
        ::npud_client::local_releases_finished().await;
        let (session, publication) = (client.session.clone(), publication?);
        let (buffer, publication) = (publication.buffer().clone(), RwLock::new(publication));
        Ok(npud_publication { session, buffer, memory, publication })
    })
}

/// Publishes device memory that the program has allocated on `device`. Keep the memory allocated
/// until `npud_publication_withdraw` or `npud_publication_close` has succeeded.
///
/// The memory must start on a page. Importers can read and write all of its last page. `options`
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_publish(
    client: *mut npud_client,
    device: i32,
    address: *mut c_void,
    size: u64,
    options: *const npud_publish_options,
    publication: *mut *mut npud_publication,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::for_handle(publication, "publication") }?;
        check_pointer(address, "address")?;
        let address = address as u64;
        // SAFETY: the header demands device memory that stays allocated.
        let borrow = async move |chip: Device| unsafe { chip.borrow_local(address, size) }.await;
        // SAFETY: the header's rules for pointers.
        output.write_handle(unsafe { publish(client, (device, size), options, borrow) }?)
    })
}

/// Allocates whole pages of zeros with the program's CANN, and publishes them. Closing the
/// publication frees them. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_publish_new(
    client: *mut npud_client,
    device: i32,
    size: u64,
    options: *const npud_publish_options,
    publication: *mut *mut npud_publication,
) -> npud_status {
    report(|| {
        let allocate = async move |chip: Device| chip.allocate_local(size).await;
        // SAFETY: the header's rules for pointers.
        unsafe {
            let output = Output::for_handle(publication, "publication")?;
            output.write_handle(publish(client, (device, size), options, allocate)?)
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_publication_get_info(
    publication: *mut npud_publication,
    info: *mut npud_memory_info,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { StructOutput::new(info, "info") }?;
        output.write(npud_memory_info::of(&handles::get(publication)?.memory));
        Ok(())
    })
}

/// Opens the published memory as a buffer, for its `id` and for signals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_publication_open_buffer(
    publication: *mut npud_publication,
    buffer: *mut *mut npud_buffer,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::for_handle(buffer, "buffer") }?;
        let publication = handles::get(publication)?;
        output.write_handle(npud_buffer::borrowed(&publication.session, publication.buffer.clone()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_publication_grant(
    publication: *mut npud_publication,
    grant: *const npud_grant,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let grant = unsafe { read_grant(grant) }?;
        call(publication, async move |it| Ok(it.publication.read().await.grant(grant).await?))
    })
}

/// Removes a grant. If a running process has attached through it, the publication ends for all.
#[unsafe(no_mangle)]
pub extern "C" fn npud_publication_revoke(
    publication: *mut npud_publication,
    grantee: npud_grantee,
    id: u64,
) -> npud_status {
    report(|| {
        let grantee = names::grantee(grantee, id)?;
        call(publication, async move |it| Ok(it.publication.read().await.revoke(grantee).await?))
    })
}

/// Refuses new importers, and waits until the present ones have detached. After a timeout, the
/// memory is still in use, and this can be called again.
#[unsafe(no_mangle)]
pub extern "C" fn npud_publication_withdraw(
    publication: *mut npud_publication,
    timeout_ms: i64,
) -> npud_status {
    report(|| {
        let timeout = time::timeout(timeout_ms, "timeout_ms")?;
        call(publication, async move |it| {
            // The wait shares the lock, so that it delays no other thread's call.
            it.publication.read().await.wait_until_unused(timeout).await?;
            Ok(it.publication.write().await.withdraw(Some(Duration::ZERO)).await?)
        })
    })
}

/// Ends the publication. Its importers lose the memory, unless a withdrawal has begun.
///
/// If importers can still reach the memory after 5 s, this fails with the reason "STILL_IN_USE".
/// The program must then never free the memory.
#[unsafe(no_mangle)]
pub extern "C" fn npud_publication_close(publication: *mut npud_publication) -> npud_status {
    handles::close(publication)
}
