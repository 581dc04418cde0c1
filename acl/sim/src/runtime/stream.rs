//! Streams: which context may use a stream, and what its queries report.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use npud_shim::{Handle, Result, code, ensure};
pub(crate) use npud_shim::{LEAST_PRIORITY, deadline};

use crate::engine::{Queue, Task, Work};
use crate::faults;
use crate::host::Resource;
use crate::runtime::context::Health;
use crate::runtime::device::Chip;
use crate::runtime::exception::{TaskId, note_submitted};
use crate::sim::Sim;
use crate::{Cann, Soc};

const ABORT_TIME: Duration = Duration::from_millis(10);
/// The handle of a default stream is its context's handle plus this, which no other handle is.
pub(crate) const DEFAULT_STREAM_OFFSET: Handle = 8;

pub(crate) struct Stream {
    pub chip: Arc<Chip>,
    pub context: Handle,
    pub queue: Arc<Queue>,
    id: i32,
    next_task: AtomicU32,
    pub config: StreamConfig,
    pub checks_overflow: AtomicBool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct StreamConfig {
    pub priority: u32,
    pub flags: u32,
}

/// Is told of each stream just after its creation (`true`), and just before its destruction.
pub(crate) type StreamObserver = Arc<dyn Fn(Handle, bool) + Send + Sync>;

impl Sim {
    pub fn new_stream(
        &self,
        chip: &Arc<Chip>,
        context: Handle,
        health: &Arc<Health>,
        config: StreamConfig,
    ) -> Result<Arc<Stream>> {
        let (id, limit) = (chip.id, self.machine.soc.streams_per_chip());
        ensure!(
            self.host.claim(Resource::Streams, id, 1, limit),
            RT_NO_STREAM_RESOURCE,
            "all {limit} streams of device {id} are in use"
        );
        let mut taken = chip.stream_ids.lock();
        let lowest_free = taken.iter().fold(0, |free, &used| free + i32::from(used == free));
        taken.insert(lowest_free);
        Ok(Arc::new(Stream {
            id: lowest_free,
            next_task: AtomicU32::new(0),
            config,
            checks_overflow: AtomicBool::new(false),
            chip: chip.clone(),
            context,
            queue: chip.engine.add_queue(health.clone()),
        }))
    }

    /// Drops the queued tasks, and returns the stream's id to the chip.
    pub fn retire_stream(&self, stream: &Stream) {
        stream.chip.engine.remove_queue(&stream.queue);
        stream.chip.stream_ids.lock().remove(&stream.id);
        self.host.release(Resource::Streams, stream.chip.id, 1);
    }

    fn named_stream(&self, handle: Handle) -> Result<Arc<Stream>> {
        self.streams.get(handle).or_else(|unknown| {
            let context = self.contexts.find(handle.wrapping_sub(DEFAULT_STREAM_OFFSET));
            context.map(|context| context.default_stream.clone()).ok_or(unknown)
        })
    }

    /// The stream, for a call that any current context may make. Null is the default stream.
    pub fn any_stream(&self, handle: Handle) -> Result<(Arc<Stream>, Handle)> {
        let named = (handle != 0).then(|| self.named_stream(handle)).transpose()?;
        let context = self.current_context()?;
        let stream = named.unwrap_or_else(|| context.default_stream.clone());
        Ok((stream, context.handle))
    }

    /// The stream, for a call that needs the stream's own context to be current.
    pub fn own_stream(&self, handle: Handle) -> Result<Arc<Stream>> {
        let (stream, current) = self.any_stream(handle)?;
        ensure!(
            stream.context == current,
            RT_STREAM_CONTEXT,
            "stream {handle:#x} does not belong to the current context"
        );
        Ok(stream)
    }

    pub fn create_stream(&self, priority: u32, flags: u32) -> Result<Handle> {
        self.check_stream_flags(flags)?;
        let context = self.working_context()?;
        let config = StreamConfig { priority, flags };
        let stream = self.new_stream(&context.chip, context.handle, &context.health, config)?;
        let handle = self.streams.add(stream);
        self.tell_observers(handle, true);
        Ok(handle)
    }

    fn tell_observers(&self, stream: Handle, is_new: bool) {
        // An observer may call CANN, so it runs with no lock held.
        let observers: Vec<_> = self.stream_observers.lock().values().cloned().collect();
        observers.iter().for_each(|observer| observer(stream, is_new));
    }

    /// Like the real call, it ignores the bits that its release does not know.
    fn check_stream_flags(&self, flags: u32) -> Result {
        const HUGE: u32 = 8;

        let flags = flags & if self.machine.cann == Cann::V8_1 { 0x3 } else { 0x3F };
        let possible = flags & HUGE == 0 || self.machine.soc != Soc::Ascend310P;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 310P has no huge streams");
        npud_shim::check_stream_flags(flags)
    }

    pub fn stream_id(&self, handle: Handle) -> Result<i32> {
        match handle {
            0 => Ok(self.current_context()?.default_stream.id),
            _ => Ok(self.named_stream(handle)?.id),
        }
    }

    pub fn destroy_stream(&self, handle: Handle, force: bool) -> Result {
        let stream = self.own_stream(handle)?;
        ensure!(self.streams.find(handle).is_some(), RT_PARAM_INVALID, "it is a default stream");
        self.tell_observers(handle, false);
        if !force {
            stream.chip.engine.drain(&stream.queue);
        }
        self.streams.remove(handle)?;
        self.retire_stream(&stream);
        Ok(())
    }

    /// Reports the failure of the whole chip in place of any error that it caused.
    fn unless_chip_failed<T>(&self, stream: &Stream, outcome: Result<T>) -> Result<T> {
        self.devices.check_working(stream.chip.id)?;
        outcome
    }

    pub fn submit(&self, stream: &Stream, work: Work) -> Result {
        let number = stream.next_task.fetch_add(1, Ordering::Relaxed);
        let id = TaskId { stream: stream.id.cast_unsigned(), number };
        let task = Task::new(id, work, faults::current_call_must_fault());
        self.unless_chip_failed(stream, stream.chip.engine.submit(&stream.queue, task))?;
        note_submitted(id);
        Ok(())
    }

    pub fn wait_for(&self, stream: &Stream, deadline: Option<Instant>) -> Result {
        self.unless_chip_failed(stream, stream.chip.engine.synchronize(&stream.queue, deadline))
    }

    pub fn synchronize_stream(&self, handle: Handle, deadline: Option<Instant>) -> Result {
        self.wait_for(&self.any_stream(handle)?.0, deadline)
    }

    /// Waits for the streams of the current context only, and reports their first fault.
    pub fn synchronize_device(&self, deadline: Option<Instant>) -> Result {
        let context = self.working_context()?;
        let streams = self.streams.all_where(|stream| stream.context == context.handle);
        let mut outcome = Ok(());
        for stream in streams.iter().chain([&context.default_stream]) {
            match self.wait_for(stream, deadline) {
                // Another thread has destroyed the stream.
                Err(failure) if failure.code == code::RT_INVALID_HANDLE => {}
                Err(failure) if failure.code == code::RT_STREAM_SYNC_TIMEOUT => {
                    return Err(failure);
                }
                waited => outcome = outcome.and(waited),
            }
        }
        let is_alive = self.contexts.find(context.handle).is_some();
        ensure!(is_alive, RT_CONTEXT_NULL, "another thread destroyed the context during the wait");
        outcome
    }

    pub fn stream_is_idle(&self, handle: Handle) -> Result<bool> {
        let (stream, _) = self.any_stream(handle)?;
        // Read this first, because a fault is published before the progress that it causes.
        let idle = stream.queue.is_idle();
        self.unless_chip_failed(&stream, stream.queue.health.check().map(|()| idle))
    }

    pub fn abort_stream(&self, handle: Handle) -> Result {
        let stream = self.own_stream(handle)?;
        self.devices.check_working(stream.chip.id)?;
        let possible = self.machine.soc != Soc::Ascend310P;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 310P cannot abort a stream");
        // Work continues during the abort, so no memory is safe to free until the call returns.
        thread::sleep(ABORT_TIME);
        stream.chip.engine.abort(&stream.queue);
        Ok(())
    }

    pub fn set_failure_mode(&self, handle: Handle, mode: u64) -> Result {
        ensure!(mode <= 1, RT_PARAM_INVALID, "{mode} is not a failure mode");
        let stream = self.own_stream(handle)?;
        self.devices.check_working(stream.chip.id)?;
        if mode == 1 {
            stream.queue.stop_on_failure();
        }
        ensure!(
            mode == 1 || !stream.queue.stops_on_failure(),
            RT_FEATURE_NOT_SUPPORT,
            "a stream cannot leave stop-on-failure mode"
        );
        Ok(())
    }

    /// Whether any stream of any chip has matching work, running or waiting.
    pub fn is_queued(&self, matches: impl Fn(&Work) -> bool) -> bool {
        let mut chips = self.devices.open_chips();
        chips.any(|chip| chip.engine.holds(&matches))
    }
}
