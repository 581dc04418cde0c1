//! Device memory that the daemon holds, and its IPC name for other processes.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use npud_acl::{DeviceMemory, Export, HUGE_PAGE, IpcName, Pages};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::device::chip::{DropOnSideThread, Loss, OpenChip, overstated};
use crate::error::{Because, Error, Reason, Result};
use crate::quota::{Charge, Payer, Resource};
use crate::trace::{self, Kind, Origin};

/// The side thread fills at most this much in one task.
pub const FILL_PIECE: u64 = 256 << 20;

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
    /// This is set for a process on another server.
    pub sdid: Option<u32>,
}

/// Handles, attachments and queued commands hold a buffer. Its memory is freed after the last of them.
pub struct Buffer {
    backing: DropOnSideThread<Backing>,
    pub size: u64,
    pub kind: BufferKind,
    /// The owner in a trace. The daemon's own scratch buffers have none.
    origin: OnceLock<Origin>,
    writers: AtomicUsize,
    /// Once this is set, each wait on the buffer that is not yet satisfied fails with it.
    pub waits_ended: OnceLock<Error>,
    /// One charge is for the requested size, and the other for the padding.
    charges: OnceLock<[Charge; 2]>,
}

struct Backing {
    chip: Arc<OpenChip>,
    /// Only the side thread locks this.
    export: Mutex<Option<Export>>,
    memory: Arc<DeviceMemory>,
    _reservation: Option<Reservation>,
    loss: Arc<Loss>,
    released: OnceLock<watch::Sender<()>>,
}

impl Drop for Backing {
    fn drop(&mut self) {
        // The driver needs the name to be destroyed before the memory is freed.
        if let Some(export) = self.export.get_mut().take() {
            self.chip.undestroyed_names.destroy_or_keep(export);
        }
        self.chip.shared.addresses.remove(self.memory.address());
    }
}

/// A holder through which the buffer can still be written: a handle, an attachment or a transfer.
pub struct Writer(Arc<Buffer>);

impl Writer {
    pub fn new(buffer: Arc<Buffer>) -> Self {
        buffer.add_writer();
        Self(buffer)
    }
}

impl Deref for Writer {
    type Target = Arc<Buffer>;

    fn deref(&self) -> &Arc<Buffer> {
        &self.0
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.remove_writer();
    }
}

impl Buffer {
    /// Allocates a buffer of zeros. If the future is dropped, the memory is freed.
    pub async fn allocate(chip: Arc<OpenChip>, size: u64, shareable: bool) -> Result<Arc<Self>> {
        let (kind, pages) = match shareable {
            true => (BufferKind::Shareable, Pages::Whole),
            false => (BufferKind::Private, Pages::Any),
        };
        let allocation = chip.on_side_thread(move |chip| {
            let memory = DeviceMemory::allocate(chip.root(), size, pages)
                .map_err(|error| allocation_failure(&chip, size, error))?;
            memory.fill(0, memory.size().min(FILL_PIECE), 0)?;
            Self::new(chip, memory, size, kind, None)
        });
        let buffer = allocation.await?;
        // An importer sees whole pages, so the padding is zeroed too.
        let (padded, mut zeroed) = (buffer.memory().size(), FILL_PIECE);
        while zeroed < padded {
            buffer.fill_on_side_thread(zeroed, (padded - zeroed).min(FILL_PIECE), 0).await?;
            zeroed += FILL_PIECE;
        }
        Ok(buffer)
    }

    /// Allocates a buffer that counts against `payer`'s quota for as long as it exists.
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

    /// Opens a name that the daemon has been whitelisted for. `reservation` is dropped after the
    /// name has been closed again.
    pub async fn import(
        chip: Arc<OpenChip>,
        name: IpcName,
        size: u64,
        kind: BufferKind,
        reservation: Reservation,
    ) -> Result<Arc<Self>> {
        let import = chip.on_side_thread(move |chip| {
            let memory = DeviceMemory::import(chip.root(), &name, size).map_err(|error| {
                Error::from(error).or_explained(Reason::ImportRefused).during(
                    "the name is unknown or of another chip, or the daemon is not on its whitelist",
                )
            })?;
            match memory.mapped_size() {
                Ok(mapped) if mapped < size => Err(overstated(size).with("limit", mapped)),
                _ => Self::new(chip, memory, size, kind, Some(reservation)),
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
        chip.shared.addresses.insert(memory.address(), memory.size(), &loss)?;
        let backing = Backing {
            chip: chip.clone(),
            export: Mutex::default(),
            memory: Arc::new(memory),
            _reservation: reservation,
            loss,
            released: OnceLock::new(),
        };
        let buffer = Self {
            backing: DropOnSideThread::new(chip, backing),
            size,
            kind,
            origin: OnceLock::new(),
            writers: AtomicUsize::new(0),
            waits_ended: OnceLock::new(),
            charges: OnceLock::new(),
        };
        buffer.chip().allocated_bytes.fetch_add(buffer.allocated_bytes(), Ordering::Relaxed);
        Ok(Arc::new(buffer))
    }

    /// Whether the memory belongs to another process.
    pub fn is_imported(&self) -> bool {
        matches!(self.kind, BufferKind::Published | BufferKind::Remote)
    }

    /// The number of bytes that the daemon has taken from the chip for this buffer.
    pub fn allocated_bytes(&self) -> u64 {
        match self.size {
            _ if self.is_imported() => 0,
            size if size > HUGE_PAGE / 2 => size.next_multiple_of(HUGE_PAGE),
            size => size,
        }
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

    pub fn chip(&self) -> &Arc<OpenChip> {
        &self.backing.chip
    }

    pub(in crate::device) fn memory(&self) -> &DeviceMemory {
        &self.backing.memory
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.memory().address()
    }

    pub(in crate::device) fn add_writer(&self) {
        self.writers.fetch_add(1, Ordering::Relaxed);
    }

    /// After its last writer, a buffer can never change again, so the waits on it end.
    pub(in crate::device) fn remove_writer(&self) {
        if self.writers.fetch_sub(1, Ordering::AcqRel) == 1 {
            let message = "the word's buffer was freed, so nothing can signal it";
            self.waits_ended.get_or_init(|| Reason::BufferFreed.because(message));
        }
    }

    /// Fails every later use of the buffer, and the waits on it.
    pub fn mark_lost(&self, cause: Error) {
        let _ = self.backing.loss.set(cause);
    }

    pub fn check_usable(&self) -> Result<()> {
        self.backing.loss.get().map_or_else(|| self.chip().health.check(), |it| Err(it.clone()))
    }

    /// The driver unmaps a dying owner's memory before the daemon learns that the owner has died.
    pub(in crate::device) fn access_failure(&self, error: npud_acl::Error) -> Error {
        if self.is_imported() && error.code() == Some(npud_acl::code::RT_DRV_INTERNAL_ERROR) {
            let error = Error::from(error).or_explained(Reason::OwnerGone);
            return error.during("the buffer's owner has ended, or has destroyed its name");
        }
        Error::fault(error)
    }

    /// The future ends when the memory is freed or the import is closed. It does not hold the buffer.
    pub fn released(&self) -> impl Future<Output = ()> + use<> {
        let mut released = self.backing.released.get_or_init(|| watch::Sender::new(())).subscribe();
        async move { released.changed().await.unwrap_or_default() }
    }

    pub(in crate::device) fn fill_on_side_thread(
        self: &Arc<Self>,
        offset: u64,
        size: u64,
        value: u8,
    ) -> impl Future<Output = Result<()>> + use<> {
        let buffer = self.clone();
        self.chip().side.run(move || Ok(buffer.memory().fill(offset, size, value)?))
    }

    /// Gives the memory an IPC name if it has none, and whitelists `importer`. Calls of this and of
    /// [`destroy_name`](Self::destroy_name) take effect in the order in which they were made.
    pub fn whitelist(
        self: &Arc<Self>,
        importer: Importer,
    ) -> impl Future<Output = Result<IpcName>> + use<> {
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

    /// Takes access away from every importer so far. The next importer gets a new name.
    pub fn destroy_name(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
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
        self.origin.get().inspect(|origin| self.note("release", origin));
    }
}

fn allocation_failure(chip: &OpenChip, size: u64, error: npud_acl::Error) -> Error {
    let mut error = Error::from(error).with("value", size);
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
