//! What a program can queue on a stream, and how each becomes commands of the daemon.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use npud_client::{Event, Launch, MarkKind, Transfer};
use npud_shim::{Comparison, Failure, Result, failure};
use tokio::sync::{oneshot, watch};

use super::queue::{Marker, Queue};
use crate::codes::OrCode;
use crate::event::Record;
use crate::kernel::launch::Call;
use crate::memory::copy::Span;
use crate::memory::device::DeviceSpan;
use crate::memory::host::HostSpan;

/// The most that one command of the daemon writes or reads.
const PIECE_BYTES: usize = 2 << 20;
const READS_IN_FLIGHT: usize = 4;
/// A wait for a value reads its word again after this long.
const POLL_PAUSE: Duration = Duration::from_millis(1);

/// What one stream sets and another waits for.
pub type Flag = Arc<watch::Sender<bool>>;

/// As in CANN, a record that an abort drops still releases the streams that wait for it.
pub struct RaiseOnDrop(pub Flag);

impl Drop for RaiseOnDrop {
    fn drop(&mut self) {
        self.0.send_replace(true);
    }
}

pub enum Step {
    Launch(Launch),
    /// The arguments are in memory that earlier work may still write.
    LaunchFrom(Box<Call>, Span),
    Copy {
        to: DeviceSpan,
        from: DeviceSpan,
    },
    Upload {
        to: DeviceSpan,
        from: HostSpan,
    },
    Download {
        to: HostSpan,
        from: DeviceSpan,
    },
    Fill(Span, u8),
    WriteValue(DeviceSpan, u64),
    WaitValue(DeviceSpan, u64, Comparison),
    WaitEvent(Arc<Record>),
    SetFlag(Flag, bool),
    /// The record of an event that has a flag.
    Raise(RaiseOnDrop),
    WaitFlag {
        flag: Flag,
        resets: bool,
        timeout: Option<Duration>,
    },
    Mark(Option<Event>, oneshot::Sender<Marker>),
    /// Keeps a value until the earlier steps have ended.
    Keep(Arc<dyn Send + Sync>),
    Trace(Vec<u8>),
    StopAfterFaults,
    /// Work that would fault on the device.
    Fault(Failure),
}

impl Step {
    /// Whether this process must act when the stream reaches the step.
    pub(super) fn needs_this_process(&self, queue: &Queue) -> bool {
        match self {
            Self::Upload { from, .. } => !from.is_shared() && !queue.remote.is_idle(),
            Self::Download { to, .. } => !to.is_shared(),
            Self::WaitEvent(record) => !record.is_sent(),
            Self::LaunchFrom(..) | Self::Fill(Span::Host(_), _) | Self::StopAfterFaults => true,
            Self::WaitValue(..) | Self::SetFlag(..) | Self::Raise(_) | Self::WaitFlag { .. } => {
                true
            }
            Self::Launch(_) | Self::Copy { .. } | Self::Fill(..) | Self::WriteValue(..) => false,
            Self::Mark(..) | Self::Keep(_) | Self::Trace(_) | Self::Fault(_) => false,
        }
    }

    /// These steps are no device work. Dropping most of them would hang another stream or thread.
    pub(super) fn outlives_a_fault(&self) -> bool {
        matches!(
            self,
            Self::Mark(..)
                | Self::Keep(_)
                | Self::SetFlag(..)
                | Self::Raise(_)
                | Self::WaitFlag { resets: true, .. }
                | Self::StopAfterFaults
        )
    }

    pub(super) async fn run(self, queue: &Queue) -> Result {
        match self {
            Self::Launch(launch) => queue.remote.launch(launch).await.or_code(),
            Self::Mark(event, reply) => {
                let _ = reply.send(queue.mark_now(event.as_ref()).await);
                Ok(())
            }
            // The box keeps the future of a launch small.
            other => Box::pin(other.run_other(queue)).await,
        }
    }

    async fn run_other(self, queue: &Queue) -> Result {
        let remote = &queue.remote;
        let earlier_work = async || queue.mark_now(None).await.await.map(drop);
        match self {
            Self::Launch(_) | Self::Mark(..) => Box::pin(self.run(queue)).await,
            Self::LaunchFrom(call, args) => {
                let args = match args {
                    Span::Device(args) => read(queue, &args, 0, args.len).await?.await.or_code()?,
                    Span::Host(args) => earlier_work().await.map(|()| args.read(0..args.len))?,
                };
                remote.launch(call.with(&args, &[])?).await.or_code()
            }
            Self::Copy { to, from } => {
                remote.copy(&[Transfer::new(to.at(0), from.at(0), to.len as u64)]).await.or_code()
            }
            Self::Upload { to, from } => upload(queue, to, from).await,
            Self::Download { to, from } => download(queue, to, from).await,
            Self::Fill(Span::Device(to), value) => {
                remote.fill(to.at(0), to.len as u64, value).await.or_code()
            }
            Self::Fill(Span::Host(to), value) => earlier_work().await.map(|()| to.fill(value)),
            Self::WriteValue(word, value) => {
                remote.write(word.at(0), value.to_le_bytes().to_vec()).await.or_code()
            }
            Self::WaitValue(word, value, satisfies) => loop {
                let bytes = read(queue, &word, 0, 8).await?.await.or_code()?;
                if bytes.first_chunk().is_some_and(|&it| satisfies(u64::from_le_bytes(it), value)) {
                    break Ok(());
                }
                tokio::time::sleep(POLL_PAUSE).await;
            },
            Self::WaitEvent(record) => match record.to_wait_for().await? {
                Some(event) => remote.wait_event(event, None).await.or_code(),
                None => Ok(()),
            },
            Self::SetFlag(flag, value) => {
                let outcome = earlier_work().await;
                flag.send_replace(value);
                outcome
            }
            Self::Raise(_raised_afterwards) => earlier_work().await,
            Self::Keep(value) => {
                remote.keep_until_done(value);
                Ok(())
            }
            Self::WaitFlag { flag, resets, timeout } => {
                let outcome = earlier_work().await;
                let taken =
                    tokio::time::timeout(timeout.unwrap_or(Duration::MAX), take(&flag, resets));
                let late = |_| failure!(RT_WAIT_TIMEOUT, "the notify was not recorded in time");
                outcome.and(taken.await.map_err(late))
            }
            Self::Trace(data) => {
                let id = u64::from_le_bytes(data.first_chunk().copied().unwrap_or_default());
                remote.mark(MarkKind::Instant, &hex::encode(data), id).await.or_code()
            }
            Self::StopAfterFaults => {
                earlier_work().await.and(queue.set_fault_mode(Some(false)).await)
            }
            Self::Fault(fault) => Err(fault),
        }
    }
}

async fn take(flag: &Flag, resets: bool) {
    let mut changes = flag.subscribe();
    // Another stream may take the flag first.
    while changes.wait_for(|&is_set| is_set).await.is_ok() && resets && !flag.send_replace(false) {}
}

async fn read(
    queue: &Queue,
    from: &DeviceSpan,
    offset: usize,
    len: usize,
) -> Result<npud_client::Pending<Bytes>> {
    queue.remote.read(from.at(offset), len as u64).await.or_code()
}

async fn upload(queue: &Queue, to: DeviceSpan, from: HostSpan) -> Result {
    if let Some(shared) = from.shared() {
        return queue.remote.copy_shared(to.at(0), shared, false).await.or_code();
    }
    if !queue.remote.is_idle() {
        queue.mark_now(None).await.await?;
    }
    for piece in from.pieces(PIECE_BYTES) {
        queue.remote.write(to.at(piece.start), from.read(piece)).await.or_code()?;
    }
    Ok(())
}

async fn download(queue: &Queue, to: HostSpan, from: DeviceSpan) -> Result {
    if let Some(shared) = to.shared() {
        return queue.remote.copy_shared(from.at(0), shared, true).await.or_code();
    }
    let (to, from) = (&to, &from);
    let copy = |piece: std::ops::Range<usize>| async move {
        let data = read(queue, from, piece.start, piece.len()).await?.await.or_code()?;
        to.write(piece, &data)
    };
    let copies = stream::iter(to.pieces(PIECE_BYTES)).map(copy).buffered(READS_IN_FLIGHT);
    copies.try_collect().boxed().await
}
