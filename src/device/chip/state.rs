//! A chip, and whether it is open. An open context blocks a cluster's hot reset, so a chip is open
//! only while it is in use, and for a short time after that.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use npud_acl::{
    Acl, Capacity, Context, Device, DeviceMemory, IpcName, MemoryInfo, VisibleDeviceId,
};
use npud_proto::v1::{self as pb, DeviceState};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::facts::read_facts;
use super::health::Health;
use super::import_guard::ImportGuard;
use super::keeper::{KeeperLink, KeeperNames, KeeperSettings};
use super::open::OpenChip;
use super::outside::OutsideMemory;
use super::peers::PeerLinks;
use super::spare_blocks::SpareBlocks;
use super::streams::{CannStream, DeviceClock, StreamBudget};
use super::threads::{Heartbeat, SideThread};
use super::undestroyed::UndestroyedNames;
use crate::device::turns::WorkOwner;
use crate::error::{Error, Reason, Result};
use crate::metrics::ChipMeter;
use crate::quota::Reclaim;
use crate::trace::{self, Kind, Origin};

/// A listing waits this long for a busy side thread. It then repeats the last memory figures.
const MEMORY_QUERY_TIMEOUT: Duration = Duration::from_millis(20);

/// An open that fails is tried again after each of these pauses, before the call fails.
const OPEN_RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(200)];

/// The state that all the chips of the process share.
#[derive(Default)]
pub struct SharedChipState {
    pub links: PeerLinks,
    pub addresses: ImportGuard,
    pub keeper_names: KeeperNames,
}

pub struct Chip {
    /// The physical id.
    pub id: u32,
    pub facts: pb::Device,
    pub(super) acl: Arc<Acl>,
    pub(super) visible_id: VisibleDeviceId,
    state: Mutex<State>,
    /// CANN forgets the selected compute group when the chip closes.
    pub selected_group: Mutex<Option<u32>>,
    /// The latest figures of an open chip.
    memory: Mutex<Option<MemoryInfo>>,
    memory_query_queued: AtomicBool,
    pub outside: OutsideMemory,
    pub undestroyed_names: UndestroyedNames,
    /// This is `None` if the daemon holds the shareable memory itself.
    pub keeper: Option<Arc<KeeperLink>>,
    /// The runtime has failed the chip for the daemon alone, and the daemon must close it by force.
    pub(super) needs_forced_reset: AtomicBool,
    /// Asks the other threads to leave the chip's contexts, so that the chip can close.
    on_close: Box<dyn Fn(u32) + Send + Sync>,
    pub health: Arc<Health>,
    pub meter: ChipMeter,
    pub side: SideThread,
    pub shared: Arc<SharedChipState>,
    /// The total size of the daemon's buffers.
    pub allocated_bytes: AtomicU64,
    /// The same, for each owner that has any, by the owner's id.
    pub bytes_by_owner: Mutex<HashMap<u64, (Arc<WorkOwner>, u64)>>,
    pub streams: StreamBudget,
    pub spare_blocks: Arc<SpareBlocks>,
    pub(super) abort_threads: Mutex<Vec<Arc<Heartbeat>>>,
    /// A forced reset sends its cause here each time that it clears the chip.
    pub cleared: watch::Sender<Option<Error>>,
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
    /// This many [`UseGuard`]s exist.
    InUse(usize),
}

/// What the daemon keeps on a chip for as long as the chip is open.
pub struct Resources {
    /// Making a context is slow, so healthy streams are kept for the next call.
    pub(super) idle_streams: Mutex<Vec<CannStream>>,
    /// The staging memory that no stream uses at present.
    pub spare_staging: Mutex<Vec<npud_acl::PinnedMemory>>,
    pub clock: Mutex<DeviceClock>,
    /// The operand of a signal's ADD, which a reduce reads from device memory.
    pub addend: OnceLock<DeviceMemory>,
    /// Memory and modules are in this context, where no stream's fault affects them.
    pub root: Arc<Context>,
}

/// One use of a chip. The chip is idle when the last of these has been dropped.
pub(super) struct UseGuard(pub Arc<Chip>);

impl Clone for UseGuard {
    fn clone(&self) -> Self {
        if let State::Open(_, Usage::InUse(users)) = &mut *self.0.state.lock() {
            *users += 1;
        }
        Self(self.0.clone())
    }
}

impl Drop for UseGuard {
    fn drop(&mut self) {
        if let State::Open(_, usage) = &mut *self.0.state.lock() {
            *usage = match *usage {
                Usage::InUse(users @ 2..) => Usage::InUse(users - 1),
                _ => Usage::IdleSince(Instant::now()),
            };
        }
    }
}

impl Chip {
    pub fn start(
        acl: &Arc<Acl>,
        visible_id: VisibleDeviceId,
        all: &[VisibleDeviceId],
        shared: Arc<SharedChipState>,
        keepers: Option<&KeeperSettings>,
        on_close: impl Fn(u32) + Send + Sync + 'static,
    ) -> anyhow::Result<Arc<Self>> {
        let facts = read_facts(acl, visible_id, all)?;
        let streams = StreamBudget::new(Capacity::of(&facts.soc_name));
        let (id, health) = (facts.id, Health::new(facts.id, keepers.is_some()));
        Ok(Arc::new(Self {
            id,
            facts,
            acl: acl.clone(),
            visible_id,
            state: Mutex::new(State::Closed),
            selected_group: Mutex::default(),
            memory: Mutex::default(),
            memory_query_queued: AtomicBool::new(false),
            outside: OutsideMemory::default(),
            undestroyed_names: UndestroyedNames::default(),
            keeper: keepers.map(|settings| KeeperLink::new(settings, acl, id)).transpose()?,
            needs_forced_reset: AtomicBool::new(false),
            on_close: Box::new(on_close),
            side: SideThread::start(id, health.clone()).context("could not start a thread")?,
            health,
            meter: ChipMeter::new(id),
            shared,
            allocated_bytes: AtomicU64::new(0),
            bytes_by_owner: Mutex::default(),
            streams,
            spare_blocks: Arc::default(),
            abort_threads: Mutex::default(),
            cleared: watch::Sender::default(),
        }))
    }

    /// Opens the chip, if it is closed, so that `owner` can put something new on it.
    pub async fn open(self: &Arc<Self>, owner: &Arc<WorkOwner>) -> Result<Arc<OpenChip>> {
        self.health.check_accepts_work()?;
        let (chip, opener) = (self.clone(), move |chip: &Arc<Self>| {
            // If an earlier open has just failed, the callers behind it do not each try again.
            chip.health.check_accepts_work()?;
            chip.use_if_open().map_or_else(|| chip.open_now(), Ok)
        });
        let (resources, user) = match self.use_if_open() {
            Some(open) => open,
            None => self.side.run(owner, move || opener(&chip)).await?,
        };
        Ok(Arc::new(OpenChip { resources, user, owner: owner.clone() }))
    }

    /// Opens the chip to use memory that its keeper already holds, so a drain does not refuse this.
    pub async fn open_for_kept(self: &Arc<Self>, owner: &Arc<WorkOwner>) -> Result<Arc<OpenChip>> {
        self.health.check()?;
        if let Some(open) = self.use_as(owner) {
            return Ok(open);
        }
        let chip = self.clone();
        let opening = self.side.run_always(owner, move || {
            chip.health.check_may_open()?;
            chip.use_if_open().map_or_else(|| chip.open_now(), Ok)
        });
        let (resources, user) = opening.await?;
        Ok(Arc::new(OpenChip { resources, user, owner: owner.clone() }))
    }

    /// Returns `None` if the chip is not open.
    pub fn use_as(self: &Arc<Self>, owner: &Arc<WorkOwner>) -> Option<Arc<OpenChip>> {
        let (resources, user) = self.use_if_open()?;
        Some(Arc::new(OpenChip { resources, user, owner: owner.clone() }))
    }

    /// The future ends, with the cause, when a forced reset clears the chip. Whatever holds the chip
    /// without a handle must then let go of it.
    pub fn cleared(&self) -> impl Future<Output = Error> + use<> {
        let mut cleared = self.cleared.subscribe();
        async move {
            let _ = cleared.changed().await;
            cleared.borrow().clone().unwrap_or_else(Error::stopping)
        }
    }

    /// Compare names only by this, because one name can have several spellings.
    pub fn identity_of(&self, name: &IpcName) -> IpcName {
        name.identity(&self.facts.soc_name, self.facts.server_id)
    }

    /// Fails if the keeper has been silent for long. Nothing that the daemon does can then close the chip.
    pub fn check_keeper_answers(&self) -> Result<()> {
        let silent = self
            .keeper
            .as_ref()
            .filter(|it| it.is_resuming() || self.health.check_not_stuck().is_err());
        silent.map_or(Ok(()), |keeper| keeper.check_not_awaited())
    }

    pub(super) fn keeper_holds_memory(&self) -> bool {
        self.keeper.as_ref().is_some_and(|keeper| keeper.holds_memory())
    }

    /// Opens and probes a chip that a reset has closed, even if no retry is due.
    pub async fn reopen(self: &Arc<Self>) -> Result<()> {
        let chip = self.clone();
        let reopen =
            move || Ok(chip.use_if_open().map_or_else(|| chip.open_now(), Ok)?.0.root.probe()?);
        self.side.run_always(&self.side.daemon, reopen).await
    }

    fn use_if_open(self: &Arc<Self>) -> Option<(Arc<Resources>, UseGuard)> {
        let State::Open(resources, usage) = &mut *self.state.lock() else { return None };
        *usage = Usage::InUse(if let Usage::InUse(users) = usage { *users + 1 } else { 1 });
        Some((resources.clone(), UseGuard(self.clone())))
    }

    /// Returns the root context without counting as a use. Call it only on the side thread.
    pub(super) fn root_if_open(&self) -> Option<Arc<Context>> {
        let State::Open(resources, _) = &*self.state.lock() else { return None };
        Some(resources.root.clone())
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(*self.state.lock(), State::Open(..))
    }

    pub(super) fn open_now(self: &Arc<Self>) -> Result<(Arc<Resources>, UseGuard)> {
        // The monitor retries a failed chip later, so only a healthy chip is retried at once.
        let pauses = if self.health.has_failed() { &[][..] } else { &OPEN_RETRY_PAUSES };
        let root = pauses.iter().fold(self.open_root(), |opened, &pause| {
            opened.or_else(|first_error| {
                std::thread::sleep(pause);
                self.open_root().map_err(|_| first_error)
            })
        });
        let root = root.map_err(|error| {
            let error = Error::from(error).or_explained(Reason::DeviceUnavailable);
            error.during(format_args!("could not open device {}", self.id))
        });
        let root = root.inspect_err(|error| self.health.note_failed_open(error))?;
        *self.memory.lock() = root.memory_info().ok().inspect(|&it| self.note_outside(it, true));
        let (idle_streams, spare_staging, clock, addend) = Default::default();
        let resources = Arc::new(Resources { idle_streams, spare_staging, clock, addend, root });
        *self.state.lock() = State::Open(resources.clone(), Usage::InUse(1));
        tracing::info!(device = self.id, "opened");
        self.health.note_opened();
        trace::note(Kind::Context, "open", Some(self.id), &Origin::default(), |_| ());
        Ok((resources, UseGuard(self.clone())))
    }

    pub(super) fn open_root(&self) -> npud_acl::Result<Arc<Context>> {
        let root = Context::new(&Device::open(&self.acl, self.visible_id)?)?;
        let group = *self.selected_group.lock();
        group.map_or(Ok(()), |group| root.select_compute_group(group))?;
        // A chip that the runtime has marked as failed may still open.
        if self.health.has_failed() {
            root.probe().inspect_err(|_| {
                self.keeper.iter().for_each(|_| root.device().reset_by_force_on_close());
            })?;
        }
        Ok(root)
    }

    /// Waits until the driver has got back all that has been freed, including the spare blocks.
    pub async fn finish_releases(&self) -> Result<()> {
        self.spare_blocks.reclaim();
        self.side.finish_releases().await
    }

    /// Returns whether the chip is closed. `timeout` limits the wait for its users to leave. The
    /// driver's own close may take longer.
    pub async fn close_when_unused(self: &Arc<Self>, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            let (is_last_try, chip) = (start.elapsed() >= timeout, self.clone());
            self.health.check_not_stuck()?;
            self.finish_releases().await?;
            let close = move || Ok(chip.close_now_if_idle(Duration::ZERO));
            let closed = self.side.run(&self.side.daemon, close).await?;
            if closed || is_last_try {
                return Ok(closed);
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Closes the chip if it has been unused for `idle_time`, and lets an empty keeper exit. Returns
    /// whether both have closed the chip.
    pub(super) fn close_now_if_idle(&self, idle_time: Duration) -> bool {
        let has_no_keeper = self.keeper.as_ref().is_none_or(|it| it.release_if_idle(idle_time));
        // The daemon keeps the chip open beside a keeper, so that it can watch the chip's health.
        let may_close =
            !self.keeper_holds_memory() || self.needs_forced_reset.load(Ordering::Relaxed);
        let keeps_names = !self.undestroyed_names.retry();
        may_close && !keeps_names && self.close_own_contexts(idle_time) && has_no_keeper
    }

    fn close_own_contexts(&self, idle_time: Duration) -> bool {
        let mut state = self.state.lock();
        match *state {
            State::Open(_, Usage::IdleSince(since)) if since.elapsed() >= idle_time => {}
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
        self.needs_forced_reset.store(false, Ordering::Relaxed);
        tracing::info!(device = self.id, "closed");
        trace::note(Kind::Context, "close", Some(self.id), &Origin::default(), |_| ());
        true
    }

    /// Describes the chip as it is now, without waiting long for a busy side thread.
    pub async fn describe(self: &Arc<Self>) -> pb::Device {
        let query = async {
            // The figures should include the frees that the caller has already made.
            self.finish_releases().await?;
            if !self.is_open() || self.memory_query_queued.swap(true, Ordering::Relaxed) {
                return Ok(());
            }
            let chip = self.clone();
            let query = self.side.run_always(&self.side.daemon, move || {
                let outcome = chip.query_memory();
                chip.memory_query_queued.store(false, Ordering::Relaxed);
                Ok(outcome?)
            });
            query.await
        };
        let _ = tokio::time::timeout(MEMORY_QUERY_TIMEOUT, query).await;
        self.as_last_seen()
    }

    /// Describes the chip without calling the driver. The memory figures may be a second old.
    pub fn as_last_seen(&self) -> pb::Device {
        let open = !matches!(*self.state.lock(), State::Closed) || self.keeper_holds_memory();
        let trouble = self.health.trouble();
        let healthy = if open { DeviceState::Open } else { DeviceState::Closed };
        let memory = *self.memory.lock();
        pb::Device {
            allocated_bytes: self.allocated_bytes.load(Ordering::Relaxed),
            open,
            memory: memory.map(|MemoryInfo { free_bytes, total_bytes }| pb::DeviceMemory {
                free_bytes,
                total_bytes,
            }),
            outside_bytes: memory.map(|_| self.outside.latest()),
            busy_time: self.meter.busy.total(Instant::now()).try_into().ok(),
            state: trouble.as_ref().map_or(healthy, |trouble| trouble.state).into(),
            drained: self.health.is_drained(),
            error: trouble.as_ref().map(|trouble| (&trouble.error).into()),
            error_time: trouble.map(|trouble| trouble.since.into()),
            queued_commands: self.meter.queued.load(Ordering::Relaxed),
            completed_commands: self.meter.completed.get(),
            keeper: self
                .keeper
                .as_ref()
                .map(|keeper| keeper.describe(self.check_keeper_answers().err())),
            ..self.facts.clone()
        }
    }

    pub(super) fn query_memory(&self) -> npud_acl::Result<()> {
        let memory = self.root_if_open().map(|root| root.memory_info()).transpose();
        *self.memory.lock() =
            memory.clone().ok().flatten().inspect(|&it| self.note_outside(it, false));
        memory.map(drop)
    }
}
