//! What an exporter knows of each importer, and the freed blocks that importers can still reach.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Permit;
use crate::Soc;
use crate::host::Member;
use crate::memory::chip_of;

#[derive(Clone)]
pub(super) struct Opening {
    pub permit: Permit,
    /// `None` for this process.
    pub process: Option<Member>,
}

/// Keeps the openings that live importers have not closed. Returns whether any remain.
pub(super) fn prune(openings: &mut Vec<Opening>) -> bool {
    openings.retain(|Opening { permit, process }| {
        if permit.is_held() && process.is_some_and(|process| !process.is_alive()) {
            permit.release();
        }
        permit.is_held()
    });
    !openings.is_empty()
}

/// Whether any importer can still reach the memory of a destroyed name. A v3 mapping outlives its
/// name. A v2 mapping does not, but a stopped importer has not yet ended its host views.
fn still_reach(openings: &mut Vec<Opening>, soc: Soc) -> bool {
    prune(openings) && (soc.has_v3_memory() || openings.iter().any(|it| it.permit.is_viewed()))
}

/// Keeps a block's pages from the next allocation for as long as an importer can reach them.
#[derive(Default)]
pub(super) struct Withheld {
    /// The openings of destroyed names, by the allocated block that they cover.
    allocated: BTreeMap<usize, Vec<Opening>>,
    freed: Vec<(Range<usize>, Vec<Opening>)>,
}

impl Withheld {
    pub fn note_destroyed(&mut self, block: usize, openings: &[Opening]) {
        let known = self.allocated.entry(block).or_default();
        prune(known);
        known.extend_from_slice(openings);
    }

    /// Returns whether the block that is being freed must stay out of use.
    pub fn note_free(&mut self, span: &Range<usize>, soc: Soc) -> bool {
        let mut openings = self.allocated.remove(&span.start).unwrap_or_default();
        let is_reached = still_reach(&mut openings, soc);
        if is_reached {
            self.freed.push((span.clone(), openings));
        }
        is_reached
    }

    pub fn take_released(&mut self, chip: u32, soc: Soc) -> Vec<Range<usize>> {
        let released = self.freed.extract_if(.., |(span, openings)| {
            chip_of(span.start) == Some(chip) && !still_reach(openings, soc)
        });
        released.map(|(span, _)| span).collect()
    }

    pub fn forget_chip(&mut self, chip: u32) {
        self.allocated.retain(|&block, _| chip_of(block) != Some(chip));
        self.freed.retain(|(span, _)| chip_of(span.start) != Some(chip));
    }
}
