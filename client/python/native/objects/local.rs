//! Device memory in this process: mapped, allocated or borrowed, and perhaps published.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::FutureExt;
use npud_client::{Framework, LocalMemory, Mapping};
use pyo3::prelude::*;
use tokio::sync::RwLock;

use crate::convert::names::{Grant, Seconds, duration};
use crate::convert::span::{Array, Span};
use crate::error::{Failure, Result};
use crate::objects::buffer::Buffer;
use crate::runtime::call::Call;
use crate::runtime::region::{Region, Source};
use crate::runtime::session::{Session, Slot};

/// Whether torch_npu and this package share the simulator, whose memory then counts as an NPU's.
static SHARES_SIMULATOR: AtomicBool = AtomicBool::new(false);

#[pyfunction]
pub fn register_framework(
    config: Option<PathBuf>,
    older_config: Option<PathBuf>,
    simulator: Option<PathBuf>,
) {
    SHARES_SIMULATOR.store(simulator.is_some(), Ordering::Relaxed);
    let mut framework = Framework::default();
    (framework.config, framework.older_config, framework.simulator) =
        (config, older_config, simulator);
    framework.register();
}

#[pyfunction]
pub fn local_releases_finished() -> Call {
    Call::new(npud_client::local_releases_finished().map(Ok))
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
    device_index: u32,
    #[pyo3(get)]
    keeper_bare_tgid: Option<u32>,
}

impl Memory {
    pub fn mapped(session: &Session, mapping: Mapping) -> Self {
        let keeper_bare_tgid = mapping.keeper_bare_tgid();
        Self { keeper_bare_tgid, ..Self::new(session, "mapping", Source::Mapped(mapping)) }
    }

    pub fn own(session: &Session, memory: LocalMemory, owner: Option<Py<PyAny>>) -> Self {
        Self::new(session, "memory", Source::Own { memory: Arc::new(memory), _owner: owner })
    }

    fn new(session: &Session, what: &'static str, source: Source) -> Self {
        let region = Region::new(source);
        let memory = region.memory();
        let (address, size, device) = (memory.address(), memory.size(), memory.device());
        Self {
            device_index: memory.device_index(),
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
            .call(async move |region| Ok(Span::from(region.memory().read(offset, size).await?)))
    }

    fn write(&self, offset: u64, data: Array) -> Result<Call> {
        self.slot.call(async move |region| Ok(region.memory().write(offset, data.lend()).await?))
    }

    fn span(&self) -> Result<Call> {
        let is_npu = SHARES_SIMULATOR.load(Ordering::Relaxed);
        self.slot.call(move |region| Span::of_region(region, is_npu))
    }

    fn close(&self) -> Call {
        self.slot.close(async |region| match Arc::into_inner(region) {
            Some(region) => region.close().await,
            None => Ok(()),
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
                    match region.source() {
                        Source::Mapped(mapping) => mapping.lost().await,
                        Source::Own { .. } => std::future::pending().await,
                    }
                })
            });
            let limit = duration(timeout).unwrap_or(std::time::Duration::MAX);
            let lost = tokio::time::timeout(limit, futures_util::future::select_all(losses));
            Ok(lost.await.ok().map(|(cause, ..)| Failure::from(cause)))
        })
    }

    /// Returns whether a newer version has taken the name of the mapping's set within `timeout`.
    fn superseded(&self, timeout: Option<Seconds>) -> Result<Call> {
        self.slot.call(async move |region| {
            let Source::Mapped(mapping) = region.source() else {
                return Err(Failure::invalid("this memory is not part of a set"));
            };
            let limit = duration(timeout).unwrap_or(std::time::Duration::MAX);
            let outcome = tokio::time::timeout(limit, mapping.superseded()).await;
            Ok(outcome.ok().transpose()?.is_some())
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
        expose_pages: bool,
    ) -> Result<(Self, Buffer)> {
        let Source::Own { memory, .. } = region.source() else {
            return Err(Failure::invalid("a mapping cannot be published; grant its buffer"));
        };
        let (device, memory) = (client.physical_device(memory.device()), memory.clone());
        // This runs in its own task, so that the owner stays alive even if the call is cancelled.
        let published = tokio::spawn(async move {
            let publication = match expose_pages {
                true => device.publish_exposing_pages(memory, name, grants).await,
                false => device.publish(memory, name, grants).await,
            }?;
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
            {
                // The wait shares the lock, so that it delays no other call.
                let published = published.read().await;
                let publication = published.publication.as_ref().ok_or(WITHDRAWN)?;
                publication.wait_until_unused(duration(timeout)).await?;
            }
            let mut published = published.write().await;
            let publication = published.publication.as_mut().ok_or(WITHDRAWN)?;
            Ok(publication.withdraw(Some(std::time::Duration::ZERO)).await?)
        })
    }

    fn close(&self) -> Call {
        self.0.discard()
    }
}
