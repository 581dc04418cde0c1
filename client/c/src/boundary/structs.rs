//! Structs that may grow. Each starts with its size, so a program and the library may have been
//! built with different headers.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice;

use npud_client::Reason;

use super::arguments::check_pointer;
use super::error::npud_status::NPUD_UNIMPLEMENTED;
use super::error::{Error, Result};

/// A larger `struct_size` was probably never set.
const LARGEST_SIZE: usize = 1024;

/// # Safety
///
/// The struct must start with a `usize`, have no padding, and be valid with any bytes.
pub(crate) unsafe trait Growing: Sized {
    /// The size in the first release that had the struct. It never changes.
    const FIRST_SIZE: usize;
}

/// # Safety
///
/// `pointer` must be null or point to a `usize`.
unsafe fn stated_size<T: Growing>(pointer: *const T, what: &str) -> Result<usize> {
    check_pointer(pointer, what)?;
    // SAFETY: the caller's promise, and the check above.
    let size = unsafe { pointer.cast::<usize>().read() };
    if (T::FIRST_SIZE..=LARGEST_SIZE).contains(&size) && size.is_multiple_of(align_of::<T>()) {
        return Ok(size);
    }
    Err(Error::invalid(format!("`{what}->struct_size` is {size}; set it to the struct's `sizeof`")))
}

/// Reads a struct. The fields that an older caller lacks are zero.
///
/// # Safety
///
/// `pointer` must be null, or point to as many bytes as its `struct_size` says.
pub(crate) unsafe fn read<T: Growing>(pointer: *const T, what: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { slice::from_raw_parts(pointer.cast::<u8>(), stated_size(pointer, what)?) };
    let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        let release = env!("CARGO_PKG_VERSION");
        let message = format!("`{what}` sets a field that libnpud {release} does not have");
        return Err(Error::new(NPUD_UNIMPLEMENTED, Reason::Unsupported, message));
    }
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: `known` is no larger than `T`, which is valid with any bytes.
    unsafe {
        value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(value.assume_init())
    }
}

/// Like [`read`], but NULL gives a struct of zeros.
///
/// # Safety
///
/// As for [`read`].
pub(crate) unsafe fn read_options<T: Growing>(pointer: *const T) -> Result<T> {
    // SAFETY: the caller's promise, and `T` is valid with any bytes.
    unsafe { if pointer.is_null() { Ok(std::mem::zeroed()) } else { read(pointer, "options") } }
}

/// A caller's struct that a call fills.
pub(crate) struct StructOutput<T> {
    start: *mut u8,
    size: usize,
    kind: PhantomData<T>,
}

impl<T: Growing> StructOutput<T> {
    /// # Safety
    ///
    /// `place` must be null, or have as many writable bytes as its `struct_size` says.
    pub unsafe fn new(place: *mut T, what: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let size = unsafe { stated_size(place, what) }?;
        Ok(Self { start: place.cast(), size, kind: PhantomData })
    }

    /// Keeps the caller's `struct_size`, and zeroes the fields that this release does not have.
    pub fn write(self, value: T) {
        let known = self.size.min(size_of::<T>());
        // SAFETY: each write is within the stated size, and the place is aligned for a `usize`.
        unsafe {
            self.start.copy_from_nonoverlapping((&raw const value).cast(), known);
            self.start.add(known).write_bytes(0, self.size - known);
            self.start.cast::<usize>().write(self.size);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct that has gained one field since its first release.
    #[derive(Debug, PartialEq)]
    #[repr(C)]
    struct Grown([usize; 3]);

    // SAFETY: it has only integers of one size.
    unsafe impl Growing for Grown {
        const FIRST_SIZE: usize = 16;
    }

    #[test]
    fn an_older_caller_is_neither_read_nor_written_past_its_size() {
        let mut older = [16_usize, 5, 99];
        // SAFETY: the array has more than the stated size.
        unsafe {
            assert_eq!(read::<Grown>(older.as_ptr().cast(), "it").unwrap(), Grown([16, 5, 0]));
            StructOutput::new(older.as_mut_ptr().cast(), "it").unwrap().write(Grown([0, 6, 7]));
        }
        assert_eq!(older, [16, 6, 99]);
    }
}
