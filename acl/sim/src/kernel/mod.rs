//! Modules, their functions, and launches.

mod elf;
mod twins;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

pub use elf::{kernel_object, kernel_object_naming};

use crate::engine::{Step, Work};
use crate::error::{Failure, Result, ensure, failure};
use crate::handles::{Handle, Handles};
use crate::sim::Sim;

pub(crate) const MAX_BLOCKS: u32 = 65_535;
const ELF_MAGICS: [u32; 4] = [0x4355_4245, 0x4141_5246, 0x4149_4343, 0x4141_5243];
const PLAIN_MAGICS: [u32; 3] = [0xABCE_ED50, 0xABCE_ED51, 0xABCE_ED52];

struct Module {
    /// The context that was current at the load, if any, and its chip.
    context: Option<Handle>,
    chip: Option<u32>,
    names: BTreeSet<String>,
    /// The function handles given out so far.
    handles: Mutex<BTreeMap<String, Handle>>,
}

pub(crate) struct Function {
    module: Arc<Module>,
    name: String,
    twin: Option<twins::Twin>,
}

impl Function {
    fn new(module: &Arc<Module>, name: &str) -> Result<Arc<Self>> {
        let known = module.names.contains(name);
        ensure!(known, PARAM_INVALID, "the binary has no function {name:?}");
        Ok(Arc::new(Self {
            module: module.clone(),
            name: name.to_owned(),
            twin: twins::find(name),
        }))
    }

    fn twin(&self) -> Result<twins::Twin> {
        self.twin.ok_or_else(|| {
            failure!(
                FEATURE_NOT_SUPPORT,
                "kernel {:?} has no host twin, and the simulator cannot run AI Core code",
                self.name
            )
        })
    }

    pub fn run(&self, sim: &Sim, chip: u32, args: &[u8], position: usize) -> Result<Step> {
        let launch = twins::Launch { sim, chip, args, position };
        self.twin()?(&launch).map_err(|Failure { code, message }| {
            Failure::new(code, format_args!("kernel {}: {message}", self.name))
        })
    }
}

pub(crate) struct Kernels {
    modules: Handles<Module>,
    functions: Handles<Function>,
    /// Functions by the key that `rtFunctionRegister` was given.
    stubs: RwLock<BTreeMap<usize, Arc<Function>>>,
}

impl Kernels {
    pub fn new() -> Self {
        Self {
            modules: Handles::new("binary"),
            functions: Handles::new("function"),
            stubs: RwLock::default(),
        }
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
        let handle = self.functions.add(Function::new(&module, name)?);
        handles.insert(name.to_owned(), handle);
        Ok(handle)
    }

    pub fn function(&self, handle: Handle) -> Result<Arc<Function>> {
        self.functions.get(handle)
    }

    pub fn register_stub(&self, module: Handle, stub: usize, name: &str) -> Result {
        let function = Function::new(&self.modules.get(module)?, name)
            .map_err(|unknown| unknown.with_code(crate::error::code::INTERNAL_ERROR))?;
        let mut stubs = self.stubs.write();
        let taken = stubs.contains_key(&stub);
        ensure!(!taken, KERNEL_DUPLICATE, "stub {stub:#x} is registered");
        stubs.insert(stub, function);
        Ok(())
    }

    pub fn stub(&self, stub: usize) -> Result<Arc<Function>> {
        let function = self.stubs.read().get(&stub).cloned();
        function.ok_or_else(|| failure!(INTERNAL_ERROR, "stub {stub:#x} is not registered"))
    }

    fn forget_functions(&self, module: &Arc<Module>) {
        let belongs = |function: &Function| Arc::ptr_eq(&function.module, module);
        self.functions.remove_where(belongs);
        self.stubs.write().retain(|_, function| !belongs(function));
    }

    pub fn unload_chip(&self, chip: u32) {
        for module in self.modules.remove_where(|m| m.chip == Some(chip)) {
            self.forget_functions(&module);
        }
    }
}

impl Sim {
    pub fn load_module(&self, object: &[u8], magic: Option<u32>) -> Result<Handle> {
        ensure!(!object.is_empty(), PARAM_INVALID, "the binary is empty");
        let names = match magic {
            Some(magic) if PLAIN_MAGICS.contains(&magic) => BTreeSet::new(),
            Some(magic) if !ELF_MAGICS.contains(&magic) => {
                return Err(failure!(PARAM_INVALID, "{magic:#x} is no binary's magic"));
            }
            _ => elf::function_names(object)
                .map_err(|error| failure!(PARAM_INVALID, "bad kernel object: {error}"))?,
        };
        let context = self.current_context().ok();
        let chip = context.as_ref().map(|context| context.chip.id);
        chip.map_or(Ok(()), |chip| self.devices.check_present(chip))?;
        Ok(self.kernels.modules.add(Arc::new(Module {
            context: context.map(|context| context.handle),
            chip,
            names,
            handles: Mutex::default(),
        })))
    }

    pub fn unload_module(&self, handle: Handle) -> Result {
        let module = self.kernels.modules.remove(handle)?;
        self.kernels.forget_functions(&module);
        if self.is_queued(|w| matches!(w, Work::Launch(f, _) if Arc::ptr_eq(&f.module, &module))) {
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

    pub fn launch(
        &self,
        function: Arc<Function>,
        blocks: u32,
        args: &[u8],
        stream: Handle,
    ) -> Result {
        ensure!(blocks > 0, PARAM_INVALID, "a launch needs a block");
        ensure!(!args.is_empty(), PARAM_INVALID, "a launch needs arguments");
        let stream = self.own_stream(stream)?;
        ensure!(
            function.module.chip.is_none_or(|id| id == stream.chip.id),
            PARAM_INVALID,
            "the kernel was loaded on another device"
        );
        function.twin()?;
        if blocks > MAX_BLOCKS {
            let detail = format_args!("{blocks} blocks do not fit the task's 16 bits");
            self.violation("block-count", detail);
        }
        self.submit(&stream, Work::Launch(function, args.into()))
    }
}
