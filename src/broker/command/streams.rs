//! The handles of streams.

use std::sync::Arc;

use npud_acl::StreamConfig;
use npud_proto::v1 as pb;
use parking_lot::Mutex;

use super::Commands;
use crate::broker::lease::{Call, Ending, Holding, Object};
use crate::device::{STAGING_BYTES, Stream};
use crate::error::{Because, Error, Reason, Result};
use crate::quota::{Charge, Payer, Resource};
use crate::trace::{self, Kind, Origin};

pub struct StreamEntry {
    pub stream: Stream,
    /// Whether a `Submit` call is open on the stream.
    pub bound: Mutex<bool>,
    handle: u64,
    origin: Origin,
    /// The lane also holds these, until its work has stopped.
    charges: Mutex<Vec<Arc<Charge>>>,
}

impl StreamEntry {
    /// Charges for a stream, and for the pinned memory that its copies are staged in.
    pub async fn charge(call: &Call) -> Result<Vec<Arc<Charge>>> {
        let stream = call.peer.charge(Resource::Streams, 1)?;
        let staging = call.peer.charge(Resource::PinnedMemory, STAGING_BYTES as u64);
        let staging = staging.map_err(|error| error.during("the stream's staging memory"))?;
        Ok(vec![stream.until_covered().await?, staging.until_covered().await?])
    }

    pub fn new(stream: Stream, handle: u64, origin: Origin, charges: Vec<Arc<Charge>>) -> Self {
        let entry =
            Self { stream, bound: Mutex::new(false), handle, origin, charges: charges.into() };
        entry.note("create");
        entry
    }

    fn note(&self, name: &'static str) {
        let device = Some(self.stream.chip.id);
        trace::note(Kind::Stream, name, device, &self.origin, |it| it.stream = self.handle);
    }
}

impl Object for StreamEntry {
    fn kind() -> &'static str {
        "stream"
    }

    fn is_on(&self, device: u32) -> bool {
        self.stream.chip.id == device
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Stream(self.stream.chip.id)
    }

    /// After a lease's end or a reset, the lane has already been closed with that cause.
    fn end(&self, _: Ending<'_>) {
        self.charges.lock().drain(..).for_each(|charge| charge.begin_release());
        self.stream.destroy();
        self.note("destroy");
    }
}

pub fn cancelled() -> Error {
    Reason::Cancelled.because("the stream was cancelled")
}

pub fn already_bound(advice: &str) -> Error {
    Reason::StreamBound.because(format!("a Submit call is open on the stream; {advice}"))
}

impl Commands {
    pub async fn create_stream(
        &self,
        call: &Call,
        request: pb::CreateStreamRequest,
    ) -> Result<u64> {
        let pb::CreateStreamRequest { device, priority, fast_launch, fast_sync } = request;
        let chip = call.peer.chip(&self.host, device)?;
        let Ok(priority @ ..8) = u8::try_from(priority) else {
            return Err(Error::not_one_of("priority", priority, "0 to 7"));
        };
        let (config, charges) = (
            StreamConfig { priority, fast_launch, fast_sync, continues_after_faults: false },
            StreamEntry::charge(call).await?,
        );
        let stream = Stream::create(
            chip.open(call.owner()).await?,
            call.lease.group.clone(),
            config,
            charges.clone(),
        )
        .await?;
        call.add(|handle| StreamEntry::new(stream, handle, call.origin, charges))
    }
}

pub async fn describe_stream(call: &Call, handle: u64) -> Result<pb::DescribeStreamResponse> {
    let (device, id) =
        call.get::<StreamEntry>(handle).map(|it| (it.stream.chip.id, it.stream.cann_id()))?;
    Ok(pb::DescribeStreamResponse { device, cann_stream_id: id.await? })
}

pub fn destroy_stream(call: &Call, handle: u64) -> Result<()> {
    call.release::<StreamEntry>(handle).map(drop)
}

pub async fn cancel_stream(call: &Call, handle: u64) -> Result<()> {
    let stopped = call.get::<StreamEntry>(handle)?.stream.cancel(cancelled());
    stopped.await;
    Ok(())
}

pub async fn acknowledge(call: &Call, handle: u64) -> Result<Option<Error>> {
    let begin = |entry: Arc<StreamEntry>| match *entry.bound.lock() {
        // Batches of the `Submit` call may still be in transit, and would run after the failure.
        true => Err(already_bound("acknowledge there")),
        false => Ok(entry.stream.acknowledge()),
    };
    call.get(handle).and_then(begin)?.await
}

/// Such a stream may hand back bytes that a failed copy has left in staging memory. So this needs the
/// `launch` right, whose holder can read that memory anyway.
pub async fn set_fault_mode(
    call: &Call,
    request: pb::SetFaultModeRequest,
) -> Result<Option<pb::Error>> {
    call.peer.check_may_launch()?;
    let entry = call.get::<StreamEntry>(request.stream)?;
    call.peer.check_may_launch_on(entry.stream.chip.id)?;
    let passed = entry.stream.set_fault_mode(request.continue_after_faults).await?;
    Ok(passed.as_ref().map(Into::into))
}
