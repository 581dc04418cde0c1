//! What tracing costs pipelined launches, against a daemon that runs with `--no-tracing`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use npud_client::{Client, Launch, RecordKind, Stream, TraceFilter};
use tokio::sync::oneshot;

use crate::Daemon;
use crate::measure::{Samples, print_row};

/// The differences are small, so these rows take more and shorter turns.
const ROUNDS: usize = 41;

pub async fn run() -> Result<()> {
    // CANN's own launch takes some microseconds. The simulator's takes next to none.
    compare("5 µs launches", "aclrtLaunchKernelWithHostArgs:1+:busy=5us", 10_000).await?;
    compare("free launches", "", 30_000).await
}

async fn compare(name: &str, faults: &str, launches: usize) -> Result<()> {
    let folders = [tempfile::tempdir()?, tempfile::tempdir()?];
    let untraced = Daemon::start(folders[0].path(), &["--no-tracing"], faults).await?;
    let traced = Daemon::start(folders[1].path(), &[], faults).await?;
    let works = [Work::on(&untraced, launches).await?, Work::on(&traced, launches).await?];
    let [mut floor, mut unwatched, mut watched] = <[Samples; 3]>::default();
    for _ in 0..ROUNDS {
        floor.push(works[0].microseconds_each().await?);
        unwatched.push(works[1].microseconds_each().await?);
        let (ready, is_ready) = oneshot::channel();
        let socket = traced.socket.clone();
        let subscriber = tokio::task::spawn_blocking(move || watch(socket, launches, ready));
        is_ready.await?;
        watched.push(works[1].microseconds_each().await?);
        subscriber.await??;
    }
    print_row(&format!("{name}, no subscriber"), "µs", &unwatched, &floor, "--no-tracing");
    print_row(&format!("{name}, one subscriber"), "µs", &watched, &floor, "--no-tracing");
    Ok(())
}

struct Work {
    stream: Stream,
    launch: Launch,
    launches: usize,
}

impl Work {
    async fn on(daemon: &Daemon, launches: usize) -> Result<Self> {
        let device = daemon.client.physical_device(0);
        let nop = device.load_module(npud_sim::kernel_object(), None).await?.function("nop")?;
        let launch = Launch::new(&nop, 1).arg(0_u64);
        Ok(Self { stream: device.create_stream().await?, launch, launches })
    }

    async fn microseconds_each(&self) -> Result<f64> {
        let start = Instant::now();
        for _ in 0..self.launches {
            self.stream.launch(self.launch.clone()).await?;
        }
        self.stream.synchronize().await?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / self.launches as f64)
    }
}

/// Reads every record, on a thread of its own, until it has those of all the launches.
#[tokio::main(flavor = "current_thread")]
async fn watch(socket: PathBuf, mut launches: usize, ready: oneshot::Sender<()>) -> Result<()> {
    let mut batches = Client::connect_unix(socket).await?.subscribe(TraceFilter::default()).await?;
    let _ = ready.send(());
    while launches > 0
        && let Some(batch) = batches.try_next().await?
    {
        ensure!(batch.dropped == 0, "the subscriber lost records");
        launches -= batch.records.iter().filter(|it| it.kind() == RecordKind::Kernel).count();
    }
    Ok(())
}
