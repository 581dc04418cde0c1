//! Puts of many pieces, how soon a waiter wakes, and what pending waits cost.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use npud_client::{Comparison, Device, Signal, Team, TeamShape, Transfer, Wait};
use tokio::time::sleep;

use super::pattern::check;
use crate::rig::{Rig, Transport};
use crate::row::Figures;
use crate::samples::Samples;
use crate::usage::cpu_percent;

const PIECES: usize = 32_768;
const PIECE: u64 = 64 << 10;
/// The pieces cycle through this many sources.
const SOURCES: usize = 4096;
const WAITS: usize = 1000;
const WAKES: usize = 31;
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

async fn solo_team(device: &Device, heap_bytes: u64) -> Result<Team> {
    Ok(device.join_team("bench", 0, TeamShape { pe_count: 1, heap_bytes }, JOIN_TIMEOUT).await?)
}

pub async fn many_pieces(rig: &Rig) -> Result<Vec<Figures>> {
    let [put_bytes, source_bytes] = [PIECES, SOURCES].map(|count| rig.count(count) as u64 * PIECE);
    let (_, device) = rig.connect(Transport::Unix).await?;
    let team = solo_team(&device, put_bytes + 4).await?;
    let source = device.allocate(source_bytes).await?;
    let from = rig.direct.allocate(source_bytes.try_into()?)?;
    let (to, mut stream) = (rig.direct.allocate(put_bytes.try_into()?)?, rig.direct.stream()?);
    let offsets = || (0..put_bytes / PIECE).map(|piece| piece * PIECE);
    let pieces: Vec<_> = offsets()
        .map(|at| Transfer::new(team.address(0, at), source.at(at % source_bytes), PIECE))
        .collect();
    let [mut put, mut direct] = <[Samples; 2]>::default();
    for (_, signals) in rig.turns(5).zip(1..=u8::MAX) {
        source.fill(0, source_bytes, signals).await?;
        from.fill(0, source_bytes, signals)?;
        let through_daemon = async {
            team.stream().put_signal(&pieces, Signal::add(team.address(0, put_bytes), 1)).await?;
            Ok(team.quiet().await?)
        };
        put.rate(put_bytes as f64 / 1e9, through_daemon).await?;
        check(&team.heap().read(put_bytes - 1, 2).await?, &[signals; 2])?;
        let own_loop = async {
            for at in offsets() {
                stream.copy(to.range(at, PIECE)?, from.range(at % source_bytes, PIECE)?)?;
            }
            Ok(stream.synchronize()?)
        };
        direct.rate(put_bytes as f64 / 1e9, own_loop).await?;
    }
    Ok(vec![Figures::medians(&put, &direct)])
}

/// The signal comes so late that the wait polls only every few milliseconds by then.
pub async fn waking(rig: &Rig) -> Result<Vec<Figures>> {
    let (client, device) = rig.connect(Transport::Unix).await?;
    let word = device.allocate(4).await?;
    let [mut woken, mut returned] = <[Samples; 2]>::default();
    for (_, value) in rig.turns(WAKES).zip(1..) {
        let wait = async {
            client.wait(Wait::until(&word, Comparison::Eq, value)).await.map(|_| Instant::now())
        };
        let signal = async {
            sleep(Duration::from_millis(45)).await;
            let sent = Instant::now();
            client.signal(Signal::set(&word, value)).await.map(|()| (sent, sent.elapsed()))
        };
        let (woke, (sent, signal_time)) = tokio::try_join!(wait, signal)?;
        ensure!(woke > sent, "the wait ended before its signal");
        woken.push([(woke - sent).as_secs_f64() * 1e6]);
        returned.push([signal_time.as_secs_f64() * 1e6]);
    }
    Ok(vec![Figures::medians(&woken, &returned)])
}

pub async fn pending_waits(rig: &Rig) -> Result<Vec<Figures>> {
    rig.check_can_attach()?;
    let daemon = rig.new_daemon(&[]).await?;
    if let Ok(dir) = rig.simulator_dir() {
        npud_sim::inspect::inject(dir, daemon.pid, "aclrtMemcpy:1+:busy=10us")?;
    }
    let team = solo_team(&rig.device(&daemon.connect().await?), 1 << 20).await?;
    let waits = rig.count(WAITS).max(2) as u64;
    let (words, mapping) = (team.allocate::<i32>(waits * 256).await?, team.heap().attach().await?);
    let word = |index| words.element(index * 256);
    let delays = async || {
        let mut delays = Samples::default();
        for (turn, value) in rig.turns(WAKES).zip(1_i32..) {
            let write = async {
                sleep(Duration::from_millis(50 + turn as u64)).await;
                mapping.write(word(0).offset(), value.to_le_bytes().to_vec()).await?;
                anyhow::Ok(Instant::now())
            };
            let wait = async {
                Ok(team.wait_until(word(0), Comparison::Eq, value).await.map(|_| Instant::now())?)
            };
            let (written, seen) = tokio::try_join!(write, wait)?;
            delays.push([seen.saturating_duration_since(written).as_secs_f64() * 1e3]);
        }
        anyhow::Ok(delays.tail())
    };
    let alone = delays().await?;
    let among_others = async {
        sleep(rig.period(Duration::from_millis(500))).await;
        let percent = cpu_percent(daemon.pid, rig.period(Duration::from_secs(2))).await?;
        anyhow::Ok(vec![Figures::new(percent, 100.0), Figures::new(delays().await?, alone)])
    };
    let others = (1..waits).map(|index| team.wait_until(word(index), Comparison::Ne, 0));
    let figures = tokio::select! {
        figures = among_others => figures?,
        ended = try_join_all(others) => bail!("the waits ended early: {:?}", ended?),
    };
    mapping.detach().await?;
    Ok(figures)
}
