//! The importer's side: opening and closing names.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use npud_shim::{Result, ensure, failure};

use super::{Approval, Importer, Name, Permit, unknown_name};
use crate::host::Member;
use crate::memory::{Arena, Home};
use crate::product::server_of;
use crate::runtime::device::Chip;
use crate::sim::Sim;
use crate::{Soc, sys};

/// One mapping of another process's memory.
pub(crate) struct Import {
    name: Name,
    /// The chip that the import was opened on.
    pub chip: u32,
    pub home: Home,
    pub address: usize,
    /// The length that was exported.
    pub len: usize,
    /// The length in whole pages.
    pub mapped_len: usize,
    /// The offset in the exporter's arena, or in the first handle.
    pub offset: usize,
    /// The exporter's physical handles, each with the offset at which it starts.
    handles: Vec<(usize, Arc<Arena>)>,
    pub permit: Permit,
    /// `None` for this process.
    pub exporter: Option<Member>,
}

impl Import {
    /// The arena that stores the byte at an offset, and the byte's offset in that arena.
    pub fn storage(&self, offset: usize) -> (&Arena, usize) {
        match self.handles[..self.handles.partition_point(|&(start, _)| start <= offset)].last() {
            Some((start, arena)) => (arena, offset - start),
            None => (&self.permit.arena, offset),
        }
    }

    pub fn check_mapped(&self, soc: Soc) -> Result {
        self.check_permit(soc)?;
        ensure!(
            self.exporter_is_alive(),
            RT_DRV_INTERNAL_ERROR,
            "the import at {:#x} is unmapped: its exporter has died",
            self.address
        );
        Ok(())
    }

    pub fn exporter_is_alive(&self) -> bool {
        self.exporter.is_none_or(Member::is_alive)
    }

    /// Fails if the exporter has unmapped the import.
    pub fn check_permit(&self, soc: Soc) -> Result {
        let address = self.address;
        ensure!(
            !self.permit.arena.is_closed(),
            RT_DRV_INTERNAL_ERROR,
            "the import at {address:#x} is unmapped: its exporter has closed the device"
        );
        ensure!(
            self.permit.is_valid() || soc.has_v3_memory(),
            RT_DRV_INTERNAL_ERROR,
            "the import at {address:#x} is unmapped: its name was destroyed"
        );
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Imports {
    by_address: BTreeMap<usize, Arc<Import>>,
    /// An address for each open that has not been closed.
    opens: HashMap<Name, Vec<usize>>,
    /// By inode: all imports from one chip of one process share a descriptor and a mapping.
    arenas: HashMap<u64, Weak<Arena>>,
}

impl Imports {
    pub fn count(&self, on: impl Fn(u32) -> bool) -> usize {
        self.by_address.values().filter(|i| on(i.chip)).count()
    }

    pub fn at(&self, address: usize) -> Option<Arc<Import>> {
        let (start, import) = self.by_address.range(..=address).next_back()?;
        (address - start < import.mapped_len).then(|| import.clone())
    }

    fn latest(&self, name: Name) -> Option<&Arc<Import>> {
        self.by_address.get(self.opens.get(&name)?.last()?)
    }

    pub fn map_arena(&mut self, file: File, size: usize) -> io::Result<Arc<Arena>> {
        let inode = file.metadata()?.ino();
        if let Some(arena) = self.arenas.get(&inode).and_then(Weak::upgrade) {
            return Ok(arena);
        }
        let arena = Arc::new(Arena::map(file, size)?);
        self.arenas.retain(|_, arena| arena.strong_count() > 0);
        self.arenas.insert(inode, Arc::downgrade(&arena));
        Ok(arena)
    }

    /// With the v2 driver, a process maps a name once and counts further opens.
    fn reopen(&mut self, name: Name, chip: u32, soc: Soc) -> Result<Option<usize>> {
        let Some(import) = self.latest(name).filter(|_| !soc.has_v3_memory()) else {
            return Ok(None);
        };
        let (address, same_chip) = (import.address, import.chip == chip);
        ensure!(same_chip, RT_DRV_INTERNAL_ERROR, "the name is open on another device");
        import.check_mapped(soc)?;
        self.opens.entry(name).or_default().push(address);
        Ok(Some(address))
    }

    /// Removes one open, and returns whether it was the mapping's last open.
    fn count_close(&mut self, import: &Import) -> bool {
        let Some(opens) = self.opens.get_mut(&import.name) else {
            return false;
        };
        let Some(index) = opens.iter().rposition(|&open| open == import.address) else {
            return false;
        };
        opens.remove(index);
        let last = !opens.contains(&import.address);
        if opens.is_empty() {
            self.opens.remove(&import.name);
        }
        last
    }

    pub fn close_chip(&mut self, chip: u32) {
        let closed = self.by_address.extract_if(.., |_, import| import.chip == chip);
        closed.for_each(|(_, import)| import.permit.release());
        self.opens.retain(|_, opens| {
            opens.retain(|address| self.by_address.contains_key(address));
            !opens.is_empty()
        });
    }
}

impl Sim {
    pub fn import(&'static self, name: &[u8], enable_peer_access: bool) -> Result<usize> {
        let chip = self.working_context()?.chip.clone();
        let name = self.parse_name(name)?;
        if let Some(address) = self.imports.write().reopen(name, chip.id, self.machine.soc)? {
            return Ok(address);
        }
        let (approval, exporter) = self.request_import(name, chip.id)?;
        let permit = approval.permit.clone();
        self.map_import(name, &chip, approval, exporter, enable_peer_access)
            .inspect_err(|_| permit.release())
    }

    fn request_import(&'static self, name: Name, chip: u32) -> Result<(Approval, Option<Member>)> {
        let importer = Importer {
            tgid: self.host.bare_tgid(),
            sdid: self.machine.sdid(chip),
            started: sys::start_time().unwrap_or_default(),
        };
        let server = server_of(name.sdid);
        let is_local = server == self.machine.server();
        let mut outcome = Err(unknown_name());
        if is_local && name.tgid == importer.tgid {
            outcome = self.approve_import(name, importer, None).map(|a| (a, None));
        }
        // All processes with an unknown bare TGID share one value, so try each match.
        for exporter in self.host.others_with_tgid((!is_local).then_some(server), name.tgid) {
            outcome = outcome.or_else(|_| {
                let approval = self.ask_to_open(exporter, name, importer)?;
                Ok((approval, Some(exporter)))
            });
        }
        outcome
    }

    fn map_import(
        &self,
        name: Name,
        chip: &Chip,
        approval: Approval,
        exporter: Option<Member>,
        enable_peer_access: bool,
    ) -> Result<usize> {
        let Approval { permit, offset, len, page, handles } = approval;
        let mut end = 0;
        let handles = handles.into_iter().map(|arena| {
            let start = end;
            end += arena.size();
            (start, arena)
        });
        let is_local = server_of(name.sdid) == self.machine.server();
        if is_local {
            if enable_peer_access {
                self.link(chip.id, name.chip)?;
            }
            self.devices.check_link(chip.id, name.chip)?;
        }
        let mut imports = self.imports.write();
        // Another thread may have opened the name while this one was asking.
        if let Some(address) = imports.reopen(name, chip.id, self.machine.soc)? {
            permit.release();
            return Ok(address);
        }
        let mapped_len = len.next_multiple_of(page);
        let range = chip.heap.import_addresses.lock().allocate_range_aligned(mapped_len, page);
        let address = range.map_err(|_| failure!(RT_MEMORY_ALLOCATION, "no addresses left"))?.start;
        let import = Import {
            name,
            chip: chip.id,
            home: if is_local { Home::Chip(name.chip) } else { Home::OtherServer },
            address,
            len,
            mapped_len,
            offset,
            handles: handles.collect(),
            permit,
            exporter,
        };
        imports.by_address.insert(address, Arc::new(import));
        imports.opens.entry(name).or_default().push(address);
        Ok(address)
    }

    pub fn close_import(&self, address: usize) -> Result {
        self.current_context()?;
        let import = self.imports.read().by_address.get(&address).cloned();
        let import =
            import.ok_or_else(|| failure!(RT_PARAM_INVALID, "no import at {address:#x}"))?;
        if !self.imports.write().count_close(&import) {
            return Ok(());
        }
        let range = address..address + import.mapped_len;
        self.audit_release("the import", range.clone());
        self.imports.write().by_address.remove(&address);
        self.views.end_range(range.clone());
        import.permit.release();
        if let Some(chip) = self.devices.open_chip(import.chip) {
            chip.heap.import_addresses.lock().free_range(range);
        }
        Ok(())
    }

    /// Closes one mapping if this process imported the name, and otherwise destroys the name.
    pub fn close_name(&self, bytes: &[u8]) -> Result {
        self.current_context()?;
        let name = self.parse_name(bytes)?;
        let imported = self.imports.read().latest(name).map(|i| i.address);
        match imported {
            Some(address) => self.close_import(address),
            None => self.destroy_name(bytes),
        }
    }
}
