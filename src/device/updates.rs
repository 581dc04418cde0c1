//! Updates of signal words. A word's own worker applies them, one at a time.
//!
//! SET is a 4-byte copy. ADD is an int32 reduce where the chip takes one, because the device then
//! adds in place; elsewhere it is a read and a write.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::{DeviceMemory, Pages};
use tokio::sync::oneshot;

use super::waits::Waits;
use super::{Command, NO_LANE, Place, Tenant, Update, UpdateOp};
use crate::error::{Code, Result};

pub struct Updates {
    /// The chip has one addend, so it runs one reduce at a time: that of the first of these.
    queued: VecDeque<Pending>,
    reducing: Option<(BoxFuture<'static, Result<()>>, Waker)>,
    /// How many are queued for each word, by address. A SET of any other word need not wait.
    queued_for: HashMap<u64, usize>,
    chip_reduces: bool,
    /// An update that has begun must end, even if its sender's lease does.
    tenant: Arc<Tenant>,
}

struct Pending {
    update: Update,
    reply: oneshot::Sender<Result<()>>,
}

impl Default for Updates {
    fn default() -> Self {
        Self {
            queued: VecDeque::new(),
            reducing: None,
            queued_for: HashMap::new(),
            chip_reduces: true,
            tenant: Tenant::new(),
        }
    }
}

impl Updates {
    pub fn receive(
        &mut self,
        update: Update,
        reply: oneshot::Sender<Result<()>>,
        waits: &mut Waits,
    ) {
        let pending = Pending { update, reply };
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
                    (
                        reduce(word.clone(), *value, self.tenant.clone()).boxed(),
                        word.chip().worker.waker(NO_LANE),
                    )
                });
                let Poll::Ready(outcome) = reduction.poll_unpin(&mut Context::from_waker(waker))
                else {
                    return;
                };
                self.reducing = None;
                match outcome {
                    // In both cases nothing was queued.
                    Err(error)
                        if matches!(
                            error.code(),
                            Code::Unimplemented | Code::ResourceExhausted
                        ) =>
                    {
                        self.chip_reduces = error.code() != Code::Unimplemented;
                        apply_from_host(update, waits)
                    }
                    outcome => outcome.inspect(|()| waits.notify(word, || word.read_word())),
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
        self.update.word.buffer.address() + self.update.word.offset
    }

    fn finish(self, outcome: Result<()>) {
        self.update.conclude(&outcome);
        let _ = self.reply.send(outcome);
    }
}

fn apply_from_host(Update { word, op, value, .. }: &Update, waits: &mut Waits) -> Result<()> {
    let value = match op {
        UpdateOp::Set => *value,
        UpdateOp::Add => word.read_word()?.wrapping_add(*value),
    };
    word.write_now(&value.to_le_bytes())?;
    waits.notify(word, || Ok(value));
    Ok(())
}

async fn reduce(word: Place, value: i32, tenant: Arc<Tenant>) -> Result<()> {
    let chip = word.chip().clone();
    let addend = match chip.addend.get() {
        Some(addend) => addend,
        None => {
            let root = chip.root.clone();
            let memory =
                chip.side.run(move || Ok(DeviceMemory::allocate(&root, 4, Pages::Any)?)).await?;
            chip.addend.get_or_init(|| memory)
        }
    };
    addend.write(0, &value.to_le_bytes())?;
    Command::Reduce(word).run(&tenant).await.map(drop)
}
