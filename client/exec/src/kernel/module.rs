//! Binaries and their functions.
//!
//! A compiled program registers its binaries before `main`, with no device. So this reads each object
//! itself, and loads it onto a chip when the chip first launches it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use npud_object::{KernelObject, Symbol};
use npud_shim::{Handle, Handles, Result, code, ensure, failure};
use parking_lot::{Mutex, RwLock};

use crate::chip::Chip;
use crate::codes::OrCode;
use crate::context;
use crate::session::{Session, call};

static MODULES: LazyLock<Handles<Module>> = LazyLock::new(|| Handles::new("binary"));
pub static FUNCTIONS: LazyLock<Handles<Function>> = LazyLock::new(|| Handles::new("function"));
/// What `aclrtCreateBinary` has been given.
pub static OBJECTS: LazyLock<Handles<Bytes>> = LazyLock::new(|| Handles::new("binary's data"));
/// Functions by the key that `rtFunctionRegister` was given.
static STUBS: RwLock<BTreeMap<usize, Stub>> = RwLock::new(BTreeMap::new());

struct Module {
    handle: Handle,
    object: Bytes,
    sidecar: Option<String>,
    symbols: Vec<Symbol>,
    /// The chip that was current at the load. With none, the module serves every chip.
    chip: Option<i32>,
    /// The function handles that have been issued, by the index of their symbols.
    issued: Mutex<HashMap<usize, Handle>>,
}

pub struct Function {
    module: Arc<Module>,
    index: usize,
}

struct Stub {
    function: Arc<Function>,
    name: Option<Vec<u8>>,
}

/// What the daemon has loaded on one chip: each module, with the functions that have been used.
#[derive(Default)]
pub struct LoadedModules(BTreeMap<Handle, Loaded>);

struct Loaded {
    module: npud_client::Module,
    functions: BTreeMap<usize, npud_client::Function>,
}

impl LoadedModules {
    fn get(&mut self, module: &Module, chip: &Chip) -> Result<&mut Loaded> {
        use std::collections::btree_map::Entry;
        Ok(match self.0.entry(module.handle) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(place) => {
                let load =
                    chip.device.load_module(module.object.clone(), module.sidecar.as_deref());
                let module = call(async { load.await.or_exhausted(code::RT_MEMORY_ALLOCATION) })?;
                place.insert(Loaded { module, functions: BTreeMap::new() })
            }
        })
    }
}

/// The daemon takes the magic in the form of a sidecar.
pub fn sidecar_for(magic: u32) -> Result<String> {
    let name = match magic {
        0x4355_4245 => "RT_DEV_BINARY_MAGIC_ELF",
        0x4141_5246 => "RT_DEV_BINARY_MAGIC_ELF_AIVEC",
        0x4149_4343 => "RT_DEV_BINARY_MAGIC_ELF_AICUBE",
        0x4141_5243 | 0xABCE_ED50..=0xABCE_ED52 => {
            return Err(failure!(
                RT_FEATURE_NOT_SUPPORT,
                "npud loads only ELF objects for AI cores"
            ));
        }
        _ => return Err(failure!(RT_PARAM_INVALID, "{magic:#x} is no binary's magic")),
    };
    Ok(format!(r#"{{"magic": "{name}"}}"#))
}

pub fn load(object: Bytes, sidecar: Option<String>) -> Result<Handle> {
    let checked = KernelObject::check(&object, sidecar.as_deref().unwrap_or_default());
    let symbols = checked.map_err(|error| failure!(RT_PARAM_INVALID, "{error}"))?.symbols;
    let (handle, current) = (MODULES.reserve(), context::current().ok().map(|it| it.chip));
    let (chip, issued) = (current.map(|chip| chip.id), Mutex::default());
    let module = Module { handle, object, sidecar, symbols, chip, issued };
    if let Some(chip) = current {
        chip.modules.lock().get(&module, chip)?;
    }
    MODULES.insert(handle, Arc::new(module));
    Ok(handle)
}

/// Queued launches keep the module in the daemon.
pub fn unload(handle: Handle) -> Result {
    MODULES.remove(handle)?;
    FUNCTIONS.remove_where(|function| function.module.handle == handle);
    STUBS.write().retain(|_, stub| stub.function.module.handle != handle);
    Session::known_chips().iter().for_each(|chip| drop(chip.modules.lock().0.remove(&handle)));
    Ok(())
}

pub fn close_chip(chip: &Chip) {
    let modules = MODULES.all_where(|module| module.chip == Some(chip.id));
    modules.iter().for_each(|module| _ = unload(module.handle));
}

impl Module {
    fn index_of(&self, name: &[u8]) -> Result<usize> {
        let index = self.symbols.iter().position(|symbol| symbol.name.as_bytes() == name);
        index.ok_or_else(|| {
            failure!(RT_PARAM_INVALID, "the binary has no function {}", name.escape_ascii())
        })
    }

    fn handle_for(self: &Arc<Self>, index: usize) -> Handle {
        let add = || FUNCTIONS.add(Arc::new(Function { module: self.clone(), index }));
        *self.issued.lock().entry(index).or_insert_with(add)
    }
}

pub fn function_named(module: Handle, name: &[u8]) -> Result<Handle> {
    let module = MODULES.get(module)?;
    Ok(module.handle_for(module.index_of(name)?))
}

pub fn function_with_entry(module: Handle, entry: u64) -> Result<Handle> {
    let module = MODULES.get(module)?;
    let mut matches =
        (0..module.symbols.len()).filter(|&index| module.symbols[index].entry == entry);
    match (matches.next(), matches.next()) {
        (Some(index), None) => Ok(module.handle_for(index)),
        _ => Err(failure!(
            RT_PARAM_INVALID,
            "the binary has no one function with tiling key {entry}"
        )),
    }
}

pub fn register_stub(module: Handle, key: usize, symbol: &[u8], name: Option<&[u8]>) -> Result {
    let module = MODULES.get(module)?;
    let index = module.index_of(symbol).map_err(|it| it.with_code(code::RT_INTERNAL_ERROR))?;
    let mut stubs = STUBS.write();
    ensure!(!stubs.contains_key(&key), RT_KERNEL_DUPLICATE, "stub {key:#x} is registered already");
    stubs.insert(
        key,
        Stub { function: Arc::new(Function { module, index }), name: name.map(Into::into) },
    );
    Ok(())
}

pub fn stub_named(name: &[u8]) -> Result<usize> {
    let stubs = STUBS.read();
    let found =
        stubs.iter().find(|(_, stub)| stub.name.as_deref() == Some(name)).map(|(&key, _)| key);
    found.ok_or_else(|| failure!(RT_KERNEL_LOOKUP, "no stub is named {}", name.escape_ascii()))
}

pub fn stub(key: usize) -> Result<Arc<Function>> {
    let function = STUBS.read().get(&key).map(|stub| stub.function.clone());
    function.ok_or_else(|| failure!(RT_INTERNAL_ERROR, "no stub {key:#x} is registered"))
}

impl Function {
    /// Whether an argument handle starts with the sync address.
    pub fn takes_sync_address(&self) -> Result<bool> {
        if !self.module.symbols[self.index].takes_sync_address {
            return Ok(false);
        }
        match context::any_chip()?.sync_address() {
            Err(failure) if failure.code == code::RT_FEATURE_NOT_SUPPORT => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    pub fn on(&self, chip: &Chip) -> Result<npud_client::Function> {
        let is_here = self.module.chip.is_none_or(|id| id == chip.id);
        ensure!(is_here, RT_PARAM_INVALID, "the kernel was loaded on another device");
        let mut modules = chip.modules.lock();
        let loaded = modules.get(&self.module, chip)?;
        if let Some(function) = loaded.functions.get(&self.index) {
            return Ok(function.clone());
        }
        let function = loaded.module.function(&self.module.symbols[self.index].name).or_code()?;
        loaded.functions.insert(self.index, function.clone());
        Ok(function)
    }
}
