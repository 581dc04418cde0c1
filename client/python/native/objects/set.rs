//! Resident sets.

use std::collections::BTreeMap;
use std::sync::Arc;

use npud_client::{AttachedSet, DraftSet, SetLayout, SetSummary, Tensor, Verification};
use pyo3::prelude::*;
use tokio::sync::Mutex;

use crate::convert::names::{self, Grant, describe_name};
use crate::convert::output::{Output, record};
use crate::error::{Failure, Result};
use crate::objects::buffer::Buffer;
use crate::objects::local::Memory;
use crate::runtime::call::Call;
use crate::runtime::session::{Session, Slot};

/// The fields of Python's `TensorInfo`, in order.
type Entry = (String, String, Vec<u64>, Vec<u64>, Option<i32>, u32, u64, u64);

fn to_entry(tensor: Tensor) -> Entry {
    let strides = tensor.strides();
    let Tensor { name, dtype, shape, npu_format, buffer_index, offset_bytes, size_bytes, .. } =
        tensor;
    (name, dtype, shape, strides, npu_format, buffer_index, offset_bytes, size_bytes)
}

fn from_entry(entry: Entry) -> Tensor {
    let (name, dtype, shape, stride, npu_format, buffer_index, offset_bytes, size_bytes) = entry;
    Tensor { name, dtype, shape, stride, npu_format, buffer_index, offset_bytes, size_bytes }
}

fn to_entries(tensors: Vec<Tensor>) -> Vec<Entry> {
    tensors.into_iter().map(to_entry).collect()
}

/// Returns each tensor's buffer index and offset, and the sizes of the buffers.
#[pyfunction]
pub fn lay_out_set(sizes: Vec<u64>, buffer_bytes: u64) -> (Vec<(u32, u64)>, Vec<u64>) {
    let SetLayout { places, buffer_sizes, .. } = SetLayout::pack(sizes, buffer_bytes);
    (places, buffer_sizes)
}

/// Converting the argument raises the error for a malformed grant.
#[pyfunction]
pub fn check_grants(grants: Vec<Grant>) {
    drop(grants);
}

pub fn describe_set(set: SetSummary) -> Output {
    let seconds = set.commit_time.map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9);
    record!(set: name = describe_name(set.name.unwrap_or_default()), devices, size_bytes,
        tensor_count, importers, evicting, commit_time = seconds, fingerprint,
        version = set.version.max(1), parked, changed_tensors, superseded_importers)
}

pub fn describe_verification(found: Verification) -> Output {
    record!(found: changed_count, changed_names, info = describe_set(found.summary))
}

pub fn describe_attached(session: &Session, set: AttachedSet) -> (Vec<Entry>, Vec<Memory>) {
    let mappings = set.mappings.into_iter().map(|it| Memory::mapped(session, it));
    (to_entries(set.tensors), mappings.collect())
}

#[pyclass(frozen, module = "npud._native")]
pub struct Draft(Slot<Arc<Mutex<DraftSet>>>);

impl Draft {
    pub fn new(session: &Session, draft: DraftSet) -> Self {
        Self(session.slot("draft", Arc::new(Mutex::new(draft))))
    }
}

#[pymethods]
impl Draft {
    /// Returns the buffer's index.
    fn add_buffer(&self, buffer: &Buffer) -> Result<Call> {
        let buffer = buffer.slot.get()?;
        self.0.call(async move |draft| Ok(draft.lock().await.add_buffer(&buffer).await?))
    }

    fn add_tensors(&self, tensors: Vec<Entry>) -> Result<Call> {
        self.0.call(async move |draft| {
            Ok(draft.lock().await.add_tensors(tensors.into_iter().map(from_entry)).await?)
        })
    }

    fn commit(&self, metadata: BTreeMap<String, String>, grants: Vec<Grant>) -> Result<Call> {
        self.0.make(|draft, _| {
            self.0.take();
            async move {
                let draft = Arc::into_inner(draft).ok_or(Failure::Closed("draft"))?.into_inner();
                Ok(draft.commit(metadata, names::grants(grants)).await?)
            }
        })
    }

    fn close(&self) -> Call {
        self.0.close(async |draft| match Arc::into_inner(draft) {
            Some(draft) => draft.into_inner().discard().await,
            None => Ok(()),
        })
    }
}

#[pyclass(frozen, module = "npud._native")]
pub struct ResidentSet(pub Slot<Arc<npud_client::ResidentSet>>);

#[pymethods]
impl ResidentSet {
    fn summary(&self) -> Result<Output> {
        Ok(describe_set(self.0.get()?.summary.clone()))
    }

    fn metadata(&self) -> Result<BTreeMap<String, String>> {
        Ok(self.0.get()?.metadata.clone())
    }

    fn buffers(&self) -> Result<Vec<Buffer>> {
        let session = self.0.session()?;
        Ok(self.0.get()?.buffers.iter().map(|it| Buffer::new(&session, it.clone())).collect())
    }

    fn manifest(&self) -> Result<Call> {
        self.0.call(async |set| Ok(to_entries(set.manifest().await?)))
    }

    fn attach(&self, accept_changed: bool) -> Result<Call> {
        self.0.make(async move |set, session| {
            Ok(describe_attached(&session, set.attach_with_consent(accept_changed).await?))
        })
    }

    fn grant(&self, grant: Grant) -> Result<Call> {
        self.0.call(async move |set| Ok(set.grant(grant.into()).await?))
    }

    fn revoke(&self, grant: Grant) -> Result<Call> {
        self.0.call(async move |set| Ok(set.revoke(grant.who).await?))
    }

    fn close(&self) -> Call {
        self.0.discard()
    }
}
