//! Kernel objects and their functions.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use npud_proto::v1 as pb;

use crate::handle::{Handle, Kind};
use crate::{Client, Device, Error, ErrorKind, Result};

/// A loaded kernel object. It is unloaded once it and all its [`Function`]s are dropped.
#[derive(Clone)]
pub struct Module {
    handle: Arc<Handle>,
    functions: Arc<[pb::Function]>,
}

#[derive(Clone)]
pub struct Function {
    pub(crate) module: Arc<Handle>,
    handle: u64,
}

impl Device {
    /// Loads a compiled kernel object (`.o`), with the text of the `.json` beside it if there is one.
    pub async fn load_module(
        &self,
        object: impl Into<Bytes>,
        sidecar_json: Option<&str>,
    ) -> Result<Module> {
        let request = pb::LoadModuleRequest {
            device: Some(self.id()),
            binary: object.into(),
            sidecar_json: sidecar_json.unwrap_or_default().to_owned(),
        };
        let load = async move |client: Client| {
            let loaded = client.kernel_service().load_module(request).await?.into_inner();
            Ok(Module {
                handle: Handle::new(client, Kind::Module, loaded.module),
                functions: loaded.functions.into(),
            })
        };
        self.client.uncancellable(load).await
    }
}

impl Module {
    pub fn function_names(&self) -> impl Iterator<Item = &str> {
        self.functions.iter().map(|function| function.name.as_str())
    }

    pub fn function(&self, name: &str) -> Result<Function> {
        let found =
            self.functions.iter().find(|function| function.name == name).ok_or_else(|| {
                Error::new(
                    ErrorKind::NotFound,
                    "UNKNOWN_FUNCTION",
                    format!("the module has no {name:?}, only {self:?}"),
                )
            })?;
        Ok(Function { module: self.handle.clone(), handle: found.function })
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.function_names()).finish()
    }
}

impl Function {
    pub fn handle(&self) -> u64 {
        self.handle
    }
}
