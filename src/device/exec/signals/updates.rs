//! Updates of signal words. The worker of a word's chip applies them, one at a time.
//!
//! SET is a 4-byte copy. ADD is an int32 reduce if the chip supports that, because the device then
//! adds in place. On other chips it is a read and a write.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::{DeviceMemory, Pages};
use tokio::sync::oneshot;

use super::waits::Waits;
use crate::device::chip::OpenChip;
use crate::device::command::{Command, Place, Update, UpdateOp};
use crate::device::exec::inbox::{NO_LANE, SchedulingGroup, Workers};
use crate::device::exec::job::DedupGuard;
use crate::device::memory::Pin;
use crate::device::turns::{FairQueue, WorkOwner};
use crate::error::{Code, Error, Result};

/// After this many queued updates, the worker gives the lanes their turns.
const UPDATES_PER_TURN: usize = 16;

pub struct Updates {
    /// These wait for the running reduce. The chip has one addend, so it runs one reduce at a time.
    queued: FairQueue<Pending>,
    reducing: Option<(Pending, BoxFuture<'static, Result<()>>, Waker)>,
    chip_reduces: bool,
    /// An update that has begun must finish, even if its sender's lease ends.
    group: Arc<SchedulingGroup>,
}

pub struct Pending {
    pub owner: Arc<WorkOwner>,
    pub update: Update,
    pub pin: Pin,
    pub dedup: Option<DedupGuard>,
    pub reply: oneshot::Sender<Result<()>>,
}

impl Updates {
    pub fn new(workers: &Workers) -> Self {
        let group = SchedulingGroup::new(workers);
        Self { queued: FairQueue::default(), reducing: None, chip_reduces: true, group }
    }

    pub fn receive(&mut self, pending: Pending, waits: &mut Waits) {
        let address = pending.update.word.position();
        let is_word_busy =
            self.reducing.as_ref().is_some_and(|it| it.0.update.word.position() == address);
        if is_word_busy || self.needs_reduce(&pending) {
            self.queued.push(pending.owner.id, pending);
        } else {
            pending.apply_from_host(waits);
        }
    }

    fn needs_reduce(&self, pending: &Pending) -> bool {
        self.chip_reduces && pending.update.op == UpdateOp::Add
    }

    /// Returns whether more updates can be applied without a pause.
    pub fn advance(&mut self, waits: &mut Waits) -> bool {
        for _ in 0..UPDATES_PER_TURN {
            if let Some((pending, mut reduce, waker)) = self.reducing.take() {
                let Poll::Ready(outcome) = reduce.poll_unpin(&mut Context::from_waker(&waker))
                else {
                    self.reducing = Some((pending, reduce, waker));
                    return false;
                };
                drop(reduce);
                self.finish_reduce(pending, outcome, waits);
            }
            let Some(next) = self.queued.pop() else { return false };
            if let Err(cause) = next.owner.check_alive() {
                let _ = next.reply.send(Err(cause));
            } else if self.needs_reduce(&next) {
                let (Update { word, value, .. }, pin) = (next.update.clone(), next.pin.clone());
                let waker = self.group.workers.waker(word.chip().id, NO_LANE);
                self.reducing =
                    Some((next, reduce(word, pin, value, self.group.clone()).boxed(), waker));
            } else {
                next.apply_from_host(waits);
            }
        }
        true
    }

    fn finish_reduce(&mut self, pending: Pending, outcome: Result<()>, waits: &mut Waits) {
        // With these two codes, nothing was queued.
        if let Err(code @ (Code::Unimplemented | Code::ResourceExhausted)) =
            outcome.as_ref().map_err(Error::code)
        {
            self.chip_reduces = code != Code::Unimplemented;
            return pending.apply_from_host(waits);
        }
        let word = &pending.update.word;
        let outcome = outcome.inspect(|()| waits.notify(word, || word.read_word(&pending.pin)));
        pending.finish(outcome);
    }
}

impl Pending {
    fn apply_from_host(self, waits: &mut Waits) {
        let Update { word, op, value } = &self.update;
        let value = match op {
            UpdateOp::Set => Ok(*value),
            UpdateOp::Add => word.read_word(&self.pin).map(|old| old.wrapping_add(*value)),
        };
        let written =
            value.and_then(|value| word.write_now(&self.pin, &value.to_le_bytes()).map(|()| value));
        let outcome = written.map(|value| waits.notify(word, || Ok(value)));
        self.finish(outcome);
    }

    fn finish(self, outcome: Result<()>) {
        // The update has reached its word, so a retry must not apply it again, whatever the outcome.
        self.dedup.into_iter().for_each(|mut slot| *slot = Some(outcome.clone()));
        drop((self.pin, self.update));
        let _ = self.reply.send(outcome);
    }
}

async fn reduce(word: Place, pin: Pin, value: i32, group: Arc<SchedulingGroup>) -> Result<()> {
    let chip = word.buffer.open_chip(&pin)?.clone();
    let addend = match chip.resources.addend.get() {
        Some(addend) => addend,
        None => {
            let allocate =
                |it: Arc<OpenChip>| Ok(DeviceMemory::allocate(it.root(), 4, Pages::Any)?);
            let memory = chip.on_behalf_of(&group.owner).on_side_thread(allocate).await?;
            chip.resources.addend.get_or_init(|| memory)
        }
    };
    addend.write(0, &value.to_le_bytes())?;
    group.run(Command::Reduce(word, pin)).await.map(drop)
}
