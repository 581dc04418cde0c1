//! The handles of buffers and of shared host buffers.

mod buffer_entry;
mod host_buffers;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures_util::future::try_join_all;
use npud_proto::v1 as pb;

pub use buffer_entry::{BufferEntry, Sharing, Withheld, in_a_set};

use super::access::User;
use super::lease::{Call, Owner};
use crate::device::{Buffer, BufferKind, Command, Host, HostBuffer, OpenChip, Place, Reused};
use crate::error::{Because, Error, Reason, Result};
use crate::quota::{Account, Charge, Payer, Resource};

pub struct Memory {
    host: Arc<Host>,
    shares_host_memory: bool,
    /// What all the shared host buffers take together.
    host_usage: Arc<Account>,
}

pub fn check_not_empty(size_bytes: u64) -> Result<()> {
    let error = || Error::invalid("size_bytes", "is 0; a buffer has at least one byte");
    (size_bytes > 0).then_some(()).ok_or_else(error)
}

/// The memory comes from the chip's keeper, if the daemon uses keepers.
pub async fn allocate_shareable(
    chip: Arc<OpenChip>,
    payer: Arc<dyn Payer>,
    user: User,
    size: u64,
) -> Result<Arc<Buffer>> {
    match chip.keeper {
        Some(_) => Buffer::allocate_kept(chip, payer, user.to_string(), size).await,
        None => Buffer::allocate(chip, Some(payer), size, true).await,
    }
}

async fn allocate_private(call: &Call, chip: Arc<OpenChip>, size: u64) -> Result<Arc<Buffer>> {
    let Some(Reused { buffer, is_stale }) = Buffer::reuse(&chip, &*call.peer, size).await? else {
        return Box::pin(Buffer::allocate(chip, Some(call.peer.clone()), size, false)).await;
    };
    if is_stale {
        let data = vec![0; usize::try_from(size).map_err(Error::internal)?].into();
        let dst = Place { buffer: buffer.clone(), offset: 0 };
        call.lease.group.run(Command::Write { dst, data }).await?;
        buffer.note_zeroed();
    }
    Ok(buffer)
}

impl Memory {
    pub fn new(host: Arc<Host>, shares_host_memory: bool) -> Self {
        Self { host, shares_host_memory, host_usage: Arc::default() }
    }

    pub async fn allocate(&self, call: &Call, request: pb::AllocateRequest) -> Result<u64> {
        let pb::AllocateRequest { device, size_bytes, shareable } = request;
        let chip = call.peer.chip(&self.host, device)?;
        check_not_empty(size_bytes)?;
        let (chip, peer) = (chip.open(call.owner()).await?, &call.peer);
        let buffer = match shareable {
            true => {
                Box::pin(allocate_shareable(chip, peer.clone(), peer.user(), size_bytes)).await?
            }
            false => allocate_private(call, chip, size_bytes).await?,
        };
        buffer.trace_as(&call.origin);
        call.add(|handle| BufferEntry::new(handle, buffer, Arc::default()))
    }

    /// Returns the buffer's handle, and the file that its client maps.
    pub async fn allocate_host(
        &self,
        call: &Call,
        request: pb::AllocateRequest,
    ) -> Result<(u64, OwnedFd)> {
        self.check_shared_memory()?;
        let chip = call.peer.chip(&self.host, request.device)?;
        check_not_empty(request.size_bytes)?;
        let pages = request.size_bytes.checked_next_multiple_of(rustix::param::page_size() as u64);
        let charge = call.peer.charge(Resource::PinnedMemory, pages.unwrap_or(u64::MAX))?;
        let (size, [count, bytes]) = host_buffers::reserve(&self.host_usage, request.size_bytes)?;
        let charges = try_join_all([charge, count, bytes].map(Charge::until_covered)).await?;
        let (buffer, file) =
            HostBuffer::create(chip.open(call.owner()).await?, size, charges).await?;
        Ok((call.add(|_| buffer)?, file))
    }

    pub fn check_shared_memory(&self) -> Result<()> {
        let error = || Reason::NoSharedMemory.because("this daemon shares no host memory");
        self.shares_host_memory.then_some(()).ok_or_else(error)
    }

    pub fn free(&self, call: &Call, handle: u64) -> Result<()> {
        if call.find::<HostBuffer>(handle).is_some() {
            return call.release::<HostBuffer>(handle).map(drop);
        }
        BufferEntry::reach(call, handle, |entry, owner| {
            match owner {
            _ if !call.owns(owner) => Err(call.peer.not_the_owner("free a buffer")),
            Owner::User(_) => Err(in_a_set("evict the set")),
            Owner::Lease(_) if entry.buffer.kind == BufferKind::Published => Err(Reason::Published.because(
                "the buffer is a publication; withdraw it, to learn when its importers have left",
            )),
            Owner::Lease(_) => Ok(()),
        }
        })??;
        call.release::<BufferEntry>(handle).map(drop)
    }

    pub fn describe(&self, call: &Call, handle: u64) -> Result<pb::BufferInfo> {
        BufferEntry::reach(call, handle, |entry, _| entry.info())
    }
}
