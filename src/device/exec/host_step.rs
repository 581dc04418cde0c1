//! Steps that happen outside a lane's own device queue, while the lane waits for them.
//!
//! Each step is a future that the worker polls. A step that changes memory is one bounded piece of
//! work, or can be stopped between pieces, because a lane that fails must wait for the step to end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use npud_proto::v1::Satisfied;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::inbox::{Message, SchedulingGroup};
use super::job::DedupGuard;
use super::queue::DeviceQueue;
use super::signals::updates::Pending;
use super::signals::waits::Waiter;
use crate::device::chip::OpenChip;
use crate::device::command::*;
use crate::device::memory::{Buffer, Pin};
use crate::error::{Code, Result};
use crate::limits::LEASE_CONDITIONS;

type Group = Arc<SchedulingGroup>;

pub struct HostStep {
    pub future: BoxFuture<'static, Result<Resumed>>,
    /// The step changes nothing, so it can be dropped at any moment.
    pub only_waits: bool,
    /// A call with no stream fails at this step if its caller has left.
    pub ends_with_caller: bool,
    pub deadline: Option<Instant>,
    /// Dropping this tells a step of many pieces to start no further piece.
    pub stop: Option<DropGuard>,
}

/// What the lane does after a host step.
pub enum Resumed {
    /// The job is complete.
    Finish(Output),
    /// The job continues from its cursor. The variants below also give it what it waited for.
    Continue,
    WithQueue(Box<DeviceQueue>),
    WithCopyTurn(OwnedSemaphorePermit),
    WithWorkspace(Arc<Buffer>),
    WithDedupGuard(DedupGuard),
}

impl HostStep {
    fn working(future: impl Future<Output = Result<Resumed>> + Send + 'static) -> Self {
        Self {
            future: Box::pin(future),
            only_waits: false,
            ends_with_caller: false,
            deadline: None,
            stop: None,
        }
    }

    pub fn waiting(future: impl Future<Output = Result<Resumed>> + Send + 'static) -> Self {
        Self { only_waits: true, ends_with_caller: true, ..Self::working(future) }
    }

    /// The step's output completes the job.
    pub fn finishing(outcome: impl Future<Output = Result<Output>> + Send + 'static) -> Self {
        Self::working(outcome.map_ok(Resumed::Finish))
    }

    pub fn continuing<T>(outcome: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self::working(outcome.map_ok(|_| Resumed::Continue))
    }
}

/// Waits for the request's other attempts. If one of them reached the word, the job has its outcome.
pub fn lock_dedup_slot(slot: DedupSlot) -> HostStep {
    HostStep::waiting(slot.lock_owned().map(|guard| match guard.clone() {
        Some(outcome) => outcome.map(|()| Resumed::Finish(Output::Nothing)),
        None => Ok(Resumed::WithDedupGuard(guard)),
    }))
}

pub fn signal(update: &Update, pin: Pin, dedup: Option<DedupGuard>, group: &Group) -> HostStep {
    if update.word.is_remote() {
        let value = Bytes::copy_from_slice(&update.value.to_le_bytes());
        return HostStep::finishing(write(update.word.clone(), value, group.clone()).inspect(
            |outcome| {
                dedup.into_iter().for_each(|mut slot| {
                    *slot = Some(outcome.as_ref().map(drop).map_err(Clone::clone))
                });
            },
        ));
    }
    let ((reply, outcome), chip) = (oneshot::channel(), update.word.chip());
    let pending = Pending { owner: group.owner.clone(), update: update.clone(), pin, dedup, reply };
    group.workers.send(chip.id, Message::Update(pending));
    HostStep::finishing(
        chip.health.unless_stuck(async { outcome.await?.map(|()| Output::Nothing) }),
    )
}

/// Each condition is checked by the worker of its word's chip.
pub fn wait(conditions: &[Arc<Condition>], quorum: Quorum, group: &Group) -> HostStep {
    // A fetch or a test ends at its first read, so it works however many waits are pending.
    let count = conditions.iter().filter(|it| it.charge.is_some()).count();
    let count = u32::try_from(count).unwrap_or(u32::MAX);
    let Ok(permit) = group.conditions.clone().try_acquire_many_owned(count) else {
        let pending = LEASE_CONDITIONS.most - group.conditions.available_permits();
        return HostStep::waiting(std::future::ready(Err(
            LEASE_CONDITIONS.passed_by(pending + conditions.len())
        )));
    };
    let (mut by_chip, now) = (BTreeMap::<_, Vec<_>>::new(), Instant::now());
    let start = |(index, condition): (u32, &Arc<Condition>)| {
        let ((reply, value), chip) = (oneshot::channel(), condition.word.chip());
        by_chip.entry(chip.id).or_default().push(Waiter::new(condition, now, reply));
        let held = condition.clone();
        chip.health.unless_stuck(async move {
            let _held = held;
            Ok(Satisfied { index, value: value.await?? })
        })
    };
    let mut outcomes: FuturesUnordered<_> = (0..).zip(conditions).map(start).collect();
    for (chip, waiters) in by_chip {
        group.workers.send(chip, Message::Wait(group.owner.id, waiters));
    }
    HostStep::waiting(async move {
        let _permit = permit;
        let (mut satisfied, mut first_error) = (Vec::new(), None);
        while let Some(outcome) = outcomes.next().await {
            match (outcome, quorum) {
                (Ok(word), Quorum::Only) => return Ok(Resumed::Finish(Output::Word(word.value))),
                (Ok(word), Quorum::Any) => {
                    satisfied.push(word);
                    let already_ended = std::iter::from_fn(|| outcomes.next().now_or_never()?);
                    satisfied.extend(already_ended.flatten());
                    break;
                }
                (Ok(word), _) => satisfied.push(word),
                (Err(error), Quorum::Test) if error.code() == Code::DeadlineExceeded => {}
                // Another condition may still be satisfied.
                (Err(error), Quorum::Any | Quorum::Test) => {
                    first_error = first_error.or(Some(error))
                }
                (Err(error), _) => return Err(error),
            }
        }
        satisfied.sort_by_key(|word| word.index);
        let error = first_error.filter(|_| satisfied.is_empty());
        error.map_or(Ok(Resumed::Finish(Output::Words(satisfied))), Err)
    })
}

pub fn wait_for(
    until: impl Future<Output = Result<()>> + Send + 'static,
    timeout: Option<Duration>,
) -> HostStep {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    HostStep { deadline, ..HostStep::waiting(until.map_ok(|()| Resumed::Finish(Output::Nothing))) }
}

/// The job pins the mapping in its next step.
pub fn map(buffer: &Arc<Buffer>, group: &Group) -> HostStep {
    let (buffer, owner) = (buffer.clone(), group.owner.clone());
    let mapped = async move { buffer.map(&owner).await.map(|_| Resumed::Continue) };
    HostStep { ends_with_caller: false, ..HostStep::waiting(mapped) }
}

pub fn enable_peer_access(one: &Arc<OpenChip>, other: Arc<OpenChip>, group: &Group) -> HostStep {
    let one = one.on_behalf_of(&group.owner);
    HostStep::continuing(async move { one.link_to(other).await })
}

/// `writes` are all for one other chip, or are a single write for another server.
pub fn write_elsewhere(writes: &[(Place, Bytes)], group: &Group) -> HostStep {
    match writes {
        [(dst, data)] => HostStep::continuing(write(dst.clone(), data.clone(), group.clone())),
        _ => HostStep::continuing(
            group.run(Command::Put(Put { writes: writes.into(), ..Put::default() })),
        ),
    }
}

/// Copies one piece whose device memory this lane's queue cannot reach from the host.
pub fn copy_host(piece: HostCopy, group: &Group) -> HostStep {
    if !piece.device.is_remote() {
        return HostStep::continuing(group.run(Command::HostCopy(piece)));
    }
    let (HostCopy { device, host, range, to_host }, group) = (piece, group.clone());
    HostStep::continuing(async move {
        if !to_host {
            return write(device, host.read(range)?.into(), group).await.map(drop);
        }
        Ok(host.write(range.start, &read(device, range.len(), group).await?.into_data())?)
    })
}

/// Fills memory of this server, in as many turns of the side thread as that takes.
pub fn fill(dst: &Place, size: u64, value: u8, group: &Group) -> HostStep {
    let (stop, range) = (CancellationToken::new(), dst.offset..dst.offset + size);
    let fill = dst.buffer.clone().fill(group.owner.clone(), range, value, stop.clone());
    HostStep {
        stop: Some(stop.drop_guard()),
        ends_with_caller: true,
        ..HostStep::finishing(fill.map_ok(|()| Output::Nothing))
    }
}

/// Fills one piece of another server's memory.
pub fn fill_remote(dst: Place, size: u64, value: u8, group: Group) -> HostStep {
    HostStep::continuing(async move {
        let src = bounce_buffer(&dst, size, &group).await?;
        src.buffer
            .clone()
            .fill(group.owner.clone(), 0..size, value, CancellationToken::new())
            .await?;
        copy(vec![Transfer { dst, src, size }], &group).await
    })
}

/// Copies between two chips that have no peer access.
pub fn copy_through_host(dst: Place, src: Place, size: usize, group: Group) -> HostStep {
    HostStep::continuing(async move {
        write(dst, read(src, size, group.clone()).await?.into_data(), group).await
    })
}

/// Runs the transfers on the chip of their source.
pub fn copy(
    transfers: Vec<Transfer>,
    group: &Group,
) -> impl Future<Output = Result<Output>> + use<> {
    group.run(Command::Put(Put { transfers, ..Put::default() }))
}

/// Only a device copy reaches another server's memory, so host data passes through the chip.
async fn bounce_buffer(beside: &Place, size: u64, group: &Group) -> Result<Place> {
    let chip = beside.buffer.open_chip(&Pin::default())?.on_behalf_of(&group.owner);
    Ok(Place { buffer: Buffer::allocate(chip, None, size, false).await?, offset: 0 })
}

/// Writes to a buffer on any chip or server.
pub async fn write(dst: Place, data: Bytes, group: Group) -> Result<Output> {
    if !dst.is_remote() {
        return group.run(Command::Write { dst, data }).await;
    }
    let size = data.len() as u64;
    let src = bounce_buffer(&dst, size, &group).await?;
    group.run(Command::Write { dst: src.clone(), data }).await?;
    copy(vec![Transfer { dst, src, size }], &group).await
}

/// Reads from a buffer on any chip or server.
pub async fn read(mut src: Place, size: usize, group: Group) -> Result<Output> {
    if src.is_remote() {
        let dst = bounce_buffer(&src, size as u64, &group).await?;
        copy(vec![Transfer { dst: dst.clone(), src, size: size as u64 }], &group).await?;
        src = dst;
    }
    group.run(Command::Read { src, size }).await
}
