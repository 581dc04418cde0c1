//! The blocks that leases have freed, and that the daemon keeps for their next allocations.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::limits;
use crate::quota::Reclaim;

/// Dropping a block only queues its release on the side thread.
type Block = Box<dyn Any + Send>;

#[derive(Default)]
pub struct SpareBlocks(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each owner's oldest block is first.
    by_owner: HashMap<u64, VecDeque<Spare>, foldhash::fast::RandomState>,
    bytes: u64,
}

struct Spare {
    size: u64,
    /// What the block takes from the chip.
    bytes: u64,
    since: Instant,
    block: Block,
}

impl SpareBlocks {
    /// Keeps a block for `owner`. If that passes a limit, the owner's oldest blocks are given back.
    pub fn keep(&self, owner: u64, size: u64, bytes: u64, block: Block) {
        let mut state = self.0.lock();
        let State { by_owner, bytes: on_chip } = &mut *state;
        let spares = by_owner.entry(owner).or_default();
        spares.push_back(Spare { size, bytes, since: Instant::now(), block });
        let mut owned: u64 = spares.iter().map(|it| it.bytes).sum();
        *on_chip += bytes;
        while (spares.len() > limits::LEASE_SPARE_BLOCKS.most
            || owned > limits::LEASE_SPARE_BYTES.most as u64
            || *on_chip > limits::CHIP_SPARE_BYTES.most as u64)
            && let Some(oldest) = spares.pop_front()
        {
            (owned, *on_chip) = (owned - oldest.bytes, *on_chip - oldest.bytes);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.0.lock().bytes
    }

    /// Takes the owner's oldest block of exactly this size, which has had the most time to be zeroed.
    pub fn take(&self, owner: u64, size: u64) -> Option<Block> {
        let mut state = self.0.lock();
        let spares = state.by_owner.get_mut(&owner)?;
        let spare = spares.remove(spares.iter().position(|it| it.size == size)?)?;
        state.bytes -= spare.bytes;
        Some(spare.block)
    }

    /// Gives back the blocks that have been unused for `age`. Their releases are queued when this returns.
    pub fn give_back(&self, age: Duration) {
        let mut state = self.0.lock();
        let State { by_owner, bytes } = &mut *state;
        by_owner.retain(|_, spares| {
            while let Some(old) = spares.pop_front_if(|it| it.since.elapsed() >= age) {
                *bytes -= old.bytes;
            }
            !spares.is_empty()
        });
    }
}

impl Reclaim for SpareBlocks {
    fn reclaim(&self) {
        self.give_back(Duration::ZERO);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn an_owner_gets_only_its_own_blocks_of_the_same_size() {
        let spares = SpareBlocks::default();
        spares.keep(1, 100, 100, Box::new("first"));
        spares.keep(1, 100, 100, Box::new("second"));
        assert!(spares.take(2, 100).is_none() && spares.take(1, 99).is_none());
        assert_eq!(spares.take(1, 100).unwrap().downcast_ref(), Some(&"first"));
        spares.give_back(Duration::from_secs(60));
        assert_eq!(spares.0.lock().bytes, 100);
        spares.reclaim();
        assert!(spares.0.lock().by_owner.is_empty() && spares.0.lock().bytes == 0);
    }

    #[test]
    fn each_limit_holds() {
        let kept = |owners: u64, bytes: u64| {
            let (spares, block) = (SpareBlocks::default(), Arc::new(()));
            (0..1000)
                .for_each(|it| spares.keep(it % owners, bytes, bytes, Box::new(block.clone())));
            Arc::strong_count(&block) - 1
        };
        assert_eq!(kept(1, 1), limits::LEASE_SPARE_BLOCKS.most);
        assert_eq!(kept(1, 4 << 20), limits::LEASE_SPARE_BYTES.most >> 22);
        assert_eq!(kept(100, 4 << 20), limits::CHIP_SPARE_BYTES.most >> 22);
    }
}
