//! Streams' handles.

use std::sync::Arc;

use npud_acl::StreamConfig;
use npud_proto::v1 as pb;
use parking_lot::Mutex;

use super::Call;
use super::handles::Object;
use crate::device::{STAGING_BYTES, Stream};
use crate::error::{Code, Error, Result};
use crate::quota::{Charge, Payer, Resource};
use crate::trace::{self, Kind, Origin};

pub struct NamedStream {
    pub stream: Stream,
    /// Whether a `Submit` call is open on it.
    pub bound: Mutex<bool>,
    handle: u64,
    origin: Origin,
    _charges: [Charge; 2],
}

impl NamedStream {
    pub fn object(stream: Stream, handle: u64, origin: Origin, _charges: [Charge; 2]) -> Object {
        let named = Self { stream, bound: Mutex::new(false), handle, origin, _charges };
        named.note("create");
        Object::Stream(Arc::new(named))
    }

    fn note(&self, name: &'static str) {
        trace::note(Kind::Stream, name, Some(self.stream.chip().id), &self.origin, |record| {
            record.stream = self.handle
        });
    }
}

impl Drop for NamedStream {
    fn drop(&mut self) {
        self.note("destroy");
    }
}

fn as_stream(object: &Object) -> Option<Arc<NamedStream>> {
    match object {
        Object::Stream(stream) => Some(stream.clone()),
        _ => None,
    }
}

pub fn cancelled() -> Error {
    Code::Cancelled.because("CANCELLED", "the stream was cancelled")
}

pub fn already_bound(advice: &str) -> Error {
    Code::FailedPrecondition
        .because("STREAM_BOUND", format!("a Submit call is open on the stream; {advice}"))
}

impl Call {
    pub(super) fn stream(&self, handle: u64) -> Result<Arc<NamedStream>> {
        self.owned("stream", handle, as_stream)
    }

    /// For a stream, and for the pinned memory that it stages copies through.
    pub(super) fn charge_for_stream(&self) -> Result<[Charge; 2]> {
        let stream = self.peer.charge(Resource::Streams, 1)?;
        let staging = self.peer.charge(Resource::PinnedMemory, STAGING_BYTES as u64);
        Ok([stream, staging.map_err(|error| error.during("the stream's staging memory"))?])
    }

    pub async fn create_stream(&self, request: pb::CreateStreamRequest) -> Result<u64> {
        let pb::CreateStreamRequest { device, priority, fast_launch, fast_sync } = request;
        let chip = self.chip(device)?;
        let priority = u8::try_from(priority).ok().filter(|&priority| priority < 8);
        let priority = priority.ok_or_else(|| {
            Error::invalid("priority", format_args!("is {}, not 0 to 7", request.priority))
        })?;
        let config = StreamConfig { priority, fast_launch, fast_sync };
        let charges = self.charge_for_stream()?;
        let stream = Stream::create(chip.open().await?, self.lease.tenant.clone(), config).await?;
        let handle = self.broker.handles.mint();
        self.add_as(handle, NamedStream::object(stream, handle, self.origin, charges))
    }

    pub async fn describe_stream(&self, handle: u64) -> Result<pb::DescribeStreamResponse> {
        let (device, id) =
            self.stream(handle).map(|named| (named.stream.chip().id, named.stream.cann_id()))?;
        Ok(pb::DescribeStreamResponse { device, cann_stream_id: id.await? })
    }

    pub fn destroy_stream(&self, handle: u64) -> Result<()> {
        self.take("stream", handle, as_stream).map(|named| named.stream.destroy())
    }

    pub async fn cancel_stream(&self, handle: u64) -> Result<()> {
        let stopped = self.stream(handle)?.stream.cancel(cancelled());
        stopped.await;
        Ok(())
    }

    pub async fn acknowledge(&self, handle: u64) -> Result<Option<Error>> {
        let failure = {
            let named = self.stream(handle)?;
            let bound = named.bound.lock();
            // Its batches may still be on their way, and would then run behind the failure.
            if *bound {
                return Err(already_bound("acknowledge there"));
            }
            named.stream.acknowledge()
        };
        failure.await
    }
}
