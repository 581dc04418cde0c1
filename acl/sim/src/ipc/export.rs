//! The exporter's side: names, whitelists, and the checks on importers.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use npud_shim::{Failure, Result, code, ensure, failure};

use super::extent::Extent;
use super::opening::{Opening, Withheld, prune};
use super::{Name, Permit, unknown_name};
use crate::Soc;
use crate::host::{Member, Request};
use crate::memory::Arena;
use crate::product::server_of;
use crate::sim::Sim;
use crate::sys;

const PIDS_PER_CALL: usize = 31;
/// The driver caches freed blocks up to this size without telling the kernel.
const CACHED_BLOCK: usize = 32 << 20;

/// A process that asks to open a name.
#[derive(Clone, Copy)]
pub(crate) struct Importer {
    pub tgid: u32,
    pub sdid: u32,
    /// Milliseconds after boot.
    pub started: u64,
}

/// The range that a whitelisted importer may map.
pub(crate) struct Approval {
    pub permit: Permit,
    pub offset: usize,
    pub len: usize,
    pub page: usize,
    /// The adjacent physical handles that `offset` counts in. If there is none, it counts in the
    /// permit's arena.
    pub handles: Vec<Arc<Arena>>,
}

struct Export {
    arena: Arc<Arena>,
    address: usize,
    len: usize,
    extent: Extent,
    /// When each (SDID on another server, TGID) was whitelisted. `None` allows any process.
    whitelist: Option<HashMap<(Option<u32>, u32), u64>>,
    openings: Vec<Opening>,
    /// The export's memory has been returned to the kernel.
    unmapped: bool,
}

#[derive(Default)]
pub(crate) struct Exports {
    live: BTreeMap<Name, Export>,
    by_block: BTreeMap<usize, BTreeSet<Name>>,
    /// Destroyed names that importers still held.
    still_open: HashMap<Name, Vec<Opening>>,
    last_permit: usize,
    withheld: Withheld,
    /// Importers that have host views of revoked mappings, and have not been told yet.
    viewers: Vec<Option<Member>>,
}

fn revoke(openings: &[Opening], viewers: &mut Vec<Option<Member>>) {
    for Opening { permit, process } in openings {
        permit.revoke();
        if permit.is_viewed() && !viewers.contains(process) {
            viewers.push(*process);
        }
    }
}

impl Exports {
    pub fn count(&self, on: impl Fn(u32) -> bool) -> usize {
        self.live.keys().filter(|name| on(name.chip)).count()
    }

    /// Whether a name covers a part of the allocation or mapping that starts here.
    pub fn is_named(&self, block: usize) -> bool {
        self.by_block.contains_key(&block)
    }

    /// The memory of one of the physical handles under a name.
    pub fn handle(&self, name: Name, index: usize) -> Result<Arc<Arena>> {
        let handle = self.live.get(&name).and_then(|export| export.extent.handles.get(index));
        handle.cloned().ok_or_else(unknown_name)
    }

    /// Returns whether the block that is being freed still has a name.
    pub fn note_free(&mut self, block: usize, span: usize) -> bool {
        let Some(names) = self.by_block.remove(&block) else {
            return false;
        };
        for name in names.iter().filter(|_| span > CACHED_BLOCK) {
            if let Some(export) = self.live.get_mut(name) {
                export.unmapped = true;
                revoke(&export.openings, &mut self.viewers);
            }
        }
        true
    }

    /// Returns whether the block that is being freed must stay out of use for now.
    pub fn withhold_if_mapped(&mut self, span: &Range<usize>, soc: Soc) -> bool {
        self.withheld.note_free(span, soc)
    }

    /// The withheld blocks of a chip that may be used again.
    pub fn take_released(&mut self, chip: u32, soc: Soc) -> Vec<Range<usize>> {
        self.withheld.take_released(chip, soc)
    }

    fn destroy(&mut self, name: Name) -> Result {
        let Some(mut export) = self.live.remove(&name) else {
            let held = self.still_open.get_mut(&name).is_some_and(prune);
            ensure!(!held, RT_INVALID_HANDLE, "the name is destroyed, but still open");
            return Err(unknown_name());
        };
        for block in &export.extent.blocks {
            if let Some(names) = self.by_block.get_mut(block) {
                names.remove(&name);
                if names.is_empty() {
                    self.by_block.remove(block);
                }
            }
        }
        revoke(&export.openings, &mut self.viewers);
        if prune(&mut export.openings) {
            // A handle has a file of its own, which no later allocation gets.
            if export.extent.handles.is_empty() {
                for &block in &export.extent.blocks {
                    self.withheld.note_destroyed(block, &export.openings);
                }
            }
            self.still_open.insert(name, export.openings);
            if self.still_open.len().is_power_of_two() {
                self.still_open.retain(|_, openings| prune(openings));
            }
        }
        Ok(())
    }

    pub fn destroy_chip(&mut self, chip: u32) {
        let names = self.live.keys().filter(|name| name.chip == chip);
        for name in names.copied().collect::<Vec<_>>() {
            let _ = self.destroy(name);
        }
        // Their permits would keep the chip's memory committed.
        for (_, openings) in self.still_open.extract_if(|name, _| name.chip == chip) {
            revoke(&openings, &mut self.viewers);
        }
        self.withheld.forget_chip(chip);
    }
}

impl Sim {
    pub fn export(&self, address: usize, len: usize, whitelisted: bool) -> Result<Vec<u8>> {
        ensure!(len > 0, RT_PARAM_INVALID, "cannot export 0 bytes");
        self.working_context()?;
        let tgid = self.host.bare_tgid();
        // The lock keeps an unmap from passing between the checks and the new name.
        let mut exports = self.exports.lock();
        let (chip, extent) = self.extent(address, len)?;
        let name = Name {
            tgid,
            serial: self.host.next_name_serial(),
            chip: chip.id,
            sdid: self.machine.sdid(chip.id),
        };
        let same_range = |name| {
            let export = exports.live.get(name);
            export.is_some_and(|e| (e.address, e.len) == (address, len))
        };
        let names = extent.blocks.first().and_then(|block| exports.by_block.get(block));
        if names.into_iter().flatten().any(same_range) {
            let detail = format_args!("{len} bytes at {address:#x} already have an IPC name");
            self.violation("double-export", detail);
        }
        for &block in &extent.blocks {
            exports.by_block.entry(block).or_default().insert(name);
        }
        let export = Export {
            arena: chip.heap.arena.clone(),
            address,
            len,
            extent,
            whitelist: whitelisted.then(HashMap::new),
            openings: Vec::new(),
            unmapped: false,
        };
        exports.live.insert(name, export);
        Ok(name.encode(self.machine.soc))
    }

    pub fn destroy_name(&self, name: &[u8]) -> Result {
        self.current_context()?;
        let name = self.parse_name(name)?;
        self.exports.lock().destroy(name)?;
        self.tell_viewers();
        Ok(())
    }

    /// Makes importers end their host views of the mappings that this process has revoked.
    pub fn tell_viewers(&self) {
        let viewers = std::mem::take(&mut self.exports.lock().viewers);
        for viewer in viewers {
            match viewer {
                // An importer that does not answer ends its views when it runs again.
                Some(process) => drop(process.ask(&Request::EndLostViews)),
                None => self.end_lost_views(),
            }
        }
    }

    /// The SDID, if it is another server's.
    fn remote(&self, sdid: u32) -> Option<u32> {
        (server_of(sdid) != self.machine.server()).then_some(sdid)
    }

    pub fn whitelist(&self, name: &[u8], sdid: Option<u32>, pids: &[i32]) -> Result {
        let count = pids.len();
        ensure!(
            (1..=PIDS_PER_CALL).contains(&count),
            RT_PARAM_INVALID,
            "a call lists 1 to {PIDS_PER_CALL} pids, not {count}"
        );
        self.working_context()?;
        let name = self.parse_name(name)?;
        let remote = sdid.and_then(|sdid| self.remote(sdid));
        let own_tgid = self.host.bare_tgid();
        // The v2 driver also refuses another process, with the code of an unknown name.
        let permitted = name.tgid == own_tgid || !self.machine.soc.has_v3_memory();
        ensure!(permitted, RT_NO_PERMISSION, "only the exporter can add to a whitelist");
        let pids = pids.iter().map(|pid| pid.cast_unsigned());
        let listed = pids.filter(|&pid| pid != 0 && (pid != own_tgid || remote.is_some()));
        let entries: Vec<_> = listed.map(|pid| (remote, pid)).collect();

        let mut exports = self.exports.lock();
        let export = exports.live.get_mut(&name).ok_or_else(unknown_name)?;
        let whitelist = export.whitelist.as_mut();
        let whitelist =
            whitelist.ok_or_else(|| failure!(RT_NO_PERMISSION, "the whitelist is off"))?;
        if let Some(server) = remote.map(server_of) {
            let reachable = self.host.pod_has_server(server);
            ensure!(reachable, RT_INVALID_HANDLE, "server {server} does not answer");
        }
        let any = !entries.is_empty();
        ensure!(any, RT_DRV_INTERNAL_ERROR, "only pid 0 or the caller was listed");
        let limit = if self.machine.soc.has_v3_memory() { 65_535 } else { 32_768 };
        let added = entries.iter().filter(|e| !whitelist.contains_key(e)).count();
        let fits = whitelist.len() + added <= limit;
        ensure!(fits, RT_DRV_INTERNAL_ERROR, "a name takes {limit} pids at most");
        let now = sys::millis_since_boot();
        whitelist.extend(entries.into_iter().map(|entry| (entry, now)));
        Ok(())
    }

    /// Accepts or refuses a request to open one of this process's names.
    pub fn approve_import(
        &self,
        name: Name,
        importer: Importer,
        process: Option<Member>,
    ) -> Result<Approval> {
        let exports = &mut *self.exports.lock();
        let export = exports.live.get_mut(&name).filter(|e| !e.unmapped);
        let export = export.ok_or_else(unknown_name)?;
        let remote = self.remote(importer.sdid);
        let allowed = match &export.whitelist {
            // Another server learns of a name only through a whitelist entry.
            None => remote.is_none(),
            Some(whitelist) => whitelist
                .get(&(remote, importer.tgid))
                .is_some_and(|&listed| importer.started <= listed),
        };
        if !allowed {
            let v3 = self.machine.soc.has_v3_memory();
            let code = if v3 { code::RT_NO_PERMISSION } else { code::RT_DRV_INTERNAL_ERROR };
            let tgid = importer.tgid;
            let message = format_args!("process {tgid} has not been whitelisted since it started");
            return Err(Failure::new(code, message));
        }
        let reachable = export.extent.open_to_peers || importer.sdid == name.sdid;
        ensure!(reachable, RT_DRV_INTERNAL_ERROR, "another device needs memory with a _P2P policy");
        let permit = Permit::issue(&export.arena, &mut exports.last_permit);
        let permit =
            permit.ok_or_else(|| failure!(RT_DRV_INTERNAL_ERROR, "too many open imports"))?;
        if export.openings.len().is_power_of_two() {
            prune(&mut export.openings);
        }
        export.openings.push(Opening { permit: permit.clone(), process });
        Ok(Approval {
            permit,
            offset: export.extent.offset,
            len: export.len,
            page: export.extent.page,
            handles: export.extent.handles.clone(),
        })
    }
}
