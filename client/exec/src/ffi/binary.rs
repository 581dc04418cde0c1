//! Binaries and their functions.

use std::ffi::c_char;
use std::sync::Arc;

use bytes::Bytes;
use npud_shim::{
    ACL, DevBinary, Handle, LoadOptions, Out, RT, Result, c_bytes, c_path, c_slice, failure,
    nonzero, output, required,
};

use super::call_for_pointer;
use crate::kernel::module::{self, OBJECTS, sidecar_for};

/// # Safety
/// The list holds as many options as it says.
unsafe fn stated_sidecar(options: Option<&LoadOptions>) -> Result<Option<String>> {
    // SAFETY: the caller's promise.
    unsafe { LoadOptions::magic(options) }?.map(sidecar_for).transpose()
}

/// # Safety
/// `data` is null or holds `len` bytes.
unsafe fn copy_of(data: *const u8, len: usize) -> Result<Bytes> {
    // SAFETY: the caller's promise.
    required(unsafe { c_slice(data, len) }, ACL).map(Bytes::copy_from_slice)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclrtCreateBinary(data: *const u8, len: usize) -> Handle {
    // SAFETY: `data` is null or holds `len` bytes.
    let object = unsafe { copy_of(data, len) };
    call_for_pointer("aclrtCreateBinary", || Ok(OBJECTS.add(Arc::new(object?))))
}

exports!(
    fn aclrtDestroyBinary(binary: Handle) -> Result {
        OBJECTS.remove(nonzero(binary, ACL)?).map(drop)
    }

    fn aclrtBinaryLoad(binary: Handle, handle: Out<'_, Handle>) -> Result {
        output(handle, ACL, || {
            module::load(Bytes::clone(&*OBJECTS.get(nonzero(binary, ACL)?)?), None)
        })
    }

    fn aclrtBinaryLoadFromData(
        data: *const u8,
        len: usize,
        options: Option<&LoadOptions>,
        handle: Out<'_, Handle>,
    ) -> Result {
        // SAFETY: the data and the options are as long as stated.
        output(handle, ACL, || unsafe {
            module::load(copy_of(data, len)?, stated_sidecar(options)?)
        })
    }

    fn aclrtBinaryLoadFromFile(
        path: *const c_char,
        options: Option<&LoadOptions>,
        handle: Out<'_, Handle>,
    ) -> Result {
        // SAFETY: `path` is null or a C string, and the options are as long as stated.
        let (path, stated) = unsafe { (required(c_path(path), ACL)?, stated_sidecar(options)) };
        output(handle, ACL, || {
            let files = npud_object::read_files(path, None);
            let (object, sidecar) =
                files.map_err(|error| failure!(RT_PARAM_INVALID, "{error:#}"))?;
            module::load(object.into(), stated?.or(sidecar))
        })
    }

    fn aclrtBinaryUnLoad(handle: Handle) -> Result {
        module::unload(nonzero(handle, ACL)?)
    }

    fn aclrtBinaryGetFunction(
        handle: Handle,
        name: *const c_char,
        function: Out<'_, Handle>,
    ) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = required(unsafe { c_bytes(name) }, ACL)?;
        output(function, ACL, || module::function_named(nonzero(handle, ACL)?, name))
    }

    fn aclrtBinaryGetFunctionByEntry(
        handle: Handle,
        entry: u64,
        function: Out<'_, Handle>,
    ) -> Result {
        output(function, ACL, || module::function_with_entry(nonzero(handle, ACL)?, entry))
    }

    fn rtDevBinaryRegister(binary: Option<&DevBinary>, handle: Out<'_, Handle>) -> Result {
        let binary = required(binary, RT)?;
        // SAFETY: the descriptor's data is null or as long as it says.
        let object = Bytes::copy_from_slice(unsafe { binary.data() }?);
        output(handle, RT, || module::load(object, Some(sidecar_for(binary.magic)?)))
    }

    fn rtDevBinaryUnRegister(handle: Handle) -> Result {
        module::unload(nonzero(handle, RT)?)
    }

    fn rtFunctionRegister(
        handle: Handle,
        stub: usize,
        name: *const c_char,
        symbol: *const c_char,
        _mode: u32,
    ) -> Result {
        // SAFETY: each is null or a C string.
        let (name, symbol) = unsafe { (c_bytes(name), c_bytes(symbol)) };
        module::register_stub(
            nonzero(handle, RT)?,
            nonzero(stub, RT)?,
            required(symbol.or(name), RT)?,
            name,
        )
    }

    fn rtGetFunctionByName(name: *const c_char, stub: Out<'_, usize>) -> Result {
        // SAFETY: `name` is null or a C string.
        output(stub, RT, || module::stub_named(required(unsafe { c_bytes(name) }, RT)?))
    }
);
