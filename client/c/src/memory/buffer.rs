//! Device memory that the daemon reads and writes for the caller.

use std::ffi::c_void;

use ::npud_client::{Buffer, Reason};

use super::transfer::CallersMemory;
use crate::boundary::arguments::{Output, check_flags};
use crate::boundary::error::npud_status::NPUD_PERMISSION_DENIED;
use crate::boundary::error::{Error, Result, npud_status, report};
use crate::boundary::handles::{self, Object, call};
use crate::boundary::structs::{Growing, StructOutput};
use crate::boundary::time;
use crate::client::{Session, npud_client};
use crate::names::{self, npud_grant, npud_grantee, npud_name, read_grant, read_name};

/// For `npud_buffer_allocate`: the buffer gets its own pages, so that it can be attached.
pub const NPUD_SHAREABLE: u64 = 1;

/// Device memory that the daemon reads, writes and signals for the caller.
pub struct npud_buffer {
    pub(crate) session: Session,
    pub(crate) buffer: Buffer,
    is_allocated_here: bool,
}

impl npud_buffer {
    /// A buffer that closing does not free.
    pub(crate) fn borrowed(session: &Session, buffer: Buffer) -> Self {
        Self { session: session.clone(), buffer, is_allocated_here: false }
    }

    /// A publication's revoke must also destroy its name, which only its own handle can do.
    fn for_grants(&self) -> Result<&Buffer> {
        let message = "grants change only through the handle that allocated or published the \
                       memory, or through its set";
        let refusal = || Error::new(NPUD_PERMISSION_DENIED, Reason::NotTheOwner, message);
        self.is_allocated_here.then_some(&self.buffer).ok_or_else(refusal)
    }
}

impl Object for npud_buffer {
    const KIND: &str = "buffer";

    async fn release(self) -> Result<()> {
        self.session.leave(self.buffer.free().await).await
    }
}

#[repr(C)]
pub struct npud_buffer_info {
    pub struct_size: usize,
    /// The number that a grantee gives to `npud_buffer_open`.
    pub id: u64,
    pub size: u64,
    pub physical_device: u64,
}

// SAFETY: each field is an integer of 8 bytes.
unsafe impl Growing for npud_buffer_info {
    const FIRST_SIZE: usize = 32;
}

/// Allocates a buffer of zeros in the daemon. `flags` is 0 or `NPUD_SHAREABLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_buffer_allocate(
    client: *mut npud_client,
    device: i32,
    size: u64,
    flags: u64,
    buffer: *mut *mut npud_buffer,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::for_handle(buffer, "buffer") }?;
        check_flags(flags, NPUD_SHAREABLE, "flags")?;
        output.write_handle(call(client, async move |client| {
            let device = client.session.device(device).await?;
            let buffer = match flags & NPUD_SHAREABLE {
                0 => device.allocate(size).await?,
                _ => device.allocate_shareable(size).await?,
            };
            Ok(npud_buffer { session: client.session.clone(), buffer, is_allocated_here: true })
        })?)
    })
}

/// Opens a buffer that was granted to this client, by the `id` that its owner passed on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_buffer_open(
    client: *mut npud_client,
    id: u64,
    buffer: *mut *mut npud_buffer,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::for_handle(buffer, "buffer") }?;
        output.write_handle(call(client, async move |client| {
            Ok(npud_buffer::borrowed(&client.session, client.session.buffer(id).await?))
        })?)
    })
}

/// Finds a publication that was granted to this client, and waits up to `wait_ms` for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_buffer_lookup(
    client: *mut npud_client,
    name: *const npud_name,
    wait_ms: i64,
    buffer: *mut *mut npud_buffer,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, name) = unsafe { (Output::for_handle(buffer, "buffer")?, read_name(name)?) };
        let wait = time::wait(wait_ms)?;
        output.write_handle(call(client, async move |client| {
            Ok(npud_buffer::borrowed(&client.session, client.session.lookup(name, wait).await?))
        })?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_buffer_get_info(
    buffer: *mut npud_buffer,
    info: *mut npud_buffer_info,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { StructOutput::new(info, "info") }?;
        let buffer = &handles::get(buffer)?.buffer;
        let (id, size, physical_device) = (buffer.handle(), buffer.size(), buffer.device().into());
        output.write(npud_buffer_info { struct_size: 0, id, size, physical_device });
        Ok(())
    })
}

/// Copies host memory into the buffer. The bytes have arrived when this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_buffer_write(
    buffer: *mut npud_buffer,
    offset: u64,
    data: *const c_void,
    size: usize,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers. `call` returns only when the copy has stopped.
        let data = unsafe { CallersMemory::new(data, size) }?;
        call(buffer, async move |buffer| data.write_to(&buffer.buffer, offset).await)
    })
}

/// Copies bytes of the buffer into host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_buffer_read(
    buffer: *mut npud_buffer,
    offset: u64,
    data: *mut c_void,
    size: usize,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers. `call` returns only when the copy has stopped.
        let data = unsafe { CallersMemory::new(data, size) }?;
        call(buffer, async move |buffer| data.fill_from(&buffer.buffer, offset).await)
    })
}

/// Gives access to a buffer from `npud_buffer_allocate`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_buffer_grant(
    buffer: *mut npud_buffer,
    grant: *const npud_grant,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let grant = unsafe { read_grant(grant) }?;
        call(buffer, async move |buffer| Ok(buffer.for_grants()?.grant(grant).await?))
    })
}

/// Removes a grant. If a running process has attached through it, all importers lose the memory.
#[unsafe(no_mangle)]
pub extern "C" fn npud_buffer_revoke(
    buffer: *mut npud_buffer,
    grantee: npud_grantee,
    id: u64,
) -> npud_status {
    report(|| {
        let grantee = names::grantee(grantee, id)?;
        call(buffer, async move |buffer| Ok(buffer.for_grants()?.revoke(grantee).await?))
    })
}

/// Closes the handle, and frees the buffer if this handle allocated it. Mappings stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn npud_buffer_close(buffer: *mut npud_buffer) -> npud_status {
    handles::close(buffer)
}
