//! Kernel objects that are loaded on a chip.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use npud_acl::{Kernel, LaunchPath, Module};
use npud_object::{KernelObject, Symbol};

use crate::device::chip::{Chip, DropOnSideThread, OpenChip};
use crate::device::turns::WorkOwner;
use crate::error::{Error, Reason, Result};
use crate::quota::Charge;

/// A kernel. Its module stays loaded while any of the module's functions is held.
pub struct Function {
    module: Arc<DropOnSideThread<Vec<Kernel>>>,
    index: usize,
    pub symbol: Symbol,
    /// Only some chips have a sync address.
    pub sync_address: Result<u64>,
    /// The timeout of a launch that states none.
    pub default_timeout: Duration,
}

impl Function {
    /// Checks a kernel object and loads it, for a caller who has the `launch` right.
    pub async fn load(
        chip: &Arc<Chip>,
        owner: &Arc<WorkOwner>,
        (object, sidecar): (Bytes, String),
        path: LaunchPath,
        default_timeout: Duration,
        charge: Arc<Charge>,
    ) -> Result<Vec<Arc<Self>>> {
        // Hashing a large object on the runtime's thread would delay other calls.
        let bytes = object.clone();
        let check = owner.run_blocking(move || KernelObject::check(&bytes, &sidecar));
        let KernelObject { magic, symbols } = check.await??;
        let names: Arc<[_]> =
            symbols.iter().map(|it| CString::new(&*it.name).unwrap_or_default()).collect();
        let chip = chip.open(owner).await?;
        let load = chip.acquire(move |chip| {
            #[allow(unsafe_code)]
            // SAFETY: the object's structure was checked above, and its sender is trusted with kernels.
            let module = unsafe { Module::load(chip.root(), &object, magic, path) };
            let kernels =
                module.and_then(|module| names.iter().map(|it| module.kernel(it)).collect());
            let kernels: Vec<Kernel> = kernels.map_err(|error| {
                Error::from(error)
                    .or_explained(Reason::BadKernelObject)
                    .during("CANN refused the object")
            })?;
            let sync_address = chip.root().sync_address().map_err(Error::from);
            Ok((Arc::new(DropOnSideThread::new(chip, kernels, vec![charge])), sync_address))
        });
        let (module, sync_address) = load.await?;
        let sync_address = sync_address.map_err(|it| it.during("this chip has no sync address"));
        let function = |(index, mut symbol): (usize, Symbol)| {
            symbol.takes_sync_address &= sync_address.is_ok();
            let (module, sync_address) = (module.clone(), sync_address.clone());
            Arc::new(Self { module, index, symbol, sync_address, default_timeout })
        };
        Ok(symbols.into_iter().enumerate().map(function).collect())
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        &self.module.chip
    }

    pub fn kernel(&self) -> &Kernel {
        &self.module[self.index]
    }
}
