//! Turns the command at the head of a lane into device tasks, one short step at a time.

mod host_data;
mod launch;
mod put;
mod replay;

use std::sync::Arc;

use npud_acl::{Marker, Patches};
use npud_proto::v1::MarkKind;

use super::host_step::{self, HostStep};
use super::inbox::SchedulingGroup;
use super::job::Cursor;
use super::queue::{DeviceQueue, Needs};
use crate::device::chip::OpenChip;
use crate::device::command::{Command, Output, Place, WaitEvent};
use crate::device::memory::{Buffer, Pin};
use crate::error::{Error, Result};

/// On a 910B, the thread that queues a fill first fills host memory of the same size.
const QUEUED_FILL_BYTES: u64 = 256 << 10;
const COPY_PIECE: usize = 16 << 20;
const STAGED_PIECE: usize = 1 << 20;

pub enum Step {
    /// A piece was issued, and more may follow.
    Advanced,
    /// The command is complete when the queue's newest task is.
    Issued,
    /// The command is complete.
    Finished(Output),
    /// The device has to make progress first.
    Blocked,
    NeedsQueue(Needs),
    Host(HostStep),
}

pub struct Issuer<'a> {
    pub chip: &'a Arc<OpenChip>,
    pub group: &'a Arc<SchedulingGroup>,
    pub queue: Option<&'a mut DeviceQueue>,
    pub cursor: &'a mut Cursor,
    /// A lane's launches run one after another, so they share one workspace.
    pub workspace: &'a mut Option<Arc<Buffer>>,
    /// The mappings that this step has pinned.
    pub pins: Vec<Pin>,
}

impl Issuer<'_> {
    /// Each step first waits for what it needs, and has no effect until then.
    pub fn step(&mut self, command: &Command) -> Result<Step> {
        let step = self.issue(command);
        self.keep_pinned(&step);
        step
    }

    /// After an error, the runtime may have queued a part of the step.
    #[inline]
    fn keep_pinned(&mut self, step: &Result<Step>) {
        if !self.pins.is_empty()
            && let (Some(queue), Ok(Step::Advanced | Step::Issued) | Err(_)) =
                (&mut self.queue, step)
        {
            queue.keep_pinned(&mut self.pins);
        }
    }

    fn issue(&mut self, command: &Command) -> Result<Step> {
        match command {
            Command::Launch(launch) => self.launch(launch, &mut Patches::default()),
            Command::Replay(replay) => self.replay(replay),
            Command::Write { dst, data } => self.write(dst, data),
            Command::Read { src, size } => self.read(src, *size),
            Command::HostCopy(copy) => self.copy_host(copy),
            Command::BlockCopy(copy) => self.copy_blocks(copy),
            Command::Fill { dst, size, value } => self.fill(dst, *size, *value),
            Command::Put(put) => self.put(put),
            Command::Mark { kind, id, .. } => self.mark(*kind, *id),
            Command::Reduce(word, pin) => {
                let addend = self.chip.resources.addend.get();
                let addend = addend.ok_or_else(|| Error::internal("a reduce has no addend"))?;
                let (word, addend) = (word.range(pin, 0, 4)?, addend.range(0, 4)?);
                self.last_task(|stream| stream.add_i32(word, addend))
            }
            Command::Wait { conditions, quorum } => {
                self.cursor.conditions = conditions.iter().map(Arc::downgrade).collect();
                self.host_step(|this| host_step::wait(conditions, *quorum, this.group))
            }
            Command::Barrier(arrive) => self.host_step(|_| host_step::wait_for(arrive(), None)),
            Command::RecordEvent(_) => self.record_time(Needs::Nothing, 1, Step::Issued),
            Command::WaitEvent(WaitEvent { event, timeout, .. }) => self.host_step(|this| {
                host_step::wait_for(event.clone().wait(this.cursor.awaited_recording), *timeout)
            }),
            Command::Synchronize => Ok(self.synchronize()),
            Command::Refused(error) => Err(error.clone()),
        }
    }

    fn is_idle(&self) -> bool {
        self.queue.as_ref().is_none_or(|queue| queue.is_idle())
    }

    /// Keeps the buffer mapped until the tasks of this step have ended. If this returns `None`, the
    /// step must [`map`](Self::map) the buffer instead.
    #[inline]
    fn pin(&mut self, buffer: &Buffer) -> Option<Pin> {
        let pin = buffer.pin()?;
        if !pin.is_empty() {
            self.pins.push(pin.clone());
        }
        Some(pin)
    }

    fn map(&mut self, buffer: &Arc<Buffer>) -> Result<Step> {
        self.host_step(|this| host_step::map(buffer, this.group))
    }

    /// Only an idle stream reports a fault that it has passed, so later work must wait until then.
    fn synchronize(&self) -> Step {
        match self.queue.as_ref().filter(|queue| queue.cann.config.continues_after_faults) {
            None => self.all_issued(),
            Some(queue) if !queue.is_idle() => Step::Blocked,
            Some(queue) => {
                let code = queue.cann.passed_fault.as_ref().and_then(npud_acl::Error::code);
                Step::Finished(code.map_or(Output::Nothing, Output::Word))
            }
        }
    }

    fn all_issued(&self) -> Step {
        if self.is_idle() { Step::Finished(Output::Nothing) } else { Step::Issued }
    }

    /// Whether this chip's queue can copy between `place` and the host.
    fn reaches_from_host(&self, place: &Place) -> bool {
        place.chip().id == self.chip.id && !place.is_remote()
    }

    /// A host step starts only after the lane's earlier tasks have completed.
    fn host_step(&mut self, start: impl FnOnce(&mut Self) -> HostStep) -> Result<Step> {
        Ok(if self.is_idle() { Step::Host(start(self)) } else { Step::Blocked })
    }

    /// Calls `task` if the queue has room and the memory that it `needs`. `task` returns whether it
    /// was queued, and `done` is then the result.
    #[inline]
    fn on_queue(
        &mut self,
        needs: Needs,
        done: Step,
        task: impl FnOnce(&mut DeviceQueue, &mut Cursor) -> Result<bool>,
    ) -> Result<Step> {
        self.with_queue(needs, done, |queue, cursor| {
            Ok(queue.has_room(false) && task(queue, cursor)?)
        })
    }

    /// This is [`on_queue`](Self::on_queue) for a task that checks for room itself.
    #[inline]
    fn with_queue(
        &mut self,
        needs: Needs,
        done: Step,
        task: impl FnOnce(&mut DeviceQueue, &mut Cursor) -> Result<bool>,
    ) -> Result<Step> {
        let is_ready = self.queue.as_mut().is_some_and(|queue| queue.gather(needs));
        Ok(match &mut self.queue {
            Some(queue) if is_ready => {
                if task(queue, self.cursor)? {
                    done
                } else {
                    Step::Blocked
                }
            }
            Some(queue) if !queue.is_idle() => Step::Blocked,
            _ => Step::NeedsQueue(needs),
        })
    }

    /// Queues the command's last task, which uses only device memory.
    fn last_task(
        &mut self,
        task: impl FnOnce(&mut npud_acl::Stream) -> npud_acl::Result<()>,
    ) -> Result<Step> {
        self.on_queue(Needs::Nothing, Step::Issued, |queue, _| queue.push(task).map(|()| true))
    }

    fn record_time(&mut self, needs: Needs, events: usize, done: Step) -> Result<Step> {
        self.with_queue(needs, done, |queue, cursor| {
            Ok(queue.record_time(events)?.map(|it| cursor.timestamps.push(it)).is_some())
        })
    }

    fn mark(&mut self, kind: MarkKind, id: u64) -> Result<Step> {
        let marker = match kind {
            MarkKind::RangeStart => Marker::Start,
            MarkKind::RangeEnd => Marker::End,
            MarkKind::Instant | MarkKind::Unspecified => Marker::Instant,
        };
        // Subscribers still get the marker if this CANN's profiler takes none.
        self.last_task(|stream| {
            stream.mark(id, marker).or_else(|it| it.is_unsupported().then_some(()).ok_or(it))
        })
    }

    fn fill(&mut self, dst: &Place, size: u64, value: u8) -> Result<Step> {
        let done = self.cursor.bytes;
        if done == size {
            return Ok(self.all_issued());
        }
        dst.buffer.check_usable()?;
        if size <= QUEUED_FILL_BYTES && self.reaches_from_host(dst) {
            let Some(pin) = self.pin(&dst.buffer) else { return self.map(&dst.buffer) };
            let range = dst.range(&pin, 0, size)?;
            return self.last_task(|stream| stream.fill(range, value));
        }
        if !dst.is_remote() {
            return self.host_step(|this| host_step::fill(dst, size, value, this.group));
        }
        self.host_step(|this| {
            let piece = (size - done).min(COPY_PIECE as u64);
            this.cursor.bytes += piece;
            host_step::fill_remote(dst.advanced(done), piece, value, this.group.clone())
        })
    }
}

/// Returns the size of the next piece of `left` bytes.
fn piece(left: u64, most: usize) -> usize {
    usize::try_from(left).unwrap_or(usize::MAX).min(most)
}
