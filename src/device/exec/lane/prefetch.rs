//! Fetches the next launches into the worker's cache while CANN runs the current launch call.
//!
//! Another thread resolves the launches of a burst, so their memory is in another core's cache.
//! The worker would otherwise wait for each cache line between two launch calls.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::device::command::Command;
use crate::device::exec::job::Job;

const CACHE_LINE_BYTES: usize = 64;
/// The processor itself fetches the rest of a longer block.
const MOST_BYTES: usize = 512;
/// An `Arc` keeps its two counts before its value.
const ARC_HEADER_BYTES: usize = 2 * size_of::<usize>();

/// A command holds the addresses of its other parts, so it is fetched one launch before them.
#[inline]
pub fn prefetch_behind_head(waiting: &VecDeque<Job>) {
    let Some(next) = waiting.get(1) else { return };
    if let Some(later) = waiting.get(2) {
        let start = Arc::as_ptr(&later.run.command).cast::<u8>().wrapping_sub(ARC_HEADER_BYTES);
        prefetch(start, ARC_HEADER_BYTES + size_of::<Command>());
    }
    if let Command::Launch(launch) = &*next.run.command {
        prefetch(launch.call.block.as_ptr(), launch.call.block.len());
        prefetch(launch.buffers.as_ptr().cast(), size_of_val(&launch.buffers[..]));
    }
}

/// The lines are fetched for writing, because the worker also frees them.
#[inline]
fn prefetch(start: *const u8, bytes: usize) {
    let Some(last) = bytes.min(MOST_BYTES).checked_sub(1) else { return };
    for offset in (0..last).step_by(CACHE_LINE_BYTES).chain([last]) {
        branches::prefetch_write_data::<_, 0>(start.wrapping_add(offset));
    }
}
