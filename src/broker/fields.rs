//! Checks of single request fields.

use std::time::Duration;

pub use npud_object::quoted;

use crate::error::{Because, Error, Reason, Result};

pub fn required<T>(value: Option<T>, field: &str) -> Result<T> {
    value.ok_or_else(|| Error::missing(field))
}

pub fn duration(value: Option<prost_types::Duration>, field: &str) -> Result<Option<Duration>> {
    let Some(prost_types::Duration { seconds, nanos }) = value else { return Ok(None) };
    match (u64::try_from(seconds), u32::try_from(nanos)) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Some(Duration::new(seconds, nanos))),
        _ => Err(Error::invalid(
            field,
            format_args!("is negative or malformed: {seconds} s and {nanos} ns"),
        )),
    }
}

pub fn check_bounds(field: &str, offset: u64, size: u64, limit: u64) -> Result<()> {
    if offset.checked_add(size).is_some_and(|end| end <= limit) {
        return Ok(());
    }
    let message =
        format!("`{field}`: {size} bytes at offset {offset} pass the end of a {limit}-byte buffer");
    let error = Reason::OutOfBounds.because(message);
    Err(error.with("offset", offset).with("size", size).with("limit", limit))
}

/// Runs `future` to its end, or returns `None` once `timeout` has passed.
pub async fn within<T>(timeout: Option<Duration>, future: impl Future<Output = T>) -> Option<T> {
    match timeout {
        Some(timeout) => tokio::time::timeout(timeout, future).await.ok(),
        None => Some(future.await),
    }
}
