//! Host memory that the daemon shares, and copies of many blocks.

use std::sync::Arc;

use npud_client::Blocks;
use pyo3::prelude::*;

use crate::convert::command::{Place, Signal};
use crate::convert::span::Array;
use crate::error::{Failure, Result};
use crate::objects::client::Client;
use crate::objects::stream::Stream;
use crate::runtime::call::Call;
use crate::runtime::process::ProcessLocal;
use crate::runtime::session::Slot;

#[pyclass(frozen, module = "npud._native")]
pub struct HostBuffer {
    slot: Slot<Arc<npud_client::HostBuffer>>,
    #[pyo3(get)]
    address: usize,
    /// NumPy's views hold this object, and may outlive the slot.
    _mapping: ProcessLocal<Arc<dyn Send + Sync>>,
}

fn alias(
    buffer: &npud_client::HostBuffer,
) -> Option<(npud_client::HostBuffer, Arc<dyn Send + Sync>)> {
    // SAFETY: only the chip's copies use the aliases of a shared buffer. Rust code never derefs them.
    unsafe { buffer.alias() }
}

/// The result is None if this connection has no shared memory.
#[pyfunction]
pub fn allocate_host(client: &Client, device: u32, size: u64) -> Result<Call> {
    client.0.make(async move |client, session| {
        let mut buffer = client.physical_device(device).allocate_host(size).await?;
        let address = buffer.as_mut_ptr().expose_provenance();
        Ok(alias(&buffer).map(|(_, mapping)| HostBuffer {
            slot: session.slot("host buffer", Arc::new(buffer)),
            address,
            _mapping: ProcessLocal::new(mapping),
        }))
    })
}

#[pymethods]
impl HostBuffer {
    fn close(&self) -> Call {
        self.slot.discard()
    }
}

/// A range of a shared host buffer, or any other array.
pub enum Host {
    Shared(npud_client::HostBuffer),
    Ordinary(Array),
}

impl FromPyObject<'_, '_> for Host {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if !value.is_instance_of::<pyo3::types::PyTuple>() {
            return value.extract().map(Self::Ordinary);
        }
        let (buffer, offset, size): (Bound<'_, HostBuffer>, usize, usize) = value.extract()?;
        let (mut part, _) =
            alias(&*buffer.get().slot.get()?).ok_or(Failure::Closed("host buffer"))?;
        part.select(offset, size).map_err(Failure::from)?;
        Ok(Self::Shared(part))
    }
}

/// The place on the device, the size of a block, and the device's and the host's offsets.
pub type Layout = (Place, u64, Array, Array);

/// `commands` is `client` or one of its streams. The signal follows the copies.
#[pyfunction]
pub fn copy_blocks(
    client: &Client,
    commands: &Bound<'_, PyAny>,
    layout: Layout,
    host: Host,
    to_host: bool,
    signal: Option<Signal>,
) -> PyResult<Call> {
    let (place, block_bytes, offsets) =
        (layout.0, layout.1, [layout.2.numbers(), layout.3.numbers()]);
    fn blocks<'a>(place: &'a Place, block_bytes: u64, offsets: &'a [Vec<u64>; 2]) -> Blocks<'a> {
        let [device_offsets, host_offsets] = offsets;
        Blocks { device: place.address(), block_bytes, device_offsets, host_offsets }
    }
    if let Ok(stream) = commands.cast::<Stream>() {
        let client = client.0.get()?;
        return Ok(stream.get().0.call(async move |stream| {
            let blocks = blocks(&place, block_bytes, &offsets);
            if let Some(signal) = &signal {
                signal.check_before(blocks, &place, &client, true).await?;
            }
            match (host, to_host) {
                (Host::Shared(host), true) => drop(stream.gather(blocks, host).await?),
                (Host::Shared(host), false) => drop(stream.scatter(blocks, host).await?),
                (Host::Ordinary(mut host), true) => {
                    stream.gather_to_slice(blocks, host.writable()?).await?
                }
                (Host::Ordinary(host), false) => {
                    stream.scatter_from_slice(blocks, host.as_ref()).await?
                }
            }
            if let Some(signal) = signal {
                stream.signal(signal.get()).await?;
            }
            Ok(())
        })?);
    }
    Ok(client.0.call(async move |client| {
        let blocks = blocks(&place, block_bytes, &offsets);
        if let Some(signal) = &signal {
            signal.check_before(blocks, &place, &client, false).await?;
        }
        match (host, to_host) {
            (Host::Shared(host), true) => drop(client.gather(blocks, host).await?),
            (Host::Shared(host), false) => client.scatter(blocks, &host).await?,
            (Host::Ordinary(mut host), true) => {
                client.gather_to_slice(blocks, host.writable()?).await?
            }
            (Host::Ordinary(host), false) => {
                client.scatter_from_slice(blocks, host.as_ref()).await?
            }
        }
        if let Some(signal) = signal {
            client.signal(signal.get()).await?;
        }
        Ok(())
    })?)
}
