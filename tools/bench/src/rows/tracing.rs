//! What tracing costs pipelined launches, against a daemon that runs with `--no-tracing`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use npud_client::{Client, Launch, RecordKind, Stream, TraceFilter};
use npud_process::Daemon;
use tokio::sync::oneshot;

use super::launches::launch_and_wait;
use crate::rig::Rig;
use crate::row::Figures;
use crate::samples::{Samples, microseconds};

/// The differences are small, so these rows take more and shorter turns.
const TURNS: usize = 41;

/// CANN's own launch takes some microseconds.
pub async fn charged_launches(rig: &Rig) -> Result<Vec<Figures>> {
    compare(rig, true, rig.count(10_000)).await
}

/// The simulator's own launch takes almost no time.
pub async fn free_launches(rig: &Rig) -> Result<Vec<Figures>> {
    compare(rig, false, rig.count(30_000)).await
}

async fn compare(rig: &Rig, charged: bool, launches: usize) -> Result<Vec<Figures>> {
    // Two processes of the same binary differ in speed by a few percent, so each turn starts a new
    // daemon. This needs the simulator: on an NPU, each daemon would take seconds to start.
    rig.simulator_dir()?;
    let [mut floor, mut unsubscribed, mut subscribed] = <[Samples; 3]>::default();
    for _ in rig.turns(TURNS) {
        let work = Work::start(rig, &["--no-tracing"], charged, launches).await?;
        floor.push([work.microseconds_each().await?]);
        drop(work);
        let work = Work::start(rig, &[], charged, launches).await?;
        unsubscribed.push([work.microseconds_each().await?]);
        let (ready, is_ready) = oneshot::channel();
        let socket = work.daemon.socket();
        let subscriber = tokio::task::spawn_blocking(move || subscribe(socket, launches, ready));
        if is_ready.await.is_ok() {
            subscribed.push([work.microseconds_each().await?]);
        }
        subscriber.await??;
    }
    Ok(vec![Figures::medians(&unsubscribed, &floor), Figures::medians(&subscribed, &floor)])
}

struct Work {
    stream: Stream,
    nop: Launch,
    launches: usize,
    daemon: Daemon,
}

impl Work {
    /// Starts a new daemon, and runs the launches once as a warm-up.
    async fn start(rig: &Rig, flags: &[&str], charged: bool, launches: usize) -> Result<Self> {
        let daemon = rig.new_daemon(flags).await?;
        if charged {
            rig.slow_down_launches(daemon.pid)?;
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

/// Reads records on a separate thread, until it has the record of every launch.
#[tokio::main(flavor = "current_thread")]
async fn subscribe(socket: PathBuf, launches: usize, ready: oneshot::Sender<()>) -> Result<()> {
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
