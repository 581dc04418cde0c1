//! Shared memory, mapped into this process.

use std::ops::Deref;
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use npud_acl::{DeviceMemory, IpcName, code};
use npud_proto::{ACCEPT_CHANGED_KEY, OFFSETS_KEY};

use super::LocalMemory;
use super::runtime::{self, AwaitedDrop, OnCannThread};
use crate::{Attachment, Buffer, Error, Importer, Result};

/// CANN refuses synchronous copies with this code while any thread captures a graph in global mode.
const CAPTURE_MODE_NOT_SUPPORTED: i32 = 107_030;

/// A buffer in this process's address space. The memory stays until this is dropped or the
/// process ends, even if its owner frees it. It may be dropped on any thread.
pub struct Mapping {
    memory: LocalMemory,
    /// Dropped after the memory, through the same queue: the mapping closes before the detach.
    attachment: OnCannThread<Attachment>,
    _drop: AwaitedDrop,
}

impl Buffer {
    /// Whitelists this process, and opens the buffer's name with this process's CANN. That is the
    /// CANN in `NPUD_CANN_DIR`, or else the simulator if the daemon runs `--sim`, or else the CANN
    /// in the usual places.
    ///
    /// Attaching a buffer twice returns the same address, which is mapped until both are dropped.
    pub async fn attach(&self) -> Result<Mapping> {
        self.attach_with_consent(false).await
    }

    pub(super) async fn attach_with_consent(&self, accept_changed: bool) -> Result<Mapping> {
        let switches: &[_] =
            if accept_changed { &[OFFSETS_KEY, ACCEPT_CHANGED_KEY] } else { &[OFFSETS_KEY] };
        let attachment = self.request_attachment(Importer::ThisProcess, switches).await?;
        runtime::run(move |runtime| {
            let (name, device) = (IpcName::new(&attachment.ipc_name())?, attachment.details.device);
            let offset = attachment.details.offset_bytes;
            runtime.mappings.retain(|_, mapping| mapping.strong_count() > 0);
            let memory = match runtime.mappings.get(&name).and_then(Weak::upgrade) {
                Some(memory) => memory,
                None => {
                    let context = runtime.context(&attachment.handle.client, device)?;
                    let size = offset.saturating_add(attachment.size());
                    Arc::new(DeviceMemory::import(&context, &name, size)?)
                }
            };
            runtime.mappings.insert(name, Arc::downgrade(&memory));
            let memory = DeviceMemory::after(memory, offset)?;
            let mapped = Arc::downgrade(&memory);
            let probe = Arc::new(move || read_one_byte(mapped.clone()).boxed());
            attachment.handle.client.0.kept.set_probe(attachment.handle.id, probe);
            Ok(Mapping {
                memory: LocalMemory::new(&attachment.handle.client, memory, device),
                _drop: AwaitedDrop::by(&attachment.handle.client),
                attachment: OnCannThread::new(attachment),
            })
        })
        .await
    }
}

/// Returns the error of a read that suggests that the memory is no longer mapped.
async fn read_one_byte(memory: Weak<DeviceMemory>) -> Option<Error> {
    // Only CANN's thread upgrades the reference, so the read never delays the mapping's close.
    let read =
        runtime::run(move |_| Ok(memory.upgrade().and_then(|it| it.read(0, &mut [0]).err())));
    let error = read.await.ok()??;
    let is_temporary =
        matches!(error.code(), Some(CAPTURE_MODE_NOT_SUPPORTED | code::RT_MEMORY_ALLOCATION));
    (!is_temporary).then(|| error.into())
}

impl Mapping {
    /// This process's id, as the driver knows it.
    pub fn bare_tgid(&self) -> u32 {
        self.attachment.bare_tgid()
    }

    /// See [`Attachment::keeper_bare_tgid`].
    pub fn keeper_bare_tgid(&self) -> Option<u32> {
        self.attachment.keeper_bare_tgid()
    }

    /// See [`Attachment::lost`].
    pub async fn lost(&self) -> Error {
        self.attachment.lost().await
    }

    /// See [`Attachment::superseded`].
    pub async fn superseded(&self) -> Result<()> {
        self.attachment.superseded().await
    }

    /// Like dropping the mapping, but waits for the daemon. See [`Attachment::detach`].
    pub async fn detach(self) -> Result<()> {
        let Self { memory, attachment, _drop } = self;
        drop(memory);
        runtime::run(move |_| Ok(attachment.into_inner())).await?.detach().await
    }
}

impl Deref for Mapping {
    type Target = LocalMemory;

    fn deref(&self) -> &LocalMemory {
        &self.memory
    }
}
