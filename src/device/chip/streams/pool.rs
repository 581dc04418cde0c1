//! Lends out a chip's CANN streams. A healthy stream returns to the pool, and a failed one is destroyed.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use npud_acl::{Event, EventKind, StreamConfig};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::MOST_IDLE_STREAMS;
use super::cann_stream::CannStream;
use crate::device::chip::open::OpenChip;
use crate::device::chip::threads::{self, Heartbeat};
use crate::error::Result;

/// A share of a chip's hardware streams or of a quota, which is returned together with the stream.
pub type Slot = Arc<dyn Send + Sync>;

/// A stream that is in use. Dropping it is quick on any thread. If it may have unfinished work,
/// call [`discard`](Self::discard) instead, which also keeps that work's memory.
pub struct PooledStream {
    stream: Option<CannStream>,
    pub chip: Arc<OpenChip>,
    /// A stream stays in the compute group that was selected when it was made.
    group: Option<u32>,
    slots: Vec<Slot>,
}

impl PooledStream {
    pub async fn take(chip: Arc<OpenChip>, config: StreamConfig, slots: Vec<Slot>) -> Result<Self> {
        let (stream, group) = {
            let mut idle = chip.resources.idle_streams.lock();
            (idle.pop_if(|_| config == StreamConfig::default()), *chip.selected_group.lock())
        };
        if stream.is_some() {
            return Ok(Self { stream, chip, group, slots });
        }
        let creation = chip.acquire(move |chip| {
            let group = *chip.selected_group.lock();
            // Idle streams have no slots, so a new stream is made only when there is none or in its place.
            let idle = chip.resources.idle_streams.lock().pop();
            if let Some(idle) = idle.filter(|idle| idle.config == config) {
                return Ok(Self { stream: Some(idle), chip, group, slots });
            }
            let stream =
                CannStream::new(chip.root().device(), config, chip.streams.events_per_stream)?;
            Ok(Self { stream: Some(stream), chip, group, slots })
        });
        creation.await
    }

    pub fn record_event(&mut self, kind: EventKind) -> npud_acl::Result<Event> {
        let stream = self.stream.as_mut().expect("only the teardown takes the stream");
        stream.record(kind, self.chip.root())
    }

    /// Stops the queued work, destroys the stream and its context, and only then drops `in_use`,
    /// which holds the memory of that work. The future ends after that.
    ///
    /// This runs on a thread of its own. An abort can take a minute, and on a chip that cannot
    /// abort it takes as long as the kernel.
    pub fn discard<T: Send + 'static>(mut self, in_use: T) -> impl Future<Output = ()> + use<T> {
        let ((done, discarded), chip) = (oneshot::channel::<()>(), self.chip.clone());
        let teardown = move |heartbeat: &Heartbeat| {
            let device = self.chip.id;
            if self.stop(device, heartbeat) {
                heartbeat.watch(|| drop((self.stream.take(), in_use, self, done)));
            } else {
                tracing::error!(
                    device,
                    "a stream would not stop; its memory stays until the daemon exits"
                );
                std::mem::forget((in_use, self, done));
            }
        };
        // A thread that cannot start drops its closure, so the teardown waits in a shared slot.
        let (teardown, watched) = (Arc::new(Mutex::new(Some(teardown))), chip.user.0.clone());
        let run = move || {
            let heartbeat = Arc::new(Heartbeat::default());
            watched.abort_threads.lock().push(heartbeat.clone());
            teardown.lock().take().into_iter().for_each(|teardown| teardown(&heartbeat));
            heartbeat.watch(npud_acl::leave_context);
            watched.abort_threads.lock().retain(|other| !Arc::ptr_eq(other, &heartbeat));
        };
        if threads::spawn(chip.id, "abort", run.clone()).is_err() {
            chip.side.post(&chip.owner, run);
        }
        async move { discarded.await.unwrap_or_default() }
    }
}

impl Deref for PooledStream {
    type Target = CannStream;

    fn deref(&self) -> &CannStream {
        self.stream.as_ref().expect("only the teardown takes the stream")
    }
}

impl DerefMut for PooledStream {
    fn deref_mut(&mut self) -> &mut CannStream {
        self.stream.as_mut().expect("only the teardown takes the stream")
    }
}

impl Drop for PooledStream {
    fn drop(&mut self) {
        let Some(stream) = self.stream.take() else { return };
        let mut idle = self.chip.resources.idle_streams.lock();
        if stream.config == StreamConfig::default()
            && !stream.has_work
            && self.group == *self.chip.selected_group.lock()
            && idle.len() < MOST_IDLE_STREAMS
        {
            idle.push(stream);
        } else {
            let in_order = (stream, std::mem::take(&mut self.slots), self.chip.clone());
            self.chip.side.release(&self.chip.owner, in_order);
        }
    }
}
