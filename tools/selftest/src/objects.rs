//! Reads and loads kernel objects, and launches their kernels.

use std::ffi::CString;
use std::fs;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use npud_acl::{CallBuilder, Context, Kernel, KernelCall, LaunchPath, Module, Stream};
use npud_object::{KernelObject, Symbol};

use crate::Args;
use crate::checks::{COPY, HANG, MIXED_COPY};
use crate::rig::{Optional, Rig, STAGING_BYTES};

pub struct Object {
    pub name: String,
    pub bytes: Vec<u8>,
    pub sidecar: Option<String>,
    pub has_stated_magic: bool,
    pub checked: KernelObject,
}

impl Object {
    fn new(name: String, (bytes, sidecar): (Vec<u8>, Option<String>)) -> Result<Self> {
        let text = sidecar.as_deref().unwrap_or_default();
        let checked = KernelObject::check(&bytes, text).context(name.clone())?;
        let has_stated_magic = KernelObject::stated_magic(text)?.is_some();
        Ok(Self { name, bytes, sidecar, has_stated_magic, checked })
    }

    /// Overwrites the bytes after loading. The daemon also drops them before it looks up a kernel.
    pub fn load(&self, root: &Arc<Context>, path: LaunchPath) -> Result<Arc<Module>> {
        let mut bytes = self.bytes.clone();
        // SAFETY: `KernelObject::check` accepted these bytes when the object was read.
        let module = unsafe { Module::load(root, &bytes, self.checked.magic, path) };
        std::hint::black_box(&mut bytes).fill(0xFF);
        std::hint::black_box(bytes);
        module.with_context(|| format!("could not load {}", self.name))
    }
}

pub fn kernel_of(module: &Arc<Module>, symbol: &Symbol) -> Result<Kernel> {
    let kernel = module.kernel(&CString::new(&*symbol.name)?);
    kernel.with_context(|| format!("could not find {}", symbol.name))
}

pub struct Objects(Vec<Object>);

impl Objects {
    pub fn read(args: &Args) -> Result<Self> {
        if args.sim && args.kernel.is_empty() {
            let halves = ["aic", "aiv"].map(|half| format!("{MIXED_COPY}_mix_{half}"));
            let bytes = npud_sim::kernel_object_naming(&[COPY, HANG, &halves[0], &halves[1]]);
            return Ok(Self(vec![Object::new("the built-in kernels".to_owned(), (bytes, None))?]));
        }
        let given = args.kernel.iter().map(|path| Self::read_one(path));
        let mut objects = given.collect::<Result<Vec<_>>>()?;
        for entry in args.built.iter().map(fs::read_dir).next().transpose()?.into_iter().flatten() {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == "o") {
                // npud wrote this sidecar, so it is no evidence of what the vendor's tools state.
                objects.push(Object { has_stated_magic: false, ..Self::read_one(&path)? });
            }
        }
        Ok(Self(objects))
    }

    pub fn read_one(path: &Path) -> Result<Object> {
        Object::new(path.display().to_string(), npud_object::read_files(path, None)?)
    }

    /// The compiler may add a hash and a tiling key to `name`.
    pub fn find(&self, name: &str) -> Result<(&Object, &Symbol)> {
        let prefix = format!("{name}_");
        let matches = |symbol: &&Symbol| *symbol.name == *name || symbol.name.starts_with(&prefix);
        self.iter()
            .find_map(|object| Some((object, object.checked.symbols.iter().find(matches)?)))
            .with_context(|| format!("no object has {name}"))
    }
}

impl Deref for Objects {
    type Target = [Object];

    fn deref(&self) -> &[Object] {
        &self.0
    }
}

/// A kernel that was loaded in the root context, and is launched as the daemon would.
pub struct Loaded {
    kernel: Kernel,
    pub sync_address: Option<u64>,
}

impl Loaded {
    pub fn new(rig: &Rig, root: &Arc<Context>, name: &str, path: LaunchPath) -> Result<Self> {
        path.check_present(root.acl().functions()).optional()?;
        let objects = Objects::read(rig.args)?;
        let (object, symbol) = objects.find(name)?;
        let sync_address = root.sync_address().ok().filter(|_| symbol.takes_sync_address);
        Ok(Self { kernel: kernel_of(&object.load(root, path)?, symbol)?, sync_address })
    }

    pub fn by_best_path(rig: &Rig, root: &Arc<Context>, name: &str) -> Result<Self> {
        Self::new(rig, root, name, LaunchPath::best(root.acl().functions()))
    }

    pub fn builder(&self) -> CallBuilder {
        let mut builder = CallBuilder::new(self.kernel.path(), 1, 4);
        self.sync_address.inspect(|&address| builder.push_sync_address(address));
        builder
    }

    pub fn call(&self, arguments: &[u64]) -> Result<KernelCall> {
        let mut builder = self.builder();
        arguments.iter().for_each(|word| builder.push_scalar(word.to_le_bytes()));
        Ok(builder.finish(self.sync_address.is_some())?)
    }

    /// Launches that are queued together each need their own `slot`. The stream clears the block
    /// afterwards, so a library that has not copied the block runs the kernel on zeros.
    pub fn launch(&self, stream: &mut Stream, call: &KernelCall, slot: usize) -> Result<()> {
        if call.needs_device_copy {
            stream.allocate_argument_memory(STAGING_BYTES)?;
        }
        // SAFETY: the operator chose to trust the kernel, and the call comes from `builder`. Each
        // check keeps the kernel and its memory until the stream has drained or is aborted.
        Ok(unsafe { stream.launch(&self.kernel, call, 0, slot * 1024) }?)
    }
}
