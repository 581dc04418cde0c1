//! Streams: which context may use a stream, and what its queries report.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::engine::{Queue, Task, Work};
use crate::error::{Result, ensure};
use crate::faults;
use crate::host::Resource;
use crate::runtime::context::Health;
use crate::runtime::device::Chip;
use crate::runtime::handles::Handle;
use crate::sim::Sim;
use crate::{Cann, Soc};

const ABORT_TIME: Duration = Duration::from_millis(10);

pub(crate) struct Stream {
    pub chip: Arc<Chip>,
    pub context: Handle,
    pub queue: Arc<Queue>,
    id: i32,
    /// Made with a priority or flags.
    pub is_configured: bool,
}

impl Sim {
    pub fn new_stream(
        &self,
        chip: &Arc<Chip>,
        context: Handle,
        health: &Arc<Health>,
        is_configured: bool,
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
            is_configured,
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

    /// The stream, for a call that any current context may make. Null is the default stream.
    fn any_stream(&self, handle: Handle) -> Result<(Arc<Stream>, Handle)> {
        let named = (handle != 0).then(|| self.streams.get(handle)).transpose()?;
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
        let configured = priority != 0 || flags != 0;
        let stream = self.new_stream(&context.chip, context.handle, &context.health, configured)?;
        Ok(self.streams.add(stream))
    }

    /// Like the real call, it ignores the bits that its release does not know.
    fn check_stream_flags(&self, flags: u32) -> Result {
        const PERSISTENT: u32 = 4;
        const HUGE: u32 = 8;
        const CPU_SCHEDULE: u32 = 16;
        const DEVICE_USE_ONLY: u32 = 32;

        let flags = flags & if self.machine.cann == Cann::V8_1 { 0x3 } else { 0x3F };
        let possible = flags & HUGE == 0 || self.machine.soc != Soc::Ascend310P;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 310P has no huge streams");
        let alone = flags & DEVICE_USE_ONLY == 0 || flags == DEVICE_USE_ONLY;
        ensure!(alone, RT_PARAM_INVALID, "DEVICE_USE_ONLY goes with no other flag");
        let ordinary = flags & (PERSISTENT | CPU_SCHEDULE | DEVICE_USE_ONLY) == 0;
        ensure!(
            ordinary,
            RT_FEATURE_NOT_SUPPORT,
            "model and device-side streams are not simulated"
        );
        Ok(())
    }

    pub fn stream_id(&self, handle: Handle) -> Result<i32> {
        match handle {
            0 => Ok(self.current_context()?.default_stream.id),
            _ => Ok(self.streams.get(handle)?.id),
        }
    }

    pub fn destroy_stream(&self, handle: Handle, force: bool) -> Result {
        let stream = self.own_stream(handle)?;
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
        let task = Task::new(work, faults::current_call_must_fault());
        self.unless_chip_failed(stream, stream.chip.engine.submit(&stream.queue, task))
    }

    pub fn wait_for(&self, stream: &Stream) -> Result {
        self.unless_chip_failed(stream, stream.chip.engine.synchronize(&stream.queue))
    }

    pub fn synchronize_stream(&self, handle: Handle) -> Result {
        self.wait_for(&self.any_stream(handle)?.0)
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
