//! Memory, copies and fills.

use std::ffi::c_void;

use npud_shim::{Handle, Result, check_room, ensure};

use crate::ffi::{ACL, Out, RT, nonzero, output, required};
use crate::memory::{Location, Operand, direction_of, is_device};
use crate::sys::mapping::{Bytes, Mapping};

/// # Safety
/// A host pointer is null, or valid for `len` bytes during `'a`.
pub(super) unsafe fn operand<'a>(pointer: *const c_void, len: usize) -> Result<Operand<'a>> {
    let address = nonzero(pointer.addr(), ACL)?;
    Ok(match is_device(address) {
        true => Operand::Device { address, len },
        // SAFETY: the caller guarantees that the range is valid. A source is only read.
        false => Operand::Host(unsafe { Bytes::from_raw(pointer.cast_mut().cast(), len) }),
    })
}

/// `aclrtPtrAttributes`
#[repr(C)]
struct PointerAttributes {
    location: Location,
    page_size: u32,
    reserved: [u32; 4],
}

fn check_reduction(kind: u32, is_int32: bool) -> Result {
    ensure!((10..=13).contains(&kind), RT_PARAM_INVALID, "{kind} is not a kind of reduction");
    ensure!(kind == 10 && is_int32, RT_FEATURE_NOT_SUPPORT, "the simulator only sums int32");
    Ok(())
}

exports!(
    fn aclrtMalloc(sim: &Sim, address: Out<'_, usize>, size: usize, policy: u32) -> Result {
        output(address, ACL, || sim.malloc(nonzero(size, ACL)?, policy, true))
    }

    fn aclrtMallocAlign32(sim: &Sim, address: Out<'_, usize>, size: usize, policy: u32) -> Result {
        output(address, ACL, || sim.malloc(nonzero(size, ACL)?, policy, false))
    }

    fn aclrtFree(sim: &Sim, address: usize) -> Result {
        sim.free(nonzero(address, ACL)?)
    }

    /// Not part of CANN: a host address of device memory, which faults once the memory is gone.
    fn npudHostView(sim: &Sim, address: usize, size: usize, view: Out<'_, usize>) -> Result {
        output(view, ACL, || sim.host_view(address, size))
    }

    fn aclrtMallocHost(sim: &Sim, address: Out<'_, usize>, size: usize) -> Result {
        output(address, ACL, || sim.malloc_host(nonzero(size, ACL)?))
    }

    fn aclrtFreeHost(sim: &Sim, address: usize) -> Result {
        sim.free_host(nonzero(address, ACL)?)
    }

    fn aclrtHostRegister(
        sim: &Sim,
        start: *mut c_void,
        size: usize,
        kind: u32,
        on_device: Out<'_, usize>,
    ) -> Result {
        let address = nonzero(start.addr(), ACL)?;
        ensure!(kind == 0, RT_FEATURE_NOT_SUPPORT, "only ACL_HOST_REGISTER_MAPPED is simulated");
        // SAFETY: the caller keeps the range mapped until it is unregistered.
        let memory = unsafe { Mapping::borrowed(start.cast(), nonzero(size, ACL)?) };
        output(on_device, ACL, || sim.register_host(memory).map(|()| address))
    }

    fn aclrtHostUnregister(sim: &Sim, address: usize) -> Result {
        sim.unregister_host(nonzero(address, ACL)?)
    }

    fn aclrtGetMemInfo(
        sim: &Sim,
        attribute: u32,
        free: Out<'_, usize>,
        total: Out<'_, usize>,
    ) -> Result {
        let (free, total) = required(free.zip(total), ACL)?;
        let info = sim.memory_info(attribute)?;
        free.write(info.0);
        total.write(info.1);
        Ok(())
    }

    /// Either output may be null.
    fn aclrtMemGetAddressRange(
        sim: &Sim,
        address: usize,
        base: Out<'_, usize>,
        size: Out<'_, usize>,
    ) -> Result {
        let range = sim.address_range(nonzero(address, ACL)?)?;
        for (out, value) in [(base, range.0), (size, range.1)] {
            if let Some(out) = out {
                out.write(value);
            }
        }
        Ok(())
    }

    fn aclrtPointerGetAttributes(
        sim: &Sim,
        address: usize,
        attributes: Out<'_, PointerAttributes>,
    ) -> Result {
        output(attributes, ACL, || {
            let (location, page) = sim.pointer_attributes(nonzero(address, ACL)?)?;
            let page_size = page.try_into().unwrap_or(u32::MAX);
            Ok(PointerAttributes { location, page_size, reserved: [0; 4] })
        })
    }

    fn aclrtMemcpy(
        sim: &Sim,
        to: *mut c_void,
        room: usize,
        from: *const c_void,
        len: usize,
        kind: u32,
    ) -> Result {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: host operands are valid for `len` bytes until the call returns.
        let (to, from) = unsafe { (operand(to, len)?, operand(from, len)?) };
        // The kind is validated, but the pointers determine the direction.
        direction_of(kind)?;
        check_room(len, room)?;
        sim.copy(to, from)
    }

    fn aclrtMemcpyAsync(
        sim: &Sim,
        to: *mut c_void,
        room: usize,
        from: *const c_void,
        len: usize,
        kind: u32,
        stream: Handle,
    ) -> Result {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: host operands are valid for `len` bytes until the call returns.
        let (to, from) = unsafe { (operand(to, len)?, operand(from, len)?) };
        let direction = direction_of(kind)?;
        check_room(len, room)?;
        sim.copy_async(to, from, direction, stream)
    }

    fn aclrtMemset(sim: &Sim, to: usize, room: usize, value: i32, len: usize) -> Result {
        if len == 0 {
            return Ok(());
        }
        nonzero(to, ACL)?;
        check_room(len, room)?;
        sim.fill(to, value.to_le_bytes()[0], len)
    }

    fn aclrtMemsetAsync(
        sim: &Sim,
        to: usize,
        room: usize,
        value: i32,
        len: usize,
        stream: Handle,
    ) -> Result {
        if len == 0 {
            return Ok(());
        }
        nonzero(to, ACL)?;
        check_room(len, room)?;
        sim.fill_async(to, value.to_le_bytes()[0], len, stream)
    }

    fn aclrtReduceAsync(
        sim: &Sim,
        to: usize,
        from: usize,
        len: usize,
        kind: u32,
        data_type: i32,
        stream: Handle,
        reserved: usize,
    ) -> Result {
        let (to, from) = (nonzero(to, ACL)?, nonzero(from, ACL)?);
        ensure!(reserved == 0, INVALID_PARAM, "the reserved argument must be null");
        check_reduction(kind, data_type == 3)?;
        sim.reduce_async(to, from, nonzero(len, RT)?, stream)
    }

    fn rtReduceAsync(
        sim: &Sim,
        to: usize,
        room: usize,
        from: usize,
        len: usize,
        kind: u32,
        data_type: u32,
        stream: Handle,
    ) -> Result {
        check_room(len, room)?;
        check_reduction(kind, data_type == 5)?;
        sim.reduce_async(nonzero(to, RT)?, nonzero(from, RT)?, nonzero(len, RT)?, stream)
    }
);
