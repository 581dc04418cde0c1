//! The daemon's file descriptors. Its limit on open files is divided into three parts: a reserve
//! for CANN and `/proc`, a socket for each local connection, and a pool for all that clients add.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::limits;

static POOL_SIZE: LazyLock<usize> = LazyLock::new(|| {
    let unreserved = limits::unreserved_files(getrlimit(Resource::Nofile).current);
    unreserved.saturating_sub(*limits::CONNECTION_SLOTS).clamp(1, Semaphore::MAX_PERMITS)
});
static POOL: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*POOL_SIZE));

/// Descriptors of the pool. Keep this for as long as they are open.
pub type Descriptors = SemaphorePermit<'static>;

/// Waits for a descriptor for a TCP connection.
pub async fn for_remote_connection() -> Descriptors {
    POOL.acquire().await.expect("nothing closes the semaphore")
}

/// Takes a descriptor for a use that has a slower alternative: a pidfd, a ring or a host buffer.
/// These uses leave a quarter of the pool to TCP connections.
pub fn spare() -> Option<Descriptors> {
    POOL.try_acquire().ok().filter(|_| POOL.available_permits() >= *POOL_SIZE / 4)
}
