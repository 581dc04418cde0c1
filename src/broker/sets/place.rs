//! Where a set's bytes are: in buffers on chips, or parked in host memory.

use std::sync::Arc;

use npud_proto::v1 as pb;

use super::hashes::Source;
use crate::broker::memory::BufferEntry;
use crate::broker::share::{Share, Shares};
use crate::device::{Buffer, Home, ParkedMemory};
use crate::error::{Because, Reason, Result};
use crate::quota::Charge;
use crate::records::Extent;

/// A set that moves gets a new place.
pub struct Place {
    /// This is higher than in each earlier place of any version of the set.
    pub step: u64,
    /// This is `None` without keepers.
    pub home: Option<Arc<Home>>,
    /// The chip and the size of each buffer.
    pub extents: Vec<Extent>,
    pub storage: Storage,
}

pub enum Storage {
    OnChips(Vec<Part>),
    Parked { memory: Arc<ParkedMemory>, _charges: [Charge; 3] },
}

/// One buffer. Its handle holds its memory.
pub struct Part {
    pub info: pb::BufferInfo,
    pub share: Arc<Share>,
}

impl Part {
    pub fn of(entry: &BufferEntry, shares: &Shares) -> Option<Self> {
        Some(Self { info: entry.info(), share: shares.share_of(entry)? })
    }

    fn buffer(&self) -> Result<Arc<Buffer>> {
        self.share.buffer().ok_or_else(|| Reason::Evicted.because("the set's memory has gone"))
    }
}

impl Place {
    pub fn on_chips(step: u64, parts: Vec<Part>) -> Arc<Self> {
        let home = parts.first().and_then(|part| part.share.kept()).map(|kept| kept.as_home());
        let extents =
            parts.iter().map(|it| Extent { device: it.info.device, size: it.info.size_bytes });
        Arc::new(Self { step, home, extents: extents.collect(), storage: Storage::OnChips(parts) })
    }

    pub fn is_parked(&self) -> bool {
        matches!(self.storage, Storage::Parked { .. })
    }

    pub fn parts(&self) -> &[Part] {
        if let Storage::OnChips(parts) = &self.storage { parts } else { &[] }
    }

    pub fn shares(&self) -> Vec<Arc<Share>> {
        self.parts().iter().map(|part| part.share.clone()).collect()
    }

    pub fn buffers(&self) -> Result<Vec<Arc<Buffer>>> {
        self.parts().iter().map(Part::buffer).collect()
    }

    pub fn size_bytes(&self) -> u64 {
        self.extents.iter().map(|it| it.size).sum()
    }

    /// Returns where each buffer starts in the memory of a parked set.
    pub fn parked_starts(&self) -> impl Iterator<Item = usize> {
        self.extents.iter().scan(0, |end, it| {
            let start = *end;
            *end += usize::try_from(it.size).ok()?;
            Some(start)
        })
    }

    pub fn sources(&self) -> Result<Vec<Source>> {
        let Storage::Parked { memory, .. } = &self.storage else {
            return Ok(self.buffers()?.into_iter().map(Source::OnChip).collect());
        };
        Ok(self.parked_starts().map(|start| Source::Parked(memory.clone(), start)).collect())
    }

    /// Fails if a keeper's end or a forced reset has taken any part.
    pub fn check_usable(&self) -> Result<()> {
        self.home.iter().try_for_each(|home| home.check_alive())?;
        self.buffers()?.iter().try_for_each(|buffer| buffer.check_not_lost())
    }
}
