//! Physical handles, reserved addresses and mappings.

use npud_shim::{Handle, ensure};

use crate::ffi::{ACL, Out, RT, c_slice, nonzero, output, required};
use crate::memory::{Location, Properties};

/// `aclrtMemAccessDesc`
#[repr(C)]
struct Access {
    flags: u32,
    location: Location,
    reserved: [u8; 12],
}

exports!(
    fn aclrtMemGetAllocationGranularity(
        sim: &Sim,
        properties: Option<&Properties>,
        option: u32,
        granularity: Out<'_, usize>,
    ) -> Result {
        output(granularity, ACL, || {
            let granularity = sim.granularity(required(properties, ACL)?)?;
            ensure!(option <= 1, RT_PARAM_INVALID, "no granularity option {option}");
            Ok(granularity)
        })
    }

    fn aclrtMallocPhysical(
        sim: &Sim,
        handle: Out<'_, Handle>,
        size: usize,
        properties: Option<&Properties>,
        flags: u64,
    ) -> Result {
        ensure!(flags == 0, INVALID_PARAM, "the flags are reserved");
        output(handle, ACL, || {
            sim.allocate_physical(nonzero(size, ACL)?, required(properties, ACL)?)
        })
    }

    fn aclrtFreePhysical(sim: &Sim, handle: Handle) -> Result {
        sim.virtual_memory.free_handle(nonzero(handle, ACL)?)
    }

    fn aclrtMemRetainAllocationHandle(
        sim: &Sim,
        address: usize,
        handle: Out<'_, Handle>,
    ) -> Result {
        output(handle, ACL, || sim.virtual_memory.retain(nonzero(address, ACL)?))
    }

    fn aclrtMemGetAllocationPropertiesFromHandle(
        sim: &Sim,
        handle: Handle,
        properties: Out<'_, Properties>,
    ) -> Result {
        output(properties, ACL, || {
            Ok(sim.virtual_memory.handles.get(nonzero(handle, ACL)?)?.properties)
        })
    }

    fn aclrtReserveMemAddress(
        sim: &Sim,
        address: Out<'_, usize>,
        size: usize,
        alignment: usize,
        wanted: usize,
        flags: u64,
    ) -> Result {
        output(address, ACL, || {
            nonzero(size, ACL)?;
            ensure!(flags <= 1, INVALID_PARAM, "{flags:#x} are not reservation flags");
            ensure!(alignment == 0, RT_PARAM_INVALID, "the alignment is reserved, and must be 0");
            ensure!(wanted == 0, RT_FEATURE_NOT_SUPPORT, "choosing the address is not simulated");
            sim.virtual_memory.reserve(size)
        })
    }

    fn aclrtReleaseMemAddress(sim: &Sim, address: usize) -> Result {
        sim.virtual_memory.release(nonzero(address, ACL)?)
    }

    fn aclrtMapMem(
        sim: &Sim,
        address: usize,
        size: usize,
        offset: usize,
        handle: Handle,
        flags: u64,
    ) -> Result {
        let (address, size, handle) =
            (nonzero(address, ACL)?, nonzero(size, ACL)?, nonzero(handle, ACL)?);
        ensure!(flags == 0, INVALID_PARAM, "the flags are reserved");
        ensure!(offset == 0, RT_PARAM_INVALID, "the offset is reserved, and must be 0");
        sim.map(address, size, handle)
    }

    fn aclrtUnmapMem(sim: &Sim, address: usize) -> Result {
        sim.unmap(nonzero(address, ACL)?)
    }

    fn aclrtMemSetAccess(
        sim: &Sim,
        address: usize,
        size: usize,
        list: *const Access,
        count: usize,
    ) -> Result {
        // SAFETY: `list` is null or holds `count` entries.
        let list = required(unsafe { c_slice(list, nonzero(count, RT)?) }, RT)?;
        list.iter().try_for_each(|it| sim.set_access(address, size, it.flags, it.location))
    }

    fn aclrtMemGetAccess(
        sim: &Sim,
        address: usize,
        location: Option<&Location>,
        flags: Out<'_, u64>,
    ) -> Result {
        output(flags, RT, || sim.access(address, *required(location, RT)?).map(u64::from))
    }
);
