//! Physical handles: device memory that has no address until it is mapped.

use std::sync::{Arc, OnceLock};

use npud_shim::{Failure, Handle, Result, code, ensure, failure};

use super::{Arena, GIANT_PAGE, HUGE_PAGE, Home};
use crate::host::Resource;
use crate::ipc::Shareable;
use crate::sim::Sim;

/// `aclrtMemLocation`
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct Location {
    pub id: u32,
    pub kind: u32,
}

impl Location {
    pub const HOST: u32 = 0;
    pub const DEVICE: u32 = 1;
    pub const UNREGISTERED: u32 = 2;
    pub const HOST_NUMA: u32 = 4;

    pub fn is_host(self) -> bool {
        matches!(self.kind, Self::HOST | Self::HOST_NUMA)
    }
}

/// `aclrtPhysicalMemProp`
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Properties {
    pub handle_type: u32,
    pub allocation_type: u32,
    pub attribute: u32,
    pub location: Location,
    pub reserved: u64,
}

impl Properties {
    pub fn page(&self) -> Result<usize> {
        match self.attribute {
            4 | 5 | 8 | 9 | 12 | 13 | 15 | 16 => Ok(HUGE_PAGE),
            10 | 11 | 14 | 17 => Ok(GIANT_PAGE),
            other => Err(failure!(INVALID_PARAM, "a handle cannot have attribute {other}")),
        }
    }
}

/// The memory behind a handle. It lasts until the handle is freed and its last mapping is gone.
pub(crate) struct Physical {
    /// Each handle has its own file, so the memory lasts for as long as any process holds it.
    pub arena: Arc<Arena>,
    /// The chip on which this process allocated or imported it.
    pub chip: u32,
    pub home: Home,
    pub properties: Properties,
    pub is_imported: bool,
    /// Set by the export or the import.
    pub shared_as: OnceLock<Shareable>,
}

impl Drop for Physical {
    fn drop(&mut self) {
        if let (false, Ok(sim)) = (self.is_imported, Sim::get()) {
            sim.host.release(Resource::Memory, self.chip, self.arena.size() as u64);
        }
    }
}

impl Sim {
    pub fn granularity(&self, properties: &Properties) -> Result<usize> {
        let location = properties.location;
        ensure!(!location.is_host(), RT_FEATURE_NOT_SUPPORT, "host handles are not simulated");
        ensure!(location.kind == Location::DEVICE, INVALID_PARAM, "no location {}", location.kind);
        let page = properties.page()?;
        self.devices.physical_id(location.id).map(|_| page)
    }

    /// A refusal for which the v3 driver has a more exact code than the v2 driver.
    pub fn driver_refusal(&self, v3_code: i32, message: impl ToString) -> Failure {
        let is_v3 = self.machine.soc.has_v3_memory();
        Failure::new(if is_v3 { v3_code } else { code::RT_DRV_INTERNAL_ERROR }, message)
    }

    pub fn allocate_physical(&self, size: usize, properties: &Properties) -> Result<Handle> {
        let ordinary = properties.handle_type == 0 && properties.allocation_type == 0;
        ensure!(ordinary, INVALID_PARAM, "the handle type and the allocation type must be 0");
        let page = self.granularity(properties)?;
        self.current_context()?;
        let chip = self.devices.physical_id(properties.location.id)?;
        let is_open = self.devices.open_chip(chip).is_some();
        ensure!(is_open, RT_DRV_INTERNAL_ERROR, "device {} is not set", properties.location.id);
        self.devices.check_working(chip)?;
        self.devices.check_allocating(chip)?;
        if !size.is_multiple_of(page) {
            let message = format_args!("{size} bytes are not a multiple of {page}");
            return Err(self.driver_refusal(code::RT_PARAM_INVALID, message));
        }
        let capacity = self.machine.memory;
        let fits = size <= capacity
            && self.host.claim(Resource::Memory, chip, size as u64, capacity as u64);
        ensure!(
            fits,
            RT_MEMORY_ALLOCATION,
            "cannot allocate {size} bytes: device {chip} has {} free",
            self.free_memory(chip)
        );
        let arena = Arena::create(size).map_err(|error| {
            self.host.release(Resource::Memory, chip, size as u64);
            failure!(RT_MEMORY_ALLOCATION, "cannot make the file for a handle: {error}")
        })?;
        Ok(self.virtual_memory.add_handle(Physical {
            arena: Arc::new(arena),
            chip,
            home: Home::Chip(chip),
            properties: *properties,
            is_imported: false,
            shared_as: OnceLock::new(),
        }))
    }
}
