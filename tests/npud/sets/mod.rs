//! What happens to a resident set after its commit.

mod parking;
mod verification;
mod versions;

use crate::support::*;

/// Runs a test with no keepers, and then with keepers.
async fn with_and_without_keepers(setup: Setup, test: impl AsyncFn(&Daemon)) {
    for setup in [setup.clone(), setup.with_keepers()] {
        let daemon = setup.start().await;
        test(&daemon).await;
        daemon.stop().await;
    }
}
