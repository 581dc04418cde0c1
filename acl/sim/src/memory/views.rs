//! Host views of device memory, which fault once that memory is gone.
//!
//! A free, a close or an unmap in this process ends its views at once. An exporter that unmaps an
//! import asks the importer to end its views. For each exporter, a thread sleeps until it dies.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use npud_shim::{Result, failure};
use parking_lot::Mutex;

use crate::host::Member;
use crate::ipc::Import;
use crate::sim::Sim;
use crate::sys;
use crate::sys::mapping::Window;

struct View {
    _window: Window,
    host_address: usize,
    chip: u32,
    import: Option<Arc<Import>>,
}

#[derive(Default)]
struct Table {
    /// By device address and length.
    views: BTreeMap<(usize, usize), View>,
    /// The exporters whose death a thread is waiting for.
    watched: Vec<Member>,
}

#[derive(Default)]
pub(crate) struct Views {
    table: Mutex<Table>,
}

impl Views {
    /// Ends each view that shows a part of the range.
    pub fn end_range(&self, range: Range<usize>) {
        let is_outside =
            |start: usize, len: usize| range.end <= start || start + len.max(1) <= range.start;
        self.table.lock().views.retain(|&(start, len), _| is_outside(start, len));
    }

    pub fn end_chip(&self, chip: u32) {
        self.table.lock().views.retain(|_, view| view.chip != chip);
    }
}

impl Sim {
    pub fn host_view(&'static self, address: usize, len: usize) -> Result<usize> {
        // The lock keeps a free from passing between the checks and the new view.
        let mut table = self.views.table.lock();
        let region = self.locate(address, len)?;
        let import = region.import().cloned();
        // Mark the permit first, so that an exporter that revokes it after the check sees the mark.
        import.iter().for_each(|import| import.permit.set_viewed(true));
        region.check_alive(self)?;
        let Some(chip) = region.device() else {
            return Ok(address);
        };
        if let Some(view) = table.views.get(&(address, len)) {
            return Ok(view.host_address);
        }
        let cannot = |error| failure!(RT_MEMORY_ALLOCATION, "cannot make a host view: {error}");
        let exporter = import.as_ref().and_then(|import| import.exporter);
        if let Some(exporter) = exporter.filter(|it| !table.watched.contains(it)) {
            sys::spawn_helper("sim-views".to_owned(), move || self.watch(exporter))
                .map_err(cannot)?;
            table.watched.push(exporter);
        }
        let (_window, host_address) = region.open_window().map_err(cannot)?;
        table.views.insert((address, len), View { _window, host_address, chip, import });
        Ok(host_address)
    }

    fn watch(&self, exporter: Member) {
        exporter.wait_for_death();
        self.end_lost_views();
        self.views.table.lock().watched.retain(|watched| *watched != exporter);
    }

    /// Ends the views of imports that are no longer mapped.
    pub fn end_lost_views(&self) {
        // Asking whether a process is alive is a system call, so ask once for each arena.
        let mut alive = HashMap::new();
        let mut is_lost = |import: &Arc<Import>| {
            let exporter = alive.entry(Arc::as_ptr(&import.permit.arena));
            !*exporter.or_insert_with(|| import.exporter_is_alive())
                || import.check_permit(self.machine.soc).is_err()
        };
        let mut table = self.views.table.lock();
        let lost =
            table.views.extract_if(.., |_, view| view.import.as_ref().is_some_and(&mut is_lost));
        // The exporter may reuse the memory once the mark is gone, so all windows close first.
        let imports: Vec<_> = lost.filter_map(|(_, view)| view.import).collect();
        imports.iter().for_each(|import| import.permit.set_viewed(false));
    }
}
