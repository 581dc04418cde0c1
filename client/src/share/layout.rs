//! Packs a resident set's tensors into buffers.

/// PyTorch's allocator aligns tensors on an NPU to this many bytes.
const ALIGNMENT: u64 = 512;

/// On A2 and A3 chips, CANN's operators may read past a tensor's end. So each piece of a larger
/// allocation needs its length rounded up to this many bytes, and this many bytes more.
const SLACK: u64 = 32;

/// A shareable buffer has whole pages of at least this size, and an importer maps all of them.
const PAGE: u64 = 4096;

/// Where each tensor of a resident set goes, and the buffers to allocate for the set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SetLayout {
    /// The buffer index and the offset of each tensor.
    pub places: Vec<(u32, u64)>,
    /// There is at least one buffer, and no buffer is empty.
    pub buffer_sizes: Vec<u64>,
}

impl SetLayout {
    /// The usual limit on a buffer's size. A set with few buffers is quick to attach.
    pub const BUFFER_BYTES: u64 = 8 << 30;

    /// Packs tensors of these sizes in order, each aligned to 512 bytes. Each has room for its
    /// size rounded up to 32 bytes, plus 32. A tensor whose room would end after `buffer_bytes`
    /// starts a new buffer, so a larger tensor gets its own buffer.
    ///
    /// A buffer ends with its last tensor, unless that tensor's room needs another page.
    pub fn pack(sizes: impl IntoIterator<Item = u64>, buffer_bytes: u64) -> Self {
        let (mut places, mut buffer_sizes, mut index) = (Vec::new(), Vec::new(), 0);
        let (mut end, mut room_end) = (0_u64, 0_u64);
        for size in sizes {
            // A size that overflows is left for the daemon to refuse.
            let mut offset = room_end.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
            let room = size.div_ceil(SLACK).saturating_add(1).saturating_mul(SLACK);
            if offset > 0 && size > 0 && offset.saturating_add(room) > buffer_bytes {
                buffer_sizes.push(buffer_size(end, room_end));
                (index, offset) = (index + 1, 0);
            }
            places.push((index, offset));
            (end, room_end) = (offset.saturating_add(size), offset.saturating_add(room));
        }
        buffer_sizes.push(buffer_size(end, room_end));
        Self { places, buffer_sizes }
    }
}

fn buffer_size(end: u64, room_end: u64) -> u64 {
    let end = end.max(1);
    if room_end.div_ceil(PAGE) > end.div_ceil(PAGE) { room_end } else { end }
}

#[cfg(test)]
mod tests {
    use super::SetLayout;

    #[track_caller]
    fn check(sizes: &[u64], places: &[(u32, u64)], buffer_sizes: &[u64]) {
        let layout = SetLayout::pack(sizes.iter().copied(), 2048);
        assert_eq!((&layout.places[..], &layout.buffer_sizes[..]), (places, buffer_sizes));
    }

    #[test]
    fn tensors_are_aligned_and_each_has_its_slack() {
        check(&[1, 480, 513], &[(0, 0), (0, 512), (0, 1024)], &[1537]);
        check(&[481, 512], &[(0, 0), (0, 1024)], &[1536]);
    }

    #[test]
    fn the_last_tensors_slack_is_inside_the_buffers_pages() {
        check(&[4064], &[(0, 0)], &[4064]);
        check(&[4065], &[(0, 0)], &[4128]);
        check(&[4096, 8192], &[(0, 0), (1, 0)], &[4128, 8224]);
    }

    #[test]
    fn a_new_buffer_starts_only_past_the_limit() {
        check(&[1, 1504], &[(0, 0), (0, 512)], &[2016]);
        check(&[1, 1505], &[(0, 0), (1, 0)], &[1, 1505]);
    }

    #[test]
    fn a_tensor_over_the_limit_gets_its_own_buffer() {
        check(&[5000, 1, 5000], &[(0, 0), (1, 0), (2, 0)], &[5000, 1, 5000]);
    }

    #[test]
    fn an_empty_tensor_never_makes_an_empty_buffer() {
        check(&[], &[], &[1]);
        check(&[0, 0], &[(0, 0), (0, 512)], &[512]);
        check(&[5000, 0], &[(0, 0), (0, 5120)], &[5120]);
    }

    #[test]
    fn a_huge_size_does_not_wrap() {
        check(&[1, u64::MAX, 1], &[(0, 0), (1, 0), (2, 0)], &[1, u64::MAX, 1]);
    }
}
