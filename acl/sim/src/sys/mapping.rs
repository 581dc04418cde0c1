//! Memory that other threads and processes may change at any time. It is only copied or accessed
//! atomically, and is never borrowed as a Rust slice.

use std::io;
use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use rustix::mm::{self, Advice, MapFlags, MsyncFlags, ProtFlags};

use super::forks;

/// A readable and writable range of host memory.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Bytes<'a> {
    /// # Safety
    /// For `'a`, the range must be valid for the reads and writes that are made through it.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        let memory = PhantomData;
        Self { start, len, memory }
    }

    pub fn of(buffer: &'a mut [u8]) -> Self {
        // SAFETY: the buffer is borrowed exclusively for 'a.
        unsafe { Self::from_raw(buffer.as_mut_ptr(), buffer.len()) }
    }

    pub fn address(self) -> usize {
        self.start.expose_provenance()
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        let start = self.start.wrapping_add(offset);
        Self { start, len, ..self }
    }

    pub fn copy_from(self, source: Bytes<'_>) {
        assert_eq!(self.len, source.len);
        // SAFETY: both ranges are valid for this length, and may overlap.
        unsafe { ptr::copy(source.start, self.start, self.len) }
    }

    pub fn fill(self, value: u8) {
        // SAFETY: the range is valid for writes.
        unsafe { ptr::write_bytes(self.start, value, self.len) }
    }
}

/// Host addresses through which a program reaches parts of files. Once the window is dropped, every
/// access faults. The addresses stay reserved, so that no other memory ever appears at them.
pub(crate) struct Window {
    start: usize,
    len: usize,
}

const INACCESSIBLE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

impl Window {
    pub fn reserve(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), INACCESSIBLE) }?;
        let window = Self { start: start.expose_provenance(), len };
        forks::note_window(window.start, len).map(|()| window)
    }

    pub fn start(&self) -> usize {
        self.start
    }

    /// Shows a part of the file at a position. The position and the offset start host pages.
    pub fn place(
        &self,
        position: usize,
        len: usize,
        file: impl AsFd,
        offset: usize,
    ) -> io::Result<()> {
        assert!(position <= self.len && len <= self.len - position);
        let start = ptr::with_exposed_provenance_mut(self.start + position);
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the range is part of this window, to which no Rust reference points.
        unsafe { mm::mmap(start, len, READ_WRITE, flags, file, offset as u64) }?;
        // SAFETY: the range was just mapped, and this advice leaves its contents alone.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontDump) };
        Ok(())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        forks::note_end_of_window(self.start);
        // SAFETY: the range is this window.
        unsafe { close_window(self.start, self.len) };
    }
}

/// # Safety
/// The range is that of a [`Window`], to which no Rust reference points.
pub(super) unsafe fn close_window(start: usize, len: usize) {
    let (start, flags) = (ptr::with_exposed_provenance_mut(start), INACCESSIBLE | MapFlags::FIXED);
    // SAFETY: the caller's promise.
    let _ = unsafe { mm::mmap_anonymous(start, len, ProtFlags::empty(), flags) };
}

/// A shared mapping, committed page by page as it is touched.
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
    pub is_borrowed: bool,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: the mapping is accessed only through raw copies and atomics.
unsafe impl Sync for Mapping {}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    pub fn of_file(file: impl AsFd, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        // A core dump would otherwise commit the whole of a sparse file.
        // SAFETY: the range was just mapped, and this advice leaves its contents alone.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontDump) };
        let start = start.cast();
        Ok(Self { start, len, is_borrowed: false })
    }

    pub fn anonymous(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED) }?;
        let start = start.cast();
        Ok(Self { start, len, is_borrowed: false })
    }

    /// # Safety
    /// The range stays mapped for as long as the result is used. If it is used as words, it is aligned.
    pub unsafe fn borrowed(start: *mut u8, len: usize) -> Self {
        Self { start, len, is_borrowed: true }
    }

    pub fn bytes(&self) -> Bytes<'_> {
        // SAFETY: the range stays mapped while `self` is borrowed.
        unsafe { Bytes::from_raw(self.start, self.len) }
    }

    /// Whether every page of the range is part of this process's address space.
    pub fn is_mapped(&self) -> bool {
        let lead = self.start.addr() % rustix::param::page_size();
        let end = self.start.addr().checked_add(self.len);
        let start = self.start.wrapping_sub(lead).cast();
        // SAFETY: an asynchronous msync only looks the range up, and fails if it has a gap.
        end.is_some_and(|end| isize::try_from(end).is_ok())
            && unsafe { mm::msync(start, lead + self.len, MsyncFlags::ASYNC) }.is_ok()
    }

    pub fn byte(&self, offset: usize) -> &AtomicU8 {
        assert!(offset < self.len);
        // SAFETY: the byte is in bounds, and stays mapped while `self` is borrowed.
        unsafe { AtomicU8::from_ptr(self.start.add(offset)) }
    }

    /// The `index`th 4-byte word.
    pub fn half_word(&self, index: usize) -> &AtomicU32 {
        assert!(index < self.len / 4);
        // SAFETY: as in `word`.
        unsafe { AtomicU32::from_ptr(self.start.add(index * 4).cast()) }
    }

    /// The `index`th 8-byte word.
    pub fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.len / 8);
        // SAFETY: as in `byte`; mappings start on a page, so the word is aligned.
        unsafe { AtomicU64::from_ptr(self.start.add(index * 8).cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.is_borrowed {
            // SAFETY: nothing borrows the range any more.
            let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
        }
    }
}
