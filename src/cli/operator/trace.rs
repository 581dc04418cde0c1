//! `npud trace`

use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use npud_client::TraceFilter;
use npud_process::StopSignals;

use super::timeline::Timeline;
use crate::cli::options::Target;

/// After a stop, this much time with no record means that all records have arrived.
const QUIET: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the timeline, as Chrome's trace JSON; open it at ui.perfetto.dev
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Trace only this chip, by its physical id; may be repeated
    #[arg(long)]
    device: Vec<u32>,
    /// Lower the daemon's overhead; commands queued on a busy stream then appear to end in groups
    #[arg(long)]
    coarse: bool,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> Result<()> {
    let mut stop = StopSignals::catch()?;
    let filter =
        TraceFilter { devices: args.device, exact_times: !args.coarse, ..Default::default() };
    let mut batches = args.daemon.connect().await?.subscribe(filter).await?;
    let file = File::create(&args.output)
        .with_context(|| format!("could not write {}", args.output.display()))?;
    let mut timeline = Timeline::new(BufWriter::new(file))?;
    eprintln!("Tracing; Ctrl-C stops.");

    let mut time_up = std::pin::pin!(tokio::time::sleep(args.duration.unwrap_or(Duration::MAX)));
    let (mut records, mut dropped, mut ending, mut stopped_ns) = (0, 0, Ok(()), None);
    loop {
        let batch = tokio::select! {
            biased;
            () = stop.received(), if stopped_ns.is_none() => None,
            () = &mut time_up, if stopped_ns.is_none() => None,
            batch = batches.next() => Some(batch),
            () = tokio::time::sleep(QUIET), if stopped_ns.is_some() => break,
        };
        match batch {
            None => stopped_ns = Some(SystemTime::UNIX_EPOCH.elapsed()?.as_nanos()),
            Some(None) => break,
            Some(Some(Ok(batch))) => {
                (records, dropped) = (records + batch.records.len(), dropped + batch.dropped);
                let newest = batch.records.last().map_or(0, |record| record.completed_ns);
                timeline.add(batch)?;
                if stopped_ns.is_some_and(|stopped| u128::from(newest) > stopped) {
                    break;
                }
            }
            // Still write the records that have arrived.
            Some(Some(Err(error))) => ending = Err(error),
        }
    }
    timeline.finish()?;
    eprintln!("Wrote {records} records to {}; {dropped} were lost.", args.output.display());
    Ok(ending?)
}
