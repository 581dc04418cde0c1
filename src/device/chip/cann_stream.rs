//! One CANN stream. It has a context of its own, because a fault poisons the whole context.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use npud_acl::code::RT_STREAM_ABORT;
use npud_acl::{Context, Device, Event, EventKind, Result, Stream, StreamConfig};

pub struct CannStream {
    pub config: StreamConfig,
    /// Whether work may be queued behind unfinished work. That needs a stream that stops at its
    /// first fault, and that can record markers.
    pub pipelined: bool,
    pub spare_markers: Vec<Event>,
    pub stream: Stream,
}

impl CannStream {
    /// This is slow, so call it on the side thread.
    pub fn new(device: &Arc<Device>, config: StreamConfig) -> Result<Self> {
        let context = Context::new(device)?;
        let mut stream = Stream::new(&context, config)?;
        let marker =
            match stream.stop_on_failure().and_then(|()| Event::new(&context, EventKind::Progress))
            {
                Err(error) if error.is_unsupported() => None,
                marker => Some(marker?),
            };
        Ok(Self {
            config,
            pipelined: marker.is_some(),
            spare_markers: Vec::from_iter(marker),
            stream,
        })
    }

    /// Aborts the queued work, or waits for it on a chip that cannot abort. Returns false if the
    /// work may still be running.
    pub fn stop(&mut self, device: u32) -> bool {
        let error = loop {
            match self.stream.abort() {
                Ok(()) => return true,
                // The abort was not even tried, so the stream may still be running.
                Err(npud_acl::Error::Call { function: "aclrtSetCurrentContext", .. }) => {
                    thread::sleep(Duration::from_millis(100));
                }
                Err(error) => break error,
            }
        };
        // On a chip that can never abort, each faulting kernel would otherwise cause a warning.
        if !error.is_unsupported() || matches!(self.stream.poll(), Ok(false)) {
            tracing::warn!(device, %error, "could not abort a stream; its memory stays until it ends");
        }
        // A fault has halted the stream. But an abort that failed half-way only ends this wait, and
        // the kernel may continue to run.
        !self.stream.synchronize().is_err_and(|error| error.code() == Some(RT_STREAM_ABORT))
    }
}
