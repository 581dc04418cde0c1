//! The room for a client's calls. A call waits here until the daemon's limits have room for it.
//!
//! Each class of call has its own room, so that no call waits behind the calls that depend on it.
//! Together they fit in the daemon's limits on a lease's calls, on a connection's calls, and on the
//! memory of a lease.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use tokio::runtime::Handle as Runtime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

/// As in the daemon, a call counts once more for each of these that it carries.
const UNIT_BYTES: usize = 64 << 10;
/// A transfer whose caller does nothing for this long gives its room to another transfer.
const STALL_TIME: Duration = Duration::from_millis(500);

pub(crate) type Permit = OwnedSemaphorePermit;

#[derive(Clone, Copy)]
pub(crate) enum Class {
    /// A call that is no command, and that waits for no other call.
    Control,
    Release,
    /// A command that copies or fills, or another call with a large message, and its bytes.
    Data(usize),
    Launch(usize),
    /// A command that updates or reads signal words, and its bytes.
    Signal(usize),
    /// A call that may wait for a later call. There is room for more waits than the daemon accepts,
    /// because a wait in the client would see neither its word nor its timeout.
    Wait,
    Upload,
    Download,
    /// The upload of a kernel object of this size.
    Module(usize),
    /// A stream's command of this many bytes. It may be queued behind a wait.
    Queued(usize),
    /// The same for a command that is first in its stream, so that its room is soon free again.
    First(usize),
}

impl Class {
    const SIZES: [usize; 11] = [64, 64, 512, 256, 128, 5120, 8, 8, 1024, 96 << 10, 16 << 10];

    /// The class of a call that waits only if it has a time to wait for.
    pub fn waiting(wait: Option<Duration>) -> Self {
        if wait.is_some_and(|wait| !wait.is_zero()) { Self::Wait } else { Self::Control }
    }

    /// Returns the class's index in `SIZES`, and how much of that room the call takes.
    fn cost(self) -> (usize, usize) {
        match self {
            Self::Control => (0, 1),
            Self::Release => (1, 1),
            Self::Data(bytes) => (2, 1 + bytes / UNIT_BYTES),
            Self::Launch(bytes) => (3, 1 + bytes / UNIT_BYTES),
            Self::Signal(bytes) => (4, 1 + bytes / UNIT_BYTES),
            Self::Wait => (5, 1),
            Self::Upload => (6, 1),
            Self::Download => (7, 1),
            Self::Module(bytes) => (8, 32 + bytes / UNIT_BYTES),
            Self::Queued(bytes) => (9, bytes >> 10),
            Self::First(bytes) => (10, bytes >> 10),
        }
    }
}

pub(crate) struct Room([Arc<Semaphore>; Class::SIZES.len()]);

impl Room {
    pub fn new() -> Self {
        Self(Class::SIZES.map(|size| Semaphore::new(size).into()))
    }

    /// Calls get room in the order in which they ask. One that is too large runs alone.
    pub async fn take(&self, class: Class) -> Permit {
        let (index, cost) = class.cost();
        let cost = u32::try_from(cost.min(Class::SIZES[index])).unwrap_or(u32::MAX);
        let permit = self.0[index].clone().acquire_many_owned(cost).await;
        permit.expect("nothing closes the semaphore")
    }
}

/// Who sets the speed of a transfer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// This crate, which has all the data or takes it at once.
    Library,
    /// The caller, who gives or takes the chunks as a stream.
    Caller,
}

/// The room of a transfer. Its caller may stall it until a later transfer has started, so a stalled
/// transfer must not keep its room.
pub(crate) struct TransferRoom {
    /// This counts the turns of the caller and of this crate. It is odd in the caller's turn.
    turns: Arc<AtomicU64>,
    _held: (Option<Permit>, Option<oneshot::Sender<()>>),
}

impl TransferRoom {
    pub fn new(permit: Permit, pace: Pace, runtime: &Runtime) -> Self {
        let turns = Arc::new(AtomicU64::new(0));
        if pace == Pace::Library {
            return Self { turns, _held: (Some(permit), None) };
        }
        let (watched, (running, mut ended)) = (turns.clone(), oneshot::channel());
        runtime.spawn(async move {
            let (_permit, mut seen) = (permit, 0);
            while tokio::time::timeout(STALL_TIME, &mut ended).await.is_err() {
                let turn = watched.load(Ordering::Relaxed);
                if turn % 2 == 1 && turn == std::mem::replace(&mut seen, turn) {
                    return;
                }
            }
        });
        Self { turns, _held: (None, Some(running)) }
    }

    /// Watches an upload's chunks. It is the caller's turn while none is ready.
    pub fn watch_source<S: Stream>(&self, chunks: S) -> impl Stream<Item = S::Item> + use<S> {
        let (mut chunks, turns) = (Box::pin(chunks), self.turns.clone());
        stream::poll_fn(move |context| {
            let polled = chunks.poll_next_unpin(context);
            begin_turn(&turns, polled.is_pending());
            polled
        })
    }

    /// In a download, it is the caller's turn until it asks for the next chunk.
    pub fn begin_turn(&self, is_callers: bool) {
        begin_turn(&self.turns, is_callers);
    }
}

fn begin_turn(turns: &AtomicU64, is_callers: bool) {
    let next = (turns.load(Ordering::Relaxed) | 1) + 1 + u64::from(is_callers);
    turns.store(next, Ordering::Relaxed);
}
