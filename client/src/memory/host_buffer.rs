//! Host memory that a chip copies to and from directly.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::MmapRaw;
use npud_proto::v1::{self as pb, command::Kind};
use npud_ring::handshake::Resource;
use npud_ring::segment;

use crate::command::Command;
use crate::connection::calls::Owner;
use crate::connection::handle::{self, Handle};
use crate::connection::room::Class;
use crate::memory::buffer::zeroed;
use crate::{Address, Client, Device, Error, Reason, Result};

/// Zeroed host memory, which derefs to its bytes. On a Unix socket the memory is shared with the
/// daemon, so no bytes pass through the socket. Over TCP it is private, and the same calls work.
pub struct HostBuffer {
    memory: Memory,
    selected: Range<usize>,
}

enum Memory {
    Shared(Arc<MmapRaw>, Arc<Handle>),
    Private(Arc<Vec<u8>>),
}

impl Device {
    /// Other chips can copy the buffer too, through the daemon's staging memory.
    pub async fn allocate_host(&self, size: u64) -> Result<HostBuffer> {
        if let Some(shared) = self.allocate_shared_host(Owner::Caller, size).await? {
            return Ok(shared);
        }
        if size == 0 {
            let message = "`size_bytes` is 0; a buffer has at least one byte";
            return Err(Error::new(Reason::InvalidField, message));
        }
        let zeros = zeroed(size)?;
        Ok(HostBuffer { selected: 0..zeros.len(), memory: Memory::Private(Arc::new(zeros)) })
    }

    /// Returns `None` if the daemon and this process cannot share memory.
    pub(crate) async fn allocate_shared_host(
        &self,
        owner: Owner,
        size_bytes: u64,
    ) -> Result<Option<HostBuffer>> {
        let request = pb::AllocateRequest { device: Some(self.id()), size_bytes, shareable: false };
        let allocate = async move |client: Client| {
            let Some((_, response, file)) =
                client.request_memory(Resource::HostBuffer(request)).await
            else {
                return Ok(None);
            };
            match response.error.map(Error::from) {
                Some(error) if error.is(Reason::NoSharedMemory) => return Ok(None),
                Some(error) => return Err(error),
                None => {}
            }
            let handle = Handle::of(owner, client, handle::Kind::Buffer, response.host_buffer);
            let mapping = tokio::task::spawn_blocking(|| segment::map_committed(&file?).ok());
            Ok(mapping.await.ok().flatten().map(|mapping| HostBuffer {
                selected: 0..mapping.len(),
                memory: Memory::Shared(Arc::new(mapping), handle),
            }))
        };
        self.client.create_for(owner, Class::Control, allocate).await
    }
}

impl HostBuffer {
    pub fn is_shared(&self) -> bool {
        matches!(self.memory, Memory::Shared(..))
    }

    /// The allocated size, regardless of the selection.
    pub fn capacity(&self) -> usize {
        match &self.memory {
            Memory::Shared(mapping, _) => mapping.len(),
            Memory::Private(bytes) => bytes.len(),
        }
    }

    /// Selects the range that the buffer derefs to, and that copies use. The default is all of it.
    pub fn select(&mut self, offset: usize, size: usize) -> Result<()> {
        Error::check_bounds(offset as u64, size as u64, self.capacity() as u64)?;
        self.selected = offset..offset + size;
        Ok(())
    }

    /// Returns a second buffer over the same shared memory, and a value that keeps the memory
    /// mapped after all its buffers have been dropped. This is for bindings to other languages.
    ///
    /// # Safety
    ///
    /// Do not deref either buffer while the other is written, by this process or by a copy.
    pub unsafe fn alias(&self) -> Option<(Self, Arc<dyn Send + Sync>)> {
        let Memory::Shared(mapping, handle) = &self.memory else { return None };
        let (memory, selected) =
            (Memory::Shared(mapping.clone(), handle.clone()), self.selected.clone());
        Some((Self { memory, selected }, mapping.clone()))
    }

    /// Returns the buffer's handle and its selection, if `device`'s lease shares this memory.
    pub(crate) fn shared_with(&self, device: Address<'_>) -> Option<(&Arc<Handle>, Range<usize>)> {
        let Memory::Shared(_, handle) = &self.memory else { return None };
        Arc::ptr_eq(&handle.client.0, &device.handle.client.0)
            .then(|| (handle, self.selected.clone()))
    }

    /// The command that copies the selection, if `device`'s lease shares this memory.
    pub(crate) fn copy_command(&self, device: Address<'_>, to_host: bool) -> Option<Command> {
        let (handle, selected) = self.shared_with(device)?;
        let request = pb::CopyHostRequest {
            device: device.encode(),
            host_buffer: handle.id,
            host_offset_bytes: selected.start as u64,
            size_bytes: selected.len() as u64,
            to_host,
            stream: 0,
        };
        Some(Command {
            kind: Kind::CopyHost(request),
            uses: vec![handle.clone(), device.handle.clone()],
        })
    }

    /// The selection, to send in messages.
    pub(crate) fn to_bytes(&self) -> Bytes {
        struct SharedBytes(Arc<Vec<u8>>);
        impl AsRef<[u8]> for SharedBytes {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        match &self.memory {
            Memory::Shared(..) => Bytes::copy_from_slice(self),
            Memory::Private(all) => {
                Bytes::from_owner(SharedBytes(all.clone())).slice(self.selected.clone())
            }
        }
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let selected = self.selected.clone();
        match &self.memory {
            // SAFETY: the selection is within the mapping. The daemon writes only during a copy
            // that owns the buffer, and the copy returns the buffer only after it completes.
            Memory::Shared(mapping, _) => unsafe {
                std::slice::from_raw_parts(mapping.as_ptr().add(selected.start), selected.len())
            },
            Memory::Private(bytes) => &bytes[selected],
        }
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let selected = self.selected.clone();
        match &mut self.memory {
            // SAFETY: as in `deref`, and `self` is borrowed exclusively.
            Memory::Shared(mapping, _) => unsafe {
                let start = mapping.as_mut_ptr().add(selected.start);
                std::slice::from_raw_parts_mut(start, selected.len())
            },
            // The bytes are copied only if an abandoned transfer still holds them.
            Memory::Private(bytes) => &mut Arc::make_mut(bytes)[selected],
        }
    }
}

impl std::fmt::Debug for HostBuffer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("HostBuffer");
        fields.field("selected", &self.selected).field("shared", &self.is_shared()).finish()
    }
}
