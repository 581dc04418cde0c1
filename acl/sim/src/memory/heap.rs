//! The allocations of one chip, and the device address space.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use range_alloc::RangeAllocator;

use super::arena::Arena;
use super::{GIANT_PAGE, HUGE_PAGE, PAGE};
use crate::MAX_DEVICES;

/// Above every address that Linux assigns, so the host faults on a device address.
const FIRST_ADDRESS: usize = 0x12 << 48;
/// Each chip's addresses: its own memory in the lower half, its imports in the upper.
const WINDOW: usize = 1 << 42;

/// The addresses that `aclrtReserveMemAddress` gives out. They belong to no chip.
pub(super) const RESERVABLE: Range<usize> = FIRST_ADDRESS + (1 << 47)..FIRST_ADDRESS + (1 << 48);

pub(crate) fn is_device(address: usize) -> bool {
    chip_of(address).is_some() || RESERVABLE.contains(&address)
}

/// The chip in whose window the address lies, or `None` for a host or reserved address.
pub(crate) fn chip_of(address: usize) -> Option<u32> {
    let window = address.checked_sub(FIRST_ADDRESS)? / WINDOW;
    u32::try_from(window).ok().filter(|&id| id < MAX_DEVICES)
}

pub(crate) fn is_import(address: usize) -> bool {
    chip_of(address).is_some() && address % WINDOW >= WINDOW / 2
}

/// Where in its chip's arena an allocated address lies.
pub(crate) fn arena_offset(address: usize) -> usize {
    address % WINDOW
}

/// The addresses that the runtime keeps for itself on a chip, above any allocation.
#[derive(Clone, Copy)]
pub(crate) enum Reserved {
    Sync = 0,
    Overflow = 1 << 20,
    /// Where a running kernel finds the copy of its arguments, of up to 4 GiB.
    Arguments = 2 << 20,
}

impl Reserved {
    pub fn on(self, chip: u32) -> usize {
        FIRST_ADDRESS + chip as usize * WINDOW + WINDOW / 2 - (8 << 30) + self as usize
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// The requested size. Copies and kernels may access only this much.
    pub size: usize,
    /// The size that the allocation takes from the chip's capacity.
    pub span: usize,
    pub page: usize,
    /// Allocated with a `_P2P` policy.
    pub is_p2p: bool,
}

impl Layout {
    pub fn new(size: usize, policy: u32, padded: bool) -> Self {
        const HUGE_ONLY: [u32; 2] = [1, 4];
        const NORMAL_ONLY: [u32; 2] = [2, 5];
        const GIANT_ONLY: [u32; 2] = [6, 7];
        const P2P: [u32; 4] = [3, 4, 5, 7];
        // Higher bits choose a bandwidth class.
        let page = match policy & 0xFF {
            policy if GIANT_ONLY.contains(&policy) => GIANT_PAGE,
            policy if HUGE_ONLY.contains(&policy) => HUGE_PAGE,
            policy if NORMAL_ONLY.contains(&policy) || size <= 1 << 20 => PAGE,
            _ => HUGE_PAGE,
        };
        let padding = if padded && page != GIANT_PAGE { 32 } else { 0 };
        let needed = size.next_multiple_of(32) + padding;
        let shares_a_page = page == PAGE && needed < PAGE;
        let span = needed.next_multiple_of(if shares_a_page { 64 } else { page });
        Self { size, span, page, is_p2p: P2P.contains(&(policy & 0xFF)) }
    }

    fn alignment(self) -> usize {
        if self.span < PAGE { 64 } else { self.page }
    }
}

pub(crate) struct Heap {
    pub arena: Arc<Arena>,
    blocks: RwLock<BTreeMap<usize, Layout>>,
    free: Mutex<RangeAllocator<usize>>,
    pub import_addresses: Mutex<RangeAllocator<usize>>,
}

impl Heap {
    pub fn new(chip: u32, capacity: usize) -> io::Result<Self> {
        // Hardware maps pages, so gaps between blocks use no capacity. Leave room for the gaps.
        let size = (3 * capacity).next_multiple_of(GIANT_PAGE);
        let base = FIRST_ADDRESS + chip as usize * WINDOW;
        Ok(Self {
            arena: Arc::new(Arena::create(size)?),
            blocks: RwLock::default(),
            free: Mutex::new(RangeAllocator::new(base..base + size)),
            import_addresses: Mutex::new(RangeAllocator::new(base + WINDOW / 2..base + WINDOW)),
        })
    }

    pub fn count(&self) -> usize {
        self.blocks.read().len()
    }

    pub fn allocate(&self, layout: Layout) -> Option<usize> {
        let address =
            self.free.lock().allocate_range_aligned(layout.span, layout.alignment()).ok()?.start;
        self.blocks.write().insert(address, layout);
        Some(address)
    }

    /// Ends the allocation. Its addresses stay out of use until they are recycled.
    pub fn remove(&self, address: usize) -> Option<Layout> {
        self.blocks.write().remove(&address)
    }

    pub fn recycle(&self, span: Range<usize>) {
        self.free.lock().free_range(span);
    }

    /// The allocation that spans the address, with its start.
    pub fn block_at(&self, address: usize) -> Option<(usize, Layout)> {
        let blocks = self.blocks.read();
        let (&start, &layout) = blocks.range(..=address).next_back()?;
        (address - start < layout.span).then_some((start, layout))
    }

    /// The starts of the allocations in a range, if each of its pages is in use.
    pub fn blocks_covering(&self, range: Range<usize>) -> Option<Vec<usize>> {
        let (first, _) = self.block_at(range.start)?;
        let mut covered = range.start;
        let mut starts = Vec::new();
        for (&start, layout) in self.blocks.read().range(first..range.end) {
            if start >= covered + PAGE {
                return None;
            }
            covered = (start + layout.span).next_multiple_of(PAGE);
            starts.push(start);
        }
        (covered >= range.end).then_some(starts)
    }
}
