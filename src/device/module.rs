//! Kernel objects that are loaded on a chip.

use std::ffi::CString;
use std::sync::Arc;

use bytes::Bytes;
use npud_acl::{Kernel, Magic, Module};

use super::OpenChip;
use super::side::Resident;
use crate::error::{Code, Error, Result};

/// A kernel. Its module stays loaded while any of its functions is held.
pub struct Function(Resident<Kernel>);

impl Function {
    /// Loads an object that has been checked, and finds each of `names` in it.
    pub async fn load(
        chip: Arc<OpenChip>,
        object: Bytes,
        magic: Magic,
        names: Vec<CString>,
    ) -> Result<Vec<Arc<Self>>> {
        let open = chip.clone();
        let load = chip.side.run(move || {
            let refused = |error| {
                Error::from(error)
                    .or_explained(Code::InvalidArgument, "BAD_KERNEL_OBJECT")
                    .during("CANN refused the object")
            };
            let module = Module::load(&open.root, &object, magic).map_err(refused)?;
            names
                .iter()
                .map(|name| {
                    Ok(Arc::new(Self(Resident::new(
                        open.clone(),
                        module.kernel(name).map_err(refused)?,
                    ))))
                })
                .collect()
        });
        load.await
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        self.0.chip()
    }

    pub(super) fn kernel(&self) -> &Kernel {
        &self.0
    }
}
