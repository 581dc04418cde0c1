//! Checks of the pointers, text and flags that a C caller gives.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{ptr, slice};

use npud_client::Reason;

use super::error::npud_status::{NPUD_INVALID_ARGUMENT, NPUD_OUT_OF_RANGE, NPUD_UNIMPLEMENTED};
use super::error::{Error, Result};

/// Text for a C caller. Unlike a `CString`, it may hold a NUL, as the daemon's text may.
#[derive(Debug)]
pub(crate) struct Text(Vec<u8>);

impl Text {
    pub fn new(text: &str) -> Self {
        Self([text.as_bytes(), &[0]].concat())
    }

    pub fn as_ptr(&self) -> *const c_char {
        self.0.as_ptr().cast()
    }

    pub fn size(&self) -> usize {
        self.0.len() - 1
    }
}

pub(crate) fn null(what: &str) -> Error {
    Error::new(NPUD_INVALID_ARGUMENT, Reason::MissingField, format!("`{what}` is NULL"))
}

pub(crate) fn check_pointer<T>(pointer: *const T, what: &str) -> Result<()> {
    if pointer.is_null() {
        return Err(null(what));
    }
    if !pointer.is_aligned() {
        return Err(Error::invalid(format!(
            "`{what}` is not aligned to {} bytes",
            align_of::<T>()
        )));
    }
    Ok(())
}

/// Returns the size in bytes of an array, which may be NULL if it is empty.
pub(crate) fn check_array<T>(start: *const T, count: usize, what: &str) -> Result<usize> {
    if count > 0 {
        check_pointer(start, what)?;
    }
    let size = count.checked_mul(size_of::<T>()).filter(|&size| isize::try_from(size).is_ok());
    size.ok_or_else(|| Error::invalid(format!("`{what}` cannot have {count} items")))
}

/// # Safety
///
/// `start` must be null, or point to `count` items that do not change during `'a`.
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if check_array(start, count, what)? == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise, and the checks above.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// # Safety
///
/// `pointer` must be null or a C string.
pub(crate) unsafe fn optional_path(pointer: *const c_char) -> Option<PathBuf> {
    // SAFETY: the caller's promise.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })?;
    Some(OsStr::from_bytes(text.to_bytes()).into())
}

/// # Safety
///
/// As for [`optional_path`].
pub(crate) unsafe fn optional_text(pointer: *const c_char, what: &str) -> Result<Option<String>> {
    // SAFETY: the caller's promise.
    let text = unsafe { optional_path(pointer) }.map(|it| it.into_os_string().into_string());
    text.transpose().map_err(|text| Error::invalid(format!("`{what}` is not UTF-8: {text:?}")))
}

/// # Safety
///
/// As for [`optional_path`].
pub(crate) unsafe fn text(pointer: *const c_char, what: &str) -> Result<String> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(pointer, what) }?.ok_or_else(|| null(what))
}

/// A place for a result. It may be uninitialized, so it is only written.
pub(crate) struct Output<T>(*mut T);

impl<T> Output<T> {
    /// # Safety
    ///
    /// `place` must be null, or be writable for as long as the result lives.
    pub unsafe fn new(place: *mut T, what: &str) -> Result<Self> {
        check_pointer(place, what).map(|()| Self(place))
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub unsafe fn optional(place: *mut T, what: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        if place.is_null() { Ok(Self(place)) } else { unsafe { Self::new(place, what) } }
    }

    pub fn write(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the constructor's promise and its checks.
            unsafe { self.0.write(value) };
        }
    }
}

impl<T> Output<*mut T> {
    /// Also writes NULL, so that the caller can close the handle whether or not the call fails.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub unsafe fn for_handle(place: *mut *mut T, what: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::new(place, what) }.inspect(|output| output.write(ptr::null_mut()))
    }
}

pub(crate) fn check_flags(flags: u64, known: u64, what: &str) -> Result<()> {
    match flags & !known {
        0 => Ok(()),
        others => {
            let message = format!("`{what}` has {others:#x}, which is no flag of this function");
            Err(Error::new(NPUD_UNIMPLEMENTED, Reason::Unsupported, message))
        }
    }
}

pub(crate) fn check_range(offset: u64, size: usize, limit: u64, what: &str) -> Result<()> {
    if offset.checked_add(size as u64).is_some_and(|end| end <= limit) {
        return Ok(());
    }
    let message = format!("{size} bytes at offset {offset} pass the {what}'s {limit} bytes");
    Err(Error::new(NPUD_OUT_OF_RANGE, Reason::OutOfBounds, message))
}

pub(crate) fn item<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    items.get(index).ok_or_else(|| {
        let message = format!("there is no {what} {index}; there are {}, from 0", items.len());
        Error::new(NPUD_OUT_OF_RANGE, Reason::OutOfBounds, message)
    })
}
