//! What keepers cost: the time of a restart, an attach, and an idle keeper.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use npud_client::Eviction;
use npud_process::{Daemon, child};
use tempfile::TempDir;

use super::sharing::Set;
use crate::rig::Rig;
use crate::row::Figures;
use crate::samples::Samples;
use crate::usage::{anonymous_bytes, cpu_percent};

const TURNS: usize = 7;
const SETS: usize = 100;
const TENSORS: usize = 1000;
const MIB: f64 = (1 << 20) as f64;

/// A folder with a keeper for the benchmark's chip. The keeper is a child, so it cannot outlive the benchmark.
struct Keeper {
    process: tokio::process::Child,
    folder: TempDir,
}

impl Keeper {
    async fn start(rig: &Rig) -> Result<Self> {
        let (folder, device) = (child::temporary_folder("npud-keeper-")?, rig.direct.physical_id);
        let mut command = rig.command("keeper")?;
        command.args(["--device", &device.to_string(), "--keeper-dir"]).arg(folder.path());
        let mut process = command.env("NPUD_LOG", "warn").process_group(0).spawn()?;
        let socket = folder.path().join(format!("npu{device}.sock"));
        while !socket.exists() {
            ensure!(process.try_wait()?.is_none(), "the keeper did not start");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(Self { process, folder })
    }

    async fn daemon(&self, rig: &Rig) -> Result<Daemon> {
        rig.new_daemon(&[
            "--keeper-dir",
            self.folder.path().to_str().context("TMPDIR is not text")?,
        ])
        .await
    }
}

/// Returns the milliseconds from a daemon's start until it has listed its sets.
async fn time_start(
    start: impl Future<Output = Result<Daemon>>,
    sets: usize,
) -> Result<(f64, Daemon)> {
    let (began, daemon) = (Instant::now(), start.await?);
    let found = daemon.connect().await?.sets(None).await?.len();
    ensure!(found == sets, "the daemon has {found} sets, and not {sets}");
    Ok((began.elapsed().as_secs_f64() * 1e3, daemon))
}

pub async fn costs(rig: &Rig) -> Result<Vec<Figures>> {
    rig.check_can_attach()?;
    let mut keeper = Keeper::start(rig).await?;
    let pid = keeper.process.id().context("the keeper has gone")?;
    let (mut daemon, plain) = (keeper.daemon(rig).await?, rig.new_daemon(&[]).await?);
    let clients = [daemon.connect().await?, plain.connect().await?];
    let create =
        |side: usize| Set::create(rig, &clients[side], "attached".into(), 1, rig.size(8 << 20));
    let (attached, [mut attaches, mut starts]) =
        ([create(0).await?, create(1).await?], <[[Samples; 2]; 2]>::default());
    for _ in rig.turns(TURNS) {
        for side in 0..2 {
            attaches[side]
                .time(rig.count(100), async || attached[side].attach(&clients[side]).await)
                .await?;
        }
    }
    plain.stop().await?;

    let (with_one_set, sets) = (anonymous_bytes(pid)? / MIB, rig.count(SETS));
    for index in 0..sets {
        Set::create(rig, &clients[0], index.to_string(), rig.count(TENSORS), 128).await?;
    }
    for _ in rig.turns(TURNS) {
        daemon.kill().await?;
        let (time, next) = time_start(keeper.daemon(rig), sets + 1).await?;
        let (floor, empty) = time_start(rig.new_daemon(&[]), 0).await?;
        empty.stop().await?;
        daemon = next;
        starts[0].push([time]);
        starts[1].push([floor]);
    }
    let cpu = cpu_percent(pid, rig.period(Duration::from_secs(3))).await?;
    let (memory, client) = (anonymous_bytes(pid)? / MIB, daemon.connect().await?);
    for set in client.sets(None).await? {
        client.evict_set(set.name.unwrap_or_default(), Eviction::Wait(None)).await?;
    }
    daemon.stop().await?;
    ensure!(keeper.process.wait().await?.success(), "the keeper did not stop cleanly");
    Ok(vec![
        Figures::medians(&starts[0], &starts[1]),
        Figures::medians(&attaches[0], &attaches[1]),
        Figures::new(cpu, 100.0),
        Figures::new(with_one_set, memory),
    ])
}
