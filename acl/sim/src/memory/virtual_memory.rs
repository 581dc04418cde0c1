//! Reserved addresses, and the physical handles that are mapped at them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use npud_shim::{Handle, Handles, Result, ensure, failure};
use parking_lot::{Mutex, RwLock};
use range_alloc::RangeAllocator;

use super::heap::RESERVABLE;
use super::physical::{Location, Physical};
use super::{GIANT_PAGE, HUGE_PAGE};
use crate::sim::Sim;

const READ_WRITE: u32 = 3;

pub(crate) struct Mapped {
    pub address: usize,
    pub physical: Arc<Physical>,
    handle: Handle,
    /// A bit for each chip that `aclrtMemSetAccess` has added.
    access: AtomicU32,
}

impl Mapped {
    pub fn len(&self) -> usize {
        self.physical.arena.size()
    }

    fn end(&self) -> usize {
        self.address + self.len()
    }

    /// Whether the chip may use the mapping without peer access.
    pub fn admits(&self, chip: u32) -> bool {
        chip == self.physical.chip || self.access.load(SeqCst) & (1 << chip) != 0
    }

    fn is_like(&self, other: &Physical) -> bool {
        let kind = |it: &Physical| (it.chip, it.home, it.is_imported);
        kind(&self.physical) == kind(other)
    }
}

struct Addresses {
    free: RangeAllocator<usize>,
    /// The end of each reservation, by its start.
    reservations: BTreeMap<usize, usize>,
    mappings: BTreeMap<usize, Arc<Mapped>>,
}

impl Addresses {
    fn reservation_at(&self, address: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.reservations.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    fn mapping_at(&self, address: usize) -> Option<&Arc<Mapped>> {
        let (_, mapping) = self.mappings.range(..=address).next_back()?;
        (address < mapping.end()).then_some(mapping)
    }
}

pub(crate) struct VirtualMemory {
    pub handles: Handles<Physical>,
    /// For each handle that was retained, how many frees it needs beyond the first.
    retains: Mutex<BTreeMap<Handle, usize>>,
    addresses: RwLock<Addresses>,
}

impl VirtualMemory {
    pub fn new() -> Self {
        let addresses = Addresses {
            free: RangeAllocator::new(RESERVABLE),
            reservations: BTreeMap::new(),
            mappings: BTreeMap::new(),
        };
        Self {
            handles: Handles::new("physical handle"),
            retains: Mutex::default(),
            addresses: addresses.into(),
        }
    }

    pub fn add_handle(&self, physical: Physical) -> Handle {
        self.handles.add(Arc::new(physical))
    }

    /// Memory that this process holds through a handle, or else through a mapping.
    pub fn find_held(&self, matches: impl Fn(&Physical) -> bool) -> Option<Arc<Physical>> {
        self.handles.all_where(&matches).pop().or_else(|| {
            let addresses = self.addresses.read();
            addresses.mappings.values().map(|it| &it.physical).find(|it| matches(it)).cloned()
        })
    }

    pub fn count_handles(&self, on: impl Fn(u32) -> bool) -> usize {
        self.handles.count(|physical| on(physical.chip))
    }

    pub fn count_mappings(&self, on: impl Fn(u32) -> bool) -> usize {
        self.addresses.read().mappings.values().filter(|it| on(it.physical.chip)).count()
    }

    pub fn count_reservations(&self) -> usize {
        self.addresses.read().reservations.len()
    }

    pub fn close_chip(&self, chip: u32) {
        self.addresses.write().mappings.retain(|_, mapping| mapping.physical.chip != chip);
        self.handles.remove_where(|physical| physical.chip == chip);
    }

    pub fn mapping_at(&self, address: usize) -> Option<Arc<Mapped>> {
        self.addresses.read().mapping_at(address).cloned()
    }

    /// The mapping in which a range starts, and the others that the range covers.
    pub fn mappings_of(
        &self,
        address: usize,
        len: usize,
    ) -> Result<(Arc<Mapped>, Vec<Arc<Mapped>>)> {
        let addresses = self.addresses.read();
        let find = |at: usize| {
            let mapping = addresses.mapping_at(at).cloned();
            mapping.ok_or_else(|| failure!(RT_PARAM_INVALID, "nothing is mapped at {at:#x}"))
        };
        let (first, mut rest) = (find(address)?, Vec::new());
        let mut covered = first.end();
        while covered - address < len {
            let next = find(covered)?;
            let alike = first.is_like(&next.physical);
            ensure!(alike, RT_PARAM_INVALID, "the mapping at {covered:#x} is of another kind");
            covered = next.end();
            rest.push(next);
        }
        Ok((first, rest))
    }

    fn mapping_from(&self, address: usize) -> Result<Arc<Mapped>> {
        let mapping = self.mapping_at(address).filter(|mapping| mapping.address == address);
        mapping.ok_or_else(|| failure!(RT_PARAM_INVALID, "no mapping starts at {address:#x}"))
    }

    /// The handle that is mapped at the address. It then needs one more free.
    pub fn retain(&self, address: usize) -> Result<Handle> {
        let mapping = self.mapping_at(address);
        let mapping = mapping
            .ok_or_else(|| failure!(RT_PARAM_INVALID, "nothing is mapped at {address:#x}"))?;
        let mut retains = self.retains.lock();
        match self.handles.find(mapping.handle) {
            Some(_) => *retains.entry(mapping.handle).or_default() += 1,
            None => self.handles.insert(mapping.handle, mapping.physical.clone()),
        }
        Ok(mapping.handle)
    }

    pub fn free_handle(&self, handle: Handle) -> Result {
        let mut retains = self.retains.lock();
        self.handles.get(handle)?;
        match retains.remove(&handle) {
            Some(1) => {}
            Some(count) => drop(retains.insert(handle, count - 1)),
            None => drop(self.handles.remove(handle)?),
        }
        Ok(())
    }

    pub fn reserve(&self, size: usize) -> Result<usize> {
        let exhausted = || failure!(RT_MEMORY_ALLOCATION, "cannot reserve {size} bytes");
        let size = size.checked_next_multiple_of(HUGE_PAGE).filter(|&size| size < RESERVABLE.len());
        let size = size.ok_or_else(exhausted)?;
        let mut addresses = self.addresses.write();
        // The extra page keeps an overrun out of the next reservation.
        let range = addresses.free.allocate_range_aligned(size + HUGE_PAGE, GIANT_PAGE);
        let start = range.map_err(|_| exhausted())?.start;
        addresses.reservations.insert(start, start + size);
        Ok(start)
    }

    pub fn release(&self, address: usize) -> Result {
        let mut addresses = self.addresses.write();
        let range = addresses.reservation_at(address).filter(|range| range.start == address);
        let range = range
            .ok_or_else(|| failure!(RT_PARAM_INVALID, "no reservation starts at {address:#x}"))?;
        let is_empty = addresses.mappings.range(range.clone()).next().is_none();
        ensure!(is_empty, RT_DRV_INTERNAL_ERROR, "the reservation at {address:#x} has mappings");
        addresses.reservations.remove(&address);
        addresses.free.free_range(address..range.end + HUGE_PAGE);
        Ok(())
    }
}

impl Sim {
    pub fn map(&'static self, address: usize, size: usize, handle: Handle) -> Result {
        let physical = self.virtual_memory.handles.get(handle)?;
        self.devices.check_working(physical.chip)?;
        self.check_mappable(&physical)?;
        let (whole, page) = (physical.arena.size(), physical.properties.page()?);
        ensure!(size == whole, RT_PARAM_INVALID, "the handle has {whole} bytes, not {size}");
        let is_aligned = address.is_multiple_of(page);
        ensure!(is_aligned, RT_PARAM_INVALID, "{address:#x} is not a multiple of {page}");
        let mut addresses = self.virtual_memory.addresses.write();
        let reservation = addresses.reservation_at(address).filter(|it| size <= it.end - address);
        let reservation = reservation.ok_or_else(|| {
            failure!(RT_PARAM_INVALID, "{size} bytes at {address:#x} are not reserved")
        })?;
        let before_end = addresses.mappings.range(..address + size).next_back();
        let is_free = before_end.is_none_or(|(_, mapping)| mapping.end() <= address);
        ensure!(is_free, RT_DRV_INTERNAL_ERROR, "the range at {address:#x} is mapped already");
        let neighbour = addresses.mappings.range(reservation).next();
        ensure!(
            neighbour.is_none_or(|(_, mapping)| mapping.is_like(&physical)),
            RT_PARAM_INVALID,
            "a reservation holds one device's memory, and either own or imported handles"
        );
        let mapping = Mapped { address, physical, handle, access: AtomicU32::new(0) };
        addresses.mappings.insert(address, Arc::new(mapping));
        Ok(())
    }

    pub fn unmap(&self, address: usize) -> Result {
        let mapping = self.virtual_memory.mapping_from(address)?;
        let exports = self.exports.lock();
        ensure!(
            !exports.is_named(address),
            RT_DRV_INTERNAL_ERROR,
            "the mapping at {address:#x} is busy until its IPC names are destroyed"
        );
        self.audit_release("the mapping", address..mapping.end());
        self.virtual_memory.addresses.write().mappings.remove(&address);
        drop(exports);
        self.views.end_range(address..mapping.end());
        Ok(())
    }

    /// The chip of a location in an access call, whose ids are logic ids.
    fn accessor(&self, location: Location) -> Result<u32> {
        let Location { id, kind } = location;
        ensure!(!location.is_host(), RT_FEATURE_NOT_SUPPORT, "access by the host is not simulated");
        ensure!(kind == Location::DEVICE, RT_PARAM_INVALID, "no location {kind}");
        ensure!(id < self.machine.devices, RT_INVALID_DEVICEID, "no device {id}");
        Ok(id)
    }

    pub fn set_access(
        &self,
        address: usize,
        size: usize,
        flags: u32,
        location: Location,
    ) -> Result {
        let mapping = self.virtual_memory.mapping_from(address)?;
        let whole = mapping.len();
        ensure!(size == whole, RT_PARAM_INVALID, "the mapping has {whole} bytes, not {size}");
        ensure!(matches!(flags, 0 | 1 | READ_WRITE), RT_PARAM_INVALID, "no access flags {flags}");
        ensure!(flags == READ_WRITE, RT_FEATURE_NOT_SUPPORT, "a mapping is always writable");
        let (chip, owner) = (self.accessor(location)?, mapping.physical.chip);
        let connects = self.machine.soc.connects(chip, owner);
        ensure!(connects, RT_FEATURE_NOT_SUPPORT, "there is no path from device {chip} to {owner}");
        mapping.access.fetch_or(1 << chip, SeqCst);
        Ok(())
    }

    pub fn access(&self, address: usize, location: Location) -> Result<u32> {
        let (mapping, _) = self.virtual_memory.mappings_of(address, 0)?;
        Ok(if mapping.admits(self.accessor(location)?) { READ_WRITE } else { 0 })
    }
}
