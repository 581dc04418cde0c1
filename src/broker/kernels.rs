//! Modules' and functions' handles.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use npud_object::KernelObject;
use npud_proto::v1 as pb;

use super::Call;
use super::fields::required;
use super::handles::Object;
use crate::device::Function;
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::quota::{Payer, Resource};

fn as_module(object: &Object) -> Option<Arc<[pb::Function]>> {
    match object {
        Object::Module(functions) => Some(functions.clone()),
        _ => None,
    }
}

impl Call {
    pub async fn load_module(
        &self,
        request: pb::LoadModuleRequest,
    ) -> Result<pb::LoadModuleResponse> {
        self.peer.check_may_launch()?;
        let chip = self.chip(request.device)?;
        self.peer.check_may_launch_on(chip.id)?;
        let charge = self.peer.charge(Resource::DeviceMemory, request.binary.len() as u64)?;
        let object = request.binary.clone();
        // Hashing a large object would hold up other calls.
        let check = tokio::task::spawn_blocking(move || {
            KernelObject::check(&object, &request.sidecar_json)
        });
        let KernelObject { magic, symbols } = check.await.map_err(|_| Error::stopping())??;
        let path = self.broker.settings.launch_path;
        let loaded =
            Function::load(chip.open().await?, request.binary, magic, path, symbols, charge)
                .await?;

        let handles = &self.broker.handles;
        let describe = |Function { symbol, .. }: &Function| pb::Function {
            name: symbol.name.to_string(),
            function: handles.mint(),
            entry: symbol.entry,
            takes_sync_address: symbol.takes_sync_address,
        };
        let (module, functions) =
            (handles.mint(), loaded.iter().map(|function| describe(function)).collect::<Vec<_>>());
        let mut objects: Vec<_> = functions
            .iter()
            .map(|it| it.function)
            .zip(loaded.into_iter().map(Object::Function))
            .collect();
        objects.push((module, Object::Module(functions.as_slice().into())));
        handles.insert(self, objects.into_iter())?;
        Ok(pb::LoadModuleResponse { module, functions })
    }

    pub async fn upload_module(
        &self,
        requests: impl Stream<Item = Result<pb::UploadModuleRequest>>,
    ) -> Result<pb::UploadModuleResponse> {
        self.peer.check_may_launch()?;
        let gather = async {
            let mut requests = pin!(requests);
            let first = requests.next().await.unwrap_or_else(|| Err(Error::missing("device")))?;
            self.peer.check_may_launch_on(self.chip(first.device)?.id)?;
            let size = limits::MODULE_BYTES.check(first.size_bytes)?;
            // The largest takes half of a lease's allowance.
            let permit = self.permit(size / 2, false).await?;
            let mut binary = Vec::from(first.data);
            while binary.len() <= size
                && let Some(request) = requests.next().await
            {
                binary.extend_from_slice(&request?.data);
            }
            if binary.len() != size {
                return Err(Error::invalid(
                    "size_bytes",
                    format_args!("is {size}, but the chunks held {} bytes", binary.len()),
                ));
            }
            Ok((
                pb::LoadModuleRequest {
                    device: first.device,
                    binary: Bytes::from(binary),
                    sidecar_json: first.sidecar_json,
                },
                permit,
            ))
        };
        let (request, _permit) = self.while_leased(gather).await?;
        let pb::LoadModuleResponse { module, functions } = self.load_module(request).await?;
        Ok(pb::UploadModuleResponse { module, functions })
    }

    pub fn find_function(&self, request: pb::FindFunctionRequest) -> Result<pb::Function> {
        let functions = self.owned("module", request.module, as_module)?;
        let found = npud_proto::find_function(&functions, &required(request.key, "name")?);
        found.cloned().map_err(|message| Code::NotFound.because("UNKNOWN_FUNCTION", message))
    }

    pub fn unload_module(&self, handle: u64) -> Result<()> {
        let functions = self.take("module", handle, as_module)?;
        functions.iter().try_for_each(|it| self.take("function", it.function, |_| Some(())))
    }
}
