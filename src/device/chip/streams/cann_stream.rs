//! One CANN stream. It has a context of its own, because a fault poisons the whole context.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use npud_acl::code::RT_STREAM_ABORT;
use npud_acl::{Context, Device, Event, EventKind, Result, Stream, StreamConfig};

use crate::device::chip::threads::Heartbeat;

pub struct CannStream {
    pub config: StreamConfig,
    /// Whether work may be queued behind unfinished work. That needs a stream that can record markers,
    /// and that stops at its first fault unless its client wants it to continue.
    pub pipelined: bool,
    /// A stream with unfinished work never returns to the pool, where another lease would get it.
    pub has_work: bool,
    /// The latest fault of a kernel that the stream has continued after.
    pub passed_fault: Option<npud_acl::Error>,
    spare_events: Vec<(EventKind, Event)>,
    /// How many more events the stream may take, counting the spare ones.
    pub events_left: usize,
    pub stream: Stream,
}

impl CannStream {
    /// This is slow, so call it on the side thread.
    pub fn new(device: &Arc<Device>, config: StreamConfig, events_left: usize) -> Result<Self> {
        let context = Context::new(device)?;
        let mut stream = Stream::new(&context, config)?;
        let ordered = if config.continues_after_faults { Ok(()) } else { stream.stop_on_failure() };
        let marker = match ordered.and_then(|()| Event::new(&context, EventKind::Progress)) {
            Err(error) if error.is_unsupported() => None,
            marker => Some((EventKind::Progress, marker?)),
        };
        Ok(Self {
            config,
            pipelined: marker.is_some(),
            has_work: false,
            passed_fault: None,
            spare_events: Vec::from_iter(marker),
            events_left,
            stream,
        })
    }

    /// Returns whether all queued work has completed, or the fault that has stopped it.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        self.stream.poll().or_else(|fault| {
            if !(self.config.continues_after_faults && fault.is_kernel_fault()) {
                return Err(fault);
            }
            self.passed_fault = Some(fault);
            // The first poll may have failed before it learned whether the stream is idle.
            self.stream.poll()
        })
    }

    /// Records an event, of which one must be left. A timestamp is made in the `root` context,
    /// because the chip's clock may keep it for longer than the stream exists.
    pub fn record(&mut self, kind: EventKind, root: &Arc<Context>) -> Result<Event> {
        let event = match self.spare_events.iter().rposition(|(spare, _)| *spare == kind) {
            Some(index) => self.spare_events.swap_remove(index).1,
            None => {
                self.spare_events.truncate(self.events_left - 1);
                Event::new(
                    if kind == EventKind::Timestamp { root } else { self.stream.context() },
                    kind,
                )?
            }
        };
        self.stream.record(&event)?;
        self.events_left -= 1;
        Ok(event)
    }

    /// Takes back the place of an event that has completed, and the event itself if it is free.
    pub fn give_back(&mut self, kind: EventKind, event: Option<Event>) {
        self.events_left += 1;
        self.spare_events.extend(event.map(|event| (kind, event)));
    }

    /// Aborts the queued work, or waits for it on a chip that cannot abort. Returns false if the
    /// work may still be running.
    pub fn stop(&mut self, device: u32, heartbeat: &Heartbeat) -> bool {
        let error = loop {
            match heartbeat.watch(|| self.stream.abort()) {
                Ok(()) => return true,
                // The abort was not even tried, so the stream may still be running.
                Err(error) if error.was_not_tried() => {
                    thread::sleep(Duration::from_millis(100));
                }
                Err(error) => break error,
            }
        };
        let mut is_running = || matches!(heartbeat.watch(|| self.poll()), Ok(false));
        // On a chip that can never abort, each faulting kernel would otherwise cause a warning.
        if !error.is_unsupported() || is_running() {
            tracing::warn!(device, %error, "could not abort a stream; its memory stays until it ends");
        }
        // Polling keeps each call short, so that a long kernel does not look like a stuck driver.
        let mut pause = Duration::from_millis(1);
        while error.is_unsupported() && is_running() {
            thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(50));
        }
        // A fault has halted the stream. But an abort that failed half-way only ends this wait, and
        // the kernel may continue to run.
        !heartbeat
            .watch(|| self.stream.synchronize())
            .is_err_and(|it| it.code() == Some(RT_STREAM_ABORT))
    }
}
