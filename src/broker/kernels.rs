//! Modules' and functions' handles.

use npud_proto::v1 as pb;

use super::Call;
use super::handles::Object;
use super::kernel_object::KernelObject;
use crate::device::Function;
use crate::error::Result;

impl Call {
    pub async fn load_module(
        &self,
        request: pb::LoadModuleRequest,
    ) -> Result<pb::LoadModuleResponse> {
        self.peer.check_may_launch()?;
        let chip = self.broker.host.chip(request.device)?;
        let KernelObject { magic, names } =
            KernelObject::check(&request.binary, &request.sidecar_json)?;
        let functions =
            Function::load(chip.open().await?, request.binary, magic, names.clone()).await?;

        let handles = &self.broker.handles;
        let module = handles.mint();
        let function_handles: Vec<_> = functions.iter().map(|_| handles.mint()).collect();
        let mut objects: Vec<_> = function_handles
            .iter()
            .copied()
            .zip(functions.into_iter().map(Object::Function))
            .collect();
        objects.push((module, Object::Module(function_handles.as_slice().into())));
        handles.insert(&self.lease, objects.into_iter())?;

        let describe = |(name, function): (&std::ffi::CString, u64)| pb::Function {
            name: name.to_string_lossy().into_owned(),
            function,
        };
        Ok(pb::LoadModuleResponse {
            module,
            functions: names.iter().zip(function_handles).map(describe).collect(),
        })
    }

    pub fn unload_module(&self, handle: u64) -> Result<()> {
        let functions = self.take("module", handle, |object| match object {
            Object::Module(functions) => Some(functions.clone()),
            _ => None,
        })?;
        functions.iter().try_for_each(|&function| self.take("function", function, |_| Some(())))
    }
}
