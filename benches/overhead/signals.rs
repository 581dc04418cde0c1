//! Puts of many pieces, how soon a waiter wakes, and what pending waits cost.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use npud_client::{Client, Comparison, Signal, Team, TeamShape, Transfer, Wait};

use crate::Daemon;
use crate::direct::Direct;
use crate::measure::{ROUNDS, Samples, cpu_time_of, print_figure, print_row};

const PIECES: u64 = 32_768;
const PIECE: u64 = 64 << 10;
const PUT_BYTES: u64 = PIECES * PIECE;
/// The pieces take their sources from this much, over and over.
const SOURCE_BYTES: u64 = 256 << 20;
const WAITS: u64 = 1000;
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn run(daemon: &Daemon, direct: &mut Direct) -> Result<()> {
    many_pieces(&daemon.client, direct).await?;
    waking(&daemon.client).await?;
    pending_waits(daemon).await
}

async fn solo_team(client: &Client, heap_bytes: u64) -> Result<Team> {
    Ok(client
        .physical_device(0)
        .join_team("bench", 0, TeamShape { pe_count: 1, heap_bytes }, PATIENCE)
        .await?)
}

async fn many_pieces(client: &Client, direct: &mut Direct) -> Result<()> {
    let team = solo_team(client, PUT_BYTES + 4).await?;
    let source = client.physical_device(0).allocate(SOURCE_BYTES).await?;
    let (from, to) = (direct.allocate(SOURCE_BYTES)?, direct.allocate(PUT_BYTES)?);
    let offsets = || (0..PIECES).map(|piece| piece * PIECE);
    let pieces: Vec<_> = offsets()
        .map(|at| Transfer::new(team.address(0, at), source.at(at % SOURCE_BYTES), PIECE))
        .collect();
    let [mut put, mut library] = <[Samples; 2]>::default();
    for round in (1..=u8::MAX).take(ROUNDS) {
        source.fill(0, SOURCE_BYTES, round).await?;
        from.fill(0, SOURCE_BYTES, round)?;
        let through_daemon = async {
            team.stream().put_signal(&pieces, Signal::add(team.address(0, PUT_BYTES), 1)).await?;
            Ok(team.quiet().await?)
        };
        put.rate(PUT_BYTES as f64 / 1e9, through_daemon).await?;
        ensure!(team.heap().read(PUT_BYTES - 1, 2).await? == [round; 2].as_slice());
        let own_loop = async {
            for at in offsets() {
                direct.stream.copy(to.range(at, PIECE)?, from.range(at % SOURCE_BYTES, PIECE)?)?;
            }
            Ok(direct.stream.synchronize()?)
        };
        library.rate(PUT_BYTES as f64 / 1e9, own_loop).await?;
    }
    print_row("put 32,768 pieces of 64 KiB", "GB/s", &put, &library, "the library's own loop");
    Ok(())
}

/// The wait is old enough that its next poll is milliseconds away.
async fn waking(client: &Client) -> Result<()> {
    let word = client.physical_device(0).allocate(4).await?;
    let [mut woken, mut returned] = <[Samples; 2]>::default();
    for value in 1..=31 {
        let wait = async {
            client.wait(Wait::until(&word, Comparison::Eq, value)).await.map(|_| Instant::now())
        };
        let signal = async {
            tokio::time::sleep(Duration::from_millis(45)).await;
            let sent = Instant::now();
            client.signal(Signal::set(&word, value)).await.map(|()| (sent, sent.elapsed()))
        };
        let (woke, (sent, signal_time)) = tokio::try_join!(wait, signal)?;
        woken.push((woke - sent).as_secs_f64() * 1e6);
        returned.push(signal_time.as_secs_f64() * 1e6);
    }
    print_row(
        "from a signal to its waiter",
        "µs",
        &woken,
        &returned,
        "the Signal call's own reply",
    );
    Ok(())
}

async fn pending_waits(daemon: &Daemon) -> Result<()> {
    // This stays for the daemon's life, so these rows come last.
    npud_sim::inspect::inject(&daemon.simulator_dir, daemon.pid, "aclrtMemcpy:1+:busy=10us")?;
    let team = solo_team(&daemon.client, 1 << 20).await?;
    let (words, mapping) = (team.allocate::<i32>(WAITS * 256).await?, team.heap().attach().await?);
    let word = |index| words.element(index * 256);
    let mut idle =
        Box::pin(join_all((1..WAITS).map(|index| team.wait_until(word(index), Comparison::Ne, 0))));
    let mut pause = async |time| ensure_pending(time, &mut idle).await;
    pause(Duration::from_millis(500)).await?;
    let (before, period) = (cpu_time_of(daemon.pid)?, Duration::from_secs(2));
    pause(period).await?;
    let share =
        cpu_time_of(daemon.pid)?.saturating_sub(before).as_secs_f64() / period.as_secs_f64();

    let mut slowest = Duration::ZERO;
    for value in 1..=31_i32 {
        let write = async {
            pause(Duration::from_millis(50 + u64::from(value.cast_unsigned()))).await?;
            mapping.write(word(0).offset(), value.to_le_bytes().to_vec()).await?;
            anyhow::Ok(Instant::now())
        };
        let wait = async {
            Ok(team.wait_until(word(0), Comparison::Eq, value).await.map(|_| Instant::now())?)
        };
        let (written, seen) = tokio::try_join!(write, wait)?;
        slowest = slowest.max(seen.saturating_duration_since(written));
    }
    print_figure("1,000 waits pending, at 10 µs a copy", "% of a core", share * 100.0);
    print_figure(
        "... to see another mapping's write",
        "ms, the slowest of 31",
        slowest.as_secs_f64() * 1e3,
    );
    Ok(())
}

async fn ensure_pending(time: Duration, waits: impl Future) -> Result<()> {
    ensure!(tokio::time::timeout(time, waits).await.is_err(), "the waits ended early");
    Ok(())
}
