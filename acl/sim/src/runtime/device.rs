//! Chips: their ids, opening and closing, peer links, and the loss of a chip.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};

use parking_lot::{Mutex, RwLock};

use crate::MAX_DEVICES;
use crate::engine::Engine;
use crate::error::{Result, ensure, failure};
use crate::memory::Heap;
use crate::runtime::handles::Handle;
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
    chip: RwLock<Option<Arc<Chip>>>,
    /// A bit for each chip that this chip may access.
    links: AtomicU32,
    /// The threads, live or ended, whose current context was created on this chip.
    holders: AtomicUsize,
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
        self.set_current_context(users.primary_context)
    }

    pub fn reset_device(&self, visible_id: i32) -> Result {
        let id = self.devices.physical_id(visible_id)?;
        let mut users = self.devices.users(id).lock();
        let is_set = users.sets > 0;
        ensure!(is_set, RT_CONTEXT_RELEASE_ERROR, "device {visible_id} is not set");
        users.sets -= 1;
        if users.sets == 0 {
            *users = Users::default();
            self.close_if_unused(id, &users);
        }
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
        });
        *self.devices.slot(id).chip.write() = Some(chip.clone());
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
        chip.engine.stop();
        self.streams.remove_where(|stream| stream.chip.id == id);
        self.contexts.remove_where(|context| context.chip.id == id);
        self.events.remove_where(|event| event.chip == id);
        self.kernels.unload_chip(id);
        self.pinned.abandon_chip(id);
        self.exports.lock().destroy_chip(id);
        self.imports.write().close_chip(id);
        *self.devices.slot(id).chip.write() = None;
        self.host.release_chip(id);
        self.devices.slot(id).links.store(0, SeqCst);
        for slot in &self.devices.slots {
            slot.links.fetch_and(!(1 << id), SeqCst);
        }
    }

    pub fn lose_chip(&self, id: u32) {
        self.devices.lost.fetch_or(1 << id, SeqCst);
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
        self.devices.check_present(chip)?;
        self.devices.check_present(peer)?;
        ensure!(
            self.machine.soc.connects(chip, peer),
            RT_FEATURE_NOT_SUPPORT,
            "there is no path from device {chip} to device {peer}"
        );
        self.devices.slot(chip).links.fetch_or(1 << peer, SeqCst);
        Ok(())
    }

    pub fn device_info(&self, visible_id: u32, module: i32, info: i32) -> Result<u32> {
        const SYSTEM: i32 = 0;
        const AI_CORE: i32 = 4;
        const VECTOR_CORE: i32 = 7;
        const CORE_COUNT: i32 = 3;
        const SDID: i32 = 26;
        const SERVER_ID: i32 = 27;
        const SUPER_POD_ID: i32 = 29;

        let chip = self.devices.physical_id(visible_id)?;
        self.devices.check_present(chip)?;
        let machine = &self.machine;
        match (module, info) {
            (SYSTEM, SDID) => Ok(machine.sdid(chip)),
            (SYSTEM, SERVER_ID) if machine.pod_dir.is_some() => Ok(machine.server()),
            (SYSTEM, SERVER_ID) => Ok(machine.soc.no_server_id()),
            (SYSTEM, SUPER_POD_ID) => Ok(self.host.pod_id()),
            (AI_CORE, CORE_COUNT) => Ok(machine.soc.cube_cores()),
            (VECTOR_CORE, CORE_COUNT) => Ok(machine.soc.vector_cores()),
            _ => Err(failure!(
                RT_PARAM_INVALID,
                "information {info} of module {module} is not simulated"
            )),
        }
    }
}
