//! Device memory in this process: mapped, allocated or borrowed, and perhaps published.

use std::sync::Arc;

use npud_client::{LocalMemory, Mapping};
use pyo3::prelude::*;
use tokio::sync::RwLock;

use crate::convert::names::{Grant, Seconds, duration};
use crate::convert::span::{Array, Span};
use crate::error::{Failure, Result};
use crate::objects::buffer::Buffer;
use crate::runtime::call::Call;
use crate::runtime::session::{Session, Slot};

pub enum Region {
    Mapped(Mapping),
    /// `_owner` keeps borrowed memory allocated.
    Own {
        memory: Arc<LocalMemory>,
        _owner: Option<Py<PyAny>>,
    },
}

impl AsRef<LocalMemory> for Region {
    fn as_ref(&self) -> &LocalMemory {
        match self {
            Self::Mapped(mapping) => mapping,
            Self::Own { memory, .. } => memory,
        }
    }
}

#[pyclass(frozen, module = "npud._native")]
pub struct Memory {
    slot: Slot<Arc<Region>>,
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    size: u64,
    #[pyo3(get)]
    device: u32,
    #[pyo3(get)]
    keeper_bare_tgid: Option<u32>,
}

impl Memory {
    pub fn mapped(session: &Session, mapping: Mapping) -> Self {
        let keeper_bare_tgid = mapping.keeper_bare_tgid();
        Self { keeper_bare_tgid, ..Self::new(session, "mapping", Region::Mapped(mapping)) }
    }

    pub fn own(session: &Session, memory: LocalMemory, owner: Option<Py<PyAny>>) -> Self {
        Self::new(session, "memory", Region::Own { memory: Arc::new(memory), _owner: owner })
    }

    fn new(session: &Session, what: &'static str, region: Region) -> Self {
        let memory = region.as_ref();
        let (address, size, device) = (memory.address(), memory.size(), memory.device());
        Self {
            slot: session.slot(what, Arc::new(region)),
            address,
            size,
            device,
            keeper_bare_tgid: None,
        }
    }

    pub fn region(&self) -> Result<Arc<Region>> {
        self.slot.get()
    }
}

#[pymethods]
impl Memory {
    fn read(&self, offset: u64, size: u64) -> Result<Call> {
        self.slot
            .call(async move |region| Ok(Span::from((*region).as_ref().read(offset, size).await?)))
    }

    fn write(&self, offset: u64, data: Array) -> Result<Call> {
        self.slot
            .call(async move |region| Ok((*region).as_ref().write(offset, data.lend()).await?))
    }

    fn span(&self) -> Result<Call> {
        self.slot.call(Span::of_memory)
    }

    fn close(&self) -> Call {
        self.slot.close(async |region| match Arc::into_inner(region) {
            Some(Region::Mapped(mapping)) => mapping.detach().await,
            _ => Ok(()),
        })
    }

    /// Returns the cause when any of the mappings is lost, or None after `timeout`.
    #[staticmethod]
    fn lost(mappings: Vec<Bound<'_, Self>>, timeout: Option<Seconds>) -> Result<Call> {
        let first = mappings.first().ok_or(Failure::invalid("there is no mapping to watch"))?;
        let regions: Vec<_> = mappings.iter().map(|it| it.get().region()).collect::<Result<_>>()?;
        first.get().slot.call(async move |_| {
            let losses = regions.iter().map(|region| {
                Box::pin(async {
                    match &**region {
                        Region::Mapped(mapping) => mapping.lost().await,
                        Region::Own { .. } => std::future::pending().await,
                    }
                })
            });
            let limit = duration(timeout).unwrap_or(std::time::Duration::MAX);
            let lost = tokio::time::timeout(limit, futures_util::future::select_all(losses));
            Ok(lost.await.ok().map(|(cause, ..)| Failure::from(cause)))
        })
    }
}

/// Keeps the memory's owner alive until the last importer detaches, even after this is dropped.
struct Published {
    /// Absent only while this is being dropped.
    publication: Option<npud_client::Publication>,
    region: Arc<Region>,
}

impl Drop for Published {
    fn drop(&mut self) {
        if let Some(publication) = self.publication.take() {
            publication.withdraw_in_background(self.region.clone());
        }
    }
}

#[pyclass(frozen, module = "npud._native")]
pub struct Publication(Slot<Arc<RwLock<Published>>>);

const WITHDRAWN: Failure = Failure::Closed("publication");

impl Publication {
    /// Also returns the publication's buffer.
    pub async fn of(
        client: npud_client::Client,
        session: Session,
        region: Arc<Region>,
        name: Option<npud_client::Name>,
        grants: Vec<npud_client::Grant>,
    ) -> Result<(Self, Buffer)> {
        let Region::Own { memory, .. } = &*region else {
            return Err(Failure::invalid("a mapping cannot be published; grant its buffer"));
        };
        let (device, memory) = (client.physical_device(memory.device()), memory.clone());
        // This runs in its own task, so that the owner stays alive even if the call is cancelled.
        let published = tokio::spawn(async move {
            let publication = device.publish(memory, name, grants).await?;
            let buffer = publication.buffer().clone();
            Ok::<_, Failure>((Published { publication: Some(publication), region }, buffer))
        });
        let (published, buffer) = published.await.map_err(|_| WITHDRAWN)??;
        let slot = session.slot("publication", Arc::new(RwLock::new(published)));
        Ok((Self(slot), Buffer::new(&session, buffer)))
    }
}

#[pymethods]
impl Publication {
    fn grant(&self, grant: Grant) -> Result<Call> {
        self.0.call(async move |published| {
            let published = published.read().await;
            Ok(published.publication.as_ref().ok_or(WITHDRAWN)?.grant(grant.into()).await?)
        })
    }

    /// With no grant, this destroys the name.
    fn revoke(&self, grant: Option<Grant>) -> Result<Call> {
        self.0.call(async move |published| {
            let published = published.read().await;
            let publication = published.publication.as_ref().ok_or(WITHDRAWN)?;
            Ok(match grant {
                Some(grant) => publication.revoke(grant.who).await,
                None => publication.destroy_name().await,
            }?)
        })
    }

    fn withdraw(&self, timeout: Option<Seconds>) -> Result<Call> {
        self.0.call(async move |published| {
            let mut published = published.write().await;
            Ok(published.publication.as_mut().ok_or(WITHDRAWN)?.withdraw(duration(timeout)).await?)
        })
    }

    fn close(&self) -> Call {
        self.0.discard()
    }
}
