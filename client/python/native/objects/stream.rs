//! Streams, the results of their commands, and events.

use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, TryFutureExt};
use npud_client::MarkKind;
use npud_proto::MAX_INLINE_BYTES;
use pyo3::prelude::*;
use tokio::task::yield_now;

use crate::convert::command::{self, Condition, Place, Signal, Transfer};
use crate::convert::names::{Seconds, duration, variant};
use crate::convert::output::{Outcome, Output};
use crate::convert::span::{Array, Span};
use crate::error::{Failure, Result};
use crate::objects::launch::{Launch, Tagged, in_seconds};
use crate::objects::prepared::launch_now;
use crate::objects::recording::Recording;
use crate::runtime::call::Call;
use crate::runtime::process::ProcessLocal;
use crate::runtime::session::{Session, Slot};

#[pyclass(frozen, module = "npud._native")]
pub struct Stream(pub Slot<npud_client::Stream>);

#[pymethods]
impl Stream {
    /// Yields after each 2 MiB, for Ctrl-C and the event loop.
    fn write(&self, dst: Place, data: Array) -> Result<Call> {
        self.0.call(async move |stream| {
            if data.as_ref().len() <= MAX_INLINE_BYTES {
                return Ok(stream.write(dst.address(), data.copy()).await?);
            }
            if data.as_ref().len() as u64 > dst.room() {
                // The client crate refuses the whole write before it queues any piece.
                return Ok(stream.write(dst.address(), data.lend()).await?);
            }
            let starts = (0..).step_by(MAX_INLINE_BYTES);
            for (start, piece) in starts.zip(data.as_ref().chunks(MAX_INLINE_BYTES)) {
                stream.write(dst.after(start), Bytes::copy_from_slice(piece)).await?;
                yield_now().await;
            }
            Ok(())
        })
    }

    /// Reads data of any size, as one command for each 2 MiB.
    fn read(&self, src: Place, size: u64) -> Result<Call> {
        self.0.make(async move |stream, session| {
            let mut reads = Vec::new();
            for start in (0..size).step_by(MAX_INLINE_BYTES) {
                let length = (size - start).min(MAX_INLINE_BYTES as u64);
                reads.push(stream.read(src.after(start), length).await?);
            }
            let gather = async move {
                let mut bytes = Vec::with_capacity(usize::try_from(size).unwrap_or_default());
                for read in reads {
                    if !bytes.is_empty() {
                        yield_now().await;
                    }
                    bytes.extend_from_slice(&session.result(read).await?);
                }
                Ok(Span::from(bytes))
            };
            Ok(Pending::keep(gather))
        })
    }

    fn fill(&self, dst: Place, size: u64, value: u8) -> Result<Call> {
        self.0.call(async move |stream| Ok(stream.fill(dst.address(), size, value).await?))
    }

    fn copy(&self, transfers: Vec<Transfer>, signal: Option<Signal>) -> Result<Call> {
        self.0.call(async move |stream| {
            let transfers = command::transfers(&transfers);
            Ok(match &signal {
                Some(signal) => stream.put_signal(&transfers, signal.get()).await,
                None => stream.copy(&transfers).await,
            }?)
        })
    }

    fn launch(&self, launch: Launch) -> Result<Call> {
        self.0.call(async move |stream| Ok(stream.launch(launch.0).await?))
    }

    fn launch_now(&self, launch: &Bound<'_, PyAny>) -> PyResult<Option<bool>> {
        launch_now(&self.0, launch)
    }

    fn replay(&self, recording: &Recording, values: Vec<Tagged>) -> Result<Call> {
        let (recording, values) = recording.with_values(values)?;
        self.0.call(async move |stream| Ok(stream.replay(&recording, values).await?))
    }

    fn time(&self, launch: Launch) -> Result<Call> {
        self.0.make(async move |stream, session| {
            Ok(Pending::new(&session, stream.time(launch.0).await?.map_ok(in_seconds)))
        })
    }

    fn signal(&self, signal: Signal) -> Result<Call> {
        self.0.call(async move |stream| Ok(stream.signal(signal.get()).await?))
    }

    fn wait(&self, condition: Condition, timeout: Option<Seconds>) -> Result<Call> {
        self.0.make(async move |stream, session| {
            Ok(Pending::new(&session, stream.wait(condition.get(timeout)).await?))
        })
    }

    fn wait_many(
        &self,
        conditions: Vec<Condition>,
        all: bool,
        timeout: Option<Seconds>,
    ) -> Result<Call> {
        self.0.make(async move |stream, session| {
            let waits = command::waits(&conditions, timeout);
            let satisfied = stream.wait_many(command::quorum(all), &waits).await?;
            Ok(Pending::new(&session, satisfied.map_ok(command::by_index)))
        })
    }

    fn test(&self, conditions: Vec<Condition>) -> Result<Call> {
        self.0.make(async move |stream, session| {
            let satisfied = stream.test(&command::waits(&conditions, None)).await?;
            Ok(Pending::new(&session, satisfied.map_ok(command::by_index)))
        })
    }

    fn fetch(&self, word: Place) -> Result<Call> {
        self.0.make(async move |stream, session| {
            Ok(Pending::new(&session, stream.fetch(word.address()).await?))
        })
    }

    fn record(&self, event: &Event) -> Result<Call> {
        let event = event.0.get()?;
        self.0.call(async move |stream| Ok(stream.record(&event).await?))
    }

    fn wait_event(&self, event: &Event, timeout: Option<Seconds>) -> Result<Call> {
        let event = event.0.get()?;
        self.0.call(async move |stream| Ok(stream.wait_event(&event, duration(timeout)).await?))
    }

    fn mark(&self, kind: &str, text: String, id: u64) -> Result<Call> {
        let kind = variant("MARK_KIND", kind, MarkKind::from_str_name)?;
        self.0.call(async move |stream| Ok(stream.mark(kind, &text, id).await?))
    }

    fn set_external_id(&self, id: u64) -> Result<()> {
        self.0.get().map(|stream| stream.set_external_id(id))
    }

    fn cann_id(&self) -> Result<Call> {
        self.0.call(async |stream| Ok(stream.cann_id().await?))
    }

    fn synchronize(&self) -> Result<Call> {
        self.0.call(async |stream| Ok(stream.synchronize().await?))
    }

    fn cancel(&self) -> Result<Call> {
        self.0.call(async |stream| {
            stream.cancel().await;
            Ok(())
        })
    }

    fn acknowledge(&self) -> Result<Option<Failure>> {
        Ok(self.0.get()?.acknowledge().map(Failure::from))
    }

    fn close(&self) -> Call {
        self.0.close(|stream| {
            // Cancel now, because a waiting call keeps its clone of the stream until its next poll.
            let _ = stream.cancel().now_or_never();
            async { Ok(()) }
        })
    }
}

/// A result whose wait can be interrupted and restarted. It holds no handle and outlives its
/// client.
#[pyclass(frozen, generic, module = "npud._native")]
pub struct Pending(ProcessLocal<Shared<BoxFuture<'static, Result<Kept>>>>);

/// A result that can be returned many times.
type Kept = std::sync::Arc<dyn Fn() -> Output + Send + Sync>;

impl Pending {
    fn new<T: Outcome + Clone + Sync>(
        session: &Session,
        result: impl Future<Output = npud_client::Result<T>> + Send + 'static,
    ) -> Self {
        let session = session.clone();
        Self::keep(async move { session.result(result).await })
    }

    fn keep<T: Outcome + Clone + Sync>(
        result: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let keep = |value: T| std::sync::Arc::new(move || Output::of(value.clone())) as Kept;
        Self(ProcessLocal::new(result.map_ok(keep).boxed().shared()))
    }
}

#[pymethods]
impl Pending {
    fn result(&self) -> Result<Call> {
        Ok(Call::new(self.0.get()?.clone().map_ok(|kept| kept())))
    }
}

#[pyclass(frozen, module = "npud._native")]
pub struct Event(pub Slot<npud_client::Event>);

#[pymethods]
impl Event {
    fn wait(&self, timeout: Option<Seconds>) -> Result<Call> {
        self.0.call(async move |event| Ok(event.wait(duration(timeout)).await?))
    }

    fn since(&self, start: &Self) -> Result<Call> {
        let start = start.0.get()?;
        self.0.call(async move |event| Ok(event.since(&start).await?.as_secs_f64()))
    }

    fn close(&self) -> Call {
        self.0.discard()
    }
}
