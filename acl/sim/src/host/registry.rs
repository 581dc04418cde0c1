//! The processes that share a directory.
//!
//! Each process has a slot in a mapped table, a socket named after that slot, and a record lock on
//! the slot's byte of a lock file. The lock shows that the process is alive: the kernel releases it
//! at exit, keeps it during SIGSTOP, and does not pass it to a forked child.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::wire;
use crate::sys::mapping::Mapping;
use crate::{MAX_DEVICES, sys};

const SLOTS: usize = 4096;
const CHIPS: usize = MAX_DEVICES as usize;
const SLOT_WORDS: usize = 8 + 2 * CHIPS;
/// The header takes the room of one slot.
const TABLE_BYTES: usize = (1 + SLOTS) * SLOT_WORDS * 8;
/// The byte whose lock lets one process join at a time.
const JOIN_LOCK: usize = SLOTS;

/// The byte that others wait on for a process to end. Unlike a slot, it never gets another owner.
fn lifetime_lock(generation: u64) -> io::Result<usize> {
    usize::try_from(generation.saturating_add(JOIN_LOCK as u64)).map_err(io::Error::other)
}

#[derive(Clone, Copy)]
pub(super) enum Header {
    SlotsUsed,
    LastGeneration,
    LastNameSerial,
    /// The inode of the first process's pid namespace, or 0.
    PidNamespace,
}

#[derive(Clone, Copy)]
pub(super) enum Field {
    /// Distinguishes the processes that have used the same slot.
    Generation,
    Tgid,
    Server,
    /// 1 if the process is in the host's initial pid namespace.
    InHostNamespace,
}

/// What the processes of a host compete for on each chip.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    Memory,
    Streams,
}

pub(super) struct Table(Mapping);

impl Table {
    pub fn private() -> io::Result<Self> {
        let table = Self(Mapping::anonymous(TABLE_BYTES)?);
        table.header(Header::SlotsUsed).store(1, SeqCst);
        Ok(table)
    }

    /// Maps an existing table. This does not open the lock file, so members may call it too.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(dir.join("table"))?;
        Self::map(&file)
    }

    fn map(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() < TABLE_BYTES as u64 {
            file.set_len(TABLE_BYTES as u64)?;
        }
        Mapping::of_file(file, TABLE_BYTES).map(Self)
    }

    pub fn header(&self, word: Header) -> &AtomicU64 {
        self.0.word(word as usize)
    }

    fn slot_word(&self, slot: usize, index: usize) -> &AtomicU64 {
        self.0.word((1 + slot) * SLOT_WORDS + index)
    }

    pub fn field(&self, slot: usize, field: Field) -> &AtomicU64 {
        self.slot_word(slot, field as usize)
    }

    pub fn get(&self, slot: usize, field: Field) -> u64 {
        self.field(slot, field).load(SeqCst)
    }

    pub fn usage(&self, slot: usize, resource: Resource, chip: u32) -> &AtomicU64 {
        self.slot_word(slot, 8 + resource as usize * CHIPS + chip as usize)
    }

    /// The slots that a process has used, whether or not that process is still alive.
    pub fn slots(&self) -> std::ops::Range<usize> {
        let used = self.header(Header::SlotsUsed).load(SeqCst);
        0..usize::try_from(used).map_or(SLOTS, |used| used.min(SLOTS))
    }
}

/// Opens a file that processes of any user may write, and creates the file if necessary.
pub(super) fn open_shared(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    options.custom_flags(libc::O_NOFOLLOW);
    match options.clone().create_new(true).open(path) {
        Ok(file) => file.set_permissions(Permissions::from_mode(0o666)).map(|()| file),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => options.open(path),
        Err(error) => Err(error),
    }
}

/// Creates a folder and its missing parents. Whatever the umask is, processes of other users must
/// be able to pass through them, or they could not join the host.
fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    if let Some(parent) = path.parent().filter(|it| !it.as_os_str().is_empty() && !it.exists()) {
        create_folder(parent, 0o755)?;
    }
    match fs::create_dir(path) {
        Ok(()) => fs::set_permissions(path, Permissions::from_mode(mode)),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

pub(super) fn socket_path(dir: &Path, slot: usize) -> PathBuf {
    dir.join(format!("{slot}.sock"))
}

/// A registry that this process is about to join. No other process can join meanwhile.
pub(super) struct Joining {
    dir: PathBuf,
    locks: File,
    pub table: Table,
    /// No member is alive, so the directory's contents are stale.
    pub is_first: bool,
}

impl Joining {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        create_folder(&dir, 0o777)?;
        let open = |name| open_shared(&dir.join(name), File::options().read(true).write(true));
        let locks = open("locks")?;
        sys::lock_byte(&locks, JOIN_LOCK)?;
        let table = Table::map(&open("table")?)?;
        let is_first = !table.slots().any(|slot| sys::byte_is_locked(&locks, slot));
        if is_first {
            table.header(Header::SlotsUsed).store(0, SeqCst);
        }
        Ok(Self { dir, locks, table, is_first })
    }

    pub fn enter(self, fields: &[(Field, u64)]) -> io::Result<Registry> {
        let Self { dir, locks, table, .. } = self;
        let slot = (0..SLOTS).find(|&slot| !sys::byte_is_locked(&locks, slot));
        let slot = slot.ok_or_else(|| io::Error::other(format!("it has {SLOTS} processes")))?;
        // Clear the previous process's data before the lock makes the slot look alive.
        (0..SLOT_WORDS).for_each(|index| table.slot_word(slot, index).store(0, SeqCst));
        let generation = table.header(Header::LastGeneration).fetch_add(1, SeqCst) + 1;
        for &(field, value) in fields.iter().chain([&(Field::Generation, generation)]) {
            table.field(slot, field).store(value, SeqCst);
        }
        let listener = wire::listen(&socket_path(&dir, slot))?;
        table.header(Header::SlotsUsed).fetch_max(slot as u64 + 1, SeqCst);
        sys::lock_byte(&locks, lifetime_lock(generation)?)?;
        sys::lock_byte(&locks, slot)?;
        sys::unlock_byte(&locks, JOIN_LOCK)?;
        Ok(Registry { dir, locks, table, slot, listener })
    }
}

pub(super) struct Registry {
    pub dir: PathBuf,
    locks: File,
    pub table: Table,
    /// This process's slot.
    pub slot: usize,
    pub listener: OwnedFd,
}

impl Registry {
    pub fn is_occupied(&self, slot: usize) -> bool {
        sys::byte_is_locked(&self.locks, slot)
    }

    /// The slots of the other live processes that have these values.
    pub fn others(&self, wanted: &[(Field, u64)]) -> Vec<usize> {
        let matches = |slot| wanted.iter().all(|&(f, value)| self.table.get(slot, f) == value);
        let others = self.table.slots().filter(|&slot| slot != self.slot);
        others.filter(|&s| matches(s) && self.is_occupied(s)).collect()
    }

    pub fn member(&'static self, slot: usize) -> Option<Member> {
        (slot < SLOTS).then(|| Member {
            registry: self,
            slot,
            generation: self.table.get(slot, Field::Generation),
        })
    }
}

/// One process in a registry.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub(super) registry: &'static Registry,
    pub(super) slot: usize,
    generation: u64,
}

impl PartialEq for Member {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.registry, other.registry) && self.generation == other.generation
    }
}

impl Member {
    pub fn wait_for_death(self) {
        let _ = lifetime_lock(self.generation)
            .and_then(|byte| sys::wait_for_unlock(&self.registry.locks, byte));
        // A process with an older simulator holds no lifetime lock.
        while self.is_alive() {
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn is_alive(self) -> bool {
        self.registry.is_occupied(self.slot)
            && self.registry.table.get(self.slot, Field::Generation) == self.generation
    }
}
