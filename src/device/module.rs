//! Kernel objects that are loaded on a chip.

use std::ffi::CString;
use std::sync::Arc;

use bytes::Bytes;
use npud_acl::{Kernel, LaunchPath, Magic, Module};

use super::OpenChip;
use super::side::Resident;
use crate::error::{Code, Error, Result};
use crate::quota::Charge;
use npud_object::Symbol;

/// A kernel. Its module stays loaded while any of its functions is held.
pub struct Function {
    kernel: Resident<Kernel>,
    pub symbol: Symbol,
    /// Only some chips have one.
    pub sync_address: Result<u64>,
    /// For the module's memory.
    _charge: Arc<Charge>,
}

impl Function {
    /// Loads an object that has been checked, and finds each of `symbols` in it.
    pub async fn load(
        chip: Arc<OpenChip>,
        object: Bytes,
        magic: Magic,
        path: LaunchPath,
        symbols: Vec<Symbol>,
        charge: Charge,
    ) -> Result<Vec<Arc<Self>>> {
        let (open, charge) = (chip.clone(), Arc::new(charge));
        let load = chip.side.run(move || {
            let refused = |error| {
                Error::from(error)
                    .or_explained(Code::InvalidArgument, "BAD_KERNEL_OBJECT")
                    .during("CANN refused the object")
            };
            let module =
                unsafe { Module::load(&open.root, &object, magic, path) }.map_err(refused)?;
            let sync_address = open
                .root
                .sync_address()
                .map_err(|error| Error::from(error).during("this chip has no sync address"));
            let find = |mut symbol: Symbol| {
                let kernel = module
                    .kernel(&CString::new(&*symbol.name).unwrap_or_default())
                    .map_err(refused)?;
                symbol.takes_sync_address &= sync_address.is_ok();
                Ok(Arc::new(Self {
                    kernel: Resident::new(open.clone(), kernel),
                    symbol,
                    sync_address: sync_address.clone(),
                    _charge: charge.clone(),
                }))
            };
            symbols.into_iter().map(find).collect()
        });
        load.await
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        self.kernel.chip()
    }

    pub fn path(&self) -> LaunchPath {
        self.kernel.path()
    }

    pub(super) fn kernel(&self) -> &Kernel {
        &self.kernel
    }
}
