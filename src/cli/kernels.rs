//! `npud kernels`

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

use super::table;
use crate::broker::KernelObject;
use crate::limits;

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
    /// Its JSON [default: the .json beside it, if there is one]
    #[arg(long, value_name = "FILE")]
    sidecar: Option<PathBuf>,
}

impl From<PathBuf> for ObjectFiles {
    fn from(object: PathBuf) -> Self {
        Self { object, sidecar: None }
    }
}

impl ObjectFiles {
    pub fn read(&self) -> Result<(Vec<u8>, Option<String>)> {
        let mut object = Vec::new();
        let most = limits::MODULE_BYTES.most as u64;
        let read =
            File::open(&self.object).and_then(|file| file.take(most + 1).read_to_end(&mut object));
        let size = read.with_context(|| format!("could not read {}", self.object.display()))?;
        limits::MODULE_BYTES.check(size).map_err(|_| limits::MODULE_BYTES.reached())?;
        let beside = Some(self.object.with_extension("json"))
            .filter(|path| path.exists() && *path != self.object);
        let read = |path: PathBuf| {
            fs::read_to_string(&path).with_context(|| format!("could not read {}", path.display()))
        };
        Ok((object, self.sidecar.clone().or(beside).map(read).transpose()?))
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
    let describe = |it: &crate::device::Symbol| json!({"name": *it.name, "entry": it.entry, "takes_sync_address": it.takes_sync_address});
    let report = json!({"cores": cores, "sidecar": sidecar.is_some(), "functions": symbols.iter().map(describe).collect::<Vec<_>>()});
    let rows = symbols.iter().map(|it| {
        [
            it.name.to_string(),
            it.entry.to_string(),
            cores.to_owned(),
            if it.takes_sync_address { "first" } else { "no" }.to_owned(),
        ]
    });
    let header = ["FUNCTION", "ENTRY", "CORES", "SYNC ADDRESS"];
    table::print(args.json, report, |output, _| table::write(output, header, rows))
}
