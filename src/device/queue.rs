//! One CANN stream in a context of its own, and how far the device has got with it.
//!
//! The runtime only tells whether a whole stream is idle. So tasks are grouped into segments, and
//! each segment but the newest ends in an event that can be polled.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use npud_acl::{Context, Device, DeviceRange, Event, EventKind, Stream, StreamConfig};

use super::event::Stamp;
use super::staging::{STAGING_BYTES, StagingRing};
use super::{HostBuffer, HostCopy, Launch};
use crate::error::{Code, Error, Result};

/// Far below the hardware's 2,013 entries, where queuing would block: a task may take several.
pub const MOST_TASKS: usize = 512;
/// With fewer segments than this in flight, each task gets its own, for exact reports.
const EXACT_SEGMENTS: usize = 4;
const SEGMENT_TASKS: usize = 64;
/// Staging memory comes back with its segment, so a segment should not hold much.
const SEGMENT_STAGING_BYTES: usize = 512 << 10;

/// What a step needs of its queue. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Equipment {
    Bare,
    Staging,
    ArgumentMemory,
}

pub struct DeviceQueue {
    pub(super) config: StreamConfig,
    /// Oldest first.
    segments: VecDeque<Segment>,
    spare_markers: Vec<Event>,
    pub(super) stream: Stream,
    /// Many more tasks are about to follow, so a marker for each would only hold them up.
    pub(super) is_in_burst: bool,
    ring: StagingRing,
    tasks: usize,
    /// Whether work may be queued behind unfinished work. If the stream would run on after a
    /// fault, or cannot take markers, it may not.
    pipelined: bool,
    /// When the oldest segment reached the head of the stream, at the latest.
    head_since: Instant,
}

#[derive(Default)]
struct Segment {
    marker: Option<Event>,
    /// The runtime fetches an event's time only when that event itself is polled.
    stamp: Option<Arc<Stamp>>,
    /// No further task joins it.
    sealed: bool,
    tasks: usize,
    /// How many jobs end in it.
    jobs: usize,
    staged_bytes: usize,
    staging_position: usize,
    /// Where its last task leaves data in the staging memory, and where that goes.
    readback: Option<(Range<usize>, Readback)>,
    launches: usize,
    /// The sum of its launches' timeouts.
    allowance: Option<Duration>,
}

pub enum Readback {
    Output,
    /// A host buffer, at this offset.
    Into(Arc<HostBuffer>, usize),
}

pub enum Polled {
    Running,
    /// The oldest `jobs` jobs have completed; `data` is what the last of them read.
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
    /// Slow: for a side thread.
    pub fn new(device: &Arc<Device>, config: StreamConfig) -> Result<Self> {
        let context = Context::new(device)?;
        let mut stream = Stream::new(&context, config)?;
        let marker =
            stream.stop_on_failure().and_then(|()| Event::new(&context, EventKind::Progress));
        let marker = match marker {
            Err(error) if error.is_unsupported() => None,
            marker => Some(marker?),
        };
        Ok(Self {
            config,
            segments: VecDeque::new(),
            pipelined: marker.is_some(),
            spare_markers: marker.into_iter().collect(),
            stream,
            is_in_burst: false,
            ring: StagingRing::default(),
            tasks: 0,
            head_since: Instant::now(),
        })
    }

    /// Slow: for a side thread.
    pub fn equip(&mut self, equipment: Equipment) -> Result<()> {
        self.stream.allocate_staging(STAGING_BYTES)?;
        if equipment == Equipment::ArgumentMemory {
            self.stream.allocate_argument_memory(STAGING_BYTES)?;
        }
        Ok(())
    }

    pub fn has(&self, equipment: Equipment) -> bool {
        match equipment {
            Equipment::Bare => true,
            Equipment::Staging => self.stream.has_staging(),
            Equipment::ArgumentMemory => self.stream.has_argument_memory(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.is_idle() || (self.pipelined && self.tasks < MOST_TASKS)
    }

    /// The segment that the next task belongs to. Call it before queuing that task.
    fn segment_for_task(&mut self, alone: bool) -> Result<&mut Segment> {
        let in_flight = self.segments.len();
        let starts_segment = match self.segments.back_mut() {
            None => {
                self.head_since = Instant::now();
                true
            }
            Some(newest) => {
                let ends = alone
                    || newest.sealed
                    || (in_flight < EXACT_SEGMENTS && !self.is_in_burst)
                    || newest.tasks >= SEGMENT_TASKS
                    || newest.staged_bytes >= SEGMENT_STAGING_BYTES;
                if ends {
                    let marker = match self.spare_markers.pop() {
                        Some(marker) => marker,
                        None => Event::new(self.stream.context(), EventKind::Progress)?,
                    };
                    self.stream.record(&marker)?;
                    newest.marker = Some(marker);
                    newest.tasks += 1;
                    self.tasks += 1;
                }
                ends
            }
        };
        if starts_segment {
            self.segments.push_back(Segment::default());
        }
        self.tasks += 1;
        let newest = self.segments.len() - 1;
        let segment = &mut self.segments[newest];
        segment.tasks += 1;
        segment.sealed = alone;
        segment.staging_position = self.ring.position();
        Ok(segment)
    }

    /// Counts a job as ending with the newest task. If it is `awaited`, its report does not wait
    /// for later tasks.
    pub fn end_job(&mut self, awaited: bool) {
        if let Some(newest) = self.segments.back_mut() {
            newest.jobs += 1;
            newest.sealed |= awaited;
        }
    }

    /// Returns whether it was queued: its block may have to wait for staging memory.
    pub fn launch(&mut self, launch: &mut Launch) -> Result<bool> {
        let (kernel, call) = (launch.function.kernel(), &mut launch.call);
        let staged_bytes = if call.needs_device_copy { call.block.len() } else { 0 };
        let offset = (staged_bytes > 0).then(|| self.ring.reserve(staged_bytes));
        if offset == Some(None) {
            return Ok(false);
        }
        let segment = self.segment_for_task(launch.timed_alone)?;
        segment.launches += 1;
        segment.staged_bytes += staged_bytes;
        segment.allowance =
            Some(segment.allowance.unwrap_or_default().saturating_add(launch.timeout));
        let workspace = launch.extras.as_ref().map_or(0, |it| it.workspace_address);
        unsafe { self.stream.launch(kernel, call, workspace, offset.flatten().unwrap_or(0)) }?;
        Ok(true)
    }

    /// A CANN that takes no markers loses nothing that a subscriber would see.
    pub fn mark(&mut self, id: u64, flag: npud_acl::Marker) -> Result<()> {
        self.segment_for_task(false)?;
        match self.stream.mark(id, flag) {
            Err(error) if error.is_unsupported() => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    pub fn copy(&mut self, dst: DeviceRange<'_>, src: DeviceRange<'_>) -> Result<()> {
        self.segment_for_task(false)?;
        Ok(self.stream.copy(dst, src)?)
    }

    /// The host buffer is registered with this chip.
    pub fn copy_host(
        &mut self,
        HostCopy { device, host, range, to_host }: &HostCopy,
    ) -> Result<()> {
        let device = device.range(0, range.len() as u64)?;
        self.segment_for_task(false)?;
        Ok(match to_host {
            true => unsafe { self.stream.download_shared(host, range.start, device) },
            false => unsafe { self.stream.upload_shared(device, host, range.start) },
        }?)
    }

    pub fn fill(&mut self, dst: DeviceRange<'_>, value: u8) -> Result<()> {
        self.segment_for_task(false)?;
        Ok(self.stream.fill(dst, value)?)
    }

    pub fn add_i32(&mut self, dst: DeviceRange<'_>, src: DeviceRange<'_>) -> Result<()> {
        self.segment_for_task(false)?;
        Ok(self.stream.add_i32(dst, src)?)
    }

    /// Queues an event that will hold the device's time.
    pub fn record(&mut self, stamp: &Arc<Stamp>) -> Result<()> {
        self.segment_for_task(false)?;
        self.stream.record(stamp)?;
        if let Some(newest) = self.segments.back_mut() {
            (newest.stamp, newest.sealed) = (Some(stamp.clone()), true);
        }
        Ok(())
    }

    /// Starts a task that needs `size` bytes of staging memory, if they are free. Gives their offset.
    pub fn stage(&mut self, size: usize) -> Result<Option<usize>> {
        let Some(offset) = self.ring.reserve(size) else { return Ok(None) };
        self.segment_for_task(false)?.staged_bytes += size;
        Ok(Some(offset))
    }

    /// Has the staging memory in `range` returned when the newest task has completed.
    pub fn read_back(&mut self, range: Range<usize>, destination: Readback) {
        if let Some(newest) = self.segments.back_mut() {
            (newest.readback, newest.sealed) = (Some((range, destination)), true);
        }
    }

    pub fn owes_host_buffer(&self) -> bool {
        self.segments
            .iter()
            .any(|segment| matches!(segment.readback, Some((_, Readback::Into(..)))))
    }

    /// Looks at the oldest segment. An error is the device's, and halts the stream for good.
    pub fn poll(&mut self, now: Instant) -> Result<Polled> {
        let Some(oldest) = self.segments.front() else { return Ok(Polled::Running) };
        let complete = match &oldest.marker {
            Some(marker) => marker.poll(),
            None => self.stream.poll(),
        };
        let stamped = || oldest.stamp.as_ref().map_or(Ok(true), |stamp| stamp.poll());
        if !(complete.map_err(Error::fault)? && stamped().map_err(Error::fault)?) {
            return Ok(match oldest.allowance {
                Some(allowance) if now.saturating_duration_since(self.head_since) > allowance => {
                    Polled::TimedOut {
                        jobs: oldest.jobs,
                        error: timed_out(allowance, oldest.launches),
                    }
                }
                _ => Polled::Running,
            });
        }
        let data = match &oldest.readback {
            Some((range, Readback::Output)) => {
                Some(unsafe { self.stream.staging() }?.read(range.clone())?.into())
            }
            Some((range, Readback::Into(host, offset))) => {
                host.unstage(*offset, unsafe { self.stream.staging() }?, range.clone())?;
                None
            }
            None => None,
        };
        let oldest = self.segments.pop_front().unwrap_or_default();
        self.spare_markers.extend(oldest.marker);
        self.tasks -= oldest.tasks;
        self.head_since = Instant::now();
        if self.is_idle() {
            self.ring = StagingRing::default();
        } else {
            self.ring.release_through(oldest.staging_position);
        }
        Ok(Polled::Completed { jobs: oldest.jobs, data })
    }
}

fn timed_out(allowance: Duration, launches: usize) -> Error {
    let allowance = humantime::format_duration(allowance);
    let message = match launches {
        1 => format!("the kernel was still running after {allowance}"),
        _ => format!(
            "one of {launches} kernels was still running after {allowance}, the sum of their timeouts"
        ),
    };
    Code::DeadlineExceeded.because("KERNEL_TIMEOUT", message).with("limit", allowance)
}
