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
    let [mut floor, mut unwatched, mut watched] = <[Samples; 3]>::default();
    // Two processes of one binary differ by some percent, so each turn has a new one.
    for _ in 0..ROUNDS {
        floor.push(
            Work::start(&["--no-tracing"], faults, launches).await?.microseconds_each().await?,
        );
        let work = Work::start(&[], faults, launches).await?;
        unwatched.push(work.microseconds_each().await?);
        let (ready, is_ready) = oneshot::channel();
        let socket = work.daemon.socket.clone();
        let subscriber = tokio::task::spawn_blocking(move || watch(socket, launches, ready));
        is_ready.await?;
        watched.push(work.microseconds_each().await?);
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
    daemon: Daemon,
    _folder: tempfile::TempDir,
}

impl Work {
    /// On a new daemon, which has run it once.
    async fn start(flags: &[&str], faults: &str, launches: usize) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let daemon = Daemon::start(folder.path(), flags, faults).await?;
        let device = daemon.client.physical_device(0);
        let nop = device.load_module(npud_sim::kernel_object(), None).await?.function("nop")?;
        let launch = Launch::new(&nop, 1).arg(0_u64);
        let stream = device.create_stream().await?;
        let work = Self { stream, launch, launches, daemon, _folder: folder };
        work.microseconds_each().await?;
        Ok(work)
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
