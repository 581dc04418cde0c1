//! `npud ls`

use std::io::{self, Write};
use std::time::Duration;

use npud_client::SetSummary;
use npud_text::table;
use serde::Serialize;

use super::set_name::owner_of;
use crate::cli::options::Target;

#[derive(clap::Args)]
pub struct Args {
    /// List only this namespace
    #[arg(long)]
    namespace: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

/// A set, as `npud ls` and `npud inspect` print it.
#[derive(Serialize)]
pub struct Row {
    pub name: String,
    pub namespace: String,
    pub owner: String,
    pub devices: Vec<u32>,
    pub size_bytes: u64,
    pub tensor_count: u64,
    pub importers: u32,
    pub evicting: bool,
    pub commit_time: String,
    #[serde(skip)]
    age: Duration,
}

impl From<SetSummary> for Row {
    fn from(summary: SetSummary) -> Self {
        let name = summary.name.unwrap_or_default();
        let (commit_time, age) = table::time_and_age(summary.commit_time).unwrap_or_default();
        Self {
            owner: owner_of(&name),
            name: name.name,
            namespace: name.namespace,
            devices: summary.devices,
            size_bytes: summary.size_bytes,
            tensor_count: summary.tensor_count,
            importers: summary.importers,
            evicting: summary.evicting,
            commit_time,
            age,
        }
    }
}

pub fn write_table(output: &mut impl Write, rows: &[Row]) -> io::Result<()> {
    let cells = |row: &Row| {
        [
            row.namespace.clone(),
            row.name.clone(),
            row.owner.clone(),
            table::list(row.devices.iter().copied()),
            table::size(row.size_bytes),
            row.tensor_count.to_string(),
            format!("{}{}", row.importers, if row.evicting { " (evicting)" } else { "" }),
            table::age(row.age),
        ]
    };
    let header = ["NAMESPACE", "NAME", "OWNER", "DEVICES", "SIZE", "TENSORS", "IMPORTERS", "AGE"];
    table::write(output, header, rows.iter().map(cells))
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let sets = args.daemon.connect().await?.sets(args.namespace.as_deref()).await?;
    let rows: Vec<Row> = sets.into_iter().map(Row::from).collect();
    table::print(args.json, rows, |output, rows| write_table(output, &rows))
}
