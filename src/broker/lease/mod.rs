//! Leases, which own the objects that clients make, and the calls that run under them.

mod budgets;
mod call;
mod handles;
mod keepalive;
mod notices;
mod registry;
mod request_ids;
mod state;
#[cfg(test)]
mod tests;

pub use call::Call;
pub use handles::{Ending, Entry, Handles, Holding, Object, Owner, unknown_handle};
pub use notices::NoticeBoard;
pub use registry::{Leases, lease_ended, unknown_lease};
pub use request_ids::fingerprint;
pub use state::{Lease, LeaseHolder};
