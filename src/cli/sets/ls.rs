//! `npud ls`

use std::io::{self, Write};
use std::time::Duration;

use npud_client::SetSummary;
use npud_text::table;
use serde::Serialize;

use super::set_name::owner_of;
use crate::cli::options::Target;
use crate::cli::users::stated;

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
    pub owner_name: Option<String>,
    pub devices: Vec<u32>,
    pub size_bytes: u64,
    pub tensor_count: u64,
    pub importers: u32,
    pub evicting: bool,
    pub commit_time: String,
    pub fingerprint: String,
    pub version: u64,
    pub parked: bool,
    pub changed_tensors: u64,
    pub superseded_importers: u32,
    #[serde(skip)]
    age: Duration,
}

impl From<SetSummary> for Row {
    fn from(summary: SetSummary) -> Self {
        let name = summary.name.unwrap_or_default();
        let (commit_time, age) = table::time_and_age(summary.commit_time).unwrap_or_default();
        Self {
            owner: owner_of(&name),
            owner_name: stated(&summary.owner_name).map(str::to_owned),
            name: name.name,
            namespace: name.namespace,
            devices: summary.devices,
            size_bytes: summary.size_bytes,
            tensor_count: summary.tensor_count,
            importers: summary.importers,
            evicting: summary.evicting,
            commit_time,
            fingerprint: summary.fingerprint,
            version: summary.version.max(1),
            parked: summary.parked,
            changed_tensors: summary.changed_tensors,
            superseded_importers: summary.superseded_importers,
            age,
        }
    }
}

pub fn write_table(output: &mut impl Write, rows: &[Row]) -> io::Result<()> {
    let remark =
        |applies: bool, text: &str| if applies { format!(" ({text})") } else { String::new() };
    let cells = |row: &Row| {
        let (changed, superseded) = (row.changed_tensors, row.superseded_importers);
        [
            row.namespace.clone(),
            row.name.clone(),
            row.owner_name.as_ref().unwrap_or(&row.owner).clone(),
            table::list(row.devices.iter().copied()) + &remark(row.parked, "parked"),
            table::size(row.size_bytes),
            row.tensor_count.to_string() + &remark(changed > 0, &format!("{changed} changed")),
            row.importers.to_string()
                + &remark(superseded > 0, &format!("{superseded} of older versions"))
                + &remark(row.evicting, "evicting"),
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
