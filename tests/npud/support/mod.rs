//! Helpers that all the tests use.

mod actor;
pub mod actor_process;
pub mod bare;
mod daemon;
mod fixtures;
mod keepers;
mod proxy;
pub mod raw_ring;
pub mod rights;
mod setup;
#[allow(unsafe_code)]
mod system;
mod tls_server;

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::time::{Duration, Instant};

pub use actor::{Actor, this_test_binary};
pub use daemon::Daemon;
pub use fixtures::*;
use npud_client::{Client, Device, ErrorKind, Function, Identity, Launch, Module};
pub use proxy::proxy;
pub use setup::{PROFILES, Setup, npud, on_both_back_ends, on_each_profile};
pub use system::act_as_linux_4_19;
pub use tls_server::{Authority, TlsServer};

/// This variable is set for a second run of some tests, in which no daemon offers rings.
pub const SUBMIT_ONLY: &str = "NPUD_TEST_SUBMIT_ONLY";
/// With this variable, every daemon of the tests has keepers.
pub const WITH_KEEPERS: &str = "NPUD_TEST_KEEPERS";
pub const MIB: u64 = 1 << 20;
/// The uid of a user who is not an admin.
pub const ALICE: u32 = 60_001;
/// The timeout for things that should happen at once. Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// Reads a variable that makes a test longer, or repeats one case of it.
pub fn setting<T: FromStr<Err: Display>>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|error| panic!("{name} is {text:?}: {error}")))
}

/// The first seed of the random tests. It is fixed by default, so that CI runs are repeatable.
pub fn first_seed() -> u64 {
    setting("NPUD_TEST_SEED").unwrap_or(1)
}

pub fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Returns bytes that depend on their offset and on the seed.
pub fn pattern(seed: u64, size: u64) -> Vec<u8> {
    // The period is prime, so that a piece at the wrong offset does not match.
    let period: Vec<u8> = (0..size.clamp(1, 65_521))
        .map(|index| ((index + seed).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8)
        .collect();
    let size = usize::try_from(size).unwrap();
    let mut bytes = period.repeat(size.div_ceil(period.len()));
    bytes.truncate(size);
    bytes
}

/// Writes an IPC name as one word, for an actor's `open` order.
pub fn name_as_word(name: &[u8]) -> String {
    name.iter().map(u8::to_string).collect::<Vec<_>>().join(",")
}

pub fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Waits for `condition`, and fails the test after `limit`.
pub async fn within(limit: Duration, what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < limit, "still waiting after {limit:?}: {what}");
        tokio::time::sleep(millis(5)).await;
    }
}

pub async fn allocated(device: &Device) -> u64 {
    device.info().await.unwrap().allocated_bytes
}

/// Commits a set of one buffer on chip 0, and returns the buffer's handle.
pub async fn commit_set(client: &Client, name: &str, size: u64) -> u64 {
    let buffer = client.physical_device(0).allocate_shareable(size).await.unwrap();
    let mut draft = client.create_set(name, None).await.unwrap();
    draft.add_buffer(&buffer).await.unwrap();
    draft.commit(Default::default(), vec![]).await.unwrap();
    buffer.handle()
}

/// Returns how much of a quota the client's user has used.
pub async fn used(client: &Client, resource: &str) -> u64 {
    used_by(&client.who_am_i().await.unwrap(), resource)
}

/// Waits until the client's user has nothing but this one connection and lease.
pub async fn wait_until_quotas_are_unused(client: &Client) {
    within(TIMEOUT, "the quotas' return", async || {
        let quotas = client.who_am_i().await.unwrap().quotas;
        let own = |resource: &str| u64::from(["connections", "leases"].contains(&resource));
        quotas.iter().all(|quota| quota.used == own(&quota.resource))
    })
    .await;
}

pub fn used_by(identity: &Identity, resource: &str) -> u64 {
    identity.quotas.iter().find(|quota| quota.resource == resource).unwrap().used
}

/// Waits until the chip has no buffers. That must happen within two seconds of their last use.
pub async fn wait_until_memory_is_freed(device: &Device) {
    within(Duration::from_secs(2), "the memory's return", async || allocated(device).await == 0)
        .await;
}

pub async fn assert_serves(device: &Device) {
    let buffer = device.allocate(MIB).await.unwrap();
    buffer.write(0, pattern(1, MIB)).await.unwrap();
    assert_same(&buffer.read(0, MIB).await.unwrap(), &pattern(1, MIB), device.id());
}

/// Fails the test if `future` ends soon.
pub async fn stays_pending<T>(future: impl Future<Output = T>) {
    assert!(tokio::time::timeout(millis(100), future).await.is_err(), "it ended too early");
}

#[track_caller]
pub fn refusal<T>(
    outcome: npud_client::Result<T>,
    kind: ErrorKind,
    reason: &str,
) -> npud_client::Error {
    let Err(error) = outcome else { panic!("expected {reason}, but it succeeded") };
    assert_eq!((error.kind(), error.reason()), (kind, reason), "{error}");
    error
}

/// Returns the value of one series, from Prometheus's text format.
#[track_caller]
pub fn sample(metrics: &str, series: &str) -> f64 {
    let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
    value.unwrap_or_else(|| panic!("no {series} in:\n{metrics}"))
}

#[track_caller]
pub fn says(text: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{phrases:?} in:\n{text}");
}

#[track_caller]
pub fn assert_same(seen: &[u8], expected: &[u8], what: impl Debug) {
    assert_eq!(seen.len(), expected.len(), "{what:?}");
    if seen != expected {
        let index = seen.iter().zip(expected).position(|(seen, expected)| seen != expected);
        panic!("{what:?}: the bytes differ from {index:?} on");
    }
}

/// The simulator's built-in kernels, on one chip.
pub struct Kernels(Module);

impl Kernels {
    pub async fn load(device: &Device) -> Self {
        Self(device.load_module(npud_sim::kernel_object(), None).await.unwrap())
    }

    pub fn function(&self, name: &str) -> Function {
        self.0.function(name).unwrap()
    }

    /// Makes a launch of `nop`, `fault` or `hang`.
    pub fn plain(&self, name: &str) -> Launch {
        Launch::new(&self.function(name), 1).arg(0_u64)
    }

    pub fn sleep_ms(&self, milliseconds: u64) -> Launch {
        Launch::new(&self.function("sleep_us"), 1).arg(milliseconds * 1000)
    }

    pub fn add(&self) -> Launch {
        Launch::new(&self.function("add_f32"), 1)
    }
}
