//! Streams: their handles, and which context may use each.

mod queue;
mod step;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use npud_client::StreamOptions;
use npud_shim::{Handle, Handles, LEAST_PRIORITY, Result, code, ensure};
use parking_lot::Mutex;

pub use self::queue::{Health, Marker, Queue};
pub use self::step::{Flag, RaiseOnDrop, Step};
use crate::chip::Chip;
use crate::codes::OrCode;
use crate::context;
use crate::session::{call, wait};

const FAST_LAUNCH: u32 = 1;
const FAST_SYNC: u32 = 2;
/// CANN ignores the other bits.
const KNOWN_FLAGS: u32 = 0x3F;

static STREAMS: LazyLock<Handles<Stream>> = LazyLock::new(|| Handles::new("stream"));

/// Is told of each stream just after its creation (`true`), and just before its destruction.
pub type Observer = Arc<dyn Fn(Handle, bool) + Send + Sync>;
pub static OBSERVERS: Mutex<BTreeMap<Vec<u8>, Observer>> = Mutex::new(BTreeMap::new());

pub struct Stream {
    pub chip: &'static Chip,
    pub context: Handle,
    pub queue: Arc<Queue>,
    pub id: i32,
    pub priority: u32,
    pub flags: u32,
    handle: Handle,
    stops_on_failure: AtomicBool,
}

impl Stream {
    fn add(
        chip: &'static Chip,
        (context, health): (Handle, &Arc<Health>),
        priority: u32,
        flags: u32,
    ) -> Result<Handle> {
        let (fast_launch, fast_sync) = (flags & FAST_LAUNCH != 0, flags & FAST_SYNC != 0);
        let created =
            chip.device.create_stream_with(StreamOptions { priority, fast_launch, fast_sync });
        let remote = call(async {
            let remote = created.await.or_exhausted(code::RT_NO_STREAM_RESOURCE)?;
            remote.set_fault_mode(Some(true)).await.or_code().map(|_| remote)
        })?;
        let (queue, handle) = (Queue::new(remote, health.clone()), STREAMS.reserve());
        let mut taken = chip.stream_ids.lock();
        let id = (0..).find(|id| !taken.contains(id)).unwrap_or_default();
        taken.insert(id);
        let stops_on_failure = AtomicBool::new(false);
        let stream = Self { chip, context, queue, id, priority, flags, handle, stops_on_failure };
        STREAMS.insert(handle, Arc::new(stream));
        Ok(handle)
    }

    pub fn create_default(
        chip: &'static Chip,
        context: Handle,
        health: &Arc<Health>,
    ) -> Result<Handle> {
        Self::add(chip, (context, health), 0, 0)
    }

    pub fn submit(&self, step: Step) -> Result {
        // The future is large, and the runtime would move it several times.
        wait(pin!(self.queue.submit(step)))
    }

    pub fn set_failure_mode(&self, stops: bool) -> Result {
        let stopped = self.stops_on_failure.fetch_or(stops, Ordering::Relaxed);
        ensure!(
            stops || !stopped,
            RT_FEATURE_NOT_SUPPORT,
            "a stream cannot leave stop-on-failure mode"
        );
        if stops && !stopped {
            self.queue.health.stop_on_failure();
            // In a context that has failed, no later work runs anyway.
            let _ = self.submit(Step::StopAfterFaults);
        }
        Ok(())
    }
}

fn tell_observers(stream: Handle, is_new: bool) {
    // An observer may call ACL, so it runs with no lock held.
    let observers = OBSERVERS.lock().clone();
    observers.values().for_each(|observer| observer(stream, is_new));
}

pub fn create(priority: u32, flags: u32) -> Result<Handle> {
    npud_shim::check_stream_flags(flags & KNOWN_FLAGS)?;
    let (context, priority) = (context::current()?, priority.min(LEAST_PRIORITY));
    let handle = Stream::add(
        context.chip,
        (context.handle, &context.health),
        priority,
        flags & KNOWN_FLAGS,
    )?;
    tell_observers(handle, true);
    Ok(handle)
}

/// The stream, for a call that needs no context unless it names the default stream with null.
pub fn named(handle: Handle) -> Result<Arc<Stream>> {
    STREAMS.get(if handle == 0 { context::current()?.default_stream } else { handle })
}

/// The stream, for a call that any current context may make.
pub fn any(handle: Handle) -> Result<Arc<Stream>> {
    named(handle).and_then(|stream| context::current().map(|_| stream))
}

/// The stream, for a call that needs the stream's own context to be current.
pub fn own(handle: Handle) -> Result<Arc<Stream>> {
    let stream = named(handle)?;
    let is_own = stream.context == context::current()?.handle;
    ensure!(is_own, RT_STREAM_CONTEXT, "stream {handle:#x} does not belong to the current context");
    Ok(stream)
}

pub fn all_where(matches: impl Fn(&Stream) -> bool) -> Vec<Arc<Stream>> {
    STREAMS.all_where(matches)
}

/// Also drops their work.
pub fn remove_where(matches: impl Fn(&Stream) -> bool) {
    // A free on another thread must still find a stream whose work is running.
    all_where(&matches).iter().for_each(|stream| stream.queue.abort());
    for stream in STREAMS.remove_where(matches) {
        stream.chip.stream_ids.lock().remove(&stream.id);
    }
}

pub fn destroy(handle: Handle, by_force: bool) -> Result {
    let stream = own(handle)?;
    let is_default = context::current()?.default_stream == handle;
    ensure!(!is_default, RT_PARAM_INVALID, "it is a default stream");
    tell_observers(handle, false);
    if !by_force {
        stream.queue.finish();
    }
    remove_where(|other| other.handle == handle);
    Ok(())
}

/// Waits for the streams of the current context only, and reports their first fault.
pub fn synchronize_device(deadline: Option<Instant>) -> Result {
    let context = context::current()?;
    let mut streams = all_where(|stream| stream.context == context.handle);
    streams.sort_by_key(|stream| stream.handle == context.default_stream);
    let mut outcome = Ok(());
    for stream in streams {
        match stream.queue.synchronize(deadline) {
            Err(failure) if failure.code == code::RT_STREAM_SYNC_TIMEOUT => return Err(failure),
            // Another thread has destroyed the stream.
            Err(_) if STREAMS.find(stream.handle).is_none() => {}
            waited => outcome = outcome.and(waited),
        }
    }
    outcome
}
