//! Memory that crosses between Python and Rust without a copy.

use std::ffi::c_void;
use std::sync::Arc;

use bytes::Bytes;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
use dlpark::python::ExportRequest;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use npud_client::{Device, LocalMemory};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{Failure, Result};
use crate::runtime::call::Call;
use crate::runtime::process::ProcessLocal;
use crate::runtime::region::Region;

/// A contiguous NumPy array of bytes. The buffer protocol would need the GIL for its release.
pub struct Array {
    address: usize,
    size: usize,
    is_read_only: bool,
    _owner: Py<PyAny>,
}

impl FromPyObject<'_, '_> for Array {
    type Error = PyErr;

    fn extract(array: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = array.py();
        let interface = array.getattr(intern!(py, "__array_interface__"))?;
        let field = |name| interface.get_item(name);
        if !field(intern!(py, "typestr"))?.eq("|u1")? || !field(intern!(py, "strides"))?.is_none() {
            return Err(PyTypeError::new_err("expected a contiguous array of uint8"));
        }
        let (address, is_read_only): (usize, bool) = field(intern!(py, "data"))?.extract()?;
        let (size,) = field(intern!(py, "shape"))?.extract()?;
        Ok(Self { address, size, is_read_only, _owner: array.to_owned().unbind() })
    }
}

impl AsRef<[u8]> for Array {
    fn as_ref(&self) -> &[u8] {
        if self.size == 0 {
            return &[];
        }
        // SAFETY: the range is valid while the array lives, and `self` holds the array. As with
        // `os.write`, the caller must not change the array during a call.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.size) }
    }
}

impl Array {
    /// Lends the bytes, for work that fills them before its call returns.
    pub fn writable(&mut self) -> Result<&mut [u8]> {
        if self.is_read_only {
            return Err(Failure::invalid("the array is read-only"));
        }
        if self.size == 0 {
            return Ok(&mut []);
        }
        // SAFETY: as in `as_ref`. As with `readinto`, the caller must not use the array during a call.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.size) })
    }

    /// Reads the bytes as 64-bit numbers.
    pub fn numbers(&self) -> Vec<u64> {
        self.as_ref().as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
    }

    /// Shares the bytes, for work that ends before its call returns.
    pub fn lend(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// Copies the bytes, for work that is only queued when its call returns.
    pub fn copy(&self) -> Bytes {
        Bytes::copy_from_slice(self.as_ref())
    }
}

/// Device memory that Python code names by its address.
pub async fn borrow(
    device: &Device,
    address: u64,
    size: u64,
    is_tensor: bool,
) -> Result<LocalMemory> {
    // SAFETY: `Device.borrow_local` requires this of its caller, and the owner is kept alive.
    Ok(unsafe {
        match is_tensor {
            true => device.borrow_local_mappings(address, size).await,
            false => device.borrow_local(address, size).await,
        }
    }?)
}

type Owner = Arc<ProcessLocal<Backing>>;

enum Backing {
    Host { _bytes: Vec<u8> },
    Device(Arc<Region>),
}

/// A range of host or device memory, and its owner. Each view of the range keeps the owner alive.
#[derive(Clone)]
#[pyclass(frozen, module = "npud._native")]
pub struct Span {
    address: usize,
    #[pyo3(get)]
    size: usize,
    device: DLDevice,
    owner: Owner,
}

impl From<Vec<u8>> for Span {
    fn from(mut bytes: Vec<u8>) -> Self {
        let (address, size) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        Self::new(address, size, DLDevice::CPU, Backing::Host { _bytes: bytes })
    }
}

impl Span {
    fn new(address: usize, size: usize, device: DLDevice, backing: Backing) -> Self {
        Self { address, size, device, owner: Arc::new(ProcessLocal::new(backing)) }
    }

    /// All of `region`, with torch_npu's device type. Simulated memory is host memory instead,
    /// unless `is_npu`.
    pub async fn of_region(region: Arc<Region>, is_npu: bool) -> Result<Self> {
        let local = region.memory();
        let fit = |number| usize::try_from(number).map_err(Failure::invalid);
        let host_view = if is_npu { None } else { local.host_view().await? };
        let (address, device) = match host_view {
            Some(view) => (view, DLDevice::CPU),
            None => {
                let device_id = local.device_index().cast_signed();
                (fit(local.address())?, DLDevice { device_type: DLDeviceType::EXTDEV, device_id })
            }
        };
        Ok(Self::new(address, fit(local.size())?, device, Backing::Device(region)))
    }

    fn npu_region(&self) -> Result<&Arc<Region>> {
        match self.owner.get()? {
            Backing::Device(region) if self.device != DLDevice::CPU => Ok(region),
            _ => Err(Failure::invalid("this is host memory")),
        }
    }

    fn export<M: ManagedTensorBase>(&self, layout: &Layout) -> PyResult<Managed<M>> {
        if layout.extent().is_none_or(|bytes| bytes > self.size as u64) {
            return Err(PyBufferError::new_err("the tensor's layout passes the end of its memory"));
        }
        let Layout(code, bits, shape, strides) = layout;
        let mut tensor = Dynamic::new(shape.as_slice(), strides.as_slice())
            .initialize_as::<M>(self.owner.clone())
            .map_err(|error| PyBufferError::new_err(error.to_string()))?;
        // torch_npu ignores `byte_offset`, so the address is that of the first element.
        tensor
            .set_data(self.address as *mut c_void)
            .set_dtype(DLDataType::scalar(DLDataTypeCode(*code), *bits))
            .set_device(self.device);
        // SAFETY: the owner keeps the span, and the layout lies within it.
        Ok(unsafe { tensor.finish() })
    }
}

/// DLPack's type code and bits, the shape, and the strides in elements.
#[derive(FromPyObject)]
struct Layout(u8, u8, Vec<i64>, Vec<i64>);

impl Layout {
    /// The bytes from the first element to the end of the last. `None` if the layout is malformed.
    fn extent(&self) -> Option<u64> {
        let Self(_, bits, shape, strides) = self;
        if shape.contains(&0) {
            return Some(0);
        }
        let elements = shape.iter().zip(strides).try_fold(1_u64, |end, (&length, &stride)| {
            let (length, stride) = (u64::try_from(length).ok()?, u64::try_from(stride).ok()?);
            end.checked_add((length - 1).checked_mul(stride)?)
        })?;
        elements.checked_mul(bits.div_ceil(8).into())
    }
}

#[pymethods]
impl Span {
    fn slice(&self, offset: usize, size: usize) -> Result<Self> {
        self.owner.get()?;
        if offset.checked_add(size).is_none_or(|end| end > self.size) {
            return Err(Failure::invalid("the slice passes the end of its memory"));
        }
        Ok(Self { address: self.address + offset, size, owner: self.owner.clone(), ..*self })
    }

    /// Copies an NPU's memory to the host. This works even after the client has been closed.
    fn read(&self) -> Result<Call> {
        let (region, size) = (self.npu_region()?.clone(), self.size as u64);
        let offset = self.address as u64 - region.memory().address();
        Ok(Call::new(async move {
            let bytes =
                if size == 0 { Vec::new() } else { region.memory().read(offset, size).await? };
            Ok(Self::from(bytes))
        }))
    }

    /// From now on, torch_npu may have queued work on this NPU memory. See [`Region`].
    fn note_lent(&self) -> Result<()> {
        self.npu_region().map(|region| region.note_lent())
    }

    /// DLPack's device type and id.
    fn device(&self) -> Result<(u32, i32)> {
        self.owner.get()?;
        Ok((self.device.device_type.0, self.device.device_id))
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.owner.get()?;
        if self.device != DLDevice::CPU {
            return Err(PyBufferError::new_err("the host cannot address an NPU's memory"));
        }
        let interface = PyDict::new(py);
        interface.set_item(intern!(py, "version"), 3)?;
        interface.set_item(intern!(py, "typestr"), intern!(py, "|u1"))?;
        interface.set_item(intern!(py, "shape"), (self.size,))?;
        interface.set_item(intern!(py, "data"), (self.address, false))?;
        Ok(interface)
    }

    fn dlpack(
        &self,
        py: Python<'_>,
        layout: Layout,
        max_version: Option<(u32, u32)>,
        device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        self.owner.get()?;
        ExportRequest::parse(None, max_version, device, copy)?.export_zero_copy(
            py,
            self.device,
            DlpackFlags::empty(),
            || self.export(&layout),
            || self.export(&layout),
        )
    }
}
