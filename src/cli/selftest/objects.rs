//! The kernel objects that the checks load.

use std::ffi::CString;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use npud_acl::{Context, Kernel, LaunchPath, Module};

use super::Args;
use super::checks::{COPY, HANG, MIXED_COPY};
use crate::cli::kernels::ObjectFiles;
use npud_object::KernelObject;
use npud_object::Symbol;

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

    /// As in the daemon, the bytes are gone by the time that a kernel is looked up.
    pub fn load(&self, root: &Arc<Context>, path: LaunchPath) -> Result<Arc<Module>> {
        let mut bytes = self.bytes.clone();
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
        let read = |path: &std::path::PathBuf| {
            Object::new(path.display().to_string(), ObjectFiles::from(path.clone()).read()?)
        };
        args.kernel.iter().map(read).collect::<Result<_>>().map(Self)
    }

    /// The compiler may add a hash and a tiling key to `name`.
    pub fn find(&self, name: &str) -> Result<(&Object, &Symbol)> {
        let matches = |symbol: &&Symbol| {
            symbol
                .name
                .strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
        };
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
