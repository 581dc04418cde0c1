//! A buffer in this process's address space.

use std::ffi::{c_int, c_void};

use npud_client::{LocalMemory, Mapping};

use super::buffer::npud_buffer;
use crate::boundary::arguments::Output;
use crate::boundary::error::{Result, npud_status, report};
use crate::boundary::handles::{self, Object, call};
use crate::boundary::structs::{Growing, StructOutput};
use crate::client::Session;
use crate::loss::{self, Attached};

/// A buffer that is mapped into this process.
pub struct npud_mapping {
    session: Session,
    mapping: Mapping,
}

impl Object for npud_mapping {
    const KIND: &str = "mapping";

    async fn release(self) -> Result<()> {
        self.session.leave(self.mapping.detach().await).await
    }
}

impl Attached for npud_mapping {
    fn loss(&self) -> Result<impl Future<Output = npud_client::Error> + Send> {
        Ok(self.mapping.lost())
    }
}

/// Device memory in this process.
#[repr(C)]
pub struct npud_memory_info {
    pub struct_size: usize,
    /// The device address, for the program's own CANN calls.
    pub address: *mut c_void,
    pub size: u64,
    pub device: i32,
    pub physical_device: u32,
}

// SAFETY: it has only integers and a pointer, and its two small fields fill 8 bytes.
unsafe impl Growing for npud_memory_info {
    const FIRST_SIZE: usize = 32;
}

impl npud_memory_info {
    pub(crate) fn of(memory: &LocalMemory) -> Self {
        Self {
            struct_size: 0,
            address: memory.address() as *mut c_void,
            size: memory.size(),
            device: memory.device_index().cast_signed(),
            physical_device: memory.device(),
        }
    }
}

/// Maps a shareable buffer or a publication into this process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_buffer_attach(
    buffer: *mut npud_buffer,
    mapping: *mut *mut npud_mapping,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::for_handle(mapping, "mapping") }?;
        output.write_handle(call(buffer, async |buffer| {
            let mapping = buffer.buffer.attach().await?;
            Ok(npud_mapping { session: buffer.session.clone(), mapping })
        })?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_mapping_get_info(
    mapping: *mut npud_mapping,
    info: *mut npud_memory_info,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { StructOutput::new(info, "info") }?;
        output.write(npud_memory_info::of(&handles::get(mapping)?.mapping));
        Ok(())
    })
}

/// Does for a mapping what `npud_set_watch` does for a set.
#[unsafe(no_mangle)]
pub extern "C" fn npud_mapping_watch(mapping: *mut npud_mapping, timeout_ms: i64) -> npud_status {
    loss::watch(mapping, timeout_ms)
}

/// Does for a mapping what `npud_set_open_loss_fd` does for a set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_mapping_open_loss_fd(
    mapping: *mut npud_mapping,
    fd: *mut c_int,
) -> npud_status {
    // SAFETY: the header's rules for pointers.
    unsafe { loss::open_fd(mapping, fd) }
}

/// Unmaps the memory, and detaches. First wait for the device's work that uses the memory.
#[unsafe(no_mangle)]
pub extern "C" fn npud_mapping_close(mapping: *mut npud_mapping) -> npud_status {
    handles::close(mapping)
}
