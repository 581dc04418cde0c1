//! Chips: their ids, opening and closing, peer links, and the failures of a whole chip.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, Ordering::SeqCst};

use crossbeam_utils::CachePadded;
use npud_shim::{Failure, Handle, Result, ensure, failure};
use parking_lot::{Mutex, RwLock};

use crate::MAX_DEVICES;
use crate::engine::Engine;
use crate::memory::Heap;
use crate::sim::Sim;

/// A chip that this process has open.
pub(crate) struct Chip {
    /// The physical id.
    pub id: u32,
    pub heap: Heap,
    pub engine: Arc<Engine>,
    pub event_count: AtomicUsize,
    pub stream_ids: Mutex<BTreeSet<i32>>,
    /// The selected compute group.
    pub group: Mutex<Option<u32>>,
    /// The limits on cube cores and on vector cores, where the program has set them.
    pub core_limits: Mutex<[Option<u32>; 2]>,
}

/// The references that keep a chip open.
#[derive(Default)]
pub(crate) struct Users {
    sets: usize,
    primary_context: Handle,
    pub created_contexts: usize,
}

#[derive(Default)]
struct ChipSlot {
    /// Held throughout opening and closing.
    users: Mutex<Users>,
    /// Each access to memory writes this lock, while other threads read the fields beside it.
    chip: CachePadded<RwLock<Option<Arc<Chip>>>>,
    /// A bit for each chip that this chip may access.
    links: AtomicU32,
    /// The threads, live or ended, whose current context was created on this chip.
    holders: AtomicUsize,
    /// The code with which all work fails, or 0.
    work_failure: AtomicI32,
    /// The code with which allocations fail, or 0.
    allocation_failure: AtomicI32,
    /// Whether the chip was reset by force since it opened. Closing it then clears both codes.
    was_forced: AtomicBool,
}

/// How a whole chip fails for this process.
#[derive(Clone, Copy)]
pub(crate) enum ChipFailure {
    /// Nothing cures this.
    Lost,
    /// All work fails with this code, until a reset by force.
    Work(i32),
    /// Allocations fail with this code, until a reset by force.
    Allocations(i32),
}

pub(crate) struct Devices {
    /// Physical ids, indexed by visible device id.
    visible: Vec<u32>,
    slots: [ChipSlot; MAX_DEVICES as usize],
    /// A bit for each lost chip.
    lost: AtomicU32,
}

impl Devices {
    pub fn new(visible: Vec<u32>) -> Self {
        Self { visible, slots: Default::default(), lost: AtomicU32::new(0) }
    }

    fn slot(&self, chip: u32) -> &ChipSlot {
        &self.slots[chip as usize]
    }

    pub fn count(&self) -> u32 {
        self.visible.len().try_into().unwrap_or(MAX_DEVICES)
    }

    pub fn physical_id(&self, visible_id: impl Into<i64>) -> Result<u32> {
        let (visible_id, count) = (visible_id.into(), self.count());
        let index = usize::try_from(visible_id).ok();
        let chip = index.and_then(|index| self.visible.get(index).copied());
        chip.ok_or_else(|| failure!(RT_INVALID_DEVICEID, "no device {visible_id} among {count}"))
    }

    pub fn visible_id(&self, chip: u32) -> i32 {
        let mut ids = (0..).zip(&self.visible);
        ids.find(|(_, id)| **id == chip).map_or(-1, |(id, _)| id)
    }

    pub fn users(&self, chip: u32) -> &Mutex<Users> {
        &self.slot(chip).users
    }

    pub fn holders(&self, chip: u32) -> &AtomicUsize {
        &self.slot(chip).holders
    }

    pub fn open_chip(&self, chip: u32) -> Option<Arc<Chip>> {
        self.slot(chip).chip.read().clone()
    }

    pub fn open_chips(&self) -> impl Iterator<Item = Arc<Chip>> {
        self.visible.iter().filter_map(|&id| self.open_chip(id))
    }

    pub fn check_present(&self, chip: u32) -> Result {
        let lost = self.lost.load(SeqCst) & (1 << chip) != 0;
        ensure!(!lost, RT_LOST_HEARTBEAT, "device {chip} is lost");
        Ok(())
    }

    pub fn check_working(&self, chip: u32) -> Result {
        self.check_present(chip)?;
        match self.slot(chip).work_failure.load(SeqCst) {
            0 => Ok(()),
            code => Err(Failure::new(code, format_args!("device {chip} has failed"))),
        }
    }

    pub fn check_allocating(&self, chip: u32) -> Result {
        match self.slot(chip).allocation_failure.load(SeqCst) {
            0 => Ok(()),
            code => Err(Failure::new(code, format_args!("device {chip} can no longer allocate"))),
        }
    }

    pub fn check_link(&self, chip: u32, peer: u32) -> Result {
        ensure!(
            chip == peer || self.slot(chip).links.load(SeqCst) & (1 << peer) != 0,
            RT_DRV_INTERNAL_ERROR,
            "peer access from device {chip} to device {peer} is not enabled"
        );
        Ok(())
    }
}

impl Sim {
    pub fn set_device(&'static self, visible_id: i32) -> Result {
        let id = self.devices.physical_id(visible_id)?;
        let mut users = self.devices.users(id).lock();
        let chip = self.open(id)?;
        if users.sets == 0 {
            let context = self.new_context(&chip, true);
            users.primary_context = context.inspect_err(|_| self.close_if_unused(id, &users))?;
        }
        users.sets += 1;
        self.enter_primary_context(id, users.primary_context);
        Ok(())
    }

    pub fn reset_device(&self, visible_id: i32) -> Result {
        let id = self.devices.physical_id(visible_id)?;
        let mut users = self.devices.users(id).lock();
        let is_set = users.sets > 0;
        ensure!(is_set, RT_CONTEXT_RELEASE_ERROR, "device {visible_id} is not set");
        users.sets -= 1;
        if users.sets == 0 {
            self.leave_primary_context(id, users.primary_context);
            *users = Users::default();
            self.close_if_unused(id, &users);
        }
        Ok(())
    }

    /// Destroys only the default context. Created contexts stay usable, and keep the chip open.
    pub fn reset_device_by_force(&self, visible_id: i32) -> Result {
        let id = self.devices.physical_id(visible_id)?;
        let mut users = self.devices.users(id).lock();
        let is_set = users.sets > 0;
        ensure!(is_set, RT_CONTEXT_RELEASE_ERROR, "device {visible_id} is not set");
        users.sets = 0;
        self.leave_primary_context(id, users.primary_context);
        self.devices.slot(id).was_forced.store(true, SeqCst);
        if users.created_contexts > 0 {
            return self.destroy_primary_context(users.primary_context);
        }
        self.close_if_unused(id, &users);
        Ok(())
    }

    /// The caller must hold the lock on the chip's [`Users`].
    pub fn open(&'static self, id: u32) -> Result<Arc<Chip>> {
        self.devices.check_present(id)?;
        if let Some(chip) = self.devices.open_chip(id) {
            return Ok(chip);
        }
        let cannot = |error| failure!(RT_DEV_SETUP_ERROR, "cannot open device {id}: {error}");
        let chip = Arc::new(Chip {
            id,
            heap: Heap::new(id, self.machine.memory).map_err(cannot)?,
            engine: Engine::start(self, id).map_err(cannot)?,
            event_count: AtomicUsize::new(0),
            stream_ids: Mutex::default(),
            group: Mutex::default(),
            core_limits: Mutex::default(),
        });
        *self.devices.slot(id).chip.write() = Some(chip.clone());
        if self.devices.check_working(id).is_err() {
            chip.engine.stop();
        }
        Ok(chip)
    }

    /// Closes the chip if nothing keeps it open. Objects left on it are reported and destroyed.
    pub fn close_if_unused(&self, id: u32, users: &Users) {
        let unused = users.sets == 0 && users.created_contexts == 0;
        let Some(chip) = self.devices.open_chip(id).filter(|_| unused) else {
            return;
        };
        self.report_leaks(Some(id), &format!("when device {id} was closed"));
        self.report_held_contexts(id);
        // A thread that the stop wakes must find its context gone.
        self.contexts.remove_where(|context| context.chip.id == id);
        chip.engine.stop();
        self.streams.remove_where(|stream| stream.chip.id == id);
        self.events.remove_where(|event| event.chip == id);
        self.notifies.remove_where(|notify| notify.chip == id);
        self.virtual_memory.close_chip(id);
        self.kernels.unload_chip(id);
        self.pinned.abandon_chip(id);
        chip.heap.arena.close();
        self.exports.lock().destroy_chip(id);
        self.imports.write().close_chip(id);
        *self.devices.slot(id).chip.write() = None;
        self.views.end_chip(id);
        self.tell_viewers();
        self.host.release_chip(id);
        let closed = self.devices.slot(id);
        if closed.was_forced.swap(false, SeqCst) {
            closed.work_failure.store(0, SeqCst);
            closed.allocation_failure.store(0, SeqCst);
        }
        closed.links.store(0, SeqCst);
        for slot in &self.devices.slots {
            slot.links.fetch_and(!(1 << id), SeqCst);
        }
    }

    pub fn fail_chip(&self, id: u32, failure: ChipFailure) {
        let slot = self.devices.slot(id);
        match failure {
            ChipFailure::Lost => drop(self.devices.lost.fetch_or(1 << id, SeqCst)),
            ChipFailure::Work(code) => slot.work_failure.store(code, SeqCst),
            ChipFailure::Allocations(code) => return slot.allocation_failure.store(code, SeqCst),
        }
        if let Some(chip) = self.devices.open_chip(id) {
            chip.engine.stop();
        }
    }

    pub fn can_access_peer(&self, visible_id: i32, peer_visible_id: i32) -> Result<bool> {
        let distinct = visible_id != peer_visible_id;
        ensure!(distinct, INVALID_PARAM, "a device is not its own peer");
        let chip = self.devices.physical_id(visible_id)?;
        let peer = self.devices.physical_id(peer_visible_id)?;
        Ok(self.machine.soc.connects(chip, peer))
    }

    /// Enables or disables access from the current device to the peer.
    pub fn set_peer_access(&self, peer_visible_id: i32, enabled: bool) -> Result {
        let chip = self.current_context()?.chip.id;
        let peer = self.devices.physical_id(peer_visible_id)?;
        ensure!(chip != peer, INVALID_PARAM, "a device is not its own peer");
        if enabled {
            return self.link(chip, peer);
        }
        let links = &self.devices.slot(chip).links;
        links.fetch_and(!(1 << peer), SeqCst);
        Ok(())
    }

    pub fn link(&self, chip: u32, peer: u32) -> Result {
        self.devices.check_working(chip)?;
        self.devices.check_working(peer)?;
        ensure!(
            self.machine.soc.connects(chip, peer),
            RT_FEATURE_NOT_SUPPORT,
            "there is no path from device {chip} to device {peer}"
        );
        self.devices.slot(chip).links.fetch_or(1 << peer, SeqCst);
        Ok(())
    }
}
