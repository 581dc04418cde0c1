//! Walking a set's tensors and metadata. None of this asks the daemon.

use std::collections::HashMap;
use std::ffi::c_char;

use npud_client::{Reason, ResidentSet, Tensor};

use super::set::npud_set;
use super::tensor::{Entry, npud_tensor};
use crate::boundary::arguments::{Output, Text, item, text};
use crate::boundary::error::npud_status::NPUD_NOT_FOUND;
use crate::boundary::error::{Error, Result, npud_status, report};
use crate::boundary::handles;
use crate::boundary::structs::{Growing, StructOutput};
use crate::memory::buffer::npud_buffer;

pub(crate) struct Contents {
    fingerprint: Text,
    tensors: Vec<Entry>,
    tensor_indexes: HashMap<String, usize>,
    /// In the order of the keys.
    metadata: Vec<(Text, Text)>,
}

impl Contents {
    pub fn new(set: &ResidentSet, tensors: Vec<Tensor>) -> Self {
        Self {
            fingerprint: Text::new(&set.summary.fingerprint),
            tensor_indexes: tensors.iter().map(|it| it.name.clone()).zip(0..).collect(),
            tensors: tensors.into_iter().map(Entry::new).collect(),
            metadata: set.metadata.iter().map(|it| (Text::new(it.0), Text::new(it.1))).collect(),
        }
    }
}

#[repr(C)]
pub struct npud_set_info {
    pub struct_size: usize,
    /// What the set was made from. It may be empty.
    pub fingerprint: *const c_char,
    /// 1 for a new set, and one more after each replacement.
    pub version: u64,
    pub size: u64,
    pub tensor_count: usize,
    pub metadata_count: usize,
    /// A parked set has no buffers.
    pub buffer_count: usize,
    /// How many tensors the last verification found changed.
    pub changed_tensors: u64,
    pub is_parked: u32,
    /// 1 if the set is attached and keepers hold it, so that it stays mapped if the daemon ends.
    pub outlives_daemon: u32,
}

// SAFETY: it has only integers and a pointer, and its two small fields fill 8 bytes.
unsafe impl Growing for npud_set_info {
    const FIRST_SIZE: usize = 72;
}

/// One entry of a set's metadata.
#[repr(C)]
pub struct npud_metadata {
    pub struct_size: usize,
    pub key: *const c_char,
    pub value: *const c_char,
    /// The bytes of `value`, without the closing NUL. A value may also have a NUL inside it.
    pub value_size: usize,
}

// SAFETY: each field is a pointer or a `usize`.
unsafe impl Growing for npud_metadata {
    const FIRST_SIZE: usize = 32;
}

impl npud_set {
    fn tensor(&self, index: usize) -> Result<npud_tensor> {
        let mappings = self.attached.as_ref().map_or(&[][..], |it| &it.mappings);
        Ok(item(&self.contents.tensors, index, "tensor")?
            .describe(&self.resident.buffers, mappings))
    }

    fn metadata(&self, index: usize) -> Result<npud_metadata> {
        let (key, value) = item(&self.contents.metadata, index, "metadata entry")?;
        let (key, value_size, value) = (key.as_ptr(), value.size(), value.as_ptr());
        Ok(npud_metadata { struct_size: 0, key, value, value_size })
    }
}

fn absent(what: &str, name: &str) -> Error {
    Error::new(NPUD_NOT_FOUND, Reason::UnknownName, format!("the set has no {what} {name:?}"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_get_info(
    set: *mut npud_set,
    info: *mut npud_set_info,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { StructOutput::new(info, "info") }?;
        let npud_set { resident, attached, contents, .. } = &*handles::get(set)?;
        let is_kept = attached.as_ref().is_some_and(|attached| {
            attached.mappings.iter().all(|mapping| mapping.keeper_bare_tgid().is_some())
        });
        output.write(npud_set_info {
            struct_size: 0,
            fingerprint: contents.fingerprint.as_ptr(),
            version: resident.summary.version,
            size: resident.summary.size_bytes,
            tensor_count: contents.tensors.len(),
            metadata_count: contents.metadata.len(),
            buffer_count: resident.buffers.len(),
            changed_tensors: resident.summary.changed_tensors,
            is_parked: resident.summary.parked.into(),
            outlives_daemon: is_kept.into(),
        });
        Ok(())
    })
}

/// Describes a tensor. Tensors are numbered from 0, in the order in which they were added.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_get_tensor(
    set: *mut npud_set,
    index: usize,
    tensor: *mut npud_tensor,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { StructOutput::new(tensor, "tensor") }?;
        handles::get(set)?.tensor(index).map(|tensor| output.write(tensor))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_find_tensor(
    set: *mut npud_set,
    name: *const c_char,
    tensor: *mut npud_tensor,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, name) = unsafe { (StructOutput::new(tensor, "tensor")?, text(name, "name")?) };
        let set = handles::get(set)?;
        let index =
            set.contents.tensor_indexes.get(&name).ok_or_else(|| absent("tensor", &name))?;
        set.tensor(*index).map(|tensor| output.write(tensor))
    })
}

/// Gives an entry of the metadata. Entries are numbered from 0, in the order of their keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_get_metadata(
    set: *mut npud_set,
    index: usize,
    entry: *mut npud_metadata,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { StructOutput::new(entry, "entry") }?;
        handles::get(set)?.metadata(index).map(|entry| output.write(entry))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_find_metadata(
    set: *mut npud_set,
    key: *const c_char,
    entry: *mut npud_metadata,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let (output, key) = unsafe { (StructOutput::new(entry, "entry")?, text(key, "key")?) };
        let set = handles::get(set)?;
        let index = set.resident.metadata.keys().position(|it| *it == key);
        set.metadata(index.ok_or_else(|| absent("metadata", &key))?).map(|it| output.write(it))
    })
}

/// Opens one of the set's buffers, to read it or to signal in it through the daemon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_set_open_buffer(
    set: *mut npud_set,
    buffer_index: u32,
    buffer: *mut *mut npud_buffer,
) -> npud_status {
    report(|| {
        // SAFETY: the header's rules for pointers.
        let output = unsafe { Output::for_handle(buffer, "buffer") }?;
        let set = handles::get(set)?;
        let buffer = item(&set.resident.buffers, buffer_index as usize, "buffer")?;
        output.write_handle(npud_buffer::borrowed(&set.session, buffer.clone()))
    })
}
