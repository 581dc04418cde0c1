//! A CANN stream that is in use, and how far the device has got with its tasks.
//!
//! The runtime only reports whether a whole stream is idle. So tasks are grouped into segments, and
//! each segment but the newest ends in a marker, which is an event that can be polled.
//!
//! The lane keeps each job, and so all that its tasks use, until [`DeviceQueue::poll`] reports the
//! job as completed or [`DeviceQueue::discard`] has stopped it. The `unsafe` blocks rely on that.

#![allow(unsafe_code)]

mod staging;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use npud_acl::{DeviceRange, Event, EventKind, HostBytes, Patches, PinnedMemory, Stream};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::time::Instant;

pub use staging::STAGING_BYTES;
pub use steps::Suspects;

use self::staging::StagingRing;
use self::steps::IssuedSteps;
use crate::device::chip::PooledStream;
use crate::device::command::{BlockCopy, HostCopy, Launch};
use crate::device::memory::{HostBuffer, Pin, Timestamp};
use crate::error::{Because, Error, Reason, Result};

/// While fewer segments than this are unfinished, each task gets its own, so that reports are exact.
const EXACT_SEGMENTS: usize = 4;
const SEGMENT_TASKS: usize = 64;
/// Staging memory is released when its segment completes, so one segment should not hold much.
const SEGMENT_STAGING_BYTES: usize = 512 << 10;
const SEGMENT_COPY_BYTES: usize = 16 << 20;

const MOST_SPARE_STAGING: usize = 16;

/// A small task takes about as long as a copy of this size.
const TASK_BYTES: usize = 32 << 10;

/// The memory that a step needs its queue to have. Each variant includes the earlier ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    Staging,
    ArgumentMemory,
}

pub struct DeviceQueue {
    /// The oldest segment is first.
    segments: VecDeque<Segment>,
    pub cann: PooledStream,
    /// Many more tasks are about to follow, and a marker after each would slow them down.
    pub is_in_burst: bool,
    ring: StagingRing,
    tasks: usize,
    /// The size of the unfinished copies that use no staging memory.
    pub copying_bytes: usize,
    /// How much has been queued since the stream was borrowed. Each task counts as at least `TASK_BYTES`.
    pub work_done: usize,
    /// The latest time at which the oldest segment can have reached the head of the stream.
    head_since: Instant,
}

#[derive(Default)]
struct Segment {
    /// The event that ends the segment.
    marker: Option<Event>,
    /// This is present if the marker records the device's time.
    timestamp: Option<Arc<Timestamp>>,
    /// No further task joins a sealed segment.
    sealed: bool,
    tasks: usize,
    /// The number of jobs that end in this segment.
    jobs: usize,
    copied_bytes: usize,
    staged_bytes: usize,
    staging_position: usize,
    /// Where the last task leaves data in the staging memory, and where that data must go.
    readback: Option<(Range<usize>, Readback)>,
    /// The mappings of keepers' memory that the tasks use.
    pins: Vec<Pin>,
    launches: usize,
    /// The steps of replays that have tasks in the segment.
    steps: Vec<IssuedSteps>,
    /// The sum of the timeouts of the segment's launches.
    timeout: Option<Duration>,
}

pub enum Readback {
    Output,
    /// The data goes to a host buffer, at this offset.
    Into(Arc<HostBuffer>, usize),
}

pub enum Polled {
    Running,
    /// The oldest `jobs` jobs have completed. `data` is what the last of them has read.
    Completed {
        jobs: usize,
        data: Option<Bytes>,
    },
    /// One of the oldest `jobs` jobs has run for too long.
    TimedOut {
        jobs: usize,
        error: Error,
    },
}

impl DeviceQueue {
    pub fn new(cann: PooledStream) -> Box<Self> {
        let (segments, ring, head_since) =
            (VecDeque::new(), StagingRing::default(), Instant::now());
        Box::new(Self {
            segments,
            cann,
            is_in_burst: false,
            ring,
            tasks: 0,
            copying_bytes: 0,
            work_done: 0,
            head_since,
        })
    }

    /// Returns whether the queue has what it needs, after it has taken any spare staging memory.
    pub fn gather(&mut self, needs: Needs) -> bool {
        if needs == Needs::Nothing {
            return true;
        }
        if !self.cann.stream.has_staging() {
            let spare = self.cann.chip.resources.spare_staging.lock().pop();
            self.cann.stream.provide_staging(|| spare);
        }
        let stream = &self.cann.stream;
        stream.has_staging() && (needs == Needs::Staging || stream.has_argument_memory())
    }

    /// An idle queue leaves its staging memory to the others. Pinning new memory is slow, so many
    /// streams that copy in turns would otherwise keep the side thread and the chip busy.
    pub fn share_staging(&mut self) {
        if !self.cann.stream.has_staging() || !self.is_idle() {
            return;
        }
        let resources = self.cann.chip.resources.clone();
        let mut spare = resources.spare_staging.lock();
        if spare.len() < MOST_SPARE_STAGING {
            // SAFETY: the queue is idle.
            spare.extend(unsafe { self.cann.stream.take_staging() });
        }
    }

    /// Lends the idle queue to the side thread, which allocates the memory that the queue lacks.
    pub async fn with(mut self: Box<Self>, needs: Needs) -> Result<Box<Self>> {
        if self.gather(needs) {
            return Ok(self);
        }
        let (chip, lent) = (self.cann.chip.clone(), Arc::new(Mutex::new(Some(self))));
        let allocation = chip.acquire(move |chip| {
            let mut lent = lent.lock();
            let queue = lent.as_mut().ok_or_else(|| Error::internal("no queue"))?;
            if !queue.gather(Needs::Staging) {
                // The memory may outlive the stream's own context.
                let staging = PinnedMemory::allocate(chip.root(), STAGING_BYTES);
                let staging = staging.map_err(pinning_failure)?;
                queue.cann.stream.provide_staging(|| Some(staging));
            }
            if needs == Needs::ArgumentMemory {
                queue.cann.stream.allocate_argument_memory(STAGING_BYTES)?;
            }
            Ok(lent.take())
        });
        allocation.await?.ok_or_else(|| Error::internal("no queue"))
    }

    /// Stops the unfinished tasks, and then drops `in_use`. See [`PooledStream::discard`].
    pub fn discard<T: Send + 'static>(self, in_use: T) -> impl Future<Output = ()> + use<T> {
        self.cann.discard((self.segments, in_use))
    }

    pub fn is_idle(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn has_launches(&self) -> bool {
        self.segments.iter().any(|segment| segment.launches > 0)
    }

    /// Whether a task can be queued now. A task that is `alone` shares its segment with no other.
    pub fn has_room(&self, alone: bool) -> bool {
        let Some(newest) = self.segments.back() else { return true };
        let needs_marker = newest.marker.is_none() && (alone || newest.sealed);
        self.cann.pipelined
            && self.tasks < Stream::MOST_TASKS
            && (!needs_marker || self.cann.events_left > 0)
    }

    /// Counts the next task, and returns its segment. Call this before queuing that task.
    fn segment_for_task(&mut self, alone: bool) -> Result<&mut Segment> {
        let is_exact = self.segments.len() < EXACT_SEGMENTS && !self.is_in_burst;
        let is_full = |it: &Segment| {
            it.tasks >= SEGMENT_TASKS
                || it.staged_bytes >= SEGMENT_STAGING_BYTES
                || it.copied_bytes >= SEGMENT_COPY_BYTES
        };
        // The last event is kept for a segment that must end.
        let spare_events = self.cann.events_left > 1;
        match self.segments.back_mut() {
            None => {
                (self.head_since, self.cann.has_work) = (Instant::now(), true);
                self.segments.push_back(Segment::default());
            }
            Some(Segment { marker: Some(_), .. }) => self.segments.push_back(Segment::default()),
            Some(newest)
                if alone || newest.sealed || (spare_events && (is_exact || is_full(newest))) =>
            {
                self.end_segment(None)?;
                self.segments.push_back(Segment::default());
            }
            Some(_) => {}
        }
        (self.tasks, self.work_done) = (self.tasks + 1, self.work_done + TASK_BYTES);
        let newest = self.segments.len() - 1;
        let segment = &mut self.segments[newest];
        segment.tasks += 1;
        (segment.sealed, segment.staging_position) = (alone, self.ring.position());
        Ok(segment)
    }

    /// Ends the newest segment with a marker, which also records the time if there is a `timestamp`.
    fn end_segment(&mut self, timestamp: Option<Arc<Timestamp>>) -> Result<()> {
        let kind = if timestamp.is_some() { EventKind::Timestamp } else { EventKind::Progress };
        self.close_steps();
        let marker = self.cann.record_event(kind)?;
        if let Some(newest) = self.segments.back_mut() {
            (newest.marker, newest.timestamp, newest.tasks) =
                (Some(marker), timestamp, newest.tasks + 1);
            self.tasks += 1;
        }
        Ok(())
    }

    /// Queues one task that uses only device memory.
    pub fn push(&mut self, task: impl FnOnce(&mut Stream) -> npud_acl::Result<()>) -> Result<()> {
        self.push_copy(0, task)
    }

    /// Queues one task that copies `size` bytes with no staging.
    pub fn push_copy(
        &mut self,
        size: usize,
        task: impl FnOnce(&mut Stream) -> npud_acl::Result<()>,
    ) -> Result<()> {
        self.segment_for_task(false)?.copied_bytes += size;
        (self.copying_bytes, self.work_done) = (self.copying_bytes + size, self.work_done + size);
        Ok(task(&mut self.cann.stream)?)
    }

    /// Records that a job ends with the newest task. The report of an `awaited` job does not wait
    /// for later tasks.
    pub fn end_job(&mut self, awaited: bool) {
        if let Some(newest) = self.segments.back_mut() {
            newest.jobs += 1;
            newest.sealed |= awaited;
        }
    }

    /// Holds `pins` until the newest task has ended.
    pub fn keep_pinned(&mut self, pins: &mut Vec<Pin>) {
        self.segments.back_mut().into_iter().for_each(|newest| newest.pins.append(pins));
    }

    /// Returns false if the launch must wait for room. See [`Stream::launch_patched`].
    pub fn launch(
        &mut self,
        launch: &Launch,
        workspace: u64,
        patches: &Patches<'_>,
    ) -> Result<bool> {
        let Launch { function, call, timeout, .. } = launch;
        if !self.has_room(launch.has_exact_timeout) {
            return Ok(false);
        }
        let staged_bytes = if call.needs_device_copy { call.block.len() } else { 0 };
        let offset = if staged_bytes > 0 { self.ring.reserve(staged_bytes) } else { Some(0) };
        let Some(offset) = offset else { return Ok(false) };
        let segment = self.segment_for_task(launch.has_exact_timeout)?;
        segment.launches += 1;
        segment.staged_bytes += staged_bytes;
        segment.timeout = Some(segment.timeout.unwrap_or_default().saturating_add(*timeout));
        // SAFETY: the `launch` right means that the operator trusts the caller's kernels. The call
        // was built for this function, the job holds its memory, and `offset` was just reserved.
        unsafe {
            self.cann.stream.launch_patched(function.kernel(), call, workspace, offset, patches)
        }?;
        // The first launch call of a kernel can be slow, and that time is not the kernel's.
        if self.segments.len() == 1 {
            self.head_since = Instant::now();
        }
        Ok(true)
    }

    /// Queues a copy to or from a host buffer that is registered with this chip.
    pub fn copy_host(
        &mut self,
        HostCopy { device, host, range, to_host }: &HostCopy,
        pin: &Pin,
    ) -> Result<()> {
        let device = device.range(pin, 0, range.len() as u64)?;
        // SAFETY: the job holds the host buffer.
        self.push_copy(range.len(), |stream| unsafe {
            match to_host {
                true => stream.download_shared(host, range.start, device),
                false => stream.upload_shared(device, host, range.start),
            }
        })
    }

    /// Like [`copy_host`](Self::copy_host), for a `batch` of the copy's blocks.
    pub fn copy_blocks(
        &mut self,
        copy: &BlockCopy,
        batch: &[(u64, usize)],
        pin: &Pin,
    ) -> Result<()> {
        let BlockCopy { device, host, block_bytes, to_host, .. } = copy;
        let block =
            |&(offset, start): &_| Ok((device.range(pin, offset, *block_bytes as u64)?, start));
        let blocks = batch.iter().map(block).collect::<Result<Vec<_>>>()?;
        // SAFETY: the job holds the host buffer.
        let queued = self.push_copy(batch.len() * block_bytes, |stream| unsafe {
            stream.copy_shared_blocks(host, &blocks, *to_host)
        });
        if let Some(newest) = self.segments.back_mut() {
            let more = batch.len() - 1;
            (newest.tasks, self.tasks) = (newest.tasks + more, self.tasks + more);
        }
        queued
    }

    /// Queues an event that records the device's time. Returns `None` unless this many `events` are
    /// left. Asking for two ensures that the end of a timed run can follow its start without a pause.
    pub fn record_time(&mut self, events: usize) -> Result<Option<Arc<Timestamp>>> {
        let is_full = !self.cann.pipelined || self.tasks >= Stream::MOST_TASKS;
        if self.cann.events_left < events || (is_full && !self.is_idle()) {
            return Ok(None);
        }
        // The event ends the newest segment. If events are left, earlier jobs get a segment of their own.
        let joins =
            |it: &Segment| it.marker.is_none() && (it.jobs == 0 || self.cann.events_left <= events);
        if !self.segments.back().is_some_and(joins) {
            self.segment_for_task(true)?;
        }
        let timestamp = Arc::new(Timestamp::new());
        self.end_segment(Some(timestamp.clone())).map(|()| Some(timestamp))
    }

    /// Starts a task that needs `size` bytes of staging memory. Returns their offset, if they are free.
    pub fn stage(&mut self, size: usize) -> Result<Option<usize>> {
        let Some(offset) = self.ring.reserve(size) else { return Ok(None) };
        self.segment_for_task(false)?.staged_bytes += size;
        self.work_done += size;
        Ok(Some(offset))
    }

    /// Queues a copy to `dst`, after `fill` has put the data at the given offset of the staging
    /// memory. Returns false if there is not enough free staging memory.
    pub fn upload(
        &mut self,
        dst: DeviceRange<'_>,
        size: usize,
        fill: impl FnOnce(&HostBytes, usize) -> npud_acl::Result<()>,
    ) -> Result<bool> {
        let Some(offset) = self.stage(size)? else { return Ok(false) };
        // SAFETY: `fill` writes only the bytes that were just reserved, which no task uses.
        fill(unsafe { self.cann.stream.staging() }?, offset)?;
        Ok(self.cann.stream.upload(dst, offset).map(|()| true)?)
    }

    /// Queues a copy from `src`. Returns false if there is not enough free staging memory.
    pub fn download(&mut self, src: DeviceRange<'_>, size: usize, to: Readback) -> Result<bool> {
        let Some(offset) = self.stage(size)? else { return Ok(false) };
        self.cann.stream.download(offset, src)?;
        if let Some(newest) = self.segments.back_mut() {
            (newest.readback, newest.sealed) = (Some((offset..offset + size, to)), true);
        }
        Ok(true)
    }

    /// Whether some downloaded data has not reached its host buffer yet.
    pub fn has_pending_readback(&self) -> bool {
        self.segments.iter().any(|it| matches!(it.readback, Some((_, Readback::Into(..)))))
    }

    /// Polls the oldest segment. An error comes from the device, and the stream cannot be used again.
    pub fn poll(&mut self, now: Instant) -> Result<Polled> {
        let (Some(oldest), cann) = (self.segments.front(), &mut *self.cann) else {
            return Ok(Polled::Running);
        };
        // Only an idle stream reports a fault that it has passed, so a marker is not enough at the end.
        let must_be_idle = cann.config.continues_after_faults && self.segments.len() == 1;
        let complete = match (&oldest.marker, &oldest.timestamp) {
            (None, _) => cann.poll(),
            (Some(marker), _) if must_be_idle => {
                cann.poll().and_then(|idle| Ok(idle && marker.poll()?))
            }
            (Some(marker), None) => marker.poll(),
            // An event of the root context may not report the stream's fault.
            (Some(marker), Some(_)) => cann.poll().and_then(|_| marker.poll()),
        };
        if !complete.map_err(Error::fault)? {
            let passed = oldest.timeout.filter(|&timeout| now - self.head_since > timeout);
            let error = passed.map(|timeout| timed_out(timeout, oldest.launches));
            return Ok(error
                .map_or(Polled::Running, |error| Polled::TimedOut { jobs: oldest.jobs, error }));
        }
        let mut data = None;
        if let Some((range, readback)) = &oldest.readback {
            // SAFETY: the copy into `range` has completed, and the range is still reserved.
            let staging = unsafe { cann.stream.staging() }?;
            match readback {
                Readback::Output => data = Some(staging.read(range.clone())?.into()),
                Readback::Into(host, offset) => host.unstage(*offset, staging, range.clone())?,
            }
        }
        self.release_oldest_marker()?;
        let oldest = self.segments.pop_front().unwrap_or_default();
        self.copying_bytes -= oldest.copied_bytes;
        (self.tasks, self.head_since) = (self.tasks - oldest.tasks, Instant::now());
        if self.is_idle() {
            (self.ring, self.cann.has_work) = (StagingRing::default(), false);
        } else {
            self.ring.release_through(oldest.staging_position);
        }
        Ok(Polled::Completed { jobs: oldest.jobs, data })
    }

    /// Reads the time of the completed oldest segment, if it has one, and reuses its event.
    fn release_oldest_marker(&mut self) -> Result<()> {
        let Some(oldest) = self.segments.front_mut() else { return Ok(()) };
        match (oldest.marker.take(), &oldest.timestamp) {
            (Some(marker), Some(timestamp)) => {
                let (time, free) = self.cann.chip.resources.clock.lock().read(marker);
                self.cann.give_back(EventKind::Timestamp, free);
                match time {
                    // The time cannot be read later, so the recording has failed.
                    Err(error) if !error.is_unsupported() => return Err(error.into()),
                    time => _ = timestamp.set(time.map_err(Error::from)),
                }
            }
            (marker @ Some(_), None) => self.cann.give_back(EventKind::Progress, marker),
            (None, _) => {}
        }
        Ok(())
    }
}

fn pinning_failure(error: npud_acl::Error) -> Error {
    let limit = getrlimit(Resource::Memlock)
        .current
        .map_or("unlimited".into(), |it| bytesize::ByteSize(it).to_string());
    Error::from(error).with("locked_memory_limit", &limit).during(format_args!(
        "could not pin {STAGING_BYTES} bytes of host memory; the daemon's locked-memory limit \
         (`ulimit -l`, or LimitMEMLOCK in its unit) is {limit}"
    ))
}

fn timed_out(timeout: Duration, launches: usize) -> Error {
    let timeout = humantime::format_duration(timeout);
    let message = match launches {
        1 => format!("the kernel was still running after {timeout}"),
        _ => format!(
            "one of {launches} kernels was still running after {timeout}, the sum of their timeouts"
        ),
    };
    Reason::KernelTimeout.because(message).with("limit", timeout)
}
