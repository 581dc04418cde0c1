//! Kernel objects and their functions.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use npud_proto::{FunctionKey, find_function, v1 as pb};

use crate::connection::handle::{Handle, Kind};
use crate::connection::room::Class;
use crate::memory::buffer::chunks;
use crate::{Client, Device, Error, Reason, Result};

/// A loaded kernel object. It is unloaded when it and all its [`Function`]s have been dropped.
#[derive(Clone)]
pub struct Module {
    handle: Arc<Handle>,
    functions: Arc<[pb::Function]>,
}

#[derive(Clone)]
pub struct Function {
    pub(crate) module: Arc<Handle>,
    handle: u64,
    takes_sync_address: bool,
}

impl Device {
    /// Loads a compiled kernel object (`.o`), with the text of its `.json` sidecar if there is one.
    pub async fn load_module(
        &self,
        object: impl Into<Bytes>,
        sidecar_json: Option<&str>,
    ) -> Result<Module> {
        let (object, device) = (object.into(), self.id());
        let class = Class::Module(object.len() + sidecar_json.map_or(0, str::len));
        let header = pb::UploadModuleRequest {
            device: Some(device),
            size_bytes: object.len() as u64,
            sidecar_json: sidecar_json.unwrap_or_default().to_owned(),
            data: Bytes::new(),
        };
        let load = async move |client: Client| {
            let rest = chunks(object, npud_proto::framing::CHUNK_BYTES)
                .map(|data| pb::UploadModuleRequest { data, ..Default::default() });
            let requests: Vec<_> = std::iter::once(header).chain(rest).collect();
            let requests = futures_util::stream::iter(requests);
            let loaded = client.kernel_service().upload_module(requests).await?.into_inner();
            Ok(Module {
                handle: Handle::on_chip(client, Kind::Module, loaded.module, device),
                functions: loaded.functions.into(),
            })
        };
        self.client.create(class, load).await
    }
}

impl Module {
    pub fn function_names(&self) -> impl Iterator<Item = &str> {
        self.functions.iter().map(|function| function.name.as_str())
    }

    /// Finds a function by its name. The error for an unknown name lists similar names.
    pub fn function(&self, name: &str) -> Result<Function> {
        self.find(&FunctionKey::Name(name.to_owned()))
    }

    /// Finds a function by its tiling key.
    pub fn function_by_entry(&self, entry: u64) -> Result<Function> {
        self.find(&FunctionKey::Entry(entry))
    }

    fn find(&self, key: &FunctionKey) -> Result<Function> {
        let found = find_function(&self.functions, key)
            .map_err(|message| Error::new(Reason::UnknownFunction, message))?;
        Ok(Function {
            module: self.handle.clone(),
            handle: found.function,
            takes_sync_address: found.takes_sync_address,
        })
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.function_names()).finish()
    }
}

impl Function {
    /// Whether its first argument must be [`Argument::sync_address`](crate::Argument::sync_address).
    pub fn takes_sync_address(&self) -> bool {
        self.takes_sync_address
    }

    pub fn handle(&self) -> u64 {
        self.handle
    }
}
