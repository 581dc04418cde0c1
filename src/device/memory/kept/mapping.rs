//! The daemon's own mapping of a keeper's block. It comes and goes, so each task pins the mapping
//! that it uses, and takes its address only when it is issued.
//!
//! Destroying a name unmaps the daemon too. So a new generation of the name first holds back new
//! tasks, then lets the issued ones end, and only then destroys the old name.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use npud_acl::{DeviceMemory, IpcName};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::block::Block;
use crate::device::chip::{DropOnSideThread, Loss, OpenChip};
use crate::device::memory::ipc_name::{Importer, revoked_during_attach};
use crate::device::turns::WorkOwner;
use crate::error::{Error, Result};
use crate::records::Key;

/// The issued tasks get this long to end before a name is destroyed. After that, they fault.
const DRAINING_TIME: Duration = Duration::from_secs(5);
/// A resident block is unmapped when no task has used it for one whole period of this length.
const IDLE_PERIOD: Duration = Duration::from_millis(500);

/// No device address is this high.
static NEXT_POSITION: AtomicU64 = AtomicU64::new(1 << 63);

pub struct Kept {
    /// Only the side thread drops the block, because that waits for the keeper.
    block: Option<Arc<Block>>,
    pub(in crate::device::memory) position: u64,
    pub(in crate::device::memory) loss: Arc<Loss>,
    runtime: Handle,
    state: Mutex<State>,
    settled: Notify,
}

#[derive(Default)]
struct State {
    /// New tasks pin this mapping.
    current: Option<Arc<Mapping>>,
    /// The last mapping of the present name, and a token that is cancelled when it has been closed.
    last: Option<(Weak<Mapping>, CancellationToken)>,
    /// This counts the requests to destroy the name.
    generation: u64,
    /// The requests up to this one have succeeded or failed.
    settled: u64,
    was_used: bool,
    has_idle_timer: bool,
    /// A worker has asked for the mapping, for its waits.
    is_requested: bool,
    request_failure: Option<(Error, Instant)>,
}

pub struct Mapping(DropOnSideThread<Import>);

/// The fields are dropped in order, so the import is closed before the block can be freed.
struct Import {
    memory: DeviceMemory,
    _closed: DropGuard,
    block: Arc<Block>,
}

impl Drop for Import {
    fn drop(&mut self) {
        self.block.chip.shared.addresses.remove(self.memory.address());
    }
}

impl Mapping {
    pub fn memory(&self) -> &DeviceMemory {
        &self.0.memory
    }

    pub fn chip(&self) -> &Arc<OpenChip> {
        &self.0.chip
    }
}

impl Deref for Kept {
    type Target = Block;

    fn deref(&self) -> &Block {
        self.shared_block()
    }
}

impl Kept {
    pub(super) fn new(block: Block, generation: u64) -> Result<Arc<Self>> {
        let keeper =
            block.chip.keeper.as_ref().ok_or_else(|| Error::internal("there is no keeper"))?;
        Ok(Arc::new(Self {
            position: NEXT_POSITION.fetch_add(block.mapped_size, Ordering::Relaxed),
            loss: Arc::default(),
            runtime: keeper.runtime.clone(),
            block: Some(Arc::new(block)),
            state: Mutex::new(State { generation, settled: generation, ..State::default() }),
            settled: Notify::new(),
        }))
    }

    fn shared_block(&self) -> &Arc<Block> {
        self.block.as_ref().expect("only drop takes the block")
    }

    /// Whether a daemon was killed between a revoke and the destruction of the name.
    pub fn has_revoked_name(&self) -> bool {
        let generation = self.state.lock().generation;
        self.has_name_older_than(generation)
    }

    pub(in crate::device::memory) fn check_usable(&self) -> Result<()> {
        self.loss.get().cloned().map_or_else(|| self.session.check_alive(), Err)
    }

    pub(in crate::device::memory) fn pin(&self) -> Option<Arc<Mapping>> {
        let mut state = self.state.lock();
        state.was_used = true;
        state.current.clone()
    }

    /// This is for a worker, which cannot wait. `None` means that it must try again later.
    pub(in crate::device::memory) fn pin_soon(self: &Arc<Self>) -> Result<Option<Arc<Mapping>>> {
        if let Some(mapping) = self.pin() {
            return Ok(Some(mapping));
        }
        let mut state = self.state.lock();
        // The wait that caused an older failure has ended by now.
        let failure = state.request_failure.take().filter(|(_, time)| time.elapsed() < IDLE_PERIOD);
        failure.map_or(Ok(()), |(error, _)| Err(error))?;
        if !std::mem::replace(&mut state.is_requested, true) {
            let kept = self.clone();
            self.runtime.spawn(async move {
                let failure = kept.map(&kept.owner).await.err().map(|it| (it, Instant::now()));
                let mut state = kept.state.lock();
                (state.is_requested, state.request_failure) = (false, failure);
            });
        }
        Ok(None)
    }

    pub(in crate::device::memory) async fn map(
        self: &Arc<Self>,
        owner: &Arc<WorkOwner>,
    ) -> Result<Arc<Mapping>> {
        loop {
            let generation = self.state.lock().generation;
            self.wait_until_settled(generation).await;
            self.check_usable()?;
            let (chip, kept) = (self.chip.open_for_kept(owner).await?, self.clone());
            let attempt = self.chip.side.run_always(owner, move || kept.map_now(chip, generation));
            if let Some(mapping) = attempt.await? {
                return Ok(mapping);
            }
            // The driver closes an import by its name, so two mappings of one name must not overlap.
            let last = self.state.lock().last.clone().filter(|(it, _)| it.upgrade().is_none());
            if let Some((_, closed)) = last {
                closed.cancelled().await;
            }
        }
    }

    /// Returns `None` if the name is changing, or if the last mapping is still being closed.
    fn map_now(
        self: &Arc<Self>,
        chip: Arc<OpenChip>,
        generation: u64,
    ) -> Result<Option<Arc<Mapping>>> {
        if self.state.lock().generation != generation {
            return Ok(None);
        }
        // This repeats a destruction that has failed.
        self.destroy_old_name(generation)?;
        let last = self.state.lock().last.clone().filter(|(_, closed)| !closed.is_cancelled());
        let Some(mapping) =
            last.map_or_else(|| self.import(chip, generation).map(Some), |it| Ok(it.0.upgrade()))?
        else {
            return Ok(None);
        };
        let mut state = self.state.lock();
        if state.generation != generation {
            return Ok(None);
        }
        (state.current, state.was_used, state.request_failure) =
            (Some(mapping.clone()), true, None);
        self.start_idle_timer(&mut state);
        Ok(Some(mapping))
    }

    fn import(&self, chip: Arc<OpenChip>, generation: u64) -> Result<Arc<Mapping>> {
        let name = self.whitelist_daemon(generation, chip.root().acl().bare_tgid()?)?;
        let memory = DeviceMemory::import(chip.root(), &name, self.mapped_size)?;
        chip.shared.addresses.insert(memory.address(), memory.size(), &self.loss)?;
        let closed = CancellationToken::new();
        let import = Import {
            memory,
            _closed: closed.clone().drop_guard(),
            block: self.shared_block().clone(),
        };
        let mapping = Arc::new(Mapping(DropOnSideThread::new(chip, import, vec![])));
        self.state.lock().last = Some((Arc::downgrade(&mapping), closed));
        Ok(mapping)
    }

    /// The mapping closes when the tasks that have pinned it have ended.
    pub fn unmap(&self) {
        self.state.lock().current = None;
    }

    /// A resident block is unmapped while it is idle, so that a stray kernel cannot reach it.
    pub fn set_resident(self: &Arc<Self>, is_resident: bool) {
        self.shared_block().set_resident(is_resident);
        self.start_idle_timer(&mut self.state.lock());
    }

    fn start_idle_timer(self: &Arc<Self>, state: &mut State) {
        if !self.is_resident() || state.current.is_none() || state.has_idle_timer {
            return;
        }
        state.has_idle_timer = true;
        let kept = Arc::downgrade(self);
        self.runtime.spawn(async move {
            loop {
                tokio::time::sleep(IDLE_PERIOD).await;
                let Some(kept) = kept.upgrade() else { return };
                let mut state = kept.state.lock();
                if !std::mem::take(&mut state.was_used) {
                    (state.current, state.has_idle_timer) = (None, false);
                    return;
                }
            }
        });
    }

    async fn wait_until_settled(&self, generation: u64) {
        loop {
            let settled = self.settled.notified();
            if self.state.lock().settled >= generation {
                return;
            }
            settled.await;
        }
    }

    pub(in crate::device::memory) fn whitelist(
        self: &Arc<Self>,
        owner: &Arc<WorkOwner>,
        importer: Importer,
    ) -> impl Future<Output = Result<IpcName>> + use<> {
        let (kept, owner, generation) = (self.clone(), owner.clone(), self.state.lock().generation);
        async move {
            kept.wait_until_settled(generation).await;
            let chip = kept.chip.clone();
            let whitelisting = chip.side.run(&owner, move || {
                kept.check_usable()?;
                if kept.state.lock().generation != generation {
                    return Err(revoked_during_attach());
                }
                kept.destroy_old_name(generation)?;
                kept.shared_block().whitelist(generation, importer)
            });
            whitelisting.await
        }
    }

    /// Notes the revoke at once, so that it reaches the keeper together with the records that were
    /// changed before it. The name is destroyed even if the future is dropped.
    pub(in crate::device::memory) fn destroy_name(
        self: &Arc<Self>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let mut state = self.state.lock();
        (state.generation, state.current) = (state.generation + 1, None);
        let (kept, generation) = (self.clone(), state.generation);
        self.write(&Key::Revocation, &generation);
        let closed = state.last.as_ref().map(|(_, closed)| closed.clone());
        let destruction = self.runtime.spawn(async move {
            // If the keeper has ended, the name has ended too.
            let _ = kept.save().await;
            if let Some(closed) = closed.filter(|_| kept.session.check_alive().is_ok()) {
                let _ = tokio::time::timeout(DRAINING_TIME, closed.cancelled()).await;
            }
            let block = kept.clone();
            let destroy = move || block.destroy_old_name(generation);
            let outcome = kept.chip.side.run_always(&kept.owner, destroy).await;
            let mut state = kept.state.lock();
            state.settled = state.settled.max(generation);
            kept.settled.notify_waiters();
            outcome
        });
        async { destruction.await? }
    }

    fn destroy_old_name(&self, generation: u64) -> Result<()> {
        if self.has_name_older_than(generation) {
            self.destroy_name_older_than(generation)?;
            self.state.lock().last = None;
        }
        Ok(())
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.charges.iter().for_each(|charge| charge.begin_release());
        // Both releases are queued now, so an allocation that finds no room waits for both.
        self.unmap();
        let (chip, owner) = (self.chip.clone(), self.owner.clone());
        chip.side.release(&owner, self.block.take());
    }
}
