//! One NPU: what it is, its threads, and whether it is open.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use npud_acl::{Acl, Context, Device, DeviceMemory, MemoryInfo, VisibleDeviceId};
use npud_proto::v1::{self as pb, DeviceState};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::facts::read_facts;
use super::health::Health;
use super::import_guard::ImportGuard;
use super::meter::ChipMeter;
use super::monitor::probe;
use super::peers::PeerLinks;
use super::pool::IdleQueues;
use super::side::SideThread;
use super::undestroyed::UndestroyedNames;
use super::worker::{self, Inbox};
use crate::error::{Code, Error, Result};
use crate::limits;
use crate::trace::{self, Kind, Origin};

/// How long a listing gives a busy side thread, before it repeats the last figure.
const MEMORY_QUERY_PATIENCE: Duration = Duration::from_millis(20);
/// What the chips of one process have in common.
#[derive(Default)]
pub struct Surroundings {
    pub links: PeerLinks,
    pub addresses: ImportGuard,
}

pub struct Chip {
    /// The physical id.
    pub id: u32,
    /// What never changes about it.
    pub facts: pb::Device,
    acl: Arc<Acl>,
    pub(super) user_id: VisibleDeviceId,
    /// CANN forgets it when the chip closes.
    pub selected_group: Mutex<Option<u32>>,
    state: Mutex<State>,
    pub health: Arc<Health>,
    pub(super) meter: ChipMeter,
    pub(super) side: SideThread,
    pub(super) worker: Inbox,
    pub(super) surroundings: Arc<Surroundings>,
    pub(super) undestroyed_names: UndestroyedNames,
    pub(super) allocated_bytes: AtomicU64,
    pub(super) stream_slots: Arc<Semaphore>,
    /// For calls that name no stream.
    pub(super) launch_slots: Arc<Semaphore>,
    pub(super) copy_slots: Arc<Semaphore>,
}

struct State {
    open: Option<Arc<OpenChip>>,
    /// It has left `open`, but the driver has not let go of it yet.
    closing: bool,
    last_used: Instant,
    memory: Option<MemoryInfo>,
    memory_query_queued: bool,
}

/// An open chip. Whatever lives on the chip holds this, which is what keeps it open.
pub struct OpenChip {
    chip: Arc<Chip>,
    pub(super) idle_queues: IdleQueues,
    /// What an ADD adds: a reduce takes it from device memory.
    pub(super) addend: OnceLock<DeviceMemory>,
    /// Memory and modules live here, out of reach of any stream's fault.
    pub(super) root: Arc<Context>,
}

impl Deref for OpenChip {
    type Target = Chip;

    fn deref(&self) -> &Chip {
        &self.chip
    }
}

impl Chip {
    pub(super) fn start(
        acl: &Arc<Acl>,
        user_id: VisibleDeviceId,
        all: &[VisibleDeviceId],
        surroundings: Arc<Surroundings>,
    ) -> Result<Arc<Self>> {
        let facts = read_facts(acl, user_id, all)?;
        let id = facts.id;
        let health = Health::new(id);
        let no_thread = |error| {
            Code::Unavailable.because("NO_THREAD", format!("could not start a thread: {error}"))
        };
        Ok(Arc::new(Self {
            id,
            facts,
            acl: acl.clone(),
            user_id,
            selected_group: Mutex::default(),
            state: Mutex::new(State {
                open: None,
                closing: false,
                last_used: Instant::now(),
                memory: None,
                memory_query_queued: false,
            }),
            side: SideThread::start(format!("npu{id}-side"), health.clone()).map_err(no_thread)?,
            worker: worker::start(format!("npu{id}-worker")).map_err(no_thread)?,
            health,
            meter: ChipMeter::new(id),
            surroundings,
            undestroyed_names: UndestroyedNames::default(),
            allocated_bytes: AtomicU64::new(0),
            stream_slots: Arc::new(Semaphore::new(limits::CHIP_STREAMS.most)),
            launch_slots: Arc::new(Semaphore::new(limits::CHIP_POOLED_LAUNCHES.most)),
            copy_slots: Arc::new(Semaphore::new(limits::CHIP_POOLED_COPIES.most)),
        }))
    }

    pub fn unmaps_importers(&self) -> bool {
        unmaps_importers(&self.facts.soc_name)
    }

    /// For putting something new on the chip.
    pub async fn open(self: &Arc<Self>) -> Result<Arc<OpenChip>> {
        self.health.check_admits()?;
        if let Some(open) = self.use_if_open() {
            return Ok(open);
        }
        let chip = self.clone();
        let opening = self.side.run(move || {
            // Callers who queued behind an open that failed do not each try again.
            chip.health.check_admits()?;
            chip.use_if_open().map_or_else(|| chip.open_now(), Ok)
        });
        opening.await
    }

    /// Opens and probes a chip that a reset has closed, whether or not a retry is due.
    pub async fn reopen(self: &Arc<Self>) -> Result<()> {
        let chip = self.clone();
        self.side.run(move || probe(&chip.opened().map_or_else(|| chip.open_now(), Ok)?.root)).await
    }

    fn use_if_open(&self) -> Option<Arc<OpenChip>> {
        let mut state = self.state.lock();
        state.last_used = Instant::now();
        state.open.clone()
    }

    pub(super) fn opened(&self) -> Option<Arc<OpenChip>> {
        self.state.lock().open.clone()
    }

    pub(super) fn is_open(&self) -> bool {
        self.state.lock().open.is_some()
    }

    pub(super) fn open_now(self: &Arc<Self>) -> Result<Arc<OpenChip>> {
        let open_root = || {
            let root = Context::new(&Device::open(&self.acl, self.user_id)?)?;
            let group = *self.selected_group.lock();
            group.map_or(Ok(()), |group| root.select_compute_group(group))?;
            // A chip that the runtime has given up may still open.
            if self.health.has_failed() {
                probe(&root)?;
            }
            Ok(root)
        };
        let root = open_root().map_err(|error: Error| {
            error
                .or_explained(Code::Unavailable, "DEVICE_UNAVAILABLE")
                .during(format_args!("could not open device {}", self.id))
        });
        let root = root.inspect_err(|error| self.health.note_failed_open(error))?;
        let memory = root.memory_info().ok();
        let open = Arc::new(OpenChip {
            chip: self.clone(),
            idle_queues: IdleQueues::default(),
            addend: OnceLock::new(),
            root,
        });
        let mut state = self.state.lock();
        (state.open, state.memory, state.last_used) = (Some(open.clone()), memory, Instant::now());
        drop(state);
        tracing::info!(device = self.id, "opened");
        self.health.note_opened();
        trace::note(Kind::Context, "open", Some(self.id), &Origin::default(), |_| ());
        Ok(open)
    }

    /// Returns whether the chip is closed.
    pub async fn close_if_unused(self: &Arc<Self>) -> Result<bool> {
        self.health.check_not_stuck()?;
        let chip = self.clone();
        self.side.run(move || Ok(chip.close_now_if_idle(Duration::ZERO))).await
    }

    /// Returns whether the chip is closed. `patience` is for its users to leave: the driver's close
    /// may take longer.
    pub async fn close_when_unused(self: &Arc<Self>, patience: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            let is_last_try = start.elapsed() >= patience;
            let closed = self.close_if_unused().await?;
            if closed || is_last_try {
                return Ok(closed);
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Closes the chip if nothing has lived on it for `idle_time`, since an open context blocks a
    /// cluster's hot reset. Call it regularly. Returns whether the chip is closed.
    pub(super) fn close_now_if_idle(&self, idle_time: Duration) -> bool {
        let keeps_names = !self.undestroyed_names.retry();
        let mut state = self.state.lock();
        let Some(open) = &state.open else { return true };
        // New references come only from this slot, or from one that exists already.
        if Arc::strong_count(open) > 1 || keeps_names {
            state.last_used = Instant::now();
            return false;
        }
        if state.last_used.elapsed() < idle_time {
            return false;
        }
        (state.memory, state.closing) = (None, true);
        let open = state.open.take();
        drop(state);
        self.surroundings.links.unlink(self.id);
        self.worker.send(worker::Message::LeaveContext);
        drop(open);
        self.state.lock().closing = false;
        tracing::info!(device = self.id, "closed");
        trace::note(Kind::Context, "close", Some(self.id), &Origin::default(), |_| ());
        true
    }

    /// The chip as it is now. It waits for neither of the chip's threads to be free.
    pub async fn describe(self: &Arc<Self>) -> pb::Device {
        let should_query = {
            let mut state = self.state.lock();
            state.open.is_some() && !std::mem::replace(&mut state.memory_query_queued, true)
        };
        if should_query {
            let chip = self.clone();
            let query = self.side.run(move || {
                let outcome = chip.query_memory();
                chip.state.lock().memory_query_queued = false;
                outcome
            });
            let _ = tokio::time::timeout(MEMORY_QUERY_PATIENCE, query).await;
        }
        self.as_last_seen()
    }

    /// Its memory figures may be a second old.
    pub fn as_last_seen(&self) -> pb::Device {
        let (open, memory) = {
            let state = self.state.lock();
            (state.open.is_some() || state.closing, state.memory)
        };
        let trouble = self.health.trouble();
        let healthy = if open { DeviceState::Open } else { DeviceState::Closed };
        pb::Device {
            allocated_bytes: self.allocated(),
            open,
            memory: memory.map(|MemoryInfo { free_bytes, total_bytes }| pb::DeviceMemory {
                free_bytes,
                total_bytes,
            }),
            state: trouble.as_ref().map_or(healthy, |trouble| trouble.state).into(),
            drained: self.health.is_drained(),
            error: trouble.as_ref().map(|trouble| (&trouble.error).into()),
            error_time: trouble.map(|trouble| trouble.since.into()),
            queued_commands: self.meter.queued.load(Ordering::Relaxed),
            completed_commands: self.meter.completed.get(),
            ..self.facts.clone()
        }
    }

    /// The bytes of the daemon's buffers.
    pub fn allocated(&self) -> u64 {
        self.allocated_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn query_memory(&self) -> Result<()> {
        let memory = self.opened().map(|open| open.root.memory_info()).transpose();
        self.state.lock().memory = memory.clone().ok().flatten();
        Ok(memory.map(drop)?)
    }
}

/// Whether destroying an IPC name is known to unmap its importers. A 950 keeps their mappings.
pub fn unmaps_importers(soc_name: &str) -> bool {
    soc_name.starts_with("Ascend910")
}
