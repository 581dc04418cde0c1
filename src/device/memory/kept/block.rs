//! One block of a keeper, and its IPC name. The methods that reach the keeper run on the side thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use npud_acl::IpcName;
use npud_keeper::protocol::{self, Action, Whitelist};
use parking_lot::Mutex;

use crate::device::chip::{Chip, Session};
use crate::device::memory::Importer;
use crate::device::turns::WorkOwner;
use crate::error::Result;
use crate::quota::Charge;

/// Dropping this frees the block, unless it must stay for the next daemon.
pub struct Block {
    pub chip: Arc<Chip>,
    pub owner: Arc<WorkOwner>,
    pub session: Arc<Session>,
    pub(super) id: u64,
    pub(super) mapped_size: u64,
    pub(super) charges: Vec<Arc<Charge>>,
    name: Mutex<Option<Name>>,
    is_resident: AtomicBool,
    is_left: AtomicBool,
}

#[derive(Clone)]
struct Name {
    name: IpcName,
    generation: u64,
    admits_daemon: bool,
}

impl Block {
    pub(super) fn new(
        chip: &Arc<Chip>,
        owner: &Arc<WorkOwner>,
        session: Arc<Session>,
        block: &protocol::Block,
        charge: Arc<Charge>,
    ) -> Self {
        Self {
            name: Mutex::new(Name::of(block, chip).ok()),
            chip: chip.clone(),
            owner: owner.clone(),
            session,
            id: block.id,
            mapped_size: block.mapped_size,
            charges: vec![charge],
            is_resident: false.into(),
            is_left: false.into(),
        }
    }

    /// A resident block outlives the daemon, and the daemon maps it only while commands use it.
    pub(super) fn set_resident(&self, is_resident: bool) {
        self.is_resident.store(is_resident, Ordering::Relaxed);
    }

    pub(super) fn is_resident(&self) -> bool {
        self.is_resident.load(Ordering::Relaxed)
    }

    /// Keeps the block for the next daemon, because a process has it attached.
    pub fn leave_to_keeper(&self) {
        self.is_left.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_name_older_than(&self, generation: u64) -> bool {
        self.name.lock().as_ref().is_some_and(|name| name.generation < generation)
    }

    pub(super) fn destroy_name_older_than(&self, generation: u64) -> Result<()> {
        if !self.has_name_older_than(generation) {
            return Ok(());
        }
        // A name ends with its keeper.
        let destroyed = self.session.request(Action::DestroyName(self.id)).map(drop);
        destroyed.or_else(|error| self.session.check_alive().err().map(drop).ok_or(error))?;
        self.forget_name();
        Ok(())
    }

    fn forget_name(&self) {
        let name = self.name.lock().take();
        name.into_iter().for_each(|it| {
            self.chip.shared.keeper_names.note_destroyed(self.chip.identity_of(&it.name))
        });
    }

    fn name_of(&self, generation: u64) -> Result<Name> {
        self.destroy_name_older_than(generation)?;
        if let Some(name) = self.name.lock().clone() {
            return Ok(name);
        }
        let wanted =
            protocol::Block { id: self.id, name_generation: generation, ..Default::default() };
        let name = Name::of(&self.session.request(Action::Name(wanted))?, &self.chip)?;
        Ok(self.name.lock().insert(name).clone())
    }

    pub(super) fn whitelist(&self, generation: u64, importer: Importer) -> Result<IpcName> {
        let (Name { name, .. }, Importer { bare_tgid, sdid }) =
            (self.name_of(generation)?, importer);
        self.session.request(Action::Whitelist(Whitelist { block: self.id, bare_tgid, sdid }))?;
        Ok(name)
    }

    pub(super) fn whitelist_daemon(&self, generation: u64, bare_tgid: u32) -> Result<IpcName> {
        let Name { name, admits_daemon, .. } = self.name_of(generation)?;
        if !admits_daemon {
            self.whitelist(generation, Importer { bare_tgid, sdid: None })?;
            self.name.lock().iter_mut().for_each(|name| name.admits_daemon = true);
        }
        Ok(name)
    }
}

impl Name {
    /// Fails if the block has no name.
    fn of(block: &protocol::Block, chip: &Chip) -> Result<Self> {
        let name = IpcName::new(&block.name)?;
        chip.shared.keeper_names.add(&chip.identity_of(&name));
        Ok(Self { name, generation: block.name_generation, admits_daemon: false })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.is_resident() || self.is_left.load(Ordering::Relaxed) {
            return self.session.leave_block();
        }
        if self.session.free(self.id) {
            self.forget_name();
        }
    }
}
