//! What tracing costs pipelined launches, against a daemon that runs with `--no-tracing`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use npud_client::{Client, Launch, RecordKind, Stream, TraceFilter};
use tokio::sync::oneshot;

use super::launches::launch_and_wait;
use crate::cli::bench::daemon::Daemon;
use crate::cli::bench::rig::Rig;
use crate::cli::bench::row::Figures;
use crate::cli::bench::samples::{Samples, microseconds};

/// The differences are small, so these rows take more and shorter turns.
const TURNS: usize = 41;

/// CANN's own launch takes some microseconds.
pub async fn charged_launches(rig: &Rig) -> Result<Vec<Figures>> {
    compare(rig, true, rig.count(10_000)).await
}

/// The simulator's takes next to none.
pub async fn free_launches(rig: &Rig) -> Result<Vec<Figures>> {
    compare(rig, false, rig.count(30_000)).await
}

async fn compare(rig: &Rig, charged: bool, launches: usize) -> Result<Vec<Figures>> {
    // Two processes of one binary differ by some percent, so each turn has a new one. On an NPU
    // each would take seconds to start.
    rig.simulator_dir()?;
    let [mut floor, mut unwatched, mut watched] = <[Samples; 3]>::default();
    for _ in rig.turns(TURNS) {
        let work = Work::start(rig, &["--no-tracing"], charged, launches).await?;
        floor.push([work.microseconds_each().await?]);
        drop(work);
        let work = Work::start(rig, &[], charged, launches).await?;
        unwatched.push([work.microseconds_each().await?]);
        let (ready, is_ready) = oneshot::channel();
        let socket = work.daemon.socket();
        let subscriber = tokio::task::spawn_blocking(move || watch(socket, launches, ready));
        if is_ready.await.is_ok() {
            watched.push([work.microseconds_each().await?]);
        }
        subscriber.await??;
    }
    Ok(vec![Figures::medians(&unwatched, &floor), Figures::medians(&watched, &floor)])
}

struct Work {
    stream: Stream,
    nop: Launch,
    launches: usize,
    daemon: Daemon,
}

impl Work {
    /// On a new daemon, which has run it once.
    async fn start(rig: &Rig, flags: &[&str], charged: bool, launches: usize) -> Result<Self> {
        let daemon = rig.new_daemon(flags).await?;
        if charged {
            rig.charge_launches(daemon.pid)?;
        }
        let device = rig.device(&daemon.connect().await?);
        let (nop, stream) = (rig.nop(&device).await?, device.create_stream().await?);
        let work = Self { stream, nop, launches, daemon };
        work.microseconds_each().await?;
        Ok(work)
    }

    async fn microseconds_each(&self) -> Result<f64> {
        let time = microseconds(launch_and_wait(&self.stream, &self.nop, self.launches)).await?;
        Ok(time / self.launches as f64)
    }
}

/// Reads every record, on a thread of its own, until it has those of all the launches.
#[tokio::main(flavor = "current_thread")]
async fn watch(socket: PathBuf, launches: usize, ready: oneshot::Sender<()>) -> Result<()> {
    let mut batches = Client::connect_unix(socket).await?.subscribe(TraceFilter::default()).await?;
    let _ = ready.send(());
    let mut seen = 0;
    while seen < launches
        && let Some(batch) = batches.try_next().await?
    {
        ensure!(batch.dropped == 0, "the subscriber lost records");
        seen += batch.records.iter().filter(|it| it.kind() == RecordKind::Kernel).count();
    }
    ensure!(seen == launches, "the subscriber saw {seen} of {launches} launches");
    Ok(())
}
