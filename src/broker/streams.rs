//! Streams' handles.

use std::sync::Arc;

use npud_proto::v1 as pb;
use parking_lot::Mutex;

use super::Call;
use super::handles::Object;
use crate::device::Stream;
use crate::error::{Code, Error, Result};

pub struct NamedStream {
    pub stream: Stream,
    /// Whether a `Submit` call is open on it.
    pub bound: Mutex<bool>,
}

impl NamedStream {
    pub fn object(stream: Stream) -> Object {
        Object::Stream(Arc::new(Self { stream, bound: Mutex::new(false) }))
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

    pub async fn create_stream(&self, request: pb::CreateStreamRequest) -> Result<u64> {
        let chip = self.broker.host.chip(request.device)?.open().await?;
        let stream = Stream::create(chip, self.lease.tenant.clone()).await?;
        self.add(NamedStream::object(stream))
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
