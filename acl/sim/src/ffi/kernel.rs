//! Binaries and their functions.

use std::ffi::c_char;

use super::{ACL, Out, RT, c_bytes, c_slice, call, nonzero, output, required};
use crate::error::{Result, ensure};
use crate::handles::Handle;

/// `aclrtBinaryLoadOption`
#[repr(C)]
struct LoadOption {
    id: u32,
    value: [u32; 4],
}

/// `aclrtBinaryLoadOptions`
#[repr(C)]
pub(super) struct LoadOptions {
    first: *const LoadOption,
    count: usize,
}

/// `rtDevBinary_t`
#[repr(C)]
pub(super) struct DevBinary {
    magic: u32,
    version: u32,
    data: *const u8,
    len: usize,
}

fn magic_among(options: &[LoadOption]) -> Result<Option<u32>> {
    const MAGIC: u32 = 2;
    for LoadOption { id, .. } in options {
        ensure!((1..=3).contains(id), RT_PARAM_INVALID, "no load option {id}");
    }
    let magic = options.iter().find(|option| option.id == MAGIC);
    Ok(magic.map(|option| option.value[0]))
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtBinaryLoadFromData(
    data: *const u8,
    len: usize,
    options: Option<&LoadOptions>,
    module: Out<'_, Handle>,
) -> i32 {
    // SAFETY: `data` is null or holds `len` bytes.
    let data = unsafe { c_slice(data, len) };
    // SAFETY: the list holds as many options as it says.
    let options = options.and_then(|list| unsafe { c_slice(list.first, list.count) });
    call("aclrtBinaryLoadFromData", |sim| {
        let data = required(data, ACL)?;
        output(module, ACL, || sim.load_module(data, magic_among(options.unwrap_or_default())?))
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclrtBinaryGetFunction(
    module: Handle,
    name: *const c_char,
    function: Out<'_, Handle>,
) -> i32 {
    // SAFETY: `name` is null or a C string.
    let name = unsafe { c_bytes(name) };
    call("aclrtBinaryGetFunction", |sim| {
        let (module, name) = (nonzero(module, ACL)?, String::from_utf8_lossy(required(name, ACL)?));
        output(function, ACL, || sim.kernels.function_handle(module, &name))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn aclrtBinaryUnLoad(module: Handle) -> i32 {
    call("aclrtBinaryUnLoad", |sim| sim.unload_module(nonzero(module, ACL)?))
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rtDevBinaryRegister(
    binary: Option<&DevBinary>,
    module: Out<'_, Handle>,
) -> i32 {
    call("rtDevBinaryRegister", |sim| {
        let binary = required(binary, RT)?;
        // SAFETY: the descriptor's data is null or as long as it says.
        let data = required(unsafe { c_slice(binary.data, binary.len) }, RT)?;
        output(module, RT, || sim.load_module(data, Some(binary.magic)))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rtDevBinaryUnRegister(module: Handle) -> i32 {
    call("rtDevBinaryUnRegister", |sim| sim.unload_module(nonzero(module, RT)?))
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rtFunctionRegister(
    module: Handle,
    stub: usize,
    stub_name: *const c_char,
    symbol: *const c_char,
    _mode: u32,
) -> i32 {
    // SAFETY: each is null or a C string.
    let symbol = unsafe { c_bytes(symbol).or_else(|| c_bytes(stub_name)) };
    call("rtFunctionRegister", |sim| {
        let symbol = String::from_utf8_lossy(required(symbol, RT)?);
        sim.kernels.register_stub(nonzero(module, RT)?, nonzero(stub, RT)?, &symbol)
    })
}
