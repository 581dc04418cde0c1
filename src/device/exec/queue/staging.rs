//! Allocates a stream's pinned memory as a ring, because its tasks release the memory in order.

/// This is twice the largest piece, so that the host fills one piece while the device copies another.
pub const STAGING_BYTES: usize = 2 * npud_proto::MAX_INLINE_BYTES;
const ALIGNMENT: usize = 64;

/// Positions only increase. An offset is a position modulo the size.
#[derive(Default)]
pub struct StagingRing {
    reserved: usize,
    released: usize,
}

impl StagingRing {
    /// Returns the offset of `size` contiguous bytes, or `None` until more has been released.
    pub fn reserve(&mut self, size: usize) -> Option<usize> {
        let mut start = self.reserved.next_multiple_of(ALIGNMENT);
        if start % STAGING_BYTES + size > STAGING_BYTES {
            start = start.next_multiple_of(STAGING_BYTES);
        }
        if start + size - self.released > STAGING_BYTES {
            return None;
        }
        self.reserved = start + size;
        Some(start % STAGING_BYTES)
    }

    pub fn position(&self) -> usize {
        self.reserved
    }

    pub fn release_through(&mut self, position: usize) {
        self.released = position;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_piece_never_wraps_or_overlaps_one_in_use() {
        let mut ring = StagingRing::default();
        assert_eq!(ring.reserve(2 * MIB), Some(0));
        let first = ring.position();
        assert_eq!(ring.reserve(1), Some(2 * MIB));
        assert_eq!(ring.reserve(MIB), Some(2 * MIB + 64));
        assert_eq!(ring.reserve(MIB), None);
        ring.release_through(first);
        assert_eq!(ring.reserve(MIB), Some(0));
        assert_eq!(ring.reserve(MIB + 1), None);
        assert_eq!(ring.reserve(MIB), Some(MIB));
    }
}
