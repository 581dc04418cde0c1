//! Rude clients beside polite ones, on all transports, under a cap on the daemon's memory.
//!
//! This part of the soak has its own daemon with no device faults, so every polite call must succeed.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use npud_client::{Client, Result};
use npud_rude::{Address, Counts, Kind, Module, RudeClient, Target};

use super::CHIPS;
use super::footprint::{self, Footprint};
use crate::support::*;

const TRANSPORTS: [&str; 3] = ["the socket", "plain TCP", "TLS"];
const POLITE_BYTES: u64 = 64 << 10;

/// The budgets in docs/limits.md.
const LEASE_BUDGET: u64 = 528 * MIB;
const DAEMON_BUDGET: u64 = 3072 * MIB;
/// For the clients that hold little, HTTP/2's windows, and what the allocator has not yet returned.
const MARGIN: u64 = 384 * MIB;
/// What the daemon may keep after the clients have gone.
const RESIDUE: u64 = 96 * MIB;

/// The least that the rude clients must have done.
const LEAST_COUNTS: [(&str, usize); 18] = [
    ("calls cancelled at once", 300),
    ("calls cancelled later", 300),
    ("calls timed out", 200),
    ("fills", 8),
    ("copies", 16),
    ("small reads", 40),
    ("oversized lists", 3),
    ("allocations", 8),
    ("module loads", 8),
    ("recorded events", 8),
    ("calls sent just before dying", 600),
    ("stalled uploads", 32),
    ("partial messages", 100),
    ("blocked copies", 100),
    ("unread reads", 100),
    ("unread downloads", 1),
    ("unread batches", 16),
    ("reads on an unread socket", 1000),
];

/// The rude clients that run at the same time, each with the index of its transport.
pub struct Phase {
    clients: Vec<(Kind, usize)>,
    cap: u64,
}

impl Phase {
    /// One client of each kind. Three successive numbers put each kind on each transport.
    pub fn one_of_each(number: usize) -> Self {
        let transports = (number..).map(|it| it % TRANSPORTS.len());
        // Only two of the clients, who stall and never read, fill a lease's budget.
        Self { clients: Kind::ALL.into_iter().zip(transports).collect(), cap: 2 * LEASE_BUDGET }
    }

    /// Each kind on each transport.
    pub fn all_at_once() -> Self {
        let clients = (0..TRANSPORTS.len()).flat_map(|it| Self::one_of_each(it).clients).collect();
        Self { clients, cap: DAEMON_BUDGET }
    }
}

/// Runs all the phases, and repeats them until `length` has passed.
pub async fn soak(phases: &[Phase], length: Duration) {
    let setup = Setup::default().env("NPUD_SIM_DEVICES", CHIPS).env("NPUD_LOG", "info,audit=off");
    let server = TlsServer::on_all_transports(setup.expecting_warnings()).await;
    let (daemon, admin) = (&server.daemon, server.daemon.client().await);
    let before = Footprint::of(daemon);
    let at_rest = daemon.anonymous_kib() << 10;
    let growth = || (daemon.anonymous_kib() << 10).saturating_sub(at_rest);
    let addresses = [
        Address::Unix(daemon.socket()),
        Address::PlainTcp(daemon.tcp_address()),
        Address::Tls(daemon.address("listen"), server.rustls_config("rude")),
    ];
    let polite = [
        daemon.client().await,
        Client::connect_plain_tcp(daemon.tcp_address()).await.unwrap(),
        server.client("polite").await,
    ];

    let (start, is_over) = (Instant::now(), Cell::new(false));
    let rudeness = async {
        let mut counts = Counts::new();
        while !is_over.get() {
            for phase in phases {
                run_phase(phase, &addresses, growth, &mut counts).await;
                within(TIMEOUT, "the memory's return", async || growth() < RESIDUE).await;
            }
            println!("after {:.1?}, {} MiB are left", start.elapsed(), growth() / MIB);
            is_over.set(start.elapsed() >= length);
        }
        counts
    };
    let politeness = polite.into_iter().zip(TRANSPORTS).map(|it| be_polite(it.0, it.1, &is_over));
    let (counts, _) = tokio::join!(rudeness, join_all(politeness));
    println!("the rude clients' counts: {counts:#?}");
    for (what, least) in LEAST_COUNTS {
        assert!(counts.get(what) >= Some(&least), "too few {what}");
    }
    footprint::assert_returns_to(before, daemon, &admin).await;
    server.daemon.stop().await;
}

/// Runs the phase's clients until each has done all of its acts, and samples the daemon's memory.
async fn run_phase(
    phase: &Phase,
    addresses: &[Address; 3],
    growth: impl Fn() -> u64,
    counts: &mut Counts,
) {
    let start = |&(kind, transport): &(Kind, usize)| {
        let object = npud_sim::kernel_object().into();
        let module = Some(Module { object, sidecar: None, hanging_function: Some("hang") });
        let target = Target { address: addresses[transport].clone(), chip: 0, module, shrink: 1 };
        (RudeClient::start(kind, target).unwrap(), transport)
    };
    let mut clients: Vec<_> = phase.clients.iter().map(start).collect();
    let (mut peak, cap) = (0, phase.cap + MARGIN);
    let has_done_a_round = |(client, transport): &mut (RudeClient, usize)| {
        let outcome = client.has_done_a_round();
        outcome.unwrap_or_else(|error| panic!("on {}: {error:#}", TRANSPORTS[*transport]))
    };
    while clients.iter_mut().map(has_done_a_round).filter(|is_done| !is_done).count() > 0 {
        tokio::time::sleep(millis(10)).await;
        peak = peak.max(growth());
        assert!(peak <= cap, "the daemon grew by {} MiB; the cap is {}", peak / MIB, cap / MIB);
    }
    println!("beside {:?}, the daemon grew by {} MiB", phase.clients, peak / MIB);
    assert!(peak > RESIDUE, "the rude clients made the daemon hold only {} MiB", peak / MIB);
    for (client, _) in clients {
        for (what, count) in client.stop().await.unwrap() {
            *counts.entry(what).or_default() += count;
        }
    }
}

async fn be_polite(client: Client, transport: &str, is_over: &Cell<bool>) {
    let kernels = Kernels::load(&client.physical_device(0)).await;
    let (mut rounds, mut slowest) = (0, Duration::ZERO);
    while !is_over.get() {
        let start = Instant::now();
        tokio::time::timeout(TIMEOUT, polite_round(&client, &kernels, rounds))
            .await
            .unwrap_or_else(|_| panic!("the polite client on {transport} hangs"))
            .unwrap_or_else(|error| panic!("the polite client on {transport} got {error:?}"));
        (rounds, slowest) = (rounds + 1, slowest.max(start.elapsed()));
        tokio::time::sleep(millis(20)).await;
    }
    println!("the polite client on {transport}: {rounds} rounds, the slowest in {slowest:.1?}");
    assert!(rounds >= 3, "the polite client on {transport} did only {rounds} rounds");
}

/// Allocates, writes, reads, launches and frees.
async fn polite_round(client: &Client, kernels: &Kernels, round: u64) -> Result<()> {
    let buffer = client.physical_device(0).allocate(POLITE_BYTES).await?;
    let mut data = pattern(round, POLITE_BYTES);
    let term = f32::from(round.to_le_bytes()[0]);
    data[..8].copy_from_slice(&floats(&[term, 0.5]));
    buffer.write(0, data.clone()).await?;
    assert_same(&buffer.read(0, POLITE_BYTES).await?, &data, "the written bytes");
    let add = kernels.add().arg(buffer.at(8)).arg(buffer.at(0)).arg(buffer.at(4)).arg(1_u64);
    client.launch(add).await?;
    data[8..12].copy_from_slice(&floats(&[term + 0.5]));
    assert_same(&buffer.read(0, POLITE_BYTES).await?, &data, "the bytes after the launch");
    buffer.free().await
}
