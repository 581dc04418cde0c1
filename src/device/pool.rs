//! Where device queues come from, and where they go: back to the pool, or to be torn down.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use npud_acl::code::RT_STREAM_ABORT;
use npud_acl::{Stream, StreamConfig};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::queue::{DeviceQueue, Equipment};
use super::{Command, OpenChip};
use crate::error::Result;

const MOST_IDLE_QUEUES: usize = 32;

/// Making a context is slow, so healthy queues are kept for the next call.
pub type IdleQueues = Mutex<Vec<DeviceQueue>>;

/// A share of a chip's hardware streams. It is returned when the queue is.
pub type Slot = Arc<OwnedSemaphorePermit>;

/// A queue in use. Dropping it is quick on any thread.
pub struct BorrowedQueue {
    queue: Option<DeviceQueue>,
    pub chip: Arc<OpenChip>,
    /// A stream stays in the compute group that was selected when it was made.
    group: Option<u32>,
    _slots: Vec<Slot>,
}

impl BorrowedQueue {
    pub async fn take(chip: Arc<OpenChip>, config: StreamConfig, slots: Vec<Slot>) -> Result<Self> {
        let (queue, group) = {
            let mut idle = chip.idle_queues.lock();
            (idle.pop_if(|_| config == StreamConfig::default()), *chip.selected_group.lock())
        };
        if queue.is_some() {
            return Ok(Self { queue, chip, group, _slots: slots });
        }
        let open = chip.clone();
        let creation = chip.side.run(move || {
            let group = *open.selected_group.lock();
            Ok(Self {
                group,
                queue: Some(DeviceQueue::new(open.root.device(), config)?),
                chip: open,
                _slots: slots,
            })
        });
        creation.await
    }

    /// Lends the idle queue to the side thread, to get the memory that it lacks.
    pub async fn equipped(mut self, equipment: Equipment) -> Result<Self> {
        if self.has(equipment) {
            return Ok(self);
        }
        self.chip.clone().side.run(move || self.equip(equipment).map(|()| self)).await
    }

    /// Stops whatever is queued, destroys the queue and its context, and only then drops
    /// `commands`, whose memory the device may be using. The future ends after that.
    ///
    /// This gets a thread of its own: an abort can take a minute, and a chip that cannot abort
    /// takes as long as its kernel.
    pub fn scrap(mut self, commands: Vec<Command>) -> impl Future<Output = ()> + Send + use<> {
        let (done, scrapped) = oneshot::channel::<()>();
        let chip = self.chip.clone();
        let teardown = move || {
            if let Some(mut queue) = self.queue.take()
                && let Err(error) = abort(&mut queue.stream)
            {
                // On a chip that never can, each faulting kernel would otherwise be a warning.
                if !error.is_unsupported() || matches!(queue.stream.poll(), Ok(false)) {
                    tracing::warn!(device = self.chip.id, %error, "could not abort a stream; its memory stays until it ends");
                }
                // A fault has halted the stream. But an abort that failed half-way only ends the
                // wait, and the kernel may run on.
                if queue
                    .stream
                    .synchronize()
                    .is_err_and(|error| error.code() == Some(RT_STREAM_ABORT))
                {
                    tracing::error!(
                        device = self.chip.id,
                        "a stream would not stop; its memory stays until the daemon exits"
                    );
                    return std::mem::forget((queue, commands, self, done));
                }
            }
            drop((commands, self, done));
        };
        // A thread that cannot start drops its closure, so the work waits in a shared slot.
        let teardown = Arc::new(Mutex::new(Some(teardown)));
        let run = move || {
            teardown.lock().take().into_iter().for_each(|teardown| teardown());
            npud_acl::leave_context();
        };
        if thread::Builder::new().name(format!("npu{}-abort", chip.id)).spawn(run.clone()).is_err()
        {
            chip.side.post(run);
        }
        async move { scrapped.await.unwrap_or_default() }
    }
}

/// A call that could not enter the context tells nothing of the stream, which may be running.
fn abort(stream: &mut Stream) -> npud_acl::Result<()> {
    loop {
        match stream.abort() {
            Err(npud_acl::Error::Call { function: "aclrtSetCurrentContext", .. }) => {
                thread::sleep(Duration::from_millis(100));
            }
            outcome => return outcome,
        }
    }
}

impl Deref for BorrowedQueue {
    type Target = DeviceQueue;

    fn deref(&self) -> &DeviceQueue {
        self.queue.as_ref().expect("only teardown takes the queue")
    }
}

impl DerefMut for BorrowedQueue {
    fn deref_mut(&mut self) -> &mut DeviceQueue {
        self.queue.as_mut().expect("only teardown takes the queue")
    }
}

impl Drop for BorrowedQueue {
    fn drop(&mut self) {
        let Some(queue) = self.queue.take() else { return };
        let mut idle = self.chip.idle_queues.lock();
        if queue.is_idle()
            && queue.config == StreamConfig::default()
            && self.group == *self.chip.selected_group.lock()
            && idle.len() < MOST_IDLE_QUEUES
        {
            idle.push(queue);
        } else {
            let in_order = (queue, self.chip.clone());
            self.chip.side.post(move || drop(in_order));
        }
    }
}
