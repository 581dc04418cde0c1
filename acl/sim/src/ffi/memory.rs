//! Memory, copies and fills.

use std::ffi::c_void;

use super::{ACL, Out, RT, call, nonzero, output, required};
use crate::error::{Result, ensure};
use crate::handles::Handle;
use crate::mapping::{Bytes, Mapping};
use crate::memory::{Operand, chip_of, direction_of};

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtMalloc(address: Out<'_, usize>, size: usize, policy: u32) -> i32 {
    call("aclrtMalloc", |sim| {
        output(address, ACL, || sim.malloc(nonzero(size, ACL)?, policy, true))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtMallocAlign32(
    address: Out<'_, usize>,
    size: usize,
    policy: u32,
) -> i32 {
    call("aclrtMallocAlign32", |sim| {
        output(address, ACL, || sim.malloc(nonzero(size, ACL)?, policy, false))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtFree(address: usize) -> i32 {
    call("aclrtFree", |sim| sim.free(nonzero(address, ACL)?))
}

/// Not CANN's: where the host can reach device memory, until that is freed or closed.
#[unsafe(no_mangle)]
pub(super) extern "C" fn npudHostView(address: usize, size: usize, view: Out<'_, usize>) -> i32 {
    call("npudHostView", |sim| {
        output(view, ACL, || {
            let region = sim.locate(address, size)?;
            region.check_alive(sim)?;
            Ok(region.host_view())
        })
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtMallocHost(address: Out<'_, usize>, size: usize) -> i32 {
    call("aclrtMallocHost", |sim| output(address, ACL, || sim.malloc_host(nonzero(size, ACL)?)))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtFreeHost(address: usize) -> i32 {
    call("aclrtFreeHost", |sim| sim.free_host(nonzero(address, ACL)?))
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtHostRegister(
    start: *mut c_void,
    size: usize,
    kind: u32,
    on_device: Out<'_, usize>,
) -> i32 {
    call("aclrtHostRegister", |sim| {
        let address = nonzero(start.addr(), ACL)?;
        ensure!(kind == 0, RT_FEATURE_NOT_SUPPORT, "only ACL_HOST_REGISTER_MAPPED is simulated");
        // SAFETY: the caller keeps the range mapped until it is unregistered.
        let memory = unsafe { Mapping::borrowed(start.cast(), nonzero(size, ACL)?) };
        output(on_device, ACL, || sim.register_host(memory).map(|()| address))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtHostUnregister(address: usize) -> i32 {
    call("aclrtHostUnregister", |sim| sim.unregister_host(nonzero(address, ACL)?))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtGetMemInfo(
    attribute: u32,
    free: Out<'_, usize>,
    total: Out<'_, usize>,
) -> i32 {
    call("aclrtGetMemInfo", |sim| {
        let (free, total) = required(free.zip(total), ACL)?;
        let info = sim.memory_info(attribute)?;
        free.write(info.0);
        total.write(info.1);
        Ok(())
    })
}

/// Either output may be null.
#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtMemGetAddressRange(
    address: usize,
    base: Out<'_, usize>,
    size: Out<'_, usize>,
) -> i32 {
    call("aclrtMemGetAddressRange", |sim| {
        let range = sim.address_range(nonzero(address, ACL)?)?;
        for (out, value) in [(base, range.0), (size, range.1)] {
            if let Some(out) = out {
                out.write(value);
            }
        }
        Ok(())
    })
}

/// # Safety
/// A host pointer is null, or good for `len` bytes during `'a`.
unsafe fn operand<'a>(pointer: *const c_void, len: usize) -> Result<Operand<'a>> {
    let address = nonzero(pointer.addr(), ACL)?;
    Ok(match chip_of(address) {
        Some(_) => Operand::Device { address, len },
        // SAFETY: the caller's promise. A source is only ever read.
        None => Operand::Host(unsafe { Bytes::from_raw(pointer.cast_mut().cast(), len) }),
    })
}

fn check_room(len: usize, room: usize) -> Result {
    ensure!(len <= room, RT_PARAM_INVALID, "{len} bytes do not fit in {room}");
    Ok(())
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtMemcpy(
    to: *mut c_void,
    room: usize,
    from: *const c_void,
    len: usize,
    kind: u32,
) -> i32 {
    call("aclrtMemcpy", |sim| {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: host operands are good for `len` bytes until the call returns.
        let (to, from) = unsafe { (operand(to, len)?, operand(from, len)?) };
        // The kind is checked, but the pointers decide.
        direction_of(kind)?;
        check_room(len, room)?;
        sim.copy(to, from)
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtMemcpyAsync(
    to: *mut c_void,
    room: usize,
    from: *const c_void,
    len: usize,
    kind: u32,
    stream: Handle,
) -> i32 {
    call("aclrtMemcpyAsync", |sim| {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: host operands are good for `len` bytes until the call returns.
        let (to, from) = unsafe { (operand(to, len)?, operand(from, len)?) };
        let direction = direction_of(kind)?;
        check_room(len, room)?;
        sim.copy_async(to, from, direction, stream)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtMemset(to: usize, room: usize, value: i32, len: usize) -> i32 {
    call("aclrtMemset", |sim| {
        if len == 0 {
            return Ok(());
        }
        nonzero(to, ACL)?;
        check_room(len, room)?;
        sim.fill(to, value.to_le_bytes()[0], len)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtMemsetAsync(
    to: usize,
    room: usize,
    value: i32,
    len: usize,
    stream: Handle,
) -> i32 {
    call("aclrtMemsetAsync", |sim| {
        if len == 0 {
            return Ok(());
        }
        nonzero(to, ACL)?;
        check_room(len, room)?;
        sim.fill_async(to, value.to_le_bytes()[0], len, stream)
    })
}

fn check_reduction(kind: u32, is_int32: bool) -> Result {
    ensure!((10..=13).contains(&kind), RT_PARAM_INVALID, "{kind} is not a kind of reduction");
    ensure!(kind == 10 && is_int32, RT_FEATURE_NOT_SUPPORT, "the simulator only sums int32");
    Ok(())
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtReduceAsync(
    to: usize,
    from: usize,
    len: usize,
    kind: u32,
    data_type: i32,
    stream: Handle,
    reserved: usize,
) -> i32 {
    call("aclrtReduceAsync", |sim| {
        let (to, from) = (nonzero(to, ACL)?, nonzero(from, ACL)?);
        ensure!(reserved == 0, INVALID_PARAM, "the reserved argument must be null");
        check_reduction(kind, data_type == 3)?;
        sim.reduce_async(to, from, nonzero(len, RT)?, stream)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtReduceAsync(
    to: usize,
    room: usize,
    from: usize,
    len: usize,
    kind: u32,
    data_type: u32,
    stream: Handle,
) -> i32 {
    call("rtReduceAsync", |sim| {
        check_room(len, room)?;
        check_reduction(kind, data_type == 5)?;
        sim.reduce_async(nonzero(to, RT)?, nonzero(from, RT)?, nonzero(len, RT)?, stream)
    })
}
