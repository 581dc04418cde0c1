//! Updates of signal words. The worker of a word's chip applies them, one at a time.
//!
//! SET is a 4-byte copy. ADD is an int32 reduce if the chip supports that, because the device then
//! adds in place. On other chips it is a read and a write.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::{DeviceMemory, Pages};
use tokio::sync::oneshot;

use super::waits::Waits;
use crate::device::command::{Command, Place, Update, UpdateOp};
use crate::device::exec::inbox::{NO_LANE, SchedulingGroup, Workers};
use crate::device::exec::job::DedupGuard;
use crate::error::{Code, Error, Result};

pub struct Updates {
    /// The chip has one addend, so only the first of these updates runs its reduce.
    queued: VecDeque<Pending>,
    reducing: Option<(BoxFuture<'static, Result<()>>, Waker)>,
    /// The number of queued updates for each address. A SET of any other word does not have to wait.
    queued_for: HashMap<u64, usize>,
    chip_reduces: bool,
    /// An update that has begun must finish, even if its sender's lease ends.
    group: Arc<SchedulingGroup>,
}

pub struct Pending {
    pub update: Update,
    pub dedup: Option<DedupGuard>,
    pub reply: oneshot::Sender<Result<()>>,
}

impl Updates {
    pub fn new(workers: &Workers) -> Self {
        Self {
            queued: VecDeque::new(),
            reducing: None,
            queued_for: HashMap::new(),
            chip_reduces: true,
            group: SchedulingGroup::new(workers),
        }
    }

    pub fn receive(&mut self, pending: Pending, waits: &mut Waits) {
        if self.needs_reduce(&pending) || self.queued_for.contains_key(&pending.address()) {
            *self.queued_for.entry(pending.address()).or_default() += 1;
            self.queued.push_back(pending);
        } else {
            let outcome = apply_from_host(&pending.update, waits);
            pending.finish(outcome);
        }
    }

    fn needs_reduce(&self, pending: &Pending) -> bool {
        self.chip_reduces && pending.update.op == UpdateOp::Add
    }

    pub fn advance(&mut self, waits: &mut Waits) {
        while let Some(first) = self.queued.front() {
            let update @ Update { word, value, .. } = &first.update;
            let outcome = if self.needs_reduce(first) {
                let (reduction, waker) = self.reducing.get_or_insert_with(|| {
                    let waker = self.group.workers.waker(word.chip().id, NO_LANE);
                    (reduce(word.clone(), *value, self.group.clone()).boxed(), waker)
                });
                let Poll::Ready(outcome) = reduction.poll_unpin(&mut Context::from_waker(waker))
                else {
                    return;
                };
                self.reducing = None;
                match outcome.as_ref().map_err(Error::code) {
                    // In both cases, nothing was queued.
                    Err(code @ (Code::Unimplemented | Code::ResourceExhausted)) => {
                        self.chip_reduces = code != Code::Unimplemented;
                        apply_from_host(update, waits)
                    }
                    _ => outcome.inspect(|()| waits.notify(word, || word.read_word())),
                }
            } else {
                apply_from_host(update, waits)
            };
            let address = first.address();
            if let Some(count) = self.queued_for.remove(&address).filter(|&count| count > 1) {
                self.queued_for.insert(address, count - 1);
            }
            if let Some(first) = self.queued.pop_front() {
                first.finish(outcome);
            }
        }
    }
}

impl Pending {
    fn address(&self) -> u64 {
        self.update.word.address()
    }

    fn finish(self, outcome: Result<()>) {
        // The update has reached its word, so a retry must not apply it again, whatever the outcome.
        self.dedup.into_iter().for_each(|mut slot| *slot = Some(outcome.clone()));
        drop(self.update);
        let _ = self.reply.send(outcome);
    }
}

fn apply_from_host(Update { word, op, value }: &Update, waits: &mut Waits) -> Result<()> {
    let value = match op {
        UpdateOp::Set => *value,
        UpdateOp::Add => word.read_word()?.wrapping_add(*value),
    };
    word.write_now(&value.to_le_bytes())?;
    waits.notify(word, || Ok(value));
    Ok(())
}

async fn reduce(word: Place, value: i32, group: Arc<SchedulingGroup>) -> Result<()> {
    let chip = word.chip().clone();
    let addend = match chip.resources.addend.get() {
        Some(addend) => addend,
        None => {
            let allocation =
                chip.on_side_thread(|it| Ok(DeviceMemory::allocate(it.root(), 4, Pages::Any)?));
            let memory = allocation.await?;
            chip.resources.addend.get_or_init(|| memory)
        }
    };
    addend.write(0, &value.to_le_bytes())?;
    group.run(Command::Reduce(word)).await.map(drop)
}
