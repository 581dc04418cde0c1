//! A team that has formed: its heaps, its collective calls, and its end.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, oneshot};

use super::heap::SymmetricHeap;
use super::list_pes;
use crate::broker::directory::Name;
use crate::broker::fields::within;
use crate::device::{Buffer, Command, Place, Tenant};
use crate::error::{Code, Error, Result};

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
    /// For the work that it does on behalf of all its PEs.
    tenant: Arc<Tenant>,
    state: Mutex<State>,
    /// The first PE to go.
    broken: SetOnce<Error>,
}

struct State {
    pes: Vec<Pe>,
    allocator: SymmetricHeap,
    arrivals_so_far: u64,
    /// Those that have withdrawn from the present round.
    gave_up: BTreeSet<u32>,
}

struct Pe {
    /// Or why it has gone.
    heap: Result<Arc<Buffer>>,
    /// A PE with several streams may be at several barriers. Each round takes its oldest.
    arrivals: VecDeque<Arrival>,
}

struct Arrival {
    id: u64,
    call: Collective,
    reply: oneshot::Sender<Result<u64>>,
}

/// A PE's part in its team, which ends when this is dropped.
pub struct Presence {
    pub team: Arc<Team>,
    pub pe: u32,
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.team.lose(self.pe, "has died, or lost its lease");
    }
}

/// Withdraws its arrival when dropped, unless a round has taken it.
struct Arrived<'a> {
    team: &'a Team,
    pe: u32,
    id: u64,
}

impl Arrived<'_> {
    /// Names the PEs that it was waiting for, unless a round has taken it.
    fn withdraw(&self) -> Option<String> {
        let mut state = self.team.state.lock();
        let round = state.pes[self.pe as usize]
            .arrivals
            .iter()
            .position(|arrival| arrival.id == self.id)?;
        let absent = list_pes(
            (0..)
                .zip(&state.pes)
                .filter(|(_, pe)| pe.arrivals.len() <= round)
                .map(|(number, _)| number),
            &state.gave_up,
        );
        state.gave_up.insert(self.pe);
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
    ) -> Arc<Self> {
        let pes = heaps.map(|heap| Pe { heap: Ok(heap), arrivals: VecDeque::new() }).collect();
        let state = Mutex::new(State {
            pes,
            allocator: SymmetricHeap::new(heap_bytes),
            arrivals_so_far: 0,
            gave_up: BTreeSet::new(),
        });
        Arc::new(Self { name, tenant: Tenant::new(), state, broken: SetOnce::new() })
    }

    pub fn heap(&self, pe: u32) -> Result<Arc<Buffer>> {
        let state = self.state.lock();
        let found = state.pes.get(pe as usize).ok_or_else(|| {
            let count = state.pes.len();
            let message = format!("team {} has no PE {pe}; it has {count}, from 0", self.name);
            Code::NotFound.because("UNKNOWN_PE", message).with("value", pe).with("limit", count)
        })?;
        found.heap.clone()
    }

    /// Ends the team's waits and collectives. The other PEs' heaps stay usable.
    pub(super) fn lose(&self, pe: u32, how: &str) {
        let mut state = self.state.lock();
        if state.pes[pe as usize].heap.is_err() {
            return;
        }
        let cause = Code::Aborted
            .because("PE_GONE", format!("PE {pe} of team {} {how}", self.name))
            .with("pe", pe);
        let _ = self.broken.set(cause.clone());
        for Pe { heap, arrivals } in &mut state.pes {
            heap.iter().for_each(|heap| heap.end_waits(cause.clone()));
            arrivals.drain(..).for_each(|arrival| drop(arrival.reply.send(Err(cause.clone()))));
        }
        state.pes[pe as usize].heap = Err(cause);
    }

    pub(super) async fn broken(&self) -> Error {
        self.broken.wait().await.clone()
    }

    /// Takes part in the next round that `pe` has not yet arrived at. An allocation gives its offset.
    pub(super) async fn meet(
        self: &Arc<Self>,
        pe: u32,
        call: Collective,
        timeout: Option<Duration>,
    ) -> Result<u64> {
        let (reply, mut outcome) = oneshot::channel();
        let arrived = Arrived { team: self, pe, id: self.arrive(pe, call, reply)? };
        if let Some(outcome) = within(timeout, &mut outcome).await {
            return outcome.map_err(|_| Error::stopping())?;
        }
        // The lock decides between this timeout and the last arrival, so all PEs agree.
        if let Some(absent) = arrived.withdraw() {
            let message = format!("{absent} of team {} did not arrive in time", self.name);
            return Err(Code::DeadlineExceeded.because("WAIT_TIMEOUT", message));
        }
        outcome.await.map_err(|_| Error::stopping())?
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
        state.gave_up.clear();
        let first = round[0].call;
        let outcome = match (round.iter().position(|arrival| arrival.call != first), first) {
            (Some(other), _) => {
                let message = format!(
                    "the PEs' calls differ: PE 0 {first}, but PE {other} {}",
                    round[other].call
                );
                Err(Code::FailedPrecondition.because("COLLECTIVE_MISMATCH", message))
            }
            (None, Collective::Barrier) => Ok(0),
            (None, Collective::Free { offset }) => state.allocator.free(offset).map(|block| {
                let cause = Code::Aborted.because("BUFFER_FREED", "the word's block was freed");
                state
                    .pes
                    .iter()
                    .flat_map(|pe| &pe.heap)
                    .for_each(|heap| heap.end_waits_in(block.clone(), cause.clone()));
                offset
            }),
            (None, Collective::Allocate { size, alignment }) => {
                match state.allocator.allocate(size, alignment) {
                    Ok(offset) => {
                        let heaps =
                            state.pes.iter().filter_map(|pe| pe.heap.clone().ok()).collect();
                        tokio::spawn(self.clone().hand_out(heaps, offset, size, round));
                        return;
                    }
                    refusal => refusal,
                }
            }
        };
        answer(round, &outcome);
    }

    /// No PE learns the offset before every copy of the block is zeroed: a put could be wiped out,
    /// or an old signal seen.
    async fn hand_out(
        self: Arc<Self>,
        heaps: Vec<Arc<Buffer>>,
        offset: u64,
        size: u64,
        round: Vec<Arrival>,
    ) {
        let zero = |buffer| {
            Command::Fill { dst: Place { buffer, offset }, size, value: 0 }.run(&self.tenant)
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
