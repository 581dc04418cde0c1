//! What concerns a whole chip: its memory by kind, its compute groups, and CANN's profiler.

use std::ffi::CString;
use std::sync::Arc;

use npud_acl::{ComputeGroup, MemoryInfo};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::OpenChip;
use super::side::Resident;
use crate::error::{Code, Error, Result};

impl OpenChip {
    /// `kind` is an `aclrtMemAttr`.
    pub async fn memory_info(self: &Arc<Self>, kind: u32) -> Result<MemoryInfo> {
        let chip = self.clone();
        self.side.run(move || Ok(chip.root.memory_info_of(kind)?)).await
    }

    pub async fn compute_groups(self: &Arc<Self>) -> Result<Vec<ComputeGroup>> {
        let chip = self.clone();
        self.side.run(move || chip.list_groups()).await
    }

    fn list_groups(&self) -> Result<Vec<ComputeGroup>> {
        self.root.compute_groups().map_err(|error| match error.is_unsupported() {
            true => Code::Unimplemented.because(
                "NO_GROUPS",
                format!("device {} ({}) has no compute groups", self.id, self.facts.soc_name),
            ),
            false => error.into(),
        })
    }

    pub async fn select_group(self: &Arc<Self>, id: u32) -> Result<()> {
        let chip = self.clone();
        let selection = self.side.run(move || {
            let known: Vec<_> = chip.list_groups()?.iter().map(|group| group.id).collect();
            if !known.contains(&id) {
                let message =
                    format!("device {} has no compute group {id}; it has {known:?}", chip.id);
                return Err(Code::NotFound.because("UNKNOWN_GROUP", message));
            }
            chip.root.select_compute_group(id)?;
            // Streams stay in the group that they were made in, so the idle ones must go.
            let mut idle = chip.idle_queues.lock();
            *chip.selected_group.lock() = Some(id);
            let outdated = std::mem::take(&mut *idle);
            drop((idle, outdated));
            Ok(())
        });
        selection.await
    }
}

/// A running capture, which keeps its chips open. Dropping it stops it.
pub struct Profiler {
    capture: Resident<Mutex<Option<Capture>>>,
    devices: Vec<u32>,
}

/// The profiler stops before the next may start.
struct Capture {
    profiler: npud_acl::Profiler,
    _chips: Vec<Arc<OpenChip>>,
    _exclusive: OwnedSemaphorePermit,
}

impl Profiler {
    pub async fn start(
        chips: Vec<Arc<OpenChip>>,
        folder: CString,
        metrics: u32,
        data: u64,
        exclusive: OwnedSemaphorePermit,
    ) -> Result<Self> {
        let first = chips.first().cloned().ok_or_else(|| Error::missing("devices"))?;
        let start = first.clone().side.run(move || {
            let devices: Vec<_> = chips.iter().map(|chip| chip.user_id).collect();
            let profiler = npud_acl::Profiler::start(
                &first.root,
                &folder,
                &devices,
                npud_acl::ProfilerConfig { metrics, data },
            )?;
            let devices = chips.iter().map(|chip| chip.id).collect();
            let capture = Capture { profiler, _chips: chips, _exclusive: exclusive };
            Ok(Self { capture: Resident::new(first, Mutex::new(Some(capture))), devices })
        });
        start.await
    }

    pub fn covers(&self, device: u32) -> bool {
        self.devices.contains(&device)
    }

    pub async fn stop(self: Arc<Self>) -> Result<()> {
        let chip = self.capture.chip().clone();
        chip.side
            .run(move || {
                self.capture
                    .lock()
                    .take()
                    .map_or(Ok(()), |mut capture| Ok(capture.profiler.stop()?))
            })
            .await
    }
}
