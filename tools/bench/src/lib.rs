//! `npud bench` measures the daemon's overhead. Each row has a floor: a baseline from the same run.
//!
//! `rows` defines the measurements. They run on the `rig`, which starts daemons and the `floors`.

mod floors;
mod pinning;
mod report;
mod rig;
mod row;
mod rows;
mod samples;
mod usage;

use std::path::PathBuf;
use std::time::Duration;
use std::{io, iter};

use anyhow::{Result, anyhow, bail, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use indicatif::ProgressBar;

use self::rig::{NO_KERNEL, Rig};
use self::row::{Job, Outcome, Row, Skipped};

/// Only a job that hangs takes this long.
const JOB_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// Measure the daemon's overhead on simulated chips, with no NPU and no CANN
    #[arg(long, conflicts_with = "cann_dir")]
    sim: bool,
    /// CANN's toolkit folder, or its lib64 [default: the usual install places]
    #[arg(long, value_name = "DIR")]
    cann_dir: Option<PathBuf>,
    /// The chip, as this process's CANN numbers them
    #[arg(long, default_value_t = 0, value_name = "N")]
    device: usize,
    /// A compiled kernel object. With neither this nor --sim, the launch rows are skipped
    #[arg(long, requires = "function", value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// A function of that object which takes one u64 and does nothing
    #[arg(long, requires = "kernel", value_name = "NAME")]
    function: Option<String>,
    /// Measure only these rows. From the first tcp_ row until the run ends, any local user can
    /// reach the chips through a loopback port
    #[arg(long, value_delimiter = ',', value_name = "NAME,...", value_parser = row_names())]
    rows: Vec<String>,
    /// Also measure the further rows, such as signals, sharing and tracing
    #[arg(long, conflicts_with = "rows")]
    all: bool,
    /// Divide counts and sizes by this, to try the rows quickly. The targets are then not checked
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    shrink: u16,
    /// Leave every thread where the scheduler puts it
    #[arg(long)]
    no_pin: bool,
    /// Print a JSON array, with an object for each row
    #[arg(long)]
    json: bool,
    /// Acts as the child that serves the floors, with its sockets in this folder
    #[arg(long, hide = true)]
    serve_floors: Option<PathBuf>,
}

fn row_names() -> PossibleValuesParser {
    let rows = rows::STANDARD.iter().chain(rows::FURTHER).flat_map(|job| job.rows);
    PossibleValuesParser::new(rows.map(|row| PossibleValue::new(row.name).help(row.what)))
}

impl Args {
    fn wants(&self, row: &Row) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|name| name == row.name)
    }

    fn jobs(&self) -> impl Iterator<Item = &'static Job> {
        let further = if self.all || !self.rows.is_empty() { rows::FURTHER } else { &[] };
        rows::STANDARD.iter().chain(further).filter(|job| job.rows.iter().any(|it| self.wants(it)))
    }
}

/// `config_variables` are the names of the variables that configure a daemon.
pub async fn run(args: Args, config_variables: Vec<String>) -> Result<()> {
    if let Some(folder) = &args.serve_floors {
        return floors::serve(folder).await;
    }
    // Do this before CANN loads: CANN's signal handlers call the handlers that were there before.
    let mut stop = npud_process::StopSignals::catch()?;
    let rig = Rig::new(&args, config_variables)?;
    let outcomes = tokio::select! {
        outcomes = measure(&rig, &args) => outcomes,
        () = stop.received() => bail!("interrupted"),
    };
    let write = if args.json { report::write_json } else { report::write_table };
    write(&mut io::stdout().lock(), &rig, &outcomes)?;
    let failed = outcomes.iter().filter(|(_, outcome)| matches!(outcome, Outcome::Failed(_)));
    let failed: Vec<_> = failed.map(|(row, _)| row.name).collect();
    ensure!(failed.is_empty(), "these rows failed: {}", failed.join(", "));
    rig.finish().await
}

async fn measure(rig: &Rig, args: &Args) -> Vec<(&'static Row, Outcome)> {
    let mut jobs: Vec<_> = args.jobs().enumerate().collect();
    jobs.sort_by_key(|(_, job)| job.runs_last);
    let progress = ProgressBar::new(jobs.len() as u64);
    let mut measured = Vec::new();
    for (place, job) in jobs {
        let figures = tokio::time::timeout(JOB_TIMEOUT, (job.measure)(rig)).await;
        let outcomes = match figures.unwrap_or_else(|_| Err(anyhow!("it ran out of time"))) {
            Ok(figures) => figures.into_iter().map(Outcome::Measured).collect(),
            Err(error) => match error.downcast_ref() {
                Some(Skipped(reason)) => vec![Outcome::Skipped(reason); job.rows.len()],
                None => vec![Outcome::Failed(format!("{error:#}")); job.rows.len()],
            },
        };
        let outcomes = outcomes.into_iter().chain(iter::repeat(Outcome::Skipped(NO_KERNEL.0)));
        measured.extend(job.rows.iter().zip(outcomes).map(|pair| (place, pair)));
        progress.inc(1);
    }
    progress.finish_and_clear();
    measured.sort_by_key(|(place, _)| *place);
    measured.into_iter().map(|(_, pair)| pair).filter(|(row, _)| args.wants(row)).collect()
}
