//! Times in milliseconds.

use std::time::Duration;

use futures_util::FutureExt;

use super::error::{Error, Result};

/// As a time in milliseconds, this means that there is no limit.
pub const NPUD_FOREVER: i64 = -1;

/// `None` means no limit.
pub(crate) fn timeout(milliseconds: i64, what: &str) -> Result<Option<Duration>> {
    match u64::try_from(milliseconds) {
        Ok(milliseconds) => Ok(Some(Duration::from_millis(milliseconds))),
        Err(_) if milliseconds == NPUD_FOREVER => Ok(None),
        Err(_) => Err(Error::invalid(format!(
            "`{what}` is {milliseconds}, but the only negative time is NPUD_FOREVER"
        ))),
    }
}

/// How long to wait for a name. `None` means no wait.
pub(crate) fn wait(milliseconds: i64) -> Result<Option<Duration>> {
    let wait = timeout(milliseconds, "wait_ms")?.unwrap_or(Duration::MAX);
    Ok(Some(wait).filter(|wait| !wait.is_zero()))
}

/// Returns `None` if the time ends first.
pub(crate) async fn within<T>(limit: Option<Duration>, work: impl Future<Output = T>) -> Option<T> {
    match limit {
        None => Some(work.await),
        // A timer would take a millisecond. The runtime must not interrupt the only poll.
        Some(Duration::ZERO) => tokio::task::coop::unconstrained(work).now_or_never(),
        Some(limit) => tokio::time::timeout(limit, work).await.ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_zero_finishes_any_amount_of_work_that_is_ready() {
        let notices = tokio::sync::watch::Sender::new(());
        let read_all = async {
            for _ in 0..1000 {
                notices.subscribe().wait_for(|()| true).await.unwrap();
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        assert_eq!(runtime.block_on(within(Some(Duration::ZERO), read_all)), Some(()));
    }
}
