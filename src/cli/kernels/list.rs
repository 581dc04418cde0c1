//! `npud kernels`

use std::path::PathBuf;

use anyhow::{Context, Result};
use npud_object::KernelObject;
use npud_text::table;
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: ObjectFiles,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ObjectFiles {
    /// A compiled kernel object (.o)
    object: PathBuf,
    /// The object's sidecar [default: the .json beside the object, if there is one]
    #[arg(long, value_name = "FILE")]
    sidecar: Option<PathBuf>,
}

impl ObjectFiles {
    pub fn read(&self) -> Result<(Vec<u8>, Option<String>)> {
        const { assert!(npud_object::MAX_SIDECAR_BYTES == npud_proto::MAX_MESSAGE_BYTES) };
        npud_object::read_files(&self.object, self.sidecar.as_deref())
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (object, sidecar) = args.files.read()?;
    let checked = KernelObject::check(&object, sidecar.as_deref().unwrap_or_default());
    let KernelObject { magic, symbols } =
        checked.with_context(|| args.files.object.display().to_string())?;
    let cores = match magic {
        npud_acl::Magic::AiCore => "ai",
        npud_acl::Magic::Vector => "vector",
        npud_acl::Magic::Cube => "cube",
    };
    let describe = |it: &npud_object::Symbol| json!({"name": *it.name, "entry": it.entry, "takes_sync_address": it.takes_sync_address});
    let report = json!({"cores": cores, "sidecar": sidecar.is_some(), "functions": symbols.iter().map(describe).collect::<Vec<_>>()});
    let rows = symbols.iter().map(|it| {
        let sync_address = if it.takes_sync_address { "first" } else { "no" };
        [it.name.to_string(), it.entry.to_string(), cores.to_owned(), sync_address.to_owned()]
    });
    let header = ["FUNCTION", "ENTRY", "CORES", "SYNC ADDRESS"];
    table::print(args.json, report, |output, _| table::write(output, header, rows))
}
