//! `npud evict`

use std::io::{self, Write};
use std::time::Duration;

use npud_client::{Eviction, Name};
use npud_text::table;

use super::set_name::{SetName, look_at};
use crate::cli::options::Target;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    name: SetName,
    /// Do not wait: revoke the memory from the processes that have attached it, and notify them
    #[arg(long)]
    force: bool,
    /// Give up after this long, and leave the set as it is
    #[arg(long, conflicts_with = "force", value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (client, name) = (args.daemon.connect().await?, Name::from(args.name));
    let set = look_at(&client, &name).await?.summary;
    let importers = set.importers + set.superseded_importers;
    if importers > 0 && !args.force {
        eprintln!(
            "Waiting for the processes that have it attached ({importers}); --force does not wait."
        );
    }
    let eviction = if args.force { Eviction::Force } else { Eviction::Wait(args.timeout) };
    client.evict_set(name.clone(), eviction).await?;
    let (name, size) = (table::printable(&name.name), table::size(set.size_bytes));
    Ok(writeln!(io::stdout(), "Evicted {name} ({size}).")?)
}
