//! `npud kernels`

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;

use crate::cli::table;
use crate::limits::{self, Limit};
use npud_object::KernelObject;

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
        let object = read_within(&self.object, limits::MODULE_BYTES)?;
        anyhow::ensure!(!object.is_empty(), "{} is empty", self.object.display());
        let beside = Some(self.object.with_extension("json"))
            .filter(|path| path.exists() && *path != self.object);
        let read = |path: PathBuf| {
            // It travels in one request.
            String::from_utf8(read_within(&path, limits::MESSAGE_BYTES)?)
                .with_context(|| format!("{} is not UTF-8", path.display()))
        };
        Ok((object, self.sidecar.clone().or(beside).map(read).transpose()?))
    }
}

/// It stops reading at the limit, so a wrong file costs little however large it is.
pub fn read_within(path: &Path, limit: Limit) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit.most as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("could not read {}", path.display()))?;
    // A pipe has no length.
    let length = path.metadata().map_or(0, |file| file.len()).max(bytes.len() as u64);
    limit.check(length).context(path.display().to_string())?;
    Ok(bytes)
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
