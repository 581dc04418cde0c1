//! The memory that an IPC name may cover: allocations, or mappings of physical handles.

use std::sync::Arc;

use npud_shim::{Result, failure};

use crate::Soc;
use crate::memory::{Arena, arena_offset, chip_of};
use crate::runtime::device::Chip;
use crate::sim::Sim;

pub(super) struct Extent {
    /// The offset of the first byte in the chip's arena, or in the first handle.
    pub offset: usize,
    pub page: usize,
    pub open_to_peers: bool,
    /// The starts of the allocations or mappings.
    pub blocks: Vec<usize>,
    /// The memory of each mapping. It is empty for allocations.
    pub handles: Vec<Arc<Arena>>,
}

/// An extent and its chip, or the reason for which the driver refuses the range.
type Found = std::result::Result<(Arc<Chip>, Extent), String>;

impl Sim {
    pub(super) fn extent(&self, address: usize, len: usize) -> Result<(Arc<Chip>, Extent)> {
        let found = match self.virtual_memory.mapping_at(address) {
            Some(_) => self.mapped_extent(address, len),
            None => self.allocated_extent(address, len),
        };
        let aligned = found.and_then(|(chip, extent)| match address.is_multiple_of(extent.page) {
            true => Ok((chip, extent)),
            false => Err(format!("not aligned to its {}-byte page", extent.page)),
        });
        aligned.map_err(|why| {
            failure!(RT_DRV_INTERNAL_ERROR, "cannot export {len} bytes at {address:#x}: {why}")
        })
    }

    fn allocated_extent(&self, address: usize, len: usize) -> Found {
        let chip = chip_of(address).and_then(|id| self.devices.open_chip(id));
        let block = chip.and_then(|chip| Some((chip.heap.block_at(address)?, chip)));
        let ((start, layout), chip) = block.ok_or("not allocated device memory")?;
        let end = address.saturating_add(len);
        let blocks = if self.machine.soc.has_v3_memory() {
            (end <= start + layout.size.next_multiple_of(32)).then(|| vec![start])
        } else {
            chip.heap.blocks_covering(address..end)
        };
        let extent = Extent {
            offset: arena_offset(address),
            page: layout.page,
            open_to_peers: layout.is_p2p || self.machine.soc != Soc::Ascend310P,
            blocks: blocks.ok_or("it passes the end of the allocation")?,
            handles: Vec::new(),
        };
        Ok((chip, extent))
    }

    fn mapped_extent(&self, address: usize, len: usize) -> Found {
        if self.machine.soc.has_v3_memory() {
            return Err("a 950 gives no IPC name to memory from aclrtMapMem".into());
        }
        let found = self.virtual_memory.mappings_of(address, len);
        let (first, rest) = found.map_err(|failure| failure.message)?;
        // The driver asks this only about the first mapping.
        if first.physical.shared_as.get().is_some() {
            return Err("its handle was exported or imported as a shareable handle".into());
        }
        let chip = self.devices.open_chip(first.physical.chip).ok_or("its device is closed")?;
        let mappings = || [&first].into_iter().chain(&rest);
        let extent = Extent {
            offset: address - first.address,
            page: first.physical.properties.page().map_err(|failure| failure.message)?,
            open_to_peers: true,
            blocks: mappings().map(|mapping| mapping.address).collect(),
            handles: mappings().map(|mapping| mapping.physical.arena.clone()).collect(),
        };
        Ok((chip, extent))
    }
}
