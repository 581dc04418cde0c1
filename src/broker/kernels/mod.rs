//! The handles of modules and of their functions. The crate `npud-object` checks the kernel objects.

mod programs;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use npud_acl::LaunchPath;
use npud_proto::v1 as pb;

use super::fields::required;
use super::lease::{Call, Ending, Holding, Object};
use crate::bounds::{Held, Priority};
use crate::device::{Function, Host};
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::quota::{Payer, Resource};

pub struct Kernels {
    pub host: Arc<Host>,
    pub launch_path: LaunchPath,
    pub launch_timeout: Duration,
}

struct Module {
    device: u32,
    functions: Vec<pb::Function>,
}

impl Kernels {
    pub async fn load(
        &self,
        call: &Call,
        request: pb::LoadModuleRequest,
    ) -> Result<pb::LoadModuleResponse> {
        let pb::LoadModuleRequest { device, binary, sidecar_json } = request;
        let chip = call.peer.chip_to_launch_on(&self.host, device)?;
        let charge = call.peer.charge(Resource::DeviceMemory, binary.len() as u64)?;
        let (object, charge) = ((binary, sidecar_json), charge.until_covered().await?);
        let loaded = Function::load(
            chip,
            call.owner(),
            object,
            self.launch_path,
            self.launch_timeout,
            charge,
        );
        let (loaded, module) = (loaded.await?, call.lease.handles.next_handle());
        let describe = |Function { symbol, .. }: &Function| pb::Function {
            name: symbol.name.to_string(),
            function: call.lease.handles.next_handle(),
            entry: symbol.entry,
            takes_sync_address: symbol.takes_sync_address,
        };
        let functions: Vec<_> = loaded.iter().map(|function| describe(function)).collect();
        let mut objects: Vec<_> =
            functions.iter().zip(loaded).map(|(info, it)| (info.function, it as _)).collect();
        objects.push((
            module,
            Arc::new(Module { device: chip.id, functions: functions.clone() }) as _,
        ));
        call.add_all(&objects).map(|()| pb::LoadModuleResponse { module, functions })
    }

    pub async fn upload(
        &self,
        call: &Call,
        requests: impl Stream<Item = Result<pb::UploadModuleRequest>>,
    ) -> Result<pb::UploadModuleResponse> {
        call.peer.check_may_launch()?;
        let gather = async {
            let mut requests = pin!(requests);
            let first = requests.next().await.unwrap_or_else(|| Err(Error::missing("device")))?;
            let pb::UploadModuleRequest { device, size_bytes, sidecar_json, data } = first;
            call.peer.chip_to_launch_on(&self.host, device)?;
            let size = limits::MODULE_BYTES.check(size_bytes)?;
            // The largest module then takes half of a lease's permits.
            let permit = call.lease.try_permit(size / 2)?;
            let held = call.lease.budget.charge(size + sidecar_json.len(), Priority::Ordinary)?;
            let (mut binary, mut sent, mut next) = (Vec::with_capacity(size), 0, Some(data));
            while let Some(data) = next.take() {
                sent += data.len();
                if sent <= size {
                    binary.extend_from_slice(&data);
                    drop(data);
                    next = requests.next().await.transpose()?.map(|request| request.data);
                }
            }
            if sent != size {
                let problem = format!("is {size}, but the chunks held {sent} bytes");
                return Err(Error::invalid("size_bytes", problem));
            }
            let binary = Held::attach(held, binary);
            Ok((pb::LoadModuleRequest { device, binary, sidecar_json }, permit))
        };
        let (request, _permit) = call.while_leased(gather).await?;
        let pb::LoadModuleResponse { module, functions } = self.load(call, request).await?;
        Ok(pb::UploadModuleResponse { module, functions })
    }

    pub fn find_function(
        &self,
        call: &Call,
        request: pb::FindFunctionRequest,
    ) -> Result<pb::Function> {
        let module = call.get::<Module>(request.module)?;
        let found = npud_proto::find_function(&module.functions, &required(request.key, "name")?);
        found.cloned().map_err(|message| Reason::UnknownFunction.because(message))
    }

    pub fn unload(&self, call: &Call, handle: u64) -> Result<()> {
        let module = call.release::<Module>(handle)?;
        module.functions.iter().try_for_each(|it| call.release::<Function>(it.function).map(drop))
    }
}

impl Object for Module {
    fn kind() -> &'static str {
        "module"
    }

    fn is_on(&self, device: u32) -> bool {
        self.device == device
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Chip(self.device)
    }

    fn end(&self, _: Ending<'_>) {}
}

impl Object for Function {
    fn kind() -> &'static str {
        "function"
    }

    fn is_on(&self, device: u32) -> bool {
        self.chip().id == device
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Chip(self.chip().id)
    }

    fn end(&self, _: Ending<'_>) {}
}
