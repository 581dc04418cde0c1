//! The memory of a chip that is not in the daemon's buffers.
//!
//! CANN reports only a chip's free and total memory, and not who holds the rest. The driver takes
//! some for itself, so the least that an empty daemon has seen on any chip counts as the driver's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use npud_acl::MemoryInfo;

use super::state::Chip;
use crate::error::Result;

/// More than this never counts as the driver's, even if it was there from the daemon's start.
const MOST_DRIVER_BYTES: u64 = 512 << 20;
/// The driver's own use may vary by this much.
pub const DRIVER_MARGIN_BYTES: u64 = 32 << 20;

pub struct OutsideMemory {
    latest: AtomicU64,
    least_when_empty: AtomicU64,
}

impl Default for OutsideMemory {
    fn default() -> Self {
        Self { latest: AtomicU64::new(0), least_when_empty: AtomicU64::new(u64::MAX) }
    }
}

impl OutsideMemory {
    pub fn latest(&self) -> u64 {
        self.latest.load(Relaxed)
    }

    /// The most that the driver is assumed to take by itself, if this chip has shown that.
    pub fn driver_bytes(&self) -> Option<u64> {
        let least = Some(self.least_when_empty.load(Relaxed)).filter(|&least| least != u64::MAX)?;
        Some(least.saturating_add(DRIVER_MARGIN_BYTES).min(MOST_DRIVER_BYTES))
    }
}

impl Chip {
    /// `is_just_opened` means that the daemon has nothing on the chip but one context.
    pub(super) fn note_outside(&self, memory: MemoryInfo, is_just_opened: bool) {
        let own = self.allocated_bytes.load(Relaxed) + self.spare_blocks.bytes();
        let outside = memory.total_bytes.saturating_sub(memory.free_bytes).saturating_sub(own);
        self.outside.latest.store(outside, Relaxed);
        if is_just_opened && own == 0 {
            self.outside.least_when_empty.fetch_min(outside, Relaxed);
        }
    }

    /// Opens a closed chip for a moment, because only a context can ask for its memory. Returns
    /// `None` if the chip is in use, or cannot tell. The figure of a reference may count as the driver's.
    pub async fn measure_outside(self: &Arc<Self>, is_reference: bool) -> Result<Option<u64>> {
        let chip = self.clone();
        let measure = move || {
            // A faulty chip is the usual reason for a drain, and opening it may never return.
            if chip.is_open() || chip.health.has_failed() {
                return Ok(None);
            }
            let memory = chip.open_root().and_then(|root| root.memory_info()).ok();
            Ok(memory
                .map(|memory| chip.note_outside(memory, is_reference))
                .map(|()| chip.outside.latest()))
        };
        self.side.run(&self.side.daemon, measure).await
    }
}
