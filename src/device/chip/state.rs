//! A chip, and whether it is open. An open context blocks a cluster's hot reset, so a chip is open
//! only while it is in use, and for a short time after that.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use npud_acl::{Acl, Context, Device, DeviceMemory, MemoryInfo, VisibleDeviceId};
use npud_proto::v1::{self as pb, DeviceState};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::cann_stream::CannStream;
use super::facts::read_facts;
use super::health::Health;
use super::import_guard::ImportGuard;
use super::peers::PeerLinks;
use super::threads::SideThread;
use super::undestroyed::UndestroyedNames;
use crate::error::{Error, Reason, Result};
use crate::limits;
use crate::metrics::ChipMeter;
use crate::trace::{self, Kind, Origin};

/// A listing waits this long for a busy side thread. It then repeats the last memory figures.
const MEMORY_QUERY_TIMEOUT: Duration = Duration::from_millis(20);

/// The state that all the chips of the process share.
#[derive(Default)]
pub struct SharedChipState {
    pub links: PeerLinks,
    pub addresses: ImportGuard,
}

pub struct Chip {
    /// The physical id.
    pub id: u32,
    pub facts: pb::Device,
    acl: Arc<Acl>,
    pub(super) visible_id: VisibleDeviceId,
    state: Mutex<State>,
    /// CANN forgets the selected compute group when the chip closes.
    pub selected_group: Mutex<Option<u32>>,
    /// The latest figures of an open chip.
    memory: Mutex<Option<MemoryInfo>>,
    memory_query_queued: AtomicBool,
    pub undestroyed_names: UndestroyedNames,
    /// Asks the other threads to leave the chip's contexts, so that the chip can close.
    on_close: Box<dyn Fn(u32) + Send + Sync>,
    pub health: Arc<Health>,
    pub meter: ChipMeter,
    pub side: SideThread,
    pub shared: Arc<SharedChipState>,
    /// The total size of the daemon's buffers.
    pub allocated_bytes: AtomicU64,
    pub stream_slots: Arc<Semaphore>,
    /// These two limit the pooled streams that calls with no stream borrow.
    pub launch_slots: Arc<Semaphore>,
    pub copy_slots: Arc<Semaphore>,
}

/// Only the side thread opens and closes the chip.
enum State {
    Closed,
    Open(Arc<Resources>, Usage),
    /// The driver is still releasing the chip.
    Closing,
}

enum Usage {
    IdleSince(Instant),
    /// This many [`OpenChip`]s exist.
    InUse(usize),
}

/// What the daemon keeps on a chip for as long as the chip is open.
pub struct Resources {
    /// Making a context is slow, so healthy streams are kept for the next call.
    pub(super) idle_streams: Mutex<Vec<CannStream>>,
    /// The operand of a signal's ADD, which a reduce reads from device memory.
    pub addend: OnceLock<DeviceMemory>,
    /// Memory and modules are in this context, where no stream's fault affects them.
    pub root: Arc<Context>,
}

/// A use of an open chip, which keeps the chip open. Everything that is on a chip holds one.
pub struct OpenChip {
    /// This field is dropped before `user`, so the side thread always drops the last reference.
    pub resources: Arc<Resources>,
    user: User,
}

struct User(Arc<Chip>);

impl Drop for User {
    fn drop(&mut self) {
        if let State::Open(_, usage) = &mut *self.0.state.lock() {
            *usage = match *usage {
                Usage::InUse(users @ 2..) => Usage::InUse(users - 1),
                _ => Usage::IdleSince(Instant::now()),
            };
        }
    }
}

impl Deref for OpenChip {
    type Target = Chip;

    fn deref(&self) -> &Chip {
        &self.user.0
    }
}

impl OpenChip {
    pub fn root(&self) -> &Arc<Context> {
        &self.resources.root
    }

    /// Runs `task` on the side thread, as [`SideThread::run`] does.
    pub fn on_side_thread<T, F>(
        self: &Arc<Self>,
        task: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(Arc<Self>) -> Result<T> + Send + 'static,
    {
        let chip = self.clone();
        self.side.run(move || task(chip))
    }
}

impl Chip {
    pub fn start(
        acl: &Arc<Acl>,
        visible_id: VisibleDeviceId,
        all: &[VisibleDeviceId],
        shared: Arc<SharedChipState>,
        on_close: impl Fn(u32) + Send + Sync + 'static,
    ) -> anyhow::Result<Arc<Self>> {
        let facts = read_facts(acl, visible_id, all)?;
        let (id, health) = (facts.id, Health::new(facts.id));
        Ok(Arc::new(Self {
            id,
            facts,
            acl: acl.clone(),
            visible_id,
            state: Mutex::new(State::Closed),
            selected_group: Mutex::default(),
            memory: Mutex::default(),
            memory_query_queued: AtomicBool::new(false),
            undestroyed_names: UndestroyedNames::default(),
            on_close: Box::new(on_close),
            side: SideThread::start(id, health.clone()).context("could not start a thread")?,
            health,
            meter: ChipMeter::new(id),
            shared,
            allocated_bytes: AtomicU64::new(0),
            stream_slots: Arc::new(Semaphore::new(limits::CHIP_STREAMS.most)),
            launch_slots: Arc::new(Semaphore::new(limits::CHIP_POOLED_LAUNCHES.most)),
            copy_slots: Arc::new(Semaphore::new(limits::CHIP_POOLED_COPIES.most)),
        }))
    }

    /// Opens the chip, if it is closed, so that something new can be put on it.
    pub async fn open(self: &Arc<Self>) -> Result<Arc<OpenChip>> {
        self.health.check_accepts_work()?;
        if let Some(open) = self.use_if_open() {
            return Ok(open);
        }
        let chip = self.clone();
        let opening = self.side.run(move || {
            // If an earlier open has just failed, the callers behind it do not each try again.
            chip.health.check_accepts_work()?;
            chip.use_if_open().map_or_else(|| chip.open_now(), Ok)
        });
        opening.await
    }

    /// Opens and probes a chip that a reset has closed, even if no retry is due.
    pub async fn reopen(self: &Arc<Self>) -> Result<()> {
        let chip = self.clone();
        let reopen =
            move || Ok(chip.use_if_open().map_or_else(|| chip.open_now(), Ok)?.root().probe()?);
        self.side.run(reopen).await
    }

    fn use_if_open(self: &Arc<Self>) -> Option<Arc<OpenChip>> {
        let State::Open(resources, usage) = &mut *self.state.lock() else { return None };
        *usage = Usage::InUse(if let Usage::InUse(users) = usage { *users + 1 } else { 1 });
        Some(Arc::new(OpenChip { resources: resources.clone(), user: User(self.clone()) }))
    }

    /// Returns the root context without counting as a use. Call it only on the side thread.
    pub(super) fn root_if_open(&self) -> Option<Arc<Context>> {
        let State::Open(resources, _) = &*self.state.lock() else { return None };
        Some(resources.root.clone())
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(*self.state.lock(), State::Open(..))
    }

    pub(super) fn open_now(self: &Arc<Self>) -> Result<Arc<OpenChip>> {
        let root = self.open_root().map_err(|error| {
            let error = Error::from(error).or_explained(Reason::DeviceUnavailable);
            error.during(format_args!("could not open device {}", self.id))
        });
        let root = root.inspect_err(|error| self.health.note_failed_open(error))?;
        *self.memory.lock() = root.memory_info().ok();
        let resources =
            Arc::new(Resources { idle_streams: Mutex::default(), addend: OnceLock::new(), root });
        *self.state.lock() = State::Open(resources.clone(), Usage::InUse(1));
        tracing::info!(device = self.id, "opened");
        self.health.note_opened();
        trace::note(Kind::Context, "open", Some(self.id), &Origin::default(), |_| ());
        Ok(Arc::new(OpenChip { resources, user: User(self.clone()) }))
    }

    fn open_root(&self) -> npud_acl::Result<Arc<Context>> {
        let root = Context::new(&Device::open(&self.acl, self.visible_id)?)?;
        let group = *self.selected_group.lock();
        group.map_or(Ok(()), |group| root.select_compute_group(group))?;
        // A chip that the runtime has marked as failed may still open.
        if self.health.has_failed() {
            root.probe()?;
        }
        Ok(root)
    }

    /// Returns whether the chip is closed. `timeout` limits the wait for its users to leave. The
    /// driver's own close may take longer.
    pub async fn close_when_unused(self: &Arc<Self>, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            let (is_last_try, chip) = (start.elapsed() >= timeout, self.clone());
            self.health.check_not_stuck()?;
            let closed = self.side.run(move || Ok(chip.close_now_if_idle(Duration::ZERO))).await?;
            if closed || is_last_try {
                return Ok(closed);
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Closes the chip if it has been unused for `idle_time`. Returns whether the chip is closed.
    pub(super) fn close_now_if_idle(&self, idle_time: Duration) -> bool {
        let keeps_names = !self.undestroyed_names.retry();
        let mut state = self.state.lock();
        match *state {
            State::Open(_, Usage::IdleSince(since))
                if since.elapsed() >= idle_time && !keeps_names => {}
            State::Open(..) => return false,
            State::Closed | State::Closing => return true,
        }
        let open = std::mem::replace(&mut *state, State::Closing);
        drop(state);
        *self.memory.lock() = None;
        self.shared.links.unlink(self.id);
        (self.on_close)(self.id);
        drop(open);
        *self.state.lock() = State::Closed;
        tracing::info!(device = self.id, "closed");
        trace::note(Kind::Context, "close", Some(self.id), &Origin::default(), |_| ());
        true
    }

    /// Describes the chip as it is now, without waiting long for a busy side thread.
    pub async fn describe(self: &Arc<Self>) -> pb::Device {
        if self.is_open() && !self.memory_query_queued.swap(true, Ordering::Relaxed) {
            let chip = self.clone();
            let query = self.side.run(move || {
                let outcome = chip.query_memory();
                chip.memory_query_queued.store(false, Ordering::Relaxed);
                Ok(outcome?)
            });
            let _ = tokio::time::timeout(MEMORY_QUERY_TIMEOUT, query).await;
        }
        self.as_last_seen()
    }

    /// Describes the chip without calling the driver. The memory figures may be a second old.
    pub fn as_last_seen(&self) -> pb::Device {
        let (open, trouble) = (!matches!(*self.state.lock(), State::Closed), self.health.trouble());
        let healthy = if open { DeviceState::Open } else { DeviceState::Closed };
        let memory = *self.memory.lock();
        pb::Device {
            allocated_bytes: self.allocated_bytes.load(Ordering::Relaxed),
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

    pub(super) fn query_memory(&self) -> npud_acl::Result<()> {
        let memory = self.root_if_open().map(|root| root.memory_info()).transpose();
        *self.memory.lock() = memory.clone().ok().flatten();
        memory.map(drop)
    }
}

/// A CANN object that keeps its chip open. Any thread may drop it: the side thread releases it.
pub struct DropOnSideThread<T: Send + 'static> {
    object: Option<T>,
    pub chip: Arc<OpenChip>,
}

impl<T: Send> DropOnSideThread<T> {
    pub fn new(chip: Arc<OpenChip>, object: T) -> Self {
        Self { object: Some(object), chip }
    }
}

impl<T: Send> Deref for DropOnSideThread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.object.as_ref().expect("only drop takes the object")
    }
}

impl<T: Send> Drop for DropOnSideThread<T> {
    fn drop(&mut self) {
        let in_order = (self.object.take(), self.chip.clone());
        self.chip.side.post(move || drop(in_order));
    }
}
