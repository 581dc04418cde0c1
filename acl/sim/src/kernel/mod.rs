//! Modules and their functions.

mod attributes;
mod elf;
mod launch;
#[allow(unsafe_code)]
mod library;
mod running;
mod twins;

use std::collections::BTreeMap;
use std::sync::Arc;

use npud_shim::{Handle, Handles, Result, ensure, failure};
use parking_lot::{Mutex, RwLock};

pub use elf::{kernel_object, kernel_object_naming, probe_object};
pub(crate) use launch::{Arguments, Launch};
pub(crate) use library::TwinLibrary;
pub(crate) use npud_shim::Attribute;

use crate::engine::Work;
use crate::sim::Sim;

const ELF_MAGICS: [u32; 4] = [0x4355_4245, 0x4141_5246, 0x4149_4343, 0x4141_5243];
const PLAIN_MAGICS: [u32; 3] = [0xABCE_ED50, 0xABCE_ED51, 0xABCE_ED52];

struct Module {
    /// The context that was current at the load, if any, and its chip.
    context: Option<Handle>,
    chip: Option<u32>,
    traits: BTreeMap<String, elf::Traits>,
    /// The function handles that have been issued.
    handles: Mutex<BTreeMap<String, Handle>>,
}

pub(crate) struct Function {
    module: Arc<Module>,
    name: String,
    twin: Option<Twin>,
    traits: elf::Traits,
}

#[derive(Clone, Copy)]
enum Twin {
    BuiltIn(twins::BuiltIn),
    User(library::UserTwin),
}

impl Function {
    pub fn takes_sync_address(&self) -> bool {
        self.traits.takes_sync_address
    }

    fn twin(&self) -> Result<Twin> {
        self.twin.ok_or_else(|| {
            failure!(
                RT_FEATURE_NOT_SUPPORT,
                "kernel {:?} has no host twin, and the simulator cannot run AI Core code",
                self.name
            )
        })
    }
}

pub(crate) struct Kernels {
    modules: Handles<Module>,
    functions: Handles<Function>,
    /// Functions by the key that `rtFunctionRegister` was given.
    stubs: RwLock<BTreeMap<usize, Arc<Function>>>,
    /// Those keys, by the name that was registered with them.
    stub_names: Mutex<BTreeMap<Vec<u8>, usize>>,
    library: Option<TwinLibrary>,
}

impl Kernels {
    pub fn new(library: Option<TwinLibrary>) -> Self {
        Self {
            modules: Handles::new("binary"),
            functions: Handles::new("function"),
            stubs: RwLock::default(),
            stub_names: Mutex::default(),
            library,
        }
    }

    fn new_function(&self, module: &Arc<Module>, name: &str) -> Result<Arc<Function>> {
        let traits = module.traits.get(name);
        let &traits = traits
            .ok_or_else(|| failure!(RT_PARAM_INVALID, "the binary has no function {name:?}"))?;
        let users = self.library.as_ref().and_then(|library| library.find(name));
        let twin = users.map(Twin::User).or_else(|| twins::find(name).map(Twin::BuiltIn));
        Ok(Arc::new(Function { module: module.clone(), name: name.to_owned(), twin, traits }))
    }

    pub fn count(&self, on: impl Fn(Option<u32>) -> bool) -> usize {
        self.modules.count(|module| on(module.chip))
    }

    pub fn function_handle(&self, module: Handle, name: &str) -> Result<Handle> {
        let module = self.modules.get(module)?;
        let mut handles = module.handles.lock();
        if let Some(&handle) = handles.get(name) {
            return Ok(handle);
        }
        let handle = self.functions.add(self.new_function(&module, name)?);
        handles.insert(name.to_owned(), handle);
        Ok(handle)
    }

    /// The function whose name ends with the tiling key.
    pub fn function_with_key(&self, module: Handle, key: u64) -> Result<Handle> {
        let (traits, suffix) = (&self.modules.get(module)?.traits, format!("_{key}"));
        let name = traits.keys().find(|name| name.ends_with(&suffix));
        let name =
            name.ok_or_else(|| failure!(RT_PARAM_INVALID, "the binary has no tiling key {key}"))?;
        self.function_handle(module, name)
    }

    pub fn function(&self, handle: Handle) -> Result<Arc<Function>> {
        self.functions.get(handle)
    }

    pub fn register_stub(&self, module: Handle, stub: usize, name: &str) -> Result {
        let function = self
            .new_function(&self.modules.get(module)?, name)
            .map_err(|unknown| unknown.with_code(npud_shim::code::RT_INTERNAL_ERROR))?;
        let mut stubs = self.stubs.write();
        let taken = stubs.contains_key(&stub);
        ensure!(!taken, RT_KERNEL_DUPLICATE, "stub {stub:#x} is registered");
        stubs.insert(stub, function);
        Ok(())
    }

    pub fn name_stub(&self, stub: usize, name: &[u8]) {
        self.stub_names.lock().insert(name.to_vec(), stub);
    }

    pub fn stub_named(&self, name: &[u8]) -> Result<usize> {
        let stub = self.stub_names.lock().get(name).copied();
        stub.ok_or_else(|| failure!(RT_KERNEL_LOOKUP, "no stub is named {}", name.escape_ascii()))
    }

    pub fn stub(&self, stub: usize) -> Result<Arc<Function>> {
        let function = self.stubs.read().get(&stub).cloned();
        function.ok_or_else(|| failure!(RT_INTERNAL_ERROR, "stub {stub:#x} is not registered"))
    }

    fn forget_functions(&self, module: &Arc<Module>) {
        let belongs = |function: &Function| Arc::ptr_eq(&function.module, module);
        self.functions.remove_where(belongs);
        let mut stubs = self.stubs.write();
        stubs.retain(|_, function| !belongs(function));
        self.stub_names.lock().retain(|_, stub| stubs.contains_key(stub));
    }

    pub fn unload_chip(&self, chip: u32) {
        for module in self.modules.remove_where(|m| m.chip == Some(chip)) {
            self.forget_functions(&module);
        }
    }
}

impl Sim {
    pub fn load_module(&self, object: &[u8], magic: Option<u32>) -> Result<Handle> {
        ensure!(!object.is_empty(), RT_PARAM_INVALID, "the binary is empty");
        let traits = match magic {
            Some(magic) if PLAIN_MAGICS.contains(&magic) => BTreeMap::new(),
            Some(magic) if !ELF_MAGICS.contains(&magic) => {
                return Err(failure!(RT_PARAM_INVALID, "{magic:#x} is no binary's magic"));
            }
            _ => elf::functions(object)
                .map_err(|error| failure!(RT_PARAM_INVALID, "bad kernel object: {error}"))?,
        };
        let context = self.current_context().ok();
        let chip = context.as_ref().map(|context| context.chip.id);
        chip.map_or(Ok(()), |chip| self.devices.check_working(chip))?;
        Ok(self.kernels.modules.add(Arc::new(Module {
            context: context.map(|context| context.handle),
            chip,
            traits,
            handles: Mutex::default(),
        })))
    }

    pub fn unload_module(&self, handle: Handle) -> Result {
        let module = self.kernels.modules.remove(handle)?;
        self.kernels.forget_functions(&module);
        if self
            .is_queued(|w| matches!(w, Work::Launch(l) if Arc::ptr_eq(&l.function.module, &module)))
        {
            let detail = format_args!("binary {handle:#x} was unloaded under a queued launch");
            self.violation("unload-in-use", detail);
        }
        let current = self.current_context().ok().map(|context| context.handle);
        if module.context.is_some() && module.context != current {
            let detail = format_args!("binary {handle:#x} was unloaded outside its context");
            self.violation("unload-context", detail);
        }
        Ok(())
    }
}
