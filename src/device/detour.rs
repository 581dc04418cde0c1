//! Steps that happen off a stream's own device queue, while the stream is held.
//!
//! Each is a future that the worker polls. One that changes memory is a single bounded piece,
//! because a stream that fails still has to let it end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use npud_proto::v1::Satisfied;
use tokio::sync::oneshot;

use super::pool::BorrowedQueue;
use super::worker::Message;
use super::{
    Buffer, Command, HostCopy, Once, OpenChip, Output, Place, Put, Quorum, Tenant, Ticket,
    Transfer, Update, Wait,
};
use crate::error::{Code, Error, Result};

pub struct Detour {
    pub future: BoxFuture<'static, Result<Resumed>>,
    /// It changes nothing, so it can be dropped at any moment.
    pub only_waits: bool,
    pub deadline: Option<Instant>,
}

/// What the stream does after a detour.
pub enum Resumed {
    /// The job is complete.
    Finish(Output),
    /// The job goes on from its cursor.
    Continue,
    /// The same, now with a device queue.
    ContinueOn(BorrowedQueue),
    /// The same, now with a workspace.
    ContinueIn(Arc<Buffer>),
    /// The same, now holding its request's ticket.
    ContinueWith(Once),
}

impl Detour {
    fn working(future: impl Future<Output = Result<Resumed>> + Send + 'static) -> Self {
        Self { future: Box::pin(future), only_waits: false, deadline: None }
    }

    pub fn waiting(future: impl Future<Output = Result<Resumed>> + Send + 'static) -> Self {
        Self { only_waits: true, ..Self::working(future) }
    }

    fn finishing(outcome: impl Future<Output = Result<Output>> + Send + 'static) -> Self {
        Self::working(async { outcome.await.map(Resumed::Finish) })
    }

    fn continuing<T>(outcome: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self::working(async { outcome.await.map(|_| Resumed::Continue) })
    }
}

/// Waits for its turn among a request's attempts, and ends the job if one has been applied.
pub fn claim(ticket: Ticket) -> Detour {
    Detour::waiting(async {
        let ticket = ticket.lock_owned().await;
        match ticket.clone() {
            Some(outcome) => outcome.map(|()| Resumed::Finish(Output::Nothing)),
            None => Ok(Resumed::ContinueWith(Once::Claimed(ticket))),
        }
    })
}

pub fn signal(update: Update, tenant: &Arc<Tenant>) -> Detour {
    if update.word.is_remote() {
        let value = Bytes::copy_from_slice(&update.value.to_le_bytes());
        let write = write_anywhere(update.word.clone(), value, tenant.clone());
        return Detour::finishing(async {
            let outcome = write.await.map(drop);
            update.conclude(&outcome);
            outcome.map(|()| Output::Nothing)
        });
    }
    let (reply, outcome) = oneshot::channel::<Result<()>>();
    let outcome = update.word.chip().health.unless_stuck(async {
        outcome.await.map_err(|_| Error::stopping())?.map(|()| Output::Nothing)
    });
    update.word.chip().worker.clone().send(Message::Update(update, reply));
    Detour::finishing(outcome)
}

/// Each word's own worker holds its wait.
pub fn wait(waits: Vec<Wait>, quorum: Quorum) -> Detour {
    let start = |(index, wait): (u32, Wait)| {
        let (reply, outcome) = oneshot::channel();
        let outcome = wait.word.chip().health.unless_stuck(async move {
            Ok(Satisfied { index, value: outcome.await.map_err(|_| Error::stopping())?? })
        });
        wait.word.chip().worker.clone().send(Message::Wait(wait, reply));
        outcome
    };
    let mut outcomes: FuturesUnordered<_> = (0..).zip(waits).map(start).collect();
    Detour::waiting(async move {
        let (mut satisfied, mut first_error) = (Vec::new(), None);
        while let Some(outcome) = outcomes.next().await {
            match (outcome as Result<Satisfied>, quorum) {
                (Ok(Satisfied { value, .. }), Quorum::Only) => {
                    return Ok(Resumed::Finish(Output::Word(value)));
                }
                (Ok(word), Quorum::Any) => {
                    satisfied.push(word);
                    let already_ended = std::iter::from_fn(|| outcomes.next().now_or_never()?);
                    satisfied.extend(already_ended.flatten());
                    break;
                }
                (Ok(word), _) => satisfied.push(word),
                (Err(error), Quorum::Whichever) if error.code() == Code::DeadlineExceeded => {}
                // Another word may still do.
                (Err(error), Quorum::Any | Quorum::Whichever) => {
                    first_error = first_error.or(Some(error))
                }
                (Err(error), _) => return Err(error),
            }
        }
        satisfied.sort_by_key(|word| word.index);
        first_error
            .filter(|_| satisfied.is_empty())
            .map_or(Ok(Resumed::Finish(Output::Words(satisfied))), Err)
    })
}

pub fn hold(
    until: impl Future<Output = Result<()>> + Send + 'static,
    timeout: Option<Duration>,
) -> Detour {
    let wait = async move { until.await.map(|()| Resumed::Finish(Output::Nothing)) };
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    Detour { deadline, ..Detour::waiting(wait) }
}

pub fn link(one: &Arc<OpenChip>, other: &Arc<OpenChip>) -> Detour {
    let chips = (one.clone(), other.clone());
    Detour::continuing(one.side.run(move || chips.0.surroundings.links.link(&chips.0, &chips.1)))
}

/// Writes to a buffer that this stream's queue cannot reach from the host.
pub fn write(dst: Place, data: Bytes, tenant: &Arc<Tenant>) -> Detour {
    Detour::finishing(write_anywhere(dst, data, tenant.clone()))
}

/// `writes` are all for one other chip, or are one piece for another server.
pub fn write_elsewhere(writes: Vec<(Place, Bytes)>, tenant: &Arc<Tenant>) -> Detour {
    match &writes[..] {
        [(dst, data)] => {
            Detour::continuing(write_anywhere(dst.clone(), data.clone(), tenant.clone()))
        }
        _ => Detour::continuing(Command::from(Put { writes, ..Put::default() }).run(tenant)),
    }
}

pub fn read(src: Place, size: usize, tenant: &Arc<Tenant>) -> Detour {
    Detour::finishing(read_anywhere(src, size, tenant.clone()))
}

/// One piece, whose device memory this stream's queue cannot reach from the host.
pub fn copy_host(piece: HostCopy, tenant: &Arc<Tenant>) -> Detour {
    if !piece.device.is_remote() {
        return Detour::continuing(Command::HostCopy(piece).run(tenant));
    }
    let (HostCopy { device, host, range, to_host }, tenant) = (piece, tenant.clone());
    Detour::continuing(async move {
        if !to_host {
            return write_anywhere(device, host.read(range)?.into(), tenant).await.map(drop);
        }
        let data = read_anywhere(device, range.len(), tenant).await?.into_data();
        Ok(host.write(range.start, &data)?)
    })
}

pub fn fill_piece(dst: Place, size: u64, value: u8, tenant: &Arc<Tenant>) -> Detour {
    if !dst.is_remote() {
        return Detour::continuing(dst.buffer.fill_aside(dst.offset, size, value));
    }
    let tenant = tenant.clone();
    Detour::continuing(async move {
        let src = bounce_buffer(&dst, size).await?;
        src.buffer.fill_aside(0, size, value).await?;
        copy(vec![Transfer { dst, src, size }], &tenant).await
    })
}

/// Has the source's chip run transfers that do not touch this stream's.
pub fn copy_elsewhere(transfers: Vec<Transfer>, tenant: &Arc<Tenant>) -> Detour {
    Detour::continuing(copy(transfers, tenant))
}

/// For chips with no peer path.
pub fn copy_through_host(dst: Place, src: Place, size: usize, tenant: &Arc<Tenant>) -> Detour {
    let tenant = tenant.clone();
    Detour::continuing(async move {
        let data = read_anywhere(src, size, tenant.clone()).await?.into_data();
        write_anywhere(dst, data, tenant).await
    })
}

fn copy(
    transfers: Vec<Transfer>,
    tenant: &Arc<Tenant>,
) -> impl Future<Output = Result<Output>> + Send + use<> {
    Command::from(Put { transfers, ..Put::default() }).run(tenant)
}

/// Only a device copy reaches another server's memory, so host data passes through the chip.
async fn bounce_buffer(beside: &Place, size: u64) -> Result<Place> {
    Ok(Place { buffer: Buffer::allocate(beside.chip().clone(), size, false).await?, offset: 0 })
}

async fn write_anywhere(dst: Place, data: Bytes, tenant: Arc<Tenant>) -> Result<Output> {
    if !dst.is_remote() {
        return Command::Write { dst, data }.run(&tenant).await;
    }
    let size = data.len() as u64;
    let src = bounce_buffer(&dst, size).await?;
    Command::Write { dst: src.clone(), data }.run(&tenant).await?;
    copy(vec![Transfer { dst, src, size }], &tenant).await
}

async fn read_anywhere(mut src: Place, size: usize, tenant: Arc<Tenant>) -> Result<Output> {
    if src.is_remote() {
        let dst = bounce_buffer(&src, size as u64).await?;
        copy(vec![Transfer { dst: dst.clone(), src, size: size as u64 }], &tenant).await?;
        src = dst;
    }
    Command::Read { src, size }.run(&tenant).await
}
