//! A buffer: device memory that the daemon or a keeper holds.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use futures_util::future::OptionFuture;
use npud_acl::{DeviceMemory, HUGE_PAGE, IpcName, Pages};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::ipc_name::Naming;
use super::kept::Kept;
use super::pieces::PIECE_BYTES;
use super::writers::Writers;
use crate::device::chip::{Chip, DropOnSideThread, Loss, OpenChip, overstated};
use crate::device::turns::WorkOwner;
use crate::error::{Error, Reason, Result};
use crate::quota::{Charge, Payer, Resource};
use crate::trace::{self, Kind, Origin};

type Reservation = Box<dyn Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferKind {
    Private,
    Shareable,
    /// Another process's memory, on this chip.
    Published,
    /// Memory of another server of the super pod. The host cannot copy to or from it.
    Remote,
}

/// Handles, attachments and queued commands hold a buffer. Its memory is freed after the last of them.
pub struct Buffer {
    pub(super) storage: Storage,
    pub size: u64,
    pub kind: BufferKind,
    /// The owner in a trace. The daemon's own scratch buffers have none.
    origin: OnceLock<Origin>,
    pub(super) writers: Writers,
    /// Once this is set, each wait on the buffer that is not yet satisfied fails with it.
    pub waits_ended: OnceLock<Error>,
}

pub(super) enum Storage {
    Own(DropOnSideThread<Backing>),
    Kept(Arc<Kept>),
}

pub(super) struct Backing {
    chip: Arc<OpenChip>,
    pub naming: Naming,
    pub memory: Arc<DeviceMemory>,
    /// Where the mapping starts. For a publication with an offset, that is before `memory`.
    start: u64,
    _reservation: Option<Reservation>,
    loss: Arc<Loss>,
    released: OnceLock<watch::Sender<()>>,
}

impl Drop for Backing {
    fn drop(&mut self) {
        // The driver needs the name to be destroyed before the memory is freed.
        if let Some((export, _)) = self.naming.export.get_mut().take() {
            self.chip.undestroyed_names.destroy_or_keep(export);
        }
        self.chip.shared.addresses.remove(self.start);
    }
}

impl Buffer {
    /// Allocates a buffer of zeros, which counts against `payer`'s quota until its memory is free
    /// again. If the future is dropped, the work stops and the memory is freed.
    pub async fn allocate(
        chip: Arc<OpenChip>,
        payer: Option<Arc<dyn Payer>>,
        size: u64,
        shareable: bool,
    ) -> Result<Arc<Self>> {
        let (kind, pages) = match shareable {
            true => (BufferKind::Shareable, Pages::Whole),
            false => (BufferKind::Private, Pages::Any),
        };
        let charge = payer.as_ref().map(|payer| payer.charge(Resource::DeviceMemory, size));
        let charge =
            OptionFuture::from(charge.transpose()?.map(Charge::until_covered)).await.transpose()?;
        let allocation = chip.acquire(move |chip| {
            let memory = DeviceMemory::allocate(chip.root(), size, pages)
                .map_err(|error| allocation_failure(&chip, size, error.into()))?;
            let padding = if shareable { memory.size() } else { taken_for(size) } - size;
            let padding =
                payer.map(|payer| payer.charge(Resource::DeviceMemory, padding)).transpose();
            let padding = padding.map_err(|error| error.during("the buffer takes whole pages"))?;
            let charges = charge.into_iter().chain(padding.map(Arc::new)).collect();
            // An importer sees whole pages, so the padding is zeroed too.
            let mut unzeroed = 0..memory.size();
            fill_one_piece(&memory, &mut unzeroed, 0)?;
            Ok((Self::new(chip, memory, 0..size, kind, None, charges)?, unzeroed))
        });
        let (buffer, unzeroed) = allocation.await?;
        chip.unless_cleared(buffer.clone().fill(
            chip.owner.clone(),
            unzeroed,
            0,
            CancellationToken::new(),
        ))
        .await?;
        Ok(buffer)
    }

    /// Opens a name that the daemon has been whitelisted for. The buffer is `range` of the name's
    /// memory. `reservation` is dropped after the name has been closed again.
    pub async fn import(
        chip: Arc<OpenChip>,
        name: IpcName,
        range: Range<u64>,
        kind: BufferKind,
        reservation: Reservation,
    ) -> Result<Arc<Self>> {
        let size = range.end;
        let import = chip.on_side_thread(move |chip| {
            chip.shared.keeper_names.check_is_none(&chip.identity_of(&name))?;
            let memory = DeviceMemory::import(chip.root(), &name, size).map_err(|error| {
                Error::from(error).or_explained(Reason::ImportRefused).during(
                    "the name is unknown or of another chip, or the daemon is not on its whitelist",
                )
            })?;
            // Another chip's keeper may have made the name during the call.
            chip.shared.keeper_names.check_is_none(&chip.identity_of(&name))?;
            match memory.mapped_size() {
                Ok(mapped) if mapped < size => Err(overstated(size).with("limit", mapped)),
                Err(_) if kind == BufferKind::Published && memory.has_unmapped_end() => {
                    Err(overstated(size))
                }
                _ => Self::new(chip, memory, range, kind, Some(reservation), vec![]),
            }
        });
        import.await
    }

    fn new(
        chip: Arc<OpenChip>,
        memory: DeviceMemory,
        range: Range<u64>,
        kind: BufferKind,
        reservation: Option<Reservation>,
        charges: Vec<Arc<Charge>>,
    ) -> Result<Arc<Self>> {
        let (loss, start, mapped_size) = (Arc::default(), memory.address(), memory.size());
        let memory = DeviceMemory::after(Arc::new(memory), range.start)?;
        chip.shared.addresses.insert(start, mapped_size, &loss)?;
        let backing = Backing {
            chip: chip.clone(),
            naming: Naming::default(),
            memory,
            start,
            _reservation: reservation,
            loss,
            released: OnceLock::new(),
        };
        Ok(Self::with_storage(
            Storage::Own(DropOnSideThread::new(chip, backing, charges)),
            range.end - range.start,
            kind,
        ))
    }

    pub(super) fn with_storage(storage: Storage, size: u64, kind: BufferKind) -> Arc<Self> {
        let buffer = Self {
            storage,
            size,
            kind,
            origin: OnceLock::new(),
            writers: Writers::default(),
            waits_ended: OnceLock::new(),
        };
        buffer.count(true);
        Arc::new(buffer)
    }

    /// Whether the memory belongs to another process.
    pub fn is_imported(&self) -> bool {
        matches!(self.kind, BufferKind::Published | BufferKind::Remote)
    }

    /// The number of bytes that the daemon has taken from the chip for this buffer.
    pub fn allocated_bytes(&self) -> u64 {
        if self.is_imported() { 0 } else { taken_for(self.size) }
    }

    /// Traces the buffer's allocation now, and its release later.
    pub fn trace_as(&self, origin: &Origin) {
        self.note("allocate", self.origin.get_or_init(|| *origin));
    }

    fn note(&self, name: &'static str, origin: &Origin) {
        trace::note(Kind::Allocation, name, Some(self.chip().id), origin, |record| {
            record.size_bytes = self.allocated_bytes().min(self.size);
            record.allocated_bytes = self.chip().allocated_bytes.load(Ordering::Relaxed);
        });
    }

    pub fn chip(&self) -> &Arc<Chip> {
        match &self.storage {
            Storage::Own(backing) => backing.chip.chip(),
            Storage::Kept(kept) => &kept.chip,
        }
    }

    /// The owner for whom the buffer was made.
    pub fn owner(&self) -> &Arc<WorkOwner> {
        match &self.storage {
            Storage::Own(backing) => &backing.chip.owner,
            Storage::Kept(kept) => &kept.owner,
        }
    }

    /// The number of the first byte, among the bytes of all buffers. It is the device address, except
    /// for a keeper's buffer, whose address changes.
    pub fn position(&self) -> u64 {
        match &self.storage {
            Storage::Own(backing) => backing.memory.address(),
            Storage::Kept(kept) => kept.position,
        }
    }

    /// Fails every later use of the buffer, and the waits on it.
    pub fn mark_lost(&self, cause: Error) {
        let _ = match &self.storage {
            Storage::Own(backing) => backing.loss.set(cause),
            Storage::Kept(kept) => kept.loss.set(cause),
        };
    }

    pub fn check_not_lost(&self) -> Result<()> {
        match &self.storage {
            Storage::Own(backing) => backing.loss.get().cloned().map_or(Ok(()), Err),
            Storage::Kept(kept) => kept.check_usable(),
        }
    }

    pub fn check_usable(&self) -> Result<()> {
        self.check_not_lost()?;
        self.chip().health.check()
    }

    /// The driver unmaps a dying owner's memory before the daemon learns that the owner has died.
    pub(in crate::device) fn access_failure(&self, error: npud_acl::Error) -> Error {
        if self.is_imported() && error.code() == Some(npud_acl::code::RT_DRV_INTERNAL_ERROR) {
            let error = Error::from(error).or_explained(Reason::OwnerGone);
            return error.during("the buffer's owner has ended, or has destroyed its name");
        }
        Error::fault(error)
    }

    /// The future ends when an import has been closed. It does not hold the buffer.
    pub fn released(&self) -> impl Future<Output = ()> + use<> {
        let mut released = match &self.storage {
            Storage::Own(it) => it.released.get_or_init(|| watch::Sender::new(())).subscribe(),
            Storage::Kept(_) => watch::channel(()).1,
        };
        async move { released.changed().await.unwrap_or_default() }
    }

    /// Fills `range` on the side thread, in `owner`'s turns. After `stop`, no further piece starts.
    pub(in crate::device) async fn fill(
        self: Arc<Self>,
        owner: Arc<WorkOwner>,
        range: Range<u64>,
        value: u8,
        stop: CancellationToken,
    ) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let fill = self.in_turns(&owner, range, move |range, memory| match stop.is_cancelled() {
            true => Err(Error::caller_left()),
            false => fill_one_piece(memory, range, value),
        });
        fill.await.map(drop)
    }

    /// Adds the buffer to the totals of its chip and its owner, or removes it from them.
    fn count(&self, is_new: bool) {
        let (chip, owner, bytes) = (self.chip(), self.owner(), self.allocated_bytes());
        let change = if is_new { bytes } else { bytes.wrapping_neg() };
        chip.allocated_bytes.fetch_add(change, Ordering::Relaxed);
        self.kept().inspect(|kept| kept.session.count_bytes(change));
        let mut by_owner = chip.bytes_by_owner.lock();
        let (_, total) = by_owner.entry(owner.id).or_insert_with(|| (owner.clone(), 0));
        *total = total.wrapping_add(change);
        if *total == 0 {
            by_owner.remove(&owner.id);
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.count(false);
        // Only a buffer that a client has allocated has an origin.
        if let Some(origin) = self.origin.get() {
            self.note("release", origin);
            self.keep_for_reuse();
        }
    }
}

/// Returns how much of the chip's memory an allocation of `size` bytes takes.
pub(super) fn taken_for(size: u64) -> u64 {
    if size > HUGE_PAGE / 2 { size.next_multiple_of(HUGE_PAGE) } else { size }
}

/// Fills the start of `range`, and removes that part from it. Returns whether any is left.
fn fill_one_piece(memory: &DeviceMemory, range: &mut Range<u64>, value: u8) -> Result<bool> {
    let size = (range.end - range.start).min(PIECE_BYTES as u64);
    memory.fill(range.start, size, value)?;
    range.start += size;
    Ok(!range.is_empty())
}

pub(super) fn allocation_failure(chip: &OpenChip, size: u64, error: Error) -> Error {
    let mut error = error.with("value", size);
    let mut room = String::new();
    if let Ok(memory) = chip.root().memory_info() {
        room = format!(", which has {} free", memory.free_bytes);
        error = error.with("limit", memory.free_bytes);
        // CANN reports an absurd size as a bad parameter, and not as a lack of memory.
        if size > memory.free_bytes {
            error = error.or_explained(Reason::OutOfMemory);
        }
    }
    error.during(format_args!("could not allocate {size} bytes on device {}{room}", chip.id))
}
