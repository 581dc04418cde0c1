//! All the heaps of a team share one allocator, so a block has the same offset on every PE.

use std::collections::HashMap;
use std::ops::Range;

use range_alloc::RangeAllocator;

use crate::error::{Because, Error, Reason, Result};
use crate::limits;

/// With this alignment, blocks share no cache line, and copies between them on one chip need no staging.
const LEAST_ALIGNMENT: u64 = 64;

/// As in SHMEM, it chooses the best fit, and the lowest offset if several fit equally well.
pub struct SymmetricHeap {
    size: u64,
    free: RangeAllocator<u64>,
    /// Each block's end, by its offset.
    blocks: HashMap<u64, u64>,
}

impl SymmetricHeap {
    pub fn new(size: u64) -> Self {
        Self { size, free: RangeAllocator::new(0..size), blocks: HashMap::new() }
    }

    pub fn allocate(&mut self, size: u64, alignment: u64) -> Result<u64> {
        if size == 0 {
            return Err(Error::invalid("size_bytes", "is 0; a block has at least one byte"));
        }
        if alignment != 0 && !alignment.is_power_of_two() {
            return Err(Error::invalid(
                "alignment_bytes",
                format_args!("is {alignment}, not a power of two"),
            ));
        }
        limits::HEAP_BLOCKS.check(self.blocks.len() + 1)?;
        // An alignment above the heap's size means offset 0. The allocator does not check for overflow.
        let alignment = alignment.min(self.size.next_power_of_two()).max(LEAST_ALIGNMENT);
        // Padding keeps tiny gaps out of the free list. At the heap's end there may be no room for it.
        let lengths = (size <= self.size).then(|| [size.next_multiple_of(LEAST_ALIGNMENT), size]);
        let block = lengths
            .into_iter()
            .flatten()
            .find_map(|length| self.free.allocate_range_aligned(length, alignment).ok());
        let block = block.ok_or_else(|| {
            let free = self.free.total_available();
            let message = format!("the symmetric heap has no room for {size} bytes in one piece; {free} of its {} are free", self.size);
            Reason::HeapFull.because(message).with("value", size).with("limit", free)
        })?;
        self.blocks.insert(block.start, block.end);
        Ok(block.start)
    }

    pub fn free(&mut self, offset: u64) -> Result<Range<u64>> {
        let end = self.blocks.remove(&offset).ok_or_else(|| {
            Reason::UnknownBlock
                .because(format!("no block starts at offset {offset}"))
                .with("value", offset)
        })?;
        self.free.free_range(offset..end);
        Ok(offset..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;

    #[test]
    fn extreme_requests_are_answered_and_an_odd_heap_can_be_filled() {
        let mut heap = SymmetricHeap::new(200);
        assert_eq!(heap.allocate(u64::MAX, 0).unwrap_err().code(), Code::ResourceExhausted);
        assert_eq!(heap.allocate(1, 1 << 63).unwrap(), 0);
        assert_eq!(heap.allocate(1, 1 << 63).unwrap_err().code(), Code::ResourceExhausted);
        assert_eq!(heap.allocate(136, 1).unwrap(), 64);
        heap.free(0).unwrap();
        heap.free(64).unwrap();
        assert_eq!(heap.allocate(200, 0).unwrap(), 0);
    }
}
