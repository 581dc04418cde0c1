//! Device memory that the daemon holds, and its name for other processes.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use npud_acl::{DeviceMemory, Export, IpcName, Pages};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::OpenChip;
use super::chip::Surroundings;
use super::import_guard::overstated;
use super::side::Resident;
use super::worker::Message;
use crate::error::{Code, Error, Result};
use crate::quota::{Charge, Payer, Resource};
use crate::trace::{self, Kind, Origin};

/// The most that one turn of the side thread fills.
pub(super) const FILL_PIECE: u64 = 256 << 20;

/// CANN gives an allocation of over half of this whole pages of this size.
const HUGE_PAGE: u64 = 2 << 20;

/// Why a buffer's memory can no longer be used.
pub(super) type Loss = OnceLock<Error>;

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

/// A process to whitelist.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Importer {
    pub bare_tgid: u32,
    /// Set for a process on another server.
    pub sdid: Option<u32>,
}

/// Queued commands and attachments hold a buffer, and its memory goes when the last one does.
pub struct Buffer {
    backing: Resident<Backing>,
    pub size: u64,
    pub kind: BufferKind,
    /// Whose it is in a trace. The daemon's own scratch buffers are nobody's.
    origin: OnceLock<Origin>,
    /// Why no wait on it may go on.
    pub(super) waits_ended: OnceLock<Error>,
    /// For its size, and for its padding.
    charges: OnceLock<[Charge; 2]>,
}

struct Backing {
    chip: Arc<OpenChip>,
    /// Locked by the side thread alone.
    export: Mutex<Option<Export>>,
    _listed: Listed,
    memory: Arc<DeviceMemory>,
    _reservation: Option<Reservation>,
    loss: Arc<Loss>,
    released: OnceLock<watch::Sender<()>>,
}

/// The driver needs the name to go before the memory.
impl Drop for Backing {
    fn drop(&mut self) {
        if let Some(export) = self.export.get_mut().take() {
            self.chip.undestroyed_names.destroy_or_keep(export);
        }
    }
}

/// An entry of the import guard.
struct Listed(Arc<Surroundings>, u64);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.addresses.remove(self.1);
    }
}

impl Buffer {
    /// Allocates a buffer of zeros. If the future is dropped, the memory frees itself.
    pub async fn allocate(chip: Arc<OpenChip>, size: u64, shareable: bool) -> Result<Arc<Self>> {
        let (kind, pages) = if shareable {
            (BufferKind::Shareable, Pages::Whole)
        } else {
            (BufferKind::Private, Pages::Any)
        };
        let open = chip.clone();
        let allocation = chip.side.run(move || {
            let memory = DeviceMemory::allocate(&open.root, size, pages)
                .map_err(|error| allocation_failure(&open, size, error))?;
            memory.fill(0, memory.size().min(FILL_PIECE), 0)?;
            Self::new(open, memory, size, kind, None)
        });
        let buffer = allocation.await?;
        // An importer sees whole pages, so the padding is zeroed too.
        let padded = buffer.memory().size();
        let mut zeroed = FILL_PIECE;
        while zeroed < padded {
            buffer.fill_aside(zeroed, (padded - zeroed).min(FILL_PIECE), 0).await?;
            zeroed += FILL_PIECE;
        }
        Ok(buffer)
    }

    /// The same, counted against `payer`'s quota for as long as the memory lasts.
    pub async fn allocate_for(
        payer: &dyn Payer,
        chip: Arc<OpenChip>,
        size: u64,
        shareable: bool,
    ) -> Result<Arc<Self>> {
        let charge = payer.charge(Resource::DeviceMemory, size)?;
        let buffer = Self::allocate(chip, size, shareable).await?;
        let taken = if shareable { buffer.memory().size() } else { buffer.allocated_bytes() };
        let padding = payer
            .charge(Resource::DeviceMemory, taken.saturating_sub(size))
            .map_err(|error| error.during("the buffer takes whole pages"))?;
        let _ = buffer.charges.set([charge, padding]);
        Ok(buffer)
    }

    /// Opens a name that the daemon has been whitelisted for. `reservation` is dropped once the
    /// name is closed again.
    pub async fn import(
        chip: Arc<OpenChip>,
        name: IpcName,
        size: u64,
        kind: BufferKind,
        reservation: Reservation,
    ) -> Result<Arc<Self>> {
        let open = chip.clone();
        let import = chip.side.run(move || {
            let memory = DeviceMemory::import(&open.root, &name, size).map_err(|error| {
                Error::from(error).or_explained(Code::FailedPrecondition, "IMPORT_REFUSED").during(
                    "the name is unknown or of another chip, or the daemon is not on its whitelist",
                )
            })?;
            match memory.mapped_size() {
                Ok(mapped) if mapped < size => Err(overstated(size).with("limit", mapped)),
                _ => Self::new(open, memory, size, kind, Some(reservation)),
            }
        });
        import.await
    }

    fn new(
        chip: Arc<OpenChip>,
        memory: DeviceMemory,
        size: u64,
        kind: BufferKind,
        reservation: Option<Reservation>,
    ) -> Result<Arc<Self>> {
        let loss = Arc::default();
        chip.surroundings.addresses.insert(memory.address(), memory.size(), &loss)?;
        let backing = Backing {
            chip: chip.clone(),
            export: Mutex::default(),
            _listed: Listed(chip.surroundings.clone(), memory.address()),
            memory: Arc::new(memory),
            _reservation: reservation,
            loss,
            released: OnceLock::new(),
        };
        let buffer = Self {
            backing: Resident::new(chip, backing),
            size,
            kind,
            origin: OnceLock::new(),
            waits_ended: OnceLock::new(),
            charges: OnceLock::new(),
        };
        buffer.chip().allocated_bytes.fetch_add(buffer.allocated_bytes(), Ordering::Relaxed);
        Ok(Arc::new(buffer))
    }

    /// What the daemon has taken from the chip for it.
    pub fn allocated_bytes(&self) -> u64 {
        match self.kind {
            BufferKind::Published | BufferKind::Remote => 0,
            _ if self.size > HUGE_PAGE / 2 => self.size.next_multiple_of(HUGE_PAGE),
            _ => self.size,
        }
    }

    /// Records its allocation now, and its release when that comes.
    pub fn trace_as(&self, origin: &Origin) {
        self.note("allocate", self.origin.get_or_init(|| *origin));
    }

    fn note(&self, name: &'static str, origin: &Origin) {
        trace::note(Kind::Allocation, name, Some(self.chip().id), origin, |record| {
            (record.size_bytes, record.allocated_bytes) = (
                self.allocated_bytes().min(self.size),
                self.chip().allocated_bytes.load(Ordering::Relaxed),
            );
        });
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        self.backing.chip()
    }

    pub(super) fn memory(&self) -> &DeviceMemory {
        &self.backing.memory
    }

    /// The address of its first byte, for a kernel's arguments.
    pub fn address(&self) -> u64 {
        self.memory().address()
    }

    /// Fails every later use of the buffer, and the waits on it.
    pub fn mark_lost(&self, cause: Error) {
        let _ = self.backing.loss.set(cause);
    }

    /// Fails each wait on the buffer, now and later, that is not satisfied already.
    pub fn end_waits(&self, cause: Error) {
        let _ = self.waits_ended.set(cause);
    }

    /// Fails the waits that are pending now on the words in `range`.
    pub fn end_waits_in(&self, range: Range<u64>, cause: Error) {
        self.chip().worker.send(Message::EndWaits { buffer: self.address(), range, cause });
    }

    pub fn check_usable(&self) -> Result<()> {
        self.backing
            .loss
            .get()
            .map_or_else(|| self.chip().health.check(), |cause| Err(cause.clone()))
    }

    /// The driver unmaps a dying owner's memory before the daemon hears of the death.
    pub(super) fn access_failure(&self, error: npud_acl::Error) -> Error {
        let is_import = matches!(self.kind, BufferKind::Published | BufferKind::Remote);
        if is_import && error.code() == Some(npud_acl::code::RT_DRV_INTERNAL_ERROR) {
            let error = Error::from(error).or_explained(Code::Aborted, "OWNER_GONE");
            return error.during("the buffer's owner has ended, or has destroyed its name");
        }
        Error::fault(error)
    }

    /// Ends when the memory has been freed, or the import closed. It does not hold the buffer.
    pub fn released(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut released = self.backing.released.get_or_init(|| watch::Sender::new(())).subscribe();
        async move { released.changed().await.unwrap_or_default() }
    }

    pub(super) fn fill_aside(
        self: &Arc<Self>,
        offset: u64,
        size: u64,
        value: u8,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let buffer = self.clone();
        self.chip().side.run(move || Ok(buffer.memory().fill(offset, size, value)?))
    }

    /// Names the memory, unless it has a name, and whitelists `importer`. This and
    /// [`destroy_name`](Self::destroy_name) take effect in the order they were called.
    pub fn admit(
        self: &Arc<Self>,
        importer: Importer,
    ) -> impl Future<Output = Result<IpcName>> + Send + use<> {
        let buffer = self.clone();
        self.chip().side.run(move || {
            let mut slot = buffer.backing.export.lock();
            let export = match &mut *slot {
                Some(export) => export,
                empty => empty.insert(Export::new(&buffer.backing.memory)?),
            };
            match importer.sdid {
                Some(sdid) => export.allow_in_super_pod(sdid, importer.bare_tgid),
                None => export.allow(importer.bare_tgid),
            }?;
            Ok(export.name().clone())
        })
    }

    /// Shuts out every importer so far. The next one gets a new name.
    pub fn destroy_name(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send + use<> {
        let buffer = self.clone();
        self.chip().side.run(move || {
            let mut slot = buffer.backing.export.lock();
            slot.as_mut().map_or(Ok(()), Export::destroy)?;
            *slot = None;
            Ok(())
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.chip().allocated_bytes.fetch_sub(self.allocated_bytes(), Ordering::Relaxed);
        if let Some(origin) = self.origin.get() {
            self.note("release", origin);
        }
    }
}

fn allocation_failure(chip: &OpenChip, size: u64, error: npud_acl::Error) -> Error {
    let mut error = Error::from(error).with("value", size);
    let mut room = String::new();
    if let Ok(memory) = chip.root.memory_info() {
        room = format!(", which has {} free", memory.free_bytes);
        error = error.with("limit", memory.free_bytes);
        // An absurd size is refused as a bad parameter rather than as too much.
        if size > memory.free_bytes {
            error = error.or_explained(Code::ResourceExhausted, "OUT_OF_MEMORY");
        }
    }
    error.during(format_args!("could not allocate {size} bytes on device {}{room}", chip.id))
}
