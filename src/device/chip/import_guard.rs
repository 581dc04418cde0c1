//! Stops an import with an overstated size from reaching the memory next to it.
//!
//! CANN 8.1 cannot report an import's size, and an address past its end may be in another user's
//! buffer. But the driver never maps two things at one address. So if a stated range overlaps
//! another mapping of this process, the stated size is false, whichever mapping came first.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::error::{Because, Error, Reason, Result};

/// Once this is set, it says why a buffer's memory can no longer be used.
pub type Loss = OnceLock<Error>;

#[derive(Default)]
pub struct ImportGuard {
    /// The key is the start address. No two ranges overlap.
    ranges: Mutex<BTreeMap<u64, Range>>,
}

struct Range {
    end: u64,
    loss: Arc<Loss>,
}

pub fn overstated(size: u64) -> Error {
    let message = format!("the name covers less than the {size} bytes that were stated");
    Reason::SizeOverstated.because(message).with("value", size)
}

impl ImportGuard {
    /// Records a mapping that really starts at `start`. An earlier mapping that claims to cover
    /// that address is marked as lost.
    pub fn insert(&self, start: u64, size: u64, loss: &Arc<Loss>) -> Result<()> {
        let mut ranges = self.ranges.lock();
        let end = start.checked_add(size).ok_or_else(|| overstated(size))?;
        if ranges.range(start..end).next().is_some() {
            return Err(overstated(size));
        }
        if let Some((&before, range)) = ranges.range_mut(..start).next_back()
            && range.end > start
        {
            let _ = range.loss.set(overstated(range.end - before));
            range.end = start;
        }
        ranges.insert(start, Range { end, loss: loss.clone() });
        Ok(())
    }

    pub fn remove(&self, start: u64) {
        self.ranges.lock().remove(&start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_covers_a_neighbour_is_false_whichever_came_first() {
        let guard = ImportGuard::default();
        let [liar, neighbour, honest] = [(); 3].map(|()| Arc::new(Loss::new()));
        guard.insert(0x3000, 0x1000, &neighbour).unwrap();
        assert!(guard.insert(0x1000, 0x2001, &liar).is_err());
        guard.insert(0x1000, 0x2000, &liar).unwrap();
        guard.insert(0x4000, 0x1000, &honest).unwrap();
        assert!(liar.get().is_none());
        guard.insert(0x2000, 0x1000, &honest).unwrap();
        assert!(liar.get().is_some());
        assert!(neighbour.get().is_none() && honest.get().is_none());
    }
}
