//! `npud ls`

use std::io::{self, BufWriter, Write};
use std::time::{Duration, SystemTime};

use npud_client::SetSummary;
use serde::Serialize;

use super::options::{Target, owner_of};
use super::table;

#[derive(clap::Args)]
pub struct Args {
    /// List this namespace alone
    #[arg(long)]
    namespace: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

/// A set, as both listings print it.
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
        let SetSummary {
            name,
            devices,
            size_bytes,
            tensor_count,
            importers,
            evicting,
            commit_time,
            ..
        } = summary;
        let name = name.unwrap_or_default();
        let committed =
            commit_time.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH);
        Self {
            owner: owner_of(&name),
            name: name.name,
            namespace: name.namespace,
            devices,
            size_bytes,
            tensor_count,
            importers,
            evicting,
            commit_time: humantime::format_rfc3339_seconds(committed).to_string(),
            age: Duration::from_secs(committed.elapsed().unwrap_or_default().as_secs()),
        }
    }
}

pub fn write_table(output: &mut impl Write, rows: &[Row]) -> io::Result<()> {
    let cells = |row: &Row| {
        [
            row.namespace.clone(),
            row.name.clone(),
            row.owner.clone(),
            row.devices.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
            table::size(row.size_bytes),
            row.tensor_count.to_string(),
            format!("{}{}", row.importers, if row.evicting { " (evicting)" } else { "" }),
            humantime::format_duration(row.age).to_string(),
        ]
    };
    let header = ["NAMESPACE", "NAME", "OWNER", "DEVICES", "SIZE", "TENSORS", "IMPORTERS", "AGE"];
    table::write(output, header, rows.iter().map(cells))
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let sets = args.daemon.connect().await?.sets(args.namespace.as_deref()).await?;
    let rows: Vec<Row> = sets.into_iter().map(Row::from).collect();
    let mut output = BufWriter::new(io::stdout());
    if args.json {
        writeln!(output, "{}", serde_json::to_string_pretty(&rows)?)?;
    } else {
        write_table(&mut output, &rows)?;
    }
    Ok(output.flush()?)
}
