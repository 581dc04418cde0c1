//! Memory that two processes map, and where a ring's pipes lie in it.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use bytes::BytesMut;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::pipe::{Memory, Word};

/// Each position and each flag has its own cache line, even on CPUs with 128-byte lines.
pub const WORD_STRIDE: usize = 128;
/// The client writes the first pipe, and the daemon the second. A pipe's bytes follow its words.
pub const WORDS_BYTES: usize = 4 * WORD_STRIDE;
const PIPE_BYTES: usize = WORDS_BYTES + Half::CAPACITY as usize;
pub const RING_BYTES: usize = 2 * PIPE_BYTES;

/// A file that nobody can resize, so that no access to its mapping can raise SIGBUS.
pub fn create(name: &str, size: usize) -> io::Result<OwnedFd> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, size as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Maps the whole file, and commits its pages.
pub fn map_committed(file: &OwnedFd) -> io::Result<MmapRaw> {
    MmapOptions::new().populate().map_raw(file)
}

/// One pipe's part of a ring. The other process may write to it at any time, so this code never
/// forms a reference to its bytes.
pub(crate) struct Half {
    start: *mut u8,
    _mapping: Arc<MmapRaw>,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Half {}
// SAFETY: the mapping is accessed only through atomics and raw copies.
unsafe impl Sync for Half {}

impl Half {
    /// The client's outgoing pipe, and then the daemon's.
    pub fn both(file: &OwnedFd) -> io::Result<[Self; 2]> {
        let mapping = Arc::new(MmapRaw::map_raw(file)?);
        if mapping.len() != RING_BYTES {
            return Err(io::Error::other("the ring has the wrong size"));
        }
        Ok([0, PIPE_BYTES].map(|offset| Self {
            start: mapping.as_mut_ptr().wrapping_add(offset),
            _mapping: mapping.clone(),
        }))
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU32 {
        let offset = match word {
            // The reader writes both at the same moments.
            Word::ReaderCore => Word::ReaderSleeps as usize * WORD_STRIDE + size_of::<u32>(),
            _ => word as usize * WORD_STRIDE,
        };
        // SAFETY: the word is aligned and within the mapping, which lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.start.add(offset).cast()) }
    }

    #[inline]
    fn bytes(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= Self::CAPACITY as usize);
        self.start.wrapping_add(WORDS_BYTES + offset)
    }
}

impl Memory for Half {
    const CAPACITY: u32 = 256 << 10;

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u32 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u32, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn put(&self, offset: usize, bytes: &[u8]) {
        let place = self.bytes(offset, bytes.len());
        // SAFETY: the range was checked, and `bytes` is private memory.
        unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    fn append_to(&self, output: &mut BytesMut, offset: usize, length: usize) {
        let source = self.bytes(offset, length);
        output.reserve(length);
        // SAFETY: the range was checked, and `output` has room for it. A writer that breaks the
        // protocol can tear this copy, but cannot change it afterwards.
        unsafe {
            source.copy_to_nonoverlapping(output.spare_capacity_mut().as_mut_ptr().cast(), length);
            output.set_len(output.len() + length);
        }
    }
}
