//! The room for a client's calls. A call waits here until the daemon's limits have room for it.
//!
//! Each class of call has its own room, so that no call waits behind the calls that depend on it.
//! Together they fit in the daemon's limits on a lease's calls, on a connection's calls, and on the
//! memory of a lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// As in the daemon, a call counts once more for each of these that it carries.
const UNIT_BYTES: usize = 64 << 10;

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
    /// A stream's command of this many bytes.
    Queued(usize),
    /// The same for a command that is first in its stream, so that its room is soon free again.
    First(usize),
    /// The same for a command behind a wait, which may end only after the program's later calls.
    Blocked(usize),
}

impl Class {
    const SIZES: [usize; 12] =
        [64, 64, 512, 256, 128, 5120, 8, 8, 1024, 64 << 10, 16 << 10, 320 << 10];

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
            Self::Blocked(bytes) => (11, bytes >> 10),
        }
    }
}

pub(crate) struct Room([Arc<Semaphore>; Class::SIZES.len()]);

impl Room {
    pub fn new() -> Self {
        Self(Class::SIZES.map(|size| Semaphore::new(size).into()))
    }

    /// Takes room only if at least half of it stays free.
    pub fn take_from_first_half(&self, class: Class) -> Option<Permit> {
        let (index, cost) = class.cost();
        let is_free =
            self.0[index].available_permits() >= cost.saturating_add(Class::SIZES[index] / 2);
        self.0[index]
            .clone()
            .try_acquire_many_owned(u32::try_from(cost).ok().filter(|_| is_free)?)
            .ok()
    }

    /// Calls get room in the order in which they ask. One that is too large runs alone.
    pub async fn take(&self, class: Class) -> Permit {
        let (index, cost) = class.cost();
        let cost = u32::try_from(cost.min(Class::SIZES[index])).unwrap_or(u32::MAX);
        let permit = self.0[index].clone().acquire_many_owned(cost).await;
        permit.expect("nothing closes the semaphore")
    }
}
