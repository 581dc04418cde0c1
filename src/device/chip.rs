//! One NPU: what it is, its threads, and whether it is open.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use npud_acl::{Acl, Context, Device, DeviceAttribute, DeviceMemory, MemoryInfo, UserId};
use npud_proto::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::import_guard::ImportGuard;
use super::peers::PeerLinks;
use super::pool::IdleQueues;
use super::side::SideThread;
use super::worker::{self, Inbox};
use crate::error::{Code, Result};
use crate::limits;
use crate::trace::{self, Kind, Origin};

/// How long a listing gives a busy side thread, before it repeats the last figure.
const MEMORY_QUERY_PATIENCE: Duration = Duration::from_millis(20);
/// What the driver reports for a server or a super pod when there is none.
const NO_SERVER: [u32; 2] = [0x3FF, 0xFFFF];
const NO_SUPER_POD: u32 = u32::MAX;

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
    pub(super) user_id: UserId,
    /// CANN forgets it when the chip closes.
    pub selected_group: Mutex<Option<u32>>,
    state: Mutex<State>,
    pub(super) side: SideThread,
    pub(super) worker: Inbox,
    pub(super) surroundings: Arc<Surroundings>,
    pub(super) allocated_bytes: AtomicU64,
    pub(super) stream_slots: Arc<Semaphore>,
    /// For calls that name no stream.
    pub(super) launch_slots: Arc<Semaphore>,
    pub(super) copy_slots: Arc<Semaphore>,
}

struct State {
    open: Option<Arc<OpenChip>>,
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
        user_id: UserId,
        all: &[UserId],
        surroundings: Arc<Surroundings>,
    ) -> Result<Arc<Self>> {
        let facts = read_facts(acl, user_id, all)?;
        let id = facts.id;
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
                last_used: Instant::now(),
                memory: None,
                memory_query_queued: false,
            }),
            side: SideThread::start(format!("npu{id}-side")).map_err(no_thread)?,
            worker: worker::start(format!("npu{id}-worker")).map_err(no_thread)?,
            surroundings,
            allocated_bytes: AtomicU64::new(0),
            stream_slots: Arc::new(Semaphore::new(limits::CHIP_STREAMS.most)),
            launch_slots: Arc::new(Semaphore::new(limits::CHIP_POOLED_LAUNCHES.most)),
            copy_slots: Arc::new(Semaphore::new(limits::CHIP_POOLED_COPIES.most)),
        }))
    }

    /// Whether destroying an IPC name is known to unmap its importers. A 950 keeps their mappings.
    pub fn unmaps_importers(&self) -> bool {
        self.facts.soc_name.starts_with("Ascend910")
    }

    pub async fn open(self: &Arc<Self>) -> Result<Arc<OpenChip>> {
        if let Some(open) = self.use_if_open() {
            return Ok(open);
        }
        let chip = self.clone();
        self.side.run(move || chip.use_if_open().map_or_else(|| chip.open_now(), Ok)).await
    }

    fn use_if_open(&self) -> Option<Arc<OpenChip>> {
        let mut state = self.state.lock();
        state.last_used = Instant::now();
        state.open.clone()
    }

    fn open_now(self: &Arc<Self>) -> Result<Arc<OpenChip>> {
        let root = Device::open(&self.acl, self.user_id)
            .and_then(|device| Context::new(&device))
            .map_err(|error| {
            crate::error::Error::from(error)
                .or_explained(Code::Unavailable, "DEVICE_UNAVAILABLE")
                .during(format_args!("could not open device {}", self.id))
        })?;
        let group = *self.selected_group.lock();
        group.map_or(Ok(()), |group| root.select_compute_group(group))?;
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
        trace::note(Kind::Context, "open", Some(self.id), &Origin::default(), |_| ());
        Ok(open)
    }

    /// Closes the chip if nothing has lived on it for `idle_time`, since an open context blocks a
    /// cluster's hot reset. Call it regularly. Returns whether the chip is closed.
    pub async fn close_if_idle(self: &Arc<Self>, idle_time: Duration) -> bool {
        let chip = self.clone();
        self.side.run(move || Ok(chip.close_now_if_idle(idle_time))).await.unwrap_or(true)
    }

    fn close_now_if_idle(&self, idle_time: Duration) -> bool {
        let mut state = self.state.lock();
        let Some(open) = &state.open else { return true };
        // New references come only from this slot, or from one that exists already.
        if Arc::strong_count(open) > 1 {
            state.last_used = Instant::now();
            return false;
        }
        if state.last_used.elapsed() < idle_time {
            return false;
        }
        state.memory = None;
        let open = state.open.take();
        drop(state);
        self.surroundings.links.unlink(self.id);
        drop(open);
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
                chip.query_memory();
                Ok(())
            });
            let _ = tokio::time::timeout(MEMORY_QUERY_PATIENCE, query).await;
        }
        let state = self.state.lock();
        pb::Device {
            allocated_bytes: self.allocated_bytes.load(Ordering::Relaxed),
            open: state.open.is_some(),
            memory: state.memory.map(|MemoryInfo { free_bytes, total_bytes }| pb::DeviceMemory {
                free_bytes,
                total_bytes,
            }),
            ..self.facts.clone()
        }
    }

    fn query_memory(&self) {
        let open = self.state.lock().open.clone();
        let memory = open.and_then(|open| open.root.memory_info().ok());
        let mut state = self.state.lock();
        (state.memory, state.memory_query_queued) = (memory, false);
    }
}

fn read_facts(acl: &Acl, device: UserId, all: &[UserId]) -> Result<pb::Device> {
    let attribute = |attribute| {
        acl.attribute(device, attribute).ok().and_then(|value| u32::try_from(value).ok())
    };
    let mut peers = Vec::new();
    for &peer in all {
        if peer != device && acl.can_access_peer(device, peer).unwrap_or(false) {
            peers.push(acl.physical_id(peer)?);
        }
    }
    let super_pod_id = attribute(DeviceAttribute::SuperPodId).filter(|&id| id != NO_SUPER_POD);
    Ok(pb::Device {
        id: acl.physical_id(device)?,
        soc_name: acl.soc_name().unwrap_or_default(),
        simulated: acl.is_simulated(),
        user_id: device.index(),
        logical_id: acl.logical_id(device).ok(),
        ai_cores: attribute(DeviceAttribute::AiCores),
        vector_cores: attribute(DeviceAttribute::VectorCores),
        sdid: attribute(DeviceAttribute::Sdid).filter(|&id| id != u32::MAX),
        server_id: attribute(DeviceAttribute::ServerId).filter(|id| !NO_SERVER.contains(id)),
        super_pod_id,
        peers,
        ..Default::default()
    })
}
