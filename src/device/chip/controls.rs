//! Operations on a whole chip: its compute groups, and CANN's profiler.

use std::ffi::CString;
use std::sync::Arc;

use npud_acl::{ComputeGroup, MemoryInfo, ProfilerConfig};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::open::{DropOnSideThread, OpenChip};
use crate::error::{Because, Error, Reason, Result};

impl OpenChip {
    pub async fn memory_info(
        self: &Arc<Self>,
        kind: npud_proto::v1::MemoryKind,
    ) -> Result<MemoryInfo> {
        self.finish_releases().await?;
        // The API's kinds are those of `aclrtMemAttr`, counted from 1.
        self.on_side_thread(move |chip| Ok(chip.root().memory_info_of(kind as u32 - 1)?)).await
    }

    pub async fn compute_groups(self: &Arc<Self>) -> Result<Vec<ComputeGroup>> {
        self.on_side_thread(|chip| chip.list_groups()).await
    }

    fn list_groups(&self) -> Result<Vec<ComputeGroup>> {
        let (id, soc) = (self.id, &self.facts.soc_name);
        self.root().compute_groups().map_err(|error| match error.is_unsupported() {
            true => Reason::NoGroups.because(format!("device {id} ({soc}) has no compute groups")),
            false => error.into(),
        })
    }

    pub async fn select_group(self: &Arc<Self>, id: u32) -> Result<()> {
        let selection = self.on_side_thread(move |chip| {
            let known: Vec<_> = chip.list_groups()?.iter().map(|group| group.id).collect();
            if !known.contains(&id) {
                let message =
                    format!("device {} has no compute group {id}; it has {known:?}", chip.id);
                return Err(Reason::UnknownGroup.because(message));
            }
            chip.root().select_compute_group(id)?;
            // A stream stays in the group that it was made in, so the idle streams are destroyed.
            let mut idle = chip.resources.idle_streams.lock();
            *chip.selected_group.lock() = Some(id);
            let outdated = std::mem::take(&mut *idle);
            drop((idle, outdated));
            Ok(())
        });
        selection.await
    }
}

/// A running capture, which keeps its chips open. Dropping it stops the capture.
pub struct Profiler {
    capture: DropOnSideThread<Mutex<Option<Capture>>>,
    pub devices: Vec<u32>,
}

/// The fields are dropped in order, so one capture has stopped before the next can start.
struct Capture {
    profiler: npud_acl::Profiler,
    _chips: Vec<Arc<OpenChip>>,
    _exclusive: OwnedSemaphorePermit,
}

impl Profiler {
    pub async fn start(
        chips: Vec<Arc<OpenChip>>,
        folder: CString,
        config: ProfilerConfig,
        exclusive: OwnedSemaphorePermit,
    ) -> Result<Self> {
        let first = chips.first().cloned().ok_or_else(|| Error::missing("devices"))?;
        let start = first.on_side_thread(move |first| {
            let (visible, devices): (Vec<_>, _) =
                chips.iter().map(|it| (it.visible_id, it.id)).unzip();
            let profiler = npud_acl::Profiler::start(first.root(), &folder, &visible, config)?;
            let capture = Capture { profiler, _chips: chips, _exclusive: exclusive };
            Ok(Self {
                capture: DropOnSideThread::new(first, Mutex::new(Some(capture)), vec![]),
                devices,
            })
        });
        start.await
    }

    pub async fn stop(&self) -> Result<()> {
        let capture = self.capture.lock().take();
        let stop = move || capture.map_or(Ok(()), |mut capture| Ok(capture.profiler.stop()?));
        self.capture.chip.side.run_always(&self.capture.chip.owner, stop).await
    }
}
