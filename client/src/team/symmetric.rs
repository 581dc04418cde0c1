//! Typed views of a symmetric heap. Only the client knows the types: requests carry byte counts.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;

use crate::Address;

/// SHMEM's element types: `f32`, `f64`, the eight integer types (`u8` serves for bytes), and the
/// sized forms of [`Bits`].
pub trait Element: Pod + Send + Sync {}

/// An untyped element of `BYTES` bytes, for SHMEM's sized forms: `Bits<1>` corresponds to `put8`,
/// and `Bits<16>` to `put128`.
pub type Bits<const BYTES: usize> = [u8; BYTES];

macro_rules! elements {
    ($($type:ty),*) => { $(impl Element for $type {})* };
}

elements!(f32, f64, i8, i16, i32, i64, u8, u16, u32, u64);
elements!(Bits<1>, Bits<2>, Bits<4>, Bits<8>, Bits<16>);

/// An array at the same offset in every PE's heap. It owns nothing: freeing is collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symmetric<T> {
    offset: u64,
    len: u64,
    element: PhantomData<T>,
}

impl<T: Element> Symmetric<T> {
    pub(crate) const ELEMENT_BYTES: u64 = size_of::<T>() as u64;

    pub(crate) fn new(offset: u64, len: u64) -> Self {
        Self { offset, len, element: PhantomData }
    }

    /// The offset of the array's first byte in the heap, and so in a mapping of the heap.
    pub fn offset(self) -> u64 {
        self.offset
    }

    /// The number of elements.
    pub fn len(self) -> u64 {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub fn size_bytes(self) -> u64 {
        self.len * Self::ELEMENT_BYTES
    }

    /// A range of the array's elements.
    ///
    /// # Panics
    ///
    /// Panics if the range is out of bounds.
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<u64>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        assert!(
            start <= end && end <= self.len,
            "{start}..{end} is not within {} elements",
            self.len
        );
        Self::new(self.offset + start * Self::ELEMENT_BYTES, end - start)
    }

    /// One element, such as one signal word of several.
    #[track_caller]
    pub fn element(self, index: u64) -> Self {
        self.slice(index..=index)
    }

    /// The same bytes as elements of another type. Bytes that do not fill an element are left out.
    pub fn cast<U: Element>(self) -> Symmetric<U> {
        Symmetric::new(self.offset, self.size_bytes() / Symmetric::<U>::ELEMENT_BYTES)
    }
}

/// The data that a put sends. A slice, an array, a `Vec` or a [`Symmetric`] converts to it.
#[derive(Clone, Copy)]
pub enum Source<'a, T> {
    Host(&'a [T]),
    /// In this PE's own heap.
    Heap(Symmetric<T>),
    /// This many elements of any device memory.
    Device(Address<'a>, u64),
}

impl<'a, T> From<&'a [T]> for Source<'a, T> {
    fn from(elements: &'a [T]) -> Self {
        Self::Host(elements)
    }
}

impl<'a, T, const LEN: usize> From<&'a [T; LEN]> for Source<'a, T> {
    fn from(elements: &'a [T; LEN]) -> Self {
        Self::Host(elements)
    }
}

impl<'a, T> From<&'a Vec<T>> for Source<'a, T> {
    fn from(elements: &'a Vec<T>) -> Self {
        Self::Host(elements)
    }
}

impl<T> From<Symmetric<T>> for Source<'_, T> {
    fn from(array: Symmetric<T>) -> Self {
        Self::Heap(array)
    }
}
