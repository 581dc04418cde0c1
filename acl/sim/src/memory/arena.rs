//! The bytes of one chip in one process, or of one physical handle: a sparse memfd, which
//! importers map too.
//!
//! Untouched memory must read as junk, and zeroed memory as zeros, without being committed. So each
//! page has a key, and stores its bytes XORed with that key: a hole reads as the key. The key
//! starts as junk, and becomes zero when the whole page is overwritten. Partial writes never change
//! the key, so processes need no lock between them.
//!
//! The file holds the data, then a state byte for each page, then the permits of open imports, then
//! the bounds of all host views that any process has taken, and then whether the chip was closed.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use super::{JUNK, PAGE};
use crate::sys::mapping::{Bytes, Mapping};

/// State bit: the page's key is zero.
const PLAIN: u8 = 1;
/// State bit: the page may hold data, and so is not only a hole.
const WRITTEN: u8 = 2;

pub(crate) const PERMITS: usize = 1 << 18;

pub(crate) struct Arena {
    file: File,
    mapping: Mapping,
    size: usize,
}

fn key(state: u8) -> u8 {
    if state & PLAIN == 0 { JUNK } else { 0 }
}

fn file_len(size: usize) -> usize {
    size + size / PAGE + PERMITS * 8 + 24
}

/// Cuts a range into a partial page, whole pages and a partial page, as (offset, length).
fn split_at_pages(offset: usize, len: usize) -> [(usize, usize); 3] {
    let head = len.min(offset.next_multiple_of(PAGE) - offset);
    let body = (len - head) / PAGE * PAGE;
    let tail = len - head - body;
    [(offset, head), (offset + head, body), (offset + head + body, tail)]
}

/// Copies at most a page, applying or removing the junk key.
fn copy_keyed(to: Bytes<'_>, from: Bytes<'_>) {
    let mut page = [0; PAGE];
    let buffer = &mut page[..from.len()];
    Bytes::of(buffer).copy_from(from);
    buffer.iter_mut().for_each(|byte| *byte ^= JUNK);
    to.copy_from(Bytes::of(buffer));
}

impl Arena {
    /// `size` is a multiple of 2 MiB.
    pub fn create(size: usize) -> io::Result<Self> {
        let file = File::from(memfd_create("npud-sim-device", MemfdFlags::CLOEXEC)?);
        file.set_len(file_len(size) as u64)?;
        Self::map(file, size)
    }

    pub fn map(file: File, size: usize) -> io::Result<Self> {
        let mapping = Mapping::of_file(&file, file_len(size))?;
        Ok(Self { file, mapping, size })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn permit(&self, number: usize) -> &AtomicU64 {
        let first = (self.size + self.size / PAGE) / 8;
        self.mapping.word(first + number % PERMITS)
    }

    /// The lowest start of a view, counted back from the arena's end, and the highest end.
    fn viewed(&self) -> [&AtomicU64; 2] {
        let first = (self.size + self.size / PAGE) / 8 + PERMITS;
        [self.mapping.word(first), self.mapping.word(first + 1)]
    }

    fn closed(&self) -> &AtomicU64 {
        self.mapping.word((self.size + self.size / PAGE) / 8 + PERMITS + 2)
    }

    /// Tells the importers that the owner has closed the chip.
    pub fn close(&self) {
        self.closed().store(1, Ordering::Release);
    }

    pub fn is_closed(&self) -> bool {
        self.closed().load(Ordering::Acquire) != 0
    }

    /// Stores the range's pages without a key from now on, so that the host can access them.
    pub fn prepare_view(&self, offset: usize, len: usize) {
        let (start, end) = (offset / PAGE * PAGE, (offset + len).next_multiple_of(PAGE));
        let [from_end, highest] = self.viewed();
        from_end.fetch_max((self.size - start) as u64, Ordering::AcqRel);
        highest.fetch_max(end as u64, Ordering::AcqRel);
        for page in (start..end).step_by(PAGE).filter(|&page| self.state(page) & PLAIN == 0) {
            copy_keyed(self.data(page, PAGE), self.data(page, PAGE));
        }
        self.set_states(start, end - start, PLAIN | WRITTEN);
    }

    /// Marks released pages as holes, except for pages that a host view could still write.
    fn set_released(&self, offset: usize, len: usize) {
        self.set_states(offset, len, PLAIN);
        let [from_end, highest] = self
            .viewed()
            .map(|bound| usize::try_from(bound.load(Ordering::Acquire)).unwrap_or(self.size));
        let (start, end) = (offset.max(self.size - from_end), highest.min(offset + len));
        if start < end {
            self.set_states(start, end - start, PLAIN | WRITTEN);
        }
    }

    fn data(&self, offset: usize, len: usize) -> Bytes<'_> {
        self.mapping.bytes().slice(0, self.size).slice(offset, len)
    }

    fn state(&self, offset: usize) -> u8 {
        let state = self.mapping.byte(self.size + offset / PAGE);
        state.load(Ordering::Acquire)
    }

    fn set_states(&self, offset: usize, len: usize, state: u8) {
        fence(Ordering::Release);
        let first = self.size + offset / PAGE;
        self.mapping.bytes().slice(first, len / PAGE).fill(state);
    }

    /// Marks a page as written, and returns its key.
    fn touch(&self, offset: usize) -> u8 {
        let state = self.mapping.byte(self.size + offset / PAGE);
        key(state.fetch_or(WRITTEN, Ordering::AcqRel))
    }

    /// Visits runs of pages in one state, as (position in the range, stored bytes, state).
    /// Runs that need decoding are at most a page long.
    fn for_each_run(&self, offset: usize, len: usize, mut visit: impl FnMut(usize, Bytes<'_>, u8)) {
        let (mut start, end) = (offset, offset + len);
        while start < end {
            let state = self.state(start);
            let mut stop = (start + 1).next_multiple_of(PAGE);
            while stop < end && state != WRITTEN && self.state(stop) == state {
                stop += PAGE;
            }
            let stop = stop.min(end);
            visit(start - offset, self.data(start, stop - start), state);
            start = stop;
        }
        fence(Ordering::Acquire);
    }

    pub fn read(&self, offset: usize, to: Bytes<'_>) {
        self.for_each_run(offset, to.len(), |at, stored, state| {
            let to = to.slice(at, stored.len());
            match (state & WRITTEN, key(state)) {
                (0, key) => to.fill(key),
                (_, 0) => to.copy_from(stored),
                _ => copy_keyed(to, stored),
            }
        });
    }

    pub fn write(&self, offset: usize, from: Bytes<'_>) {
        for (start, len) in split_at_pages(offset, from.len()) {
            let (to, from) = (self.data(start, len), from.slice(start - offset, len));
            match len {
                0 => {}
                PAGE.. => {
                    to.copy_from(from);
                    self.set_states(start, len, PLAIN | WRITTEN);
                }
                _ if self.touch(start) == 0 => to.copy_from(from),
                _ => copy_keyed(to, from),
            }
        }
    }

    pub fn fill(&self, offset: usize, len: usize, value: u8) {
        for (start, len) in split_at_pages(offset, len) {
            let to = self.data(start, len);
            match len {
                0 => {}
                PAGE.. if value == 0 && self.release(start, len) => self.set_released(start, len),
                PAGE.. => {
                    to.fill(value);
                    self.set_states(start, len, PLAIN | WRITTEN);
                }
                _ if value == 0 && self.state(start) == PLAIN => {}
                _ => to.fill(value ^ self.touch(start)),
            }
        }
    }

    /// Adds to a word, atomically against an add from any other process.
    pub fn add(&self, offset: usize, addend: u32) {
        let key = u32::from_ne_bytes([self.touch(offset); 4]);
        let sum = |stored: u32| Some((stored ^ key).wrapping_add(addend) ^ key);
        let word = self.mapping.half_word(offset / 4);
        let _ = word.fetch_update(Ordering::AcqRel, Ordering::Acquire, sum);
    }

    /// If the host's pages are larger than the device's, the kernel zeroes what it cannot release.
    fn release(&self, offset: usize, len: usize) -> bool {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&self.file, flags, offset as u64, len as u64).is_ok()
    }

    pub fn copy_from(&self, offset: usize, source: &Self, source_offset: usize, len: usize) {
        source.for_each_run(source_offset, len, |at, stored, state| {
            match (state & WRITTEN, key(state)) {
                (0, key) => self.fill(offset + at, stored.len(), key),
                (_, 0) => self.write(offset + at, stored),
                _ => {
                    let mut page = [0; PAGE];
                    let decoded = Bytes::of(&mut page[..stored.len()]);
                    copy_keyed(decoded, stored);
                    self.write(offset + at, decoded);
                }
            }
        });
    }
}
