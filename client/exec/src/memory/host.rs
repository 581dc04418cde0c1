//! The program's host memory: pinned blocks, and any other memory that it passes to a call.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use bytes::Bytes;
use memmap2::{MmapMut, MmapRaw};
use npud_client::HostBuffer;
use npud_shim::{Result, code, ensure, failure};
use parking_lot::RwLock;
use rustix::mm::{MsyncFlags, msync};

use crate::chip::Chip;
use crate::codes::OrCode;
use crate::context;
use crate::session::call;

static PINNED: RwLock<BTreeMap<usize, Arc<Pinned>>> = RwLock::new(BTreeMap::new());

/// A block from `aclrtMallocHost`.
struct Pinned {
    chip: i32,
    start: usize,
    len: usize,
    memory: Memory,
}

enum Memory {
    /// The daemon copies to and from it directly.
    Shared(HostBuffer),
    Private(#[expect(dead_code, reason = "it keeps the memory mapped")] MmapRaw),
}

pub fn allocate(len: usize) -> Result<usize> {
    let chip = context::current()?.chip;
    let allocation = chip.device.allocate_host(len as u64);
    let mut buffer = call(async { allocation.await.or_exhausted(code::RT_MEMORY_ALLOCATION) })?;
    let (start, memory) = if buffer.is_shared() {
        (buffer.as_mut_ptr(), Memory::Shared(buffer))
    } else {
        // A program may rely on the alignment of a page, which the client's private buffer lacks.
        let refused = |error| failure!(RT_MEMORY_ALLOCATION, "cannot map {len} bytes: {error}");
        let mapping = MmapRaw::from(MmapMut::map_anon(len).map_err(refused)?);
        (mapping.as_mut_ptr(), Memory::Private(mapping))
    };
    let start = start.expose_provenance();
    PINNED.write().insert(start, Arc::new(Pinned { chip: chip.id, start, len, memory }));
    Ok(start)
}

/// Queued copies keep the block until they have ended.
pub fn free(address: usize) -> Result {
    let removed = PINNED.write().remove(&address);
    removed
        .map(drop)
        .ok_or_else(|| failure!(RT_PARAM_INVALID, "{address:#x} does not start pinned memory"))
}

/// The daemon forgets the chip's blocks. They stay mapped, so a program that still reads one does not crash.
pub fn close_chip(chip: &Chip) {
    for (_, block) in PINNED.write().extract_if(.., |_, block| block.chip == chip.id) {
        match &block.memory {
            // SAFETY: the second buffer is dropped unused.
            Memory::Shared(buffer) => std::mem::forget(unsafe { buffer.alias() }.map(|it| it.1)),
            Memory::Private(_) => std::mem::forget(block),
        }
    }
}

fn block_at(address: usize) -> Option<Arc<Pinned>> {
    let pinned = PINNED.read();
    let (start, block) = pinned.range(..=address).next_back()?;
    (address - start < block.len).then(|| block.clone())
}

pub fn is_pinned(address: usize) -> bool {
    block_at(address).is_some()
}

/// A freed device address looks like a host address. This turns its use into an error and not a crash.
pub fn is_mapped(address: usize, len: usize) -> bool {
    let lead = address % rustix::param::page_size();
    let page = ptr::with_exposed_provenance_mut(address - lead);
    // SAFETY: an asynchronous `msync` only checks the range, and touches no memory.
    len.checked_add(lead).is_some_and(|len| unsafe { msync(page, len, MsyncFlags::ASYNC) }.is_ok())
}

/// A range of host memory that stays valid for as long as this exists.
pub struct HostSpan {
    address: usize,
    pub len: usize,
    block: Option<Arc<Pinned>>,
}

impl HostSpan {
    /// Returns `None` if the address is not in a pinned block.
    pub fn pinned(address: usize, len: usize) -> Option<Result<Self>> {
        let block = block_at(address)?;
        let fits = super::copy::check_within(address, len, block.start + block.len);
        Some(fits.map(|()| Self { address, len, block: Some(block) }))
    }

    /// # Safety
    /// If the range is mapped, the program lets this library use it until the span is dropped.
    pub unsafe fn pageable(address: usize, len: usize) -> Result<Self> {
        ensure!(
            is_mapped(address, len),
            RT_PARAM_INVALID,
            "{len} bytes at {address:#x} are neither allocated device memory nor host memory"
        );
        Ok(Self { address, len, block: None })
    }

    pub fn is_pinned(&self) -> bool {
        self.block.is_some()
    }

    pub fn is_shared(&self) -> bool {
        self.block.as_ref().is_some_and(|block| matches!(block.memory, Memory::Shared(_)))
    }

    /// The span as a buffer for the client's copies, if the daemon shares its memory.
    pub fn shared(&self) -> Option<HostBuffer> {
        let block = self.block.as_ref()?;
        let Memory::Shared(buffer) = &block.memory else { return None };
        // SAFETY: the client never derefs a shared buffer that it copies for the same lease.
        let (mut alias, _) = unsafe { buffer.alias() }?;
        alias.select(self.address - block.start, self.len).ok().map(|()| alias)
    }

    pub fn pieces(&self, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = self.len;
        (0..len).step_by(most).map(move |start| start..len.min(start + most))
    }

    fn pointer_to(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        ptr::with_exposed_provenance_mut(self.address + range.start)
    }

    pub fn read(&self, range: Range<usize>) -> Bytes {
        // SAFETY: the range is in the span. ACL forbids the program to write it during a copy.
        Bytes::copy_from_slice(unsafe {
            slice::from_raw_parts(self.pointer_to(&range), range.len())
        })
    }

    pub fn write(&self, range: Range<usize>, data: &[u8]) -> Result {
        ensure!(
            data.len() == range.len(),
            RT_INTERNAL_ERROR,
            "the daemon sent {} bytes",
            data.len()
        );
        // SAFETY: the range is in the span, and `data` is this library's own memory.
        unsafe { self.pointer_to(&range).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }

    pub fn as_output(&mut self) -> &mut [u8] {
        // SAFETY: this is the span. ACL forbids the program to use it during a copy.
        unsafe { slice::from_raw_parts_mut(self.pointer_to(&(0..self.len)), self.len) }
    }

    pub fn fill(&self, value: u8) {
        // SAFETY: this is the span.
        unsafe { self.pointer_to(&(0..self.len)).write_bytes(value, self.len) };
    }

    pub fn copy_from(&self, source: &Self) {
        let all = 0..self.len;
        // SAFETY: both spans hold the range, and they may overlap.
        unsafe { self.pointer_to(&all).copy_from(source.pointer_to(&all), self.len) };
    }
}
