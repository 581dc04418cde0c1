//! Host memory from `aclrtMallocHost`, or registered with `aclrtHostRegister`.

use std::collections::BTreeMap;
use std::sync::Arc;

use npud_shim::{Result, ensure, failure};
use parking_lot::RwLock;

use super::JUNK;
use crate::sys::mapping::Mapping;

/// Only this much of a new block is dirtied, so that a large one commits no memory.
const DIRTIED: usize = 1 << 20;

struct Block {
    chip: u32,
    mapping: Arc<Mapping>,
}

#[derive(Default)]
pub(crate) struct PinnedMemory {
    blocks: RwLock<BTreeMap<usize, Block>>,
}

impl PinnedMemory {
    pub fn allocate(&self, chip: u32, size: usize) -> Result<usize> {
        let mapping = Mapping::anonymous(size)
            .map_err(|error| failure!(RT_MEMORY_ALLOCATION, "cannot pin {size} bytes: {error}"))?;
        mapping.bytes().slice(0, size.min(DIRTIED)).fill(JUNK);
        let (address, mapping) = (mapping.bytes().address(), Arc::new(mapping));
        self.blocks.write().insert(address, Block { chip, mapping });
        Ok(address)
    }

    pub fn register(&self, chip: u32, memory: Mapping) -> Result {
        let (start, len) = (memory.bytes().address(), memory.bytes().len());
        let mut blocks = self.blocks.write();
        let before_end = blocks.range(..start.saturating_add(len)).next_back();
        let is_new = before_end.is_none_or(|(at, block)| at + block.mapping.bytes().len() <= start);
        ensure!(is_new, HOST_MEMORY_ALREADY_REGISTERED, "{start:#x} is pinned already");
        blocks.insert(start, Block { chip, mapping: Arc::new(memory) });
        Ok(())
    }

    pub fn free(&self, address: usize) -> Option<Arc<Mapping>> {
        Some(self.blocks.write().remove(&address)?.mapping)
    }

    /// The block that holds the address, and the offset in it.
    pub fn find(&self, address: usize) -> Option<(Arc<Mapping>, usize)> {
        let blocks = self.blocks.read();
        let (start, Block { mapping, .. }) = blocks.range(..=address).next_back()?;
        (address - start < mapping.bytes().len()).then(|| (mapping.clone(), address - start))
    }

    pub fn count(&self, on: impl Fn(u32) -> bool) -> usize {
        self.blocks.read().values().filter(|b| on(b.chip)).count()
    }

    /// Forgets a chip's blocks but leaves them mapped, so that a leak is reported without a crash.
    pub fn abandon_chip(&self, chip: u32) {
        let mut blocks = self.blocks.write();
        blocks.extract_if(.., |_, block| block.chip == chip).for_each(std::mem::forget);
    }
}
