//! Kernel objects that are loaded on a chip.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use npud_acl::{Kernel, LaunchPath, Module};
use npud_object::{KernelObject, Symbol};

use crate::device::chip::{Chip, DropOnSideThread, OpenChip};
use crate::error::{Error, Reason, Result};
use crate::quota::Charge;

/// A kernel. Its module stays loaded while any of the module's functions is held.
pub struct Function {
    pub kernel: DropOnSideThread<Kernel>,
    pub symbol: Symbol,
    /// Only some chips have a sync address.
    pub sync_address: Result<u64>,
    /// The timeout of a launch that states none.
    pub default_timeout: Duration,
    _module_memory: Arc<Charge>,
}

impl Function {
    /// Checks a kernel object and loads it, for a caller who has the `launch` right.
    pub async fn load(
        chip: &Arc<Chip>,
        object: Bytes,
        sidecar: String,
        path: LaunchPath,
        default_timeout: Duration,
        charge: Charge,
    ) -> Result<Vec<Arc<Self>>> {
        // Hashing a large object on the runtime's thread would delay other calls.
        let (bytes, charge) = (object.clone(), Arc::new(charge));
        let check = tokio::task::spawn_blocking(move || KernelObject::check(&bytes, &sidecar));
        let KernelObject { magic, symbols } = check.await??;
        let load = chip.open().await?.on_side_thread(move |chip| {
            let refused = |error| {
                let error = Error::from(error).or_explained(Reason::BadKernelObject);
                error.during("CANN refused the object")
            };
            #[allow(unsafe_code)]
            // SAFETY: the object's structure was checked above, and its sender is trusted with kernels.
            let module =
                unsafe { Module::load(chip.root(), &object, magic, path) }.map_err(refused)?;
            let sync_address = chip.root().sync_address().map_err(Error::from);
            let sync_address =
                sync_address.map_err(|it| it.during("this chip has no sync address"));
            let find = |mut symbol: Symbol| {
                let name = CString::new(&*symbol.name).unwrap_or_default();
                let kernel =
                    DropOnSideThread::new(chip.clone(), module.kernel(&name).map_err(refused)?);
                symbol.takes_sync_address &= sync_address.is_ok();
                let (sync_address, _module_memory) = (sync_address.clone(), charge.clone());
                Ok(Arc::new(Self { kernel, symbol, sync_address, default_timeout, _module_memory }))
            };
            symbols.into_iter().map(find).collect()
        });
        load.await
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        &self.kernel.chip
    }
}
