//! `npud trace`

use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use npud_client::TraceFilter;
use tokio::signal::unix::{SignalKind, signal};

use super::options::Target;
use super::timeline::Timeline;

/// For the records that are still on their way when it is told to stop.
const LAST_RECORDS: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// Where to write it, as Chrome's trace JSON; open it at ui.perfetto.dev
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Trace this chip alone, by its physical id; may be repeated
    #[arg(long)]
    device: Vec<u32>,
    /// Cost the daemon less, and see the commands deep in a busy stream end in groups
    #[arg(long)]
    coarse: bool,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let filter =
        TraceFilter { devices: args.device, exact_times: !args.coarse, ..Default::default() };
    let batches = args.daemon.connect().await?.subscribe(filter).await?;
    let file = File::create(&args.output)
        .with_context(|| format!("could not write {}", args.output.display()))?;
    let mut timeline = Timeline::new(BufWriter::new(file))?;
    eprintln!("Tracing; Ctrl-C stops.");

    let mut batches = std::pin::pin!(batches.take_until(async {
        tokio::select! {
            () = tokio::time::sleep(args.duration.unwrap_or(Duration::MAX)) => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tokio::time::sleep(LAST_RECORDS).await;
    }));
    let (mut records, mut dropped, mut ending) = (0, 0, Ok(()));
    while let Some(batch) = batches.next().await {
        match batch {
            Ok(batch) => {
                (records, dropped) = (records + batch.records.len(), dropped + batch.dropped);
                timeline.add(batch)?;
            }
            // What has come so far is still worth having.
            Err(error) => ending = Err(error),
        }
    }
    timeline.finish()?;
    eprintln!("Wrote {records} records to {}; {dropped} were lost.", args.output.display());
    Ok(ending?)
}
