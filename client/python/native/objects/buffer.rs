//! The daemon's buffers.

use std::sync::Arc;

use npud_client::Importer;
use pyo3::prelude::*;

use crate::convert::names::{Grant, Seconds};
use crate::convert::span::{Array, Span};
use crate::error::Result;
use crate::objects::local::Memory;
use crate::runtime::call::Call;
use crate::runtime::session::{Session, Slot};

#[pyclass(frozen, module = "npud._native")]
pub struct Buffer {
    pub slot: Slot<npud_client::Buffer>,
    #[pyo3(get)]
    handle: u64,
    #[pyo3(get)]
    device: u32,
    #[pyo3(get)]
    size: u64,
}

impl Buffer {
    pub fn new(session: &Session, buffer: npud_client::Buffer) -> Self {
        let (handle, device, size) = (buffer.handle(), buffer.device(), buffer.size());
        Self { slot: session.slot("buffer", buffer), handle, device, size }
    }
}

#[pymethods]
impl Buffer {
    fn write(&self, offset: u64, data: Array) -> Result<Call> {
        self.slot.call(async move |buffer| Ok(buffer.write(offset, data.lend()).await?))
    }

    fn read(&self, offset: u64, size: u64) -> Result<Call> {
        self.slot
            .call(async move |buffer| Ok(Span::from(Vec::from(buffer.read(offset, size).await?))))
    }

    fn read_into(&self, offset: u64, mut out: Array) -> Result<Call> {
        self.slot
            .call(async move |buffer| Ok(buffer.read_to_slice(offset, out.writable()?).await?))
    }

    fn fill(&self, offset: u64, size: u64, value: u8) -> Result<Call> {
        self.slot.call(async move |buffer| Ok(buffer.fill(offset, size, value).await?))
    }

    fn grant(&self, grant: Grant) -> Result<Call> {
        self.slot.call(async move |buffer| Ok(buffer.grant(grant.into()).await?))
    }

    /// With no grant, this destroys the name.
    fn revoke(&self, grant: Option<Grant>) -> Result<Call> {
        self.slot.call(async move |buffer| {
            Ok(match grant {
                Some(grant) => buffer.revoke(grant.who).await,
                None => buffer.destroy_name().await,
            }?)
        })
    }

    fn attach(&self) -> Result<Call> {
        self.slot.make(async |buffer, session| Ok(Memory::mapped(&session, buffer.attach().await?)))
    }

    fn whitelist(&self, bare_tgid: u32, sdid: Option<u32>, time_limit: Seconds) -> Result<Call> {
        let importer = match sdid {
            Some(sdid) => Importer::SuperPod { sdid, bare_tgid, time_limit: time_limit.0 },
            None => Importer::Process { bare_tgid },
        };
        self.slot.make(async move |buffer, session| {
            let attachment = buffer.whitelist(importer).await?;
            Ok(Attachment {
                ipc_name: attachment.ipc_name().into(),
                size: attachment.size(),
                slot: session.slot("attachment", Arc::new(attachment)),
            })
        })
    }

    fn close(&self) -> Call {
        self.slot.close(npud_client::Buffer::free)
    }
}

#[pyclass(frozen, module = "npud._native")]
pub struct Attachment {
    slot: Slot<Arc<npud_client::Attachment>>,
    #[pyo3(get)]
    ipc_name: Vec<u8>,
    #[pyo3(get)]
    size: u64,
}

#[pymethods]
impl Attachment {
    fn renew(&self, time_limit: Seconds) -> Result<Call> {
        self.slot.call(async move |attachment| Ok(attachment.renew(time_limit.0).await?))
    }

    fn close(&self) -> Call {
        self.slot.close(async |attachment| match Arc::into_inner(attachment) {
            Some(attachment) => attachment.detach().await,
            None => Ok(()),
        })
    }
}
