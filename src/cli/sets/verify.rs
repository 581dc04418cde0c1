//! `npud verify`

use std::io::{self, Write};

use anyhow::ensure;
use npud_client::{Name, Verification};
use npud_text::{counted, table};
use serde::Serialize;

use super::ls::Row;
use super::set_name::{SetName, or_name_others};
use crate::cli::options::Target;

#[derive(clap::Args)]
#[command(
    after_help = "If a tensor has changed, the exit status is 1 and the set is marked: attaching \
    it then needs consent. A later run that finds no change removes the mark."
)]
pub struct Args {
    #[command(flatten)]
    name: SetName,
    /// Take the present bytes as the set's contents, and remove the mark; only the owner may
    #[arg(long)]
    accept: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    set: Row,
    changed_count: u64,
    changed_names: Vec<String>,
    accepted: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (client, name) = (args.daemon.connect().await?, Name::from(args.name));
    let outcome = match args.accept {
        true => client.accept_set_changes(name.clone()).await,
        false => client.verify_set(name.clone()).await,
    };
    let Verification { changed_count, changed_names, summary, .. } =
        or_name_others(&client, &name, outcome).await?;
    let report =
        Report { set: summary.into(), changed_count, changed_names, accepted: args.accept };
    let total = counted(usize::try_from(report.set.tensor_count)?, "tensor");
    table::print(args.json, report, |output, report| write_text(output, &report, &total))?;
    ensure!(
        changed_count == 0 || args.accept,
        "{changed_count} of the {total} of {} changed, so attaching it now needs consent. Load it \
         again with `npud load --replace`, or keep the changes with `npud verify --accept`",
        name.name
    );
    Ok(())
}

fn write_text(output: &mut impl Write, report: &Report, total: &str) -> io::Result<()> {
    for name in &report.changed_names {
        writeln!(output, "Changed: {}", table::printable(name))?;
    }
    if let unnamed @ 1.. = report.changed_count - report.changed_names.len() as u64 {
        writeln!(output, "And {unnamed} more.")?;
    }
    let name = table::printable(&report.set.name);
    match report.changed_count {
        0 => writeln!(output, "Verified {name}: {total}, and no change."),
        _ if report.accepted => writeln!(output, "Accepted the changes as the contents of {name}."),
        _ => Ok(()),
    }
}
