//! A CANN stream that is in use, and how far the device has got with its tasks.
//!
//! The runtime only reports whether a whole stream is idle. So tasks are grouped into segments, and
//! each segment but the newest ends in a marker, which is an event that can be polled.
//!
//! The lane keeps each job, and so all that its tasks use, until [`DeviceQueue::poll`] reports the
//! job as completed or [`DeviceQueue::discard`] has stopped it. The `unsafe` blocks rely on that.

#![allow(unsafe_code)]

mod staging;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use npud_acl::{DeviceRange, Event, EventKind, HostBytes, Stream};
use tokio::time::Instant;

pub use staging::STAGING_BYTES;

use self::staging::StagingRing;
use crate::device::chip::PooledStream;
use crate::device::command::{HostCopy, Launch};
use crate::device::memory::{HostBuffer, Timestamp};
use crate::error::{Because, Error, Reason, Result};

/// While fewer segments than this are unfinished, each task gets its own, so that reports are exact.
const EXACT_SEGMENTS: usize = 4;
const SEGMENT_TASKS: usize = 64;
/// Staging memory is released when its segment completes, so one segment should not hold much.
const SEGMENT_STAGING_BYTES: usize = 512 << 10;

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
    /// The latest time at which the oldest segment can have reached the head of the stream.
    head_since: Instant,
}

#[derive(Default)]
struct Segment {
    marker: Option<Event>,
    /// The runtime fetches an event's time only when that event itself is polled.
    timestamp: Option<Arc<Timestamp>>,
    /// No further task joins a sealed segment.
    sealed: bool,
    tasks: usize,
    /// The number of jobs that end in this segment.
    jobs: usize,
    staged_bytes: usize,
    staging_position: usize,
    /// Where the last task leaves data in the staging memory, and where that data must go.
    readback: Option<(Range<usize>, Readback)>,
    launches: usize,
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
        Box::new(Self { segments, cann, is_in_burst: false, ring, tasks: 0, head_since })
    }

    pub fn has(&self, needs: Needs) -> bool {
        match needs {
            Needs::Nothing => true,
            Needs::Staging => self.cann.stream.has_staging(),
            Needs::ArgumentMemory => self.cann.stream.has_argument_memory(),
        }
    }

    /// Lends the idle queue to the side thread, which allocates the memory that the queue lacks.
    pub async fn with(mut self: Box<Self>, needs: Needs) -> Result<Box<Self>> {
        if self.has(needs) {
            return Ok(self);
        }
        let allocation = self.cann.chip.clone().side.run(move || {
            self.cann.stream.allocate_staging(STAGING_BYTES)?;
            if needs == Needs::ArgumentMemory {
                self.cann.stream.allocate_argument_memory(STAGING_BYTES)?;
            }
            Ok(self)
        });
        allocation.await
    }

    /// Stops the unfinished tasks, and then drops `in_use`. See [`PooledStream::discard`].
    pub fn discard<T: Send + 'static>(self, in_use: T) -> impl Future<Output = ()> + use<T> {
        self.cann.discard((self.segments, in_use))
    }

    pub fn is_idle(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.is_idle() || (self.cann.pipelined && self.tasks < Stream::MOST_TASKS)
    }

    /// Counts the next task, and returns its segment. Call this before queuing that task.
    fn segment_for_task(&mut self, alone: bool) -> Result<&mut Segment> {
        let is_exact = self.segments.len() < EXACT_SEGMENTS && !self.is_in_burst;
        let is_full =
            |it: &Segment| it.tasks >= SEGMENT_TASKS || it.staged_bytes >= SEGMENT_STAGING_BYTES;
        match self.segments.back_mut() {
            None => {
                self.head_since = Instant::now();
                self.segments.push_back(Segment::default());
            }
            Some(newest) if alone || newest.sealed || is_exact || is_full(newest) => {
                let marker = match self.cann.spare_markers.pop() {
                    Some(marker) => marker,
                    None => Event::new(self.cann.stream.context(), EventKind::Progress)?,
                };
                self.cann.stream.record(&marker)?;
                (newest.marker, newest.tasks) = (Some(marker), newest.tasks + 1);
                self.tasks += 1;
                self.segments.push_back(Segment::default());
            }
            Some(_) => {}
        }
        self.tasks += 1;
        let newest = self.segments.len() - 1;
        let segment = &mut self.segments[newest];
        segment.tasks += 1;
        (segment.sealed, segment.staging_position) = (alone, self.ring.position());
        Ok(segment)
    }

    /// Queues one task that uses only device memory.
    pub fn push(&mut self, task: impl FnOnce(&mut Stream) -> npud_acl::Result<()>) -> Result<()> {
        self.segment_for_task(false)?;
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

    /// Returns false if the launch must wait for staging memory. `workspace` is a device address.
    pub fn launch(&mut self, launch: &Launch, workspace: u64) -> Result<bool> {
        let Launch { function, call, timeout, .. } = launch;
        let staged_bytes = if call.needs_device_copy { call.block.len() } else { 0 };
        let offset = if staged_bytes > 0 { self.ring.reserve(staged_bytes) } else { Some(0) };
        let Some(offset) = offset else { return Ok(false) };
        let segment = self.segment_for_task(launch.has_exact_timeout)?;
        segment.launches += 1;
        segment.staged_bytes += staged_bytes;
        segment.timeout = Some(segment.timeout.unwrap_or_default().saturating_add(*timeout));
        // SAFETY: the `launch` right means that the operator trusts the caller's kernels. The call
        // was built for this function, the job holds its memory, and `offset` was just reserved.
        unsafe { self.cann.stream.launch(&function.kernel, call, workspace, offset) }?;
        Ok(true)
    }

    /// Queues a copy to or from a host buffer that is registered with this chip.
    pub fn copy_host(
        &mut self,
        HostCopy { device, host, range, to_host }: &HostCopy,
    ) -> Result<()> {
        let device = device.range(0, range.len() as u64)?;
        // SAFETY: the job holds the host buffer.
        self.push(|stream| unsafe {
            match to_host {
                true => stream.download_shared(host, range.start, device),
                false => stream.upload_shared(device, host, range.start),
            }
        })
    }

    /// Queues an event that records the device's time.
    pub fn record(&mut self, timestamp: &Arc<Timestamp>) -> Result<()> {
        self.push(|stream| stream.record(timestamp))?;
        if let Some(newest) = self.segments.back_mut() {
            (newest.timestamp, newest.sealed) = (Some(timestamp.clone()), true);
        }
        Ok(())
    }

    /// Starts a task that needs `size` bytes of staging memory. Returns their offset, if they are free.
    pub fn stage(&mut self, size: usize) -> Result<Option<usize>> {
        let Some(offset) = self.ring.reserve(size) else { return Ok(None) };
        self.segment_for_task(false)?.staged_bytes += size;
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
        let (Some(oldest), stream) = (self.segments.front(), &mut self.cann.stream) else {
            return Ok(Polled::Running);
        };
        let complete = oldest.marker.as_ref().map_or_else(|| stream.poll(), Event::poll);
        let has_time = || oldest.timestamp.as_ref().map_or(Ok(true), |it| it.poll());
        if !(complete.map_err(Error::fault)? && has_time().map_err(Error::fault)?) {
            let passed = oldest.timeout.filter(|&timeout| now - self.head_since > timeout);
            let error = passed.map(|timeout| timed_out(timeout, oldest.launches));
            return Ok(error
                .map_or(Polled::Running, |error| Polled::TimedOut { jobs: oldest.jobs, error }));
        }
        let mut data = None;
        if let Some((range, readback)) = &oldest.readback {
            // SAFETY: the copy into `range` has completed, and the range is still reserved.
            let staging = unsafe { stream.staging() }?;
            match readback {
                Readback::Output => data = Some(staging.read(range.clone())?.into()),
                Readback::Into(host, offset) => host.unstage(*offset, staging, range.clone())?,
            }
        }
        let oldest = self.segments.pop_front().unwrap_or_default();
        self.cann.spare_markers.extend(oldest.marker);
        (self.tasks, self.head_since) = (self.tasks - oldest.tasks, Instant::now());
        if self.is_idle() {
            self.ring = StagingRing::default();
        } else {
            self.ring.release_through(oldest.staging_position);
        }
        Ok(Polled::Completed { jobs: oldest.jobs, data })
    }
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
