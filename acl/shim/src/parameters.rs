//! Turns the parameters of CANN's C functions into safe values.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::slice;

use crate::{Attribute, Failure, Placeholder, Result, code, ensure};

/// An output parameter, which may be null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// The two layers of CANN report a null argument with different codes.
pub const ACL: i32 = code::INVALID_PARAM;
pub const RT: i32 = code::RT_PARAM_INVALID;

pub fn required<T>(argument: Option<T>, layer: i32) -> Result<T> {
    argument.ok_or_else(|| Failure::new(layer, "a required argument is null or zero"))
}

pub fn nonzero(argument: usize, layer: i32) -> Result<usize> {
    required((argument != 0).then_some(argument), layer)
}

/// Checks the output parameter, and only then produces its value.
pub fn output<T>(out: Out<'_, T>, layer: i32, value: impl FnOnce() -> Result<T>) -> Result {
    required(out, layer)?.write(value()?);
    Ok(())
}

/// # Safety
/// `text` is null, or a C string that lives for `'a`.
pub unsafe fn c_bytes<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller guarantees that `text` is a live C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// # Safety
/// As for [`c_bytes`].
pub unsafe fn c_path<'a>(text: *const c_char) -> Option<&'a Path> {
    // SAFETY: the caller's promise.
    unsafe { c_bytes(text) }.map(|bytes| Path::new(OsStr::from_bytes(bytes)))
}

/// # Safety
/// `first` is null, or points to `len` values that live for `'a`.
pub unsafe fn c_slice<'a, T>(first: *const T, len: usize) -> Option<&'a [T]> {
    let possible = !first.is_null() && std::alloc::Layout::array::<T>(len).is_ok();
    // SAFETY: the caller guarantees that `first` points to `len` live values.
    possible.then(|| unsafe { slice::from_raw_parts(first, len) })
}

/// The arguments of `aclrtLaunchKernelWithHostArgs`. CANN keeps 32 bits of their size, and 16 bits
/// of the count of placeholders.
///
/// # Safety
/// Each pointer is null, or points to as many values as stated, which live for `'a`.
pub unsafe fn host_arguments<'a>(
    (args, len): (*const u8, usize),
    (placeholders, count): (*const Placeholder, usize),
) -> Result<(&'a [u8], &'a [Placeholder])> {
    // SAFETY: the caller's promise.
    let (args, list) =
        unsafe { (c_slice(args, len & 0xFFFF_FFFF), c_slice(placeholders, count & 0xFFFF)) };
    Ok((required(args, ACL)?, if count == 0 { &[] } else { required(list, RT)? }))
}

/// `aclrtBinaryLoadOptions`. An option has the layout of an attribute.
#[repr(C)]
pub struct LoadOptions {
    first: *const Attribute,
    count: usize,
}

impl LoadOptions {
    /// Checks the options, and returns the magic that they state.
    ///
    /// # Safety
    /// The list is null, or holds as many options as it says.
    pub unsafe fn magic(list: Option<&Self>) -> Result<Option<u32>> {
        const MAGIC: u32 = 2;
        // SAFETY: the caller's promise.
        let options = list.and_then(|list| unsafe { c_slice(list.first, list.count) });
        let options = options.unwrap_or_default();
        for [id, ..] in options {
            ensure!((1..=3).contains(id), RT_PARAM_INVALID, "no load option {id}");
        }
        Ok(options.iter().find(|option| option[0] == MAGIC).map(|option| option[1]))
    }
}

/// `aclrtLaunchKernelCfg`
#[repr(C)]
pub struct LaunchConfig {
    first: *const Attribute,
    count: usize,
}

impl LaunchConfig {
    /// # Safety
    /// The list is null, or holds as many attributes as it says.
    pub unsafe fn attributes(config: Option<&Self>) -> Result<&[Attribute]> {
        // SAFETY: the caller's promise.
        required(config.map_or(Some(&[][..]), |it| unsafe { c_slice(it.first, it.count) }), RT)
    }
}

/// `rtDevBinary_t`
#[repr(C)]
pub struct DevBinary {
    pub magic: u32,
    version: u32,
    data: *const u8,
    len: usize,
}

impl DevBinary {
    /// # Safety
    /// The data is null, or as long as the descriptor says.
    pub unsafe fn data(&self) -> Result<&[u8]> {
        // SAFETY: the caller's promise.
        required(unsafe { c_slice(self.data, self.len) }, RT)
    }
}
