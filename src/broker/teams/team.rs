//! A team that has formed: its heaps, its collective calls, and its end.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{SetOnce, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::heap::SymmetricHeap;
use crate::broker::fields::within;
use crate::broker::share::Name;
use crate::device::{Buffer, Command, Place, SchedulingGroup, Workers, Writer};
use crate::error::{Because, Error, Reason, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Collective {
    Barrier,
    Allocate { size: u64, alignment: u64 },
    Free { offset: u64 },
}

impl fmt::Display for Collective {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Barrier => write!(formatter, "is at a barrier"),
            Self::Allocate { size, alignment: 0 } => write!(formatter, "allocates {size} bytes"),
            Self::Allocate { size, alignment } => {
                write!(formatter, "allocates {size} bytes aligned to {alignment}")
            }
            Self::Free { offset } => write!(formatter, "frees offset {offset}"),
        }
    }
}

pub struct Team {
    name: Name,
    /// This runs the work that the team does for all its PEs.
    group: Arc<SchedulingGroup>,
    /// A barrier on a stream starts on a worker, which has no timers of its own.
    runtime: Handle,
    state: Mutex<State>,
    /// This is set when the first PE leaves or dies. The team cannot be used after that.
    pub broken: SetOnce<Error>,
}

struct State {
    pes: Vec<Pe>,
    allocator: SymmetricHeap,
    arrivals_so_far: u64,
    /// The PEs that have withdrawn from the present round.
    withdrawn: BTreeSet<u32>,
}

struct Pe {
    /// After the PE has left or died, this is the error that says so.
    heap: Result<Writer>,
    /// A PE with several streams may be at several barriers. Each round takes the oldest arrival.
    arrivals: VecDeque<Arrival>,
}

struct Arrival {
    id: u64,
    call: Collective,
    reply: oneshot::Sender<Result<u64>>,
}

/// A PE's membership of its team.
pub struct Membership {
    pub team: Arc<Team>,
    pub pe: u32,
}

impl Membership {
    pub fn end(&self, has_left: bool) {
        self.team.lose(self.pe, if has_left { "has left" } else { "has died, or lost its lease" });
    }
}

/// A `JoinTeam` call may be cancelled after the team has formed, and before the PE has a handle.
impl Drop for Membership {
    fn drop(&mut self) {
        self.end(false);
    }
}

/// Dropping this withdraws the arrival, unless a round has taken it.
struct Arrived<'a> {
    team: &'a Team,
    pe: u32,
    id: u64,
}

impl Arrived<'_> {
    /// Names the PEs that have not arrived. Returns `None` if a round has already taken the arrival.
    fn withdraw(&self) -> Option<String> {
        let mut state = self.team.state.lock();
        let round = state.pes[self.pe as usize]
            .arrivals
            .iter()
            .position(|arrival| arrival.id == self.id)?;
        let absent = (0..).zip(&state.pes).filter(|(_, pe)| pe.arrivals.len() <= round);
        let absent = list_pes(absent.map(|(number, _)| number), &state.withdrawn);
        state.withdrawn.insert(self.pe);
        state.pes[self.pe as usize].arrivals.remove(round);
        Some(absent)
    }
}

impl Drop for Arrived<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Team {
    pub(super) fn new(
        name: Name,
        heap_bytes: u64,
        heaps: impl Iterator<Item = Arc<Buffer>>,
        workers: &Workers,
    ) -> Arc<Self> {
        let pes = heaps
            .map(|heap| Pe { heap: Ok(Writer::new(heap)), arrivals: VecDeque::new() })
            .collect();
        let state = Mutex::new(State {
            pes,
            allocator: SymmetricHeap::new(heap_bytes),
            arrivals_so_far: 0,
            withdrawn: BTreeSet::new(),
        });
        let (group, runtime) = (SchedulingGroup::new(workers), Handle::current());
        Arc::new(Self { name, group, runtime, state, broken: SetOnce::new() })
    }

    pub fn heap(&self, pe: u32) -> Result<Arc<Buffer>> {
        let state = self.state.lock();
        let found = state.pes.get(pe as usize).ok_or_else(|| {
            let count = state.pes.len();
            let message = format!("team {} has no PE {pe}; it has {count}, from 0", self.name);
            Reason::UnknownPe.because(message).with("value", pe).with("limit", count)
        })?;
        found.heap.as_deref().cloned().map_err(Error::clone)
    }

    /// Ends the team's waits and collectives. The other PEs' heaps stay usable.
    fn lose(&self, pe: u32, how: &str) {
        let mut state = self.state.lock();
        if state.pes[pe as usize].heap.is_err() {
            return;
        }
        let cause =
            Reason::PeGone.because(format!("PE {pe} of team {} {how}", self.name)).with("pe", pe);
        let _ = self.broken.set(cause.clone());
        for Pe { heap, arrivals } in &mut state.pes {
            heap.iter().for_each(|heap| drop(heap.waits_ended.set(cause.clone())));
            arrivals.drain(..).for_each(|arrival| drop(arrival.reply.send(Err(cause.clone()))));
        }
        state.pes[pe as usize].heap = Err(cause);
    }

    /// The PE arrives at the barrier when the command reaches the head of its stream.
    pub fn barrier_command(self: &Arc<Self>, pe: u32, timeout: Option<Duration>) -> Command {
        let team = self.clone();
        Command::Barrier(Box::new(move || {
            let (runtime, team) = (&team.runtime, team.clone());
            let meeting =
                runtime.spawn(async move { team.meet(pe, Collective::Barrier, timeout).await });
            AbortOnDropHandle::new(meeting).map(|outcome| outcome?.map(drop)).boxed()
        }))
    }

    /// Takes part in the next round that `pe` has not yet arrived at. An allocation returns its offset.
    pub async fn meet(
        self: &Arc<Self>,
        pe: u32,
        call: Collective,
        timeout: Option<Duration>,
    ) -> Result<u64> {
        let (reply, mut outcome) = oneshot::channel();
        let arrived = Arrived { team: self, pe, id: self.arrive(pe, call, reply)? };
        if let Some(outcome) = within(timeout, &mut outcome).await {
            return outcome?;
        }
        // The lock decides between this timeout and the last arrival, so all PEs agree.
        if let Some(absent) = arrived.withdraw() {
            let message = format!("{absent} of team {} did not arrive in time", self.name);
            return Err(Reason::WaitTimeout.because(message));
        }
        outcome.await?
    }

    fn arrive(
        self: &Arc<Self>,
        pe: u32,
        call: Collective,
        reply: oneshot::Sender<Result<u64>>,
    ) -> Result<u64> {
        let mut state = self.state.lock();
        if let Some(cause) = self.broken.get() {
            return Err(cause.clone());
        }
        state.arrivals_so_far += 1;
        let id = state.arrivals_so_far;
        state.pes[pe as usize].arrivals.push_back(Arrival { id, call, reply });
        if state.pes.iter().all(|pe| !pe.arrivals.is_empty()) {
            self.complete_round(&mut state);
        }
        Ok(id)
    }

    fn complete_round(self: &Arc<Self>, state: &mut State) {
        let round: Vec<_> = state.pes.iter_mut().filter_map(|pe| pe.arrivals.pop_front()).collect();
        state.withdrawn.clear();
        let first = round[0].call;
        let outcome = match (round.iter().position(|arrival| arrival.call != first), first) {
            (Some(other), _) => {
                let message = format!(
                    "the PEs' calls differ: PE 0 {first}, but PE {other} {}",
                    round[other].call
                );
                Err(Reason::CollectiveMismatch.because(message))
            }
            (None, Collective::Barrier) => Ok(0),
            (None, Collective::Free { offset }) => state.allocator.free(offset).map(|block| {
                let cause = Reason::BufferFreed.because("the word's block was freed");
                let heaps = state.pes.iter().flat_map(|pe| &pe.heap);
                heaps.for_each(|heap| self.group.end_waits(heap, block.clone(), cause.clone()));
                offset
            }),
            (None, Collective::Allocate { size, alignment }) => {
                match state.allocator.allocate(size, alignment) {
                    Ok(offset) => {
                        let heaps = state
                            .pes
                            .iter()
                            .filter_map(|pe| pe.heap.as_deref().ok().cloned())
                            .collect();
                        tokio::spawn(self.clone().zero_and_answer(heaps, offset, size, round));
                        return;
                    }
                    refusal => refusal,
                }
            }
        };
        answer(round, &outcome);
    }

    /// No PE learns the offset before the block is zeroed on every PE. Otherwise the zeros could
    /// overwrite a put, or a PE could see an old signal.
    async fn zero_and_answer(
        self: Arc<Self>,
        heaps: Vec<Arc<Buffer>>,
        offset: u64,
        size: u64,
        round: Vec<Arrival>,
    ) {
        let zero = |buffer| {
            self.group.run(Command::Fill { dst: Place { buffer, offset }, size, value: 0 })
        };
        let zeroed = join_all(heaps.into_iter().map(zero))
            .await
            .into_iter()
            .try_for_each(|fill| fill.map(drop));
        if zeroed.is_err() {
            let _ = self.state.lock().allocator.free(offset);
        }
        answer(round, &zeroed.map(|()| offset));
    }
}

fn answer(round: Vec<Arrival>, outcome: &Result<u64>) {
    for arrival in round {
        let _ = arrival.reply.send(outcome.clone());
    }
}

/// Names a few `absent` PEs for a message. It prefers those that never came to those that withdrew.
pub fn list_pes(absent: impl Iterator<Item = u32>, withdrawn: &BTreeSet<u32>) -> String {
    let (left, never_came): (Vec<_>, Vec<_>) = absent.partition(|pe| withdrawn.contains(pe));
    let pes = if never_came.is_empty() { left } else { never_came };
    let named: Vec<_> = pes.iter().take(16).map(u32::to_string).collect();
    match pes.len() - named.len() {
        0 => format!("PE {}", named.join(", ")),
        more => format!("PE {} and {more} more", named.join(", ")),
    }
}
