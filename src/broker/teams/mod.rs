//! Teams of processing elements (PEs). The calls that use a PE's default stream are in
//! `command/collectives.rs`.

mod heap;
mod lobby;
mod team;

use std::sync::Arc;

pub use lobby::{Lobby, Shape};
pub use team::{Collective, Membership, Team};

use super::lease::{Ending, Holding, Object};

/// One PE, as an object of its lease.
pub struct Member {
    pub membership: Membership,
    /// The handles of the PE's default stream and of its heap.
    pub stream: u64,
    pub heap: u64,
    pub device: u32,
}

impl Member {
    pub fn team(&self) -> &Arc<Team> {
        &self.membership.team
    }
}

impl Object for Member {
    fn kind() -> &'static str {
        "team"
    }

    fn is_on(&self, device: u32) -> bool {
        self.device == device
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Nothing
    }

    fn end(&self, ending: Ending<'_>) {
        self.membership.end(matches!(ending, Ending::Released));
    }
}
