//! Physical handles that other processes import by number.
//!
//! With the v2 driver an export outlives its exporter. So the whitelist is stored in the memory's
//! own file, and any process that holds the file can pass it on.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use npud_shim::{Failure, Handle, Result, code, ensure};
use parking_lot::Mutex;

use crate::host::{Member, Request};
use crate::memory::{Arena, Home, Location, Physical, Properties};
use crate::sim::Sim;
use crate::{MAX_DEVICES, sys};

const MAX_PIDS: usize = 65_535;
const SERIAL_BITS: u32 = 26;

/// Makes the writers of a whitelist take turns. They are all threads of its exporter.
static LISTING: Mutex<()> = Mutex::new(());

/// The identity of an exported handle.
#[derive(Clone, Copy)]
pub(crate) struct Shareable {
    /// The exporter's TGID, its chip, and a serial number.
    pub number: u64,
    pub server: u32,
}

impl Shareable {
    fn tgid(self) -> u32 {
        (self.number >> 32) as u32
    }

    fn chip(self) -> u32 {
        (self.number >> SERIAL_BITS & 0x3F) as u32
    }
}

/// A whitelist in an arena's permit words: whether it is off, its length, and then each entry as a
/// TGID and the time at which it was listed.
struct Whitelist<'a>(&'a Arena);

impl Whitelist<'_> {
    fn turn_off(&self) {
        self.0.permit(0).store(1, SeqCst);
    }

    fn is_off(&self) -> bool {
        self.0.permit(0).load(SeqCst) != 0
    }

    fn len(&self) -> usize {
        self.0.permit(1).load(SeqCst).try_into().unwrap_or(0)
    }

    fn entry(&self, index: usize) -> [u64; 2] {
        [2, 3].map(|word| self.0.permit(2 * index + word).load(SeqCst))
    }

    fn push(&self, tgid: u32) {
        let index = self.len();
        self.0.permit(2 * index + 2).store(tgid.into(), SeqCst);
        self.0.permit(2 * index + 3).store(sys::millis_since_boot(), SeqCst);
        self.0.permit(1).fetch_add(1, SeqCst);
    }

    fn admits(&self, tgid: u32, started: u64) -> bool {
        let mut entries = (0..self.len()).map(|index| self.entry(index));
        self.is_off() || entries.any(|[listed, time]| listed == u64::from(tgid) && started <= time)
    }
}

/// Asks a process for the memory. Also returns the `aclrtMemAttr` with which it was allocated.
fn ask_for(holder: Member, number: u64) -> Option<(Arc<Arena>, u32)> {
    let (text, file) = holder.ask(&Request::Share(number)).ok()?;
    let (size, attribute) = text.split_once(' ')?;
    Some((Arc::new(Arena::map(file?.into(), size.parse().ok()?).ok()?), attribute.parse().ok()?))
}

impl Sim {
    fn unknown_shareable(&self) -> Failure {
        let is_v3 = self.machine.soc.has_v3_memory();
        let code = if is_v3 { code::RT_DRV_INTERNAL_ERROR } else { code::RT_INVALID_HANDLE };
        Failure::new(code, "the shareable handle is unknown, or its memory was freed")
    }

    pub fn export_handle(&self, handle: Handle, whitelisted: bool) -> Result<Shareable> {
        let physical = self.virtual_memory.handles.get(handle)?;
        self.devices.check_working(physical.chip)?;
        let serial = self.host.next_name_serial() % (1 << SERIAL_BITS);
        let number = u64::from(self.host.bare_tgid()) << 32
            | u64::from(physical.chip) << SERIAL_BITS
            | serial;
        let shareable = Shareable { number, server: self.machine.server() };
        if physical.shared_as.set(shareable).is_err() {
            let how = if physical.is_imported { "is an import" } else { "was exported already" };
            return Err(
                self.driver_refusal(code::RT_PARAM_INVALID, format_args!("the handle {how}"))
            );
        }
        if !whitelisted {
            Whitelist(&physical.arena).turn_off();
        }
        Ok(shareable)
    }

    /// The memory that this process may pass on. With v3, only the exporter's live handle counts.
    pub fn shared_memory(&self, number: u64) -> Result<Arc<Physical>> {
        let matches = |it: &Physical| it.shared_as.get().is_some_and(|it| it.number == number);
        let physical = match self.machine.soc.has_v3_memory() {
            true => {
                self.virtual_memory.handles.all_where(|it| !it.is_imported && matches(it)).pop()
            }
            false => self.virtual_memory.find_held(matches),
        };
        physical.ok_or_else(|| self.unknown_shareable())
    }

    pub fn whitelist_handle(&self, shareable: Shareable, pids: &[i32]) -> Result {
        if shareable.tgid() != self.host.bare_tgid() {
            let message = "only the exporter can add to a whitelist";
            return Err(self.driver_refusal(code::RT_NO_PERMISSION, message));
        }
        let physical = self.shared_memory(shareable.number)?;
        let (whitelist, _listing) = (Whitelist(&physical.arena), LISTING.lock());
        ensure!(!whitelist.is_off(), RT_NO_PERMISSION, "the whitelist is off");
        let fits = whitelist.len() + pids.len() <= MAX_PIDS;
        ensure!(fits, RT_DRV_INTERNAL_ERROR, "a handle takes {MAX_PIDS} pids at most");
        pids.iter().for_each(|pid| whitelist.push(pid.cast_unsigned()));
        Ok(())
    }

    /// Gets the memory from its exporter, or with v2 from any process that holds it.
    fn fetch_shared(&'static self, shareable: Shareable) -> Result<(Arc<Arena>, u32)> {
        let Shareable { number, server } = shareable;
        let remote = (server != self.machine.server()).then_some(server);
        let ask = |holders: Vec<Member>| holders.into_iter().find_map(|it| ask_for(it, number));
        let mut found = ask(self.host.others_with_tgid(remote, shareable.tgid()));
        if found.is_none() && remote.is_none() && !self.machine.soc.has_v3_memory() {
            let own =
                self.shared_memory(number).map(|it| (it.arena.clone(), it.properties.attribute));
            found = own.ok().or_else(|| ask(self.host.others()));
        }
        found.ok_or_else(|| self.unknown_shareable())
    }

    pub fn import_handle(&'static self, shareable: Shareable, visible_id: i32) -> Result<Handle> {
        self.working_context()?;
        let chip = self.devices.physical_id(visible_id)?;
        let is_open = self.devices.open_chip(chip).is_some();
        ensure!(is_open, RT_CONTEXT_NULL, "device {visible_id} is not set");
        let is_local = shareable.server == self.machine.server();
        let is_own =
            is_local && self.shared_memory(shareable.number).is_ok_and(|it| !it.is_imported);
        ensure!(!is_own, RT_DRV_INTERNAL_ERROR, "a process cannot import its own handle");
        let (arena, attribute) = self.fetch_shared(shareable)?;
        let (tgid, home) = (self.host.bare_tgid(), shareable.chip() % MAX_DEVICES);
        // The driver checks no whitelist for an importer on another server.
        if is_local {
            let is_listed = Whitelist(&arena).admits(tgid, sys::start_time().unwrap_or_default());
            ensure!(
                is_listed,
                RT_DRV_INTERNAL_ERROR,
                "process {tgid} has not been whitelisted since it started"
            );
            if home != chip {
                self.link(chip, home)?;
            }
        }
        let location = Location { id: visible_id.cast_unsigned(), kind: Location::DEVICE };
        Ok(self.virtual_memory.add_handle(Physical {
            arena,
            chip,
            home: if is_local { Home::Chip(home) } else { Home::OtherServer },
            properties: Properties {
                handle_type: 0,
                allocation_type: 0,
                attribute,
                location,
                reserved: 0,
            },
            is_imported: true,
            shared_as: OnceLock::from(shareable),
        }))
    }

    /// With v3, an import does not hold the memory, so each mapping needs the exporter's handle.
    pub fn check_mappable(&'static self, physical: &Physical) -> Result {
        match physical.shared_as.get() {
            Some(&shareable) if physical.is_imported && self.machine.soc.has_v3_memory() => {
                self.fetch_shared(shareable).map(drop)
            }
            _ => Ok(()),
        }
    }
}
