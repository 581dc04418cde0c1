//! Runs commands. A job goes through its worker's inbox to a lane, which issues it to a device queue.

mod feeds;
mod host_step;
mod inbox;
mod issue;
mod job;
mod lane;
mod placement;
mod queue;
mod stream;
mod worker;
mod signals {
    pub mod updates;
    pub mod waits;
}

pub use feeds::Feed;
pub use inbox::{Borrowed, SchedulingGroup, Workers};
pub use job::{Failure, Job, JobPermit, Progress, Reply};
pub use placement::Placement;
pub use queue::STAGING_BYTES;
pub use stream::Stream;
