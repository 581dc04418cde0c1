//! Binaries and their functions.

use std::ffi::c_char;
use std::fs;

use npud_shim::{DevBinary, Handle, LoadOptions, c_path, ensure, failure};

use crate::ffi::{ACL, Out, RT, c_bytes, c_slice, nonzero, output, required};

exports!(
    fn aclrtBinaryLoadFromData(
        sim: &Sim,
        data: *const u8,
        len: usize,
        options: Option<&LoadOptions>,
        module: Out<'_, Handle>,
    ) -> Result {
        // SAFETY: `data` is null or holds `len` bytes.
        let data = unsafe { c_slice(data, len) };
        // SAFETY: the list holds as many options as it says.
        let magic = unsafe { LoadOptions::magic(options) };
        let data = required(data, ACL)?;
        output(module, ACL, || sim.load_module(data, magic?))
    }

    fn aclrtBinaryLoadFromFile(
        sim: &Sim,
        path: *const c_char,
        options: Option<&LoadOptions>,
        module: Out<'_, Handle>,
    ) -> Result {
        // SAFETY: `path` is null or a C string.
        let path = required(unsafe { c_path(path) }, ACL)?;
        // SAFETY: the list holds as many options as it says.
        let magic = unsafe { LoadOptions::magic(options) };
        output(module, ACL, || {
            let name = path.display();
            ensure!(path.is_file(), RT_PARAM_INVALID, "no file {name}");
            let data =
                fs::read(path).map_err(|error| failure!(RT_PARAM_INVALID, "{name}: {error}"))?;
            sim.load_module(&data, magic?)
        })
    }

    fn aclrtBinaryGetFunctionByEntry(
        sim: &Sim,
        module: Handle,
        tiling_key: u64,
        function: Out<'_, Handle>,
    ) -> Result {
        output(function, ACL, || sim.kernels.function_with_key(nonzero(module, ACL)?, tiling_key))
    }

    fn aclrtBinaryGetFunction(
        sim: &Sim,
        module: Handle,
        name: *const c_char,
        function: Out<'_, Handle>,
    ) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = unsafe { c_bytes(name) };
        let (module, name) = (nonzero(module, ACL)?, String::from_utf8_lossy(required(name, ACL)?));
        output(function, ACL, || sim.kernels.function_handle(module, &name))
    }

    fn aclrtBinaryUnLoad(sim: &Sim, module: Handle) -> Result {
        sim.unload_module(nonzero(module, ACL)?)
    }

    fn rtDevBinaryRegister(
        sim: &Sim,
        binary: Option<&DevBinary>,
        module: Out<'_, Handle>,
    ) -> Result {
        let binary = required(binary, RT)?;
        // SAFETY: the descriptor's data is null or as long as it says.
        let data = unsafe { binary.data() }?;
        output(module, RT, || sim.load_module(data, Some(binary.magic)))
    }

    fn rtDevBinaryUnRegister(sim: &Sim, module: Handle) -> Result {
        sim.unload_module(nonzero(module, RT)?)
    }

    fn rtFunctionRegister(
        sim: &Sim,
        module: Handle,
        stub: usize,
        stub_name: *const c_char,
        symbol: *const c_char,
        _mode: u32,
    ) -> Result {
        // SAFETY: each is null or a C string.
        let (symbol, stub_name) = unsafe { (c_bytes(symbol), c_bytes(stub_name)) };
        let symbol = String::from_utf8_lossy(required(symbol.or(stub_name), RT)?);
        sim.kernels.register_stub(nonzero(module, RT)?, nonzero(stub, RT)?, &symbol)?;
        if let Some(name) = stub_name {
            sim.kernels.name_stub(stub, name);
        }
        Ok(())
    }

    fn rtGetFunctionByName(sim: &Sim, name: *const c_char, stub: Out<'_, usize>) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = unsafe { c_bytes(name) };
        output(stub, RT, || sim.kernels.stub_named(required(name, RT)?))
    }
);
