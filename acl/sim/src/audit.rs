//! Violations, leaks, and counts of live objects.

use std::fmt::Display;
use std::io::{self, Write};

use crate::runtime::stream::StreamConfig;
use crate::sim::Sim;

impl Sim {
    /// Records an action whose behaviour is undefined on hardware.
    pub fn violation(&self, kind: &str, detail: impl Display) {
        let detail = detail.to_string().replace('\n', " ");
        let line = format!("{kind}: {detail} (process {})\n", self.host.known_tgid());
        self.host.log_violation(&line);
        let _ = io::stderr().write_all(format!("npud-sim: {line}").as_bytes());
    }

    pub fn report_leaks(&self, chip: Option<u32>, when: &str) {
        if self.startup.lock().leaves_cleanup_to_runtime {
            return;
        }
        for (kind, count) in self.count_objects(chip) {
            if count > 0 {
                self.violation("leak", format_args!("{count} {kind} still alive {when}"));
            }
        }
    }

    /// Counts the objects that the program created and has not released, on one chip or on all.
    pub fn count_objects(&self, chip: Option<u32>) -> [(&'static str, usize); 15] {
        let on = |id: u32| chip.is_none_or(|chip| chip == id);
        let chips = self.devices.open_chips().filter(|chip| on(chip.id));
        let memory = chips.map(|chip| chip.heap.count()).sum();
        let contexts = self.contexts.count(|c| !c.is_primary && on(c.chip.id));
        let modules = self.kernels.count(|id| id.map_or(chip.is_none(), on));
        let names = self.exports.lock().count(on);
        let imports = self.imports.read().count(on);
        let of_process = chip.is_none();
        [
            ("memory", memory),
            ("pinned_memory", self.pinned.count(on)),
            ("stream", self.streams.count(|s| on(s.chip.id))),
            ("event", self.events.count(|event| on(event.chip))),
            ("context", contexts),
            ("module", modules),
            ("ipc_name", names),
            ("ipc_import", imports),
            ("group_info", self.group_infos.count(|_| of_process)),
            ("profiler_config", self.profiler.configs.count(|_| of_process)),
            ("notify", self.notifies.count(|notify| on(notify.chip))),
            ("physical_memory", self.virtual_memory.count_handles(on)),
            ("mapping", self.virtual_memory.count_mappings(on)),
            ("reservation", if of_process { self.virtual_memory.count_reservations() } else { 0 }),
            ("tensor", self.operators.tensors.count(|_| of_process)),
        ]
    }

    /// The other values that `live_objects` reports. None of them is a leak.
    pub fn gauges(&self) -> [(&'static str, usize); 5] {
        let group = self.devices.open_chips().find_map(|chip| *chip.group.lock());
        [
            ("open_device", self.devices.open_chips().count()),
            ("selected_group", group.map_or(0, |id| id as usize + 1)),
            ("configured_stream", self.streams.count(|it| it.config != StreamConfig::default())),
            ("prof_trace", self.profiler.traces()),
            ("profiler", self.profiler.is_initialized().into()),
        ]
    }
}
