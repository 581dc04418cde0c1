//! Device and pinned memory: allocating and freeing it.

mod arena;
mod bulk;
mod copy;
mod heap;
mod physical;
mod pinned;
mod region;
mod strided;
mod views;
mod virtual_memory;

use std::ops::Range;

pub(crate) use arena::{Arena, PERMITS};
pub(crate) use bulk::{BatchEntry, Rows};
pub(crate) use copy::Operand;
use heap::Layout;
pub(crate) use heap::{Heap, Reserved, arena_offset, chip_of, is_device};
pub(crate) use npud_shim::{JUNK, direction_of};
use npud_shim::{Result, ensure, failure};
pub(crate) use physical::{Location, Physical, Properties};
pub(crate) use pinned::PinnedMemory;
pub(crate) use region::{Home, Region};
pub(crate) use strided::{Dimension, StridedCopy};
pub(crate) use views::Views;
pub(crate) use virtual_memory::VirtualMemory;

use crate::Soc;
use crate::host::Resource;
use crate::sim::Sim;
use crate::sys::mapping::Mapping;

/// The device's page sizes, whatever the host's is.
const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;
const GIANT_PAGE: usize = 1 << 30;

impl Sim {
    pub fn malloc(&self, size: usize, policy: u32, padded: bool) -> Result<usize> {
        let padded = padded && !self.machine.soc.has_v3_memory();
        let fits = size.checked_add(if padded { 64 } else { 32 }).is_some();
        ensure!(fits, INVALID_PARAM, "{size} bytes overflow when they are aligned");
        let context = self.working_context()?;
        let (chip, capacity) = (&context.chip, self.machine.memory);
        self.devices.check_allocating(chip.id)?;
        let exhausted = || {
            let (id, free) = (chip.id, self.free_memory(chip.id));
            failure!(
                RT_MEMORY_ALLOCATION,
                "cannot allocate {size} bytes: device {id} has {free} free"
            )
        };
        if size > capacity {
            return Err(exhausted());
        }
        let layout = Layout::new(size, policy, padded);
        let span = layout.span as u64;
        if !self.host.claim(Resource::Memory, chip.id, span, capacity as u64) {
            return Err(exhausted());
        }
        let released = self.exports.lock().take_released(chip.id, self.machine.soc);
        released.into_iter().for_each(|span| chip.heap.recycle(span));
        chip.heap.allocate(layout).ok_or_else(|| {
            self.host.release(Resource::Memory, chip.id, span);
            exhausted()
        })
    }

    pub fn free(&self, address: usize) -> Result {
        let unknown = || failure!(RT_PARAM_INVALID, "{address:#x} does not start an allocation");
        let chip = chip_of(address).and_then(|id| self.devices.open_chip(id));
        let chip = chip.ok_or_else(unknown)?;
        let block = chip.heap.block_at(address);
        let (_, layout) = block.filter(|&(start, _)| start == address).ok_or_else(unknown)?;
        // Check before the removal, which could make the queued work fault and leave the queue.
        self.audit_release("device memory", address..address + layout.size);
        let layout = chip.heap.remove(address).ok_or_else(unknown)?;
        let span = address..address + layout.span;
        self.views.end_range(span.clone());
        if self.exports.lock().note_free(address, layout.span) {
            let detail = format_args!("{address:#x} was freed before its IPC name was destroyed");
            self.violation("free-while-named", detail);
        }
        self.tell_viewers();
        if !self.exports.lock().withhold_if_mapped(&span, self.machine.soc) {
            chip.heap.recycle(span);
        }
        self.host.release(Resource::Memory, chip.id, layout.span as u64);
        Ok(())
    }

    pub fn audit_release(&self, what: &str, memory: Range<usize>) {
        if self.is_queued(|work| work.uses(&memory)) || self.device_arguments_name(&memory) {
            let detail = format_args!("{what} at {:#x} went under queued work", memory.start);
            self.violation("free-in-use", detail);
        }
    }

    pub fn malloc_host(&self, size: usize) -> Result<usize> {
        self.pinned.allocate(self.working_context()?.chip.id, size)
    }

    pub fn free_host(&self, address: usize) -> Result {
        let unknown = || failure!(RT_PARAM_INVALID, "{address:#x} does not start pinned memory");
        self.unpin(address, false).ok_or_else(unknown)
    }

    pub fn register_host(&self, memory: Mapping) -> Result {
        let (chip, address) = (self.working_context()?.chip.id, memory.bytes().address());
        let possible = self.machine.soc != Soc::Ascend310P;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 310P cannot register host memory");
        let is_host_page = address.is_multiple_of(PAGE) && !is_device(address);
        ensure!(is_host_page, RT_PARAM_INVALID, "{address:#x} does not start a 4 KiB host page");
        let len = memory.bytes().len();
        ensure!(
            memory.is_mapped(),
            RT_PARAM_INVALID,
            "{len} bytes at {address:#x} are not all mapped in this process"
        );
        self.pinned.register(chip, memory)
    }

    pub fn unregister_host(&self, address: usize) -> Result {
        self.current_context()?;
        let unknown = || failure!(HOST_MEMORY_NOT_REGISTERED, "{address:#x} is not registered");
        self.unpin(address, true).ok_or_else(unknown)
    }

    fn unpin(&self, address: usize, is_registered: bool) -> Option<()> {
        let found = self.pinned.find(address);
        let (block, _) =
            found.filter(|(block, at)| *at == 0 && block.is_borrowed == is_registered)?;
        self.audit_release("pinned memory", address..address + block.bytes().len());
        self.pinned.free(address).map(drop)
    }

    fn free_memory(&self, chip: u32) -> usize {
        let used = self.host.used(Resource::Memory, chip);
        let used = usize::try_from(used).unwrap_or(usize::MAX);
        self.machine.memory.saturating_sub(used)
    }

    /// Free and total bytes. A chip has one pool. A 310P's pool is DDR, and is also reported as
    /// HBM.
    pub fn memory_info(&self, attribute: u32) -> Result<(usize, usize)> {
        // The driver answers this, so a chip that only the runtime has failed still does.
        let chip = self.current_context()?.chip.id;
        self.devices.check_present(chip)?;
        let known = attribute <= 17;
        ensure!(known, RT_INVALID_MEMORY_TYPE, "no memory attribute {attribute}");
        let is_ddr = matches!(attribute, 0 | 2 | 3 | 6 | 7);
        if is_ddr && self.machine.soc != Soc::Ascend310P {
            return Ok((0, 0));
        }
        Ok((self.free_memory(chip), self.machine.memory))
    }

    /// The start and size of the allocation, or of the exported range, around an address.
    pub fn address_range(&self, address: usize) -> Result<(usize, usize)> {
        self.working_context()?;
        let allocation = || {
            let chip = self.devices.open_chip(chip_of(address)?)?;
            let (start, layout) = chip.heap.block_at(address)?;
            Some((start, layout.size))
        };
        let import = self.imports.read().at(address);
        let range = import.map(|i| (i.address, i.len)).or_else(allocation);
        let range = range
            .or_else(|| self.virtual_memory.mapping_at(address).map(|it| (it.address, it.len())));
        range.ok_or_else(|| failure!(RT_PARAM_INVALID, "{address:#x} is not device memory"))
    }

    /// Where an address is, and the size of its pages. Pageable memory has no pages.
    pub fn pointer_attributes(&self, address: usize) -> Result<(Location, usize)> {
        let Ok(region) = self.locate(address, 0) else {
            ensure!(!is_device(address), RT_PARAM_INVALID, "{address:#x} is not allocated");
            return Ok((Location { id: 0, kind: Location::UNREGISTERED }, 0));
        };
        let Some(chip) = region.device() else {
            return Ok((Location { id: 0, kind: Location::HOST }, PAGE));
        };
        let block = self.devices.open_chip(chip).and_then(|chip| chip.heap.block_at(address));
        let id = self.devices.visible_id(chip).cast_unsigned();
        Ok((Location { id, kind: Location::DEVICE }, block.map_or(HUGE_PAGE, |(_, it)| it.page)))
    }
}
