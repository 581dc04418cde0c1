//! `npud kernels`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use npud_object::KernelObject;
use npud_object::description::{self, Operand};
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
    let socs = description::socs(&object);
    let [inputs, outputs] = description::operands(sidecar.as_deref().unwrap_or_default());
    let report = json!({
        "cores": cores,
        "sidecar": sidecar.is_some(),
        "functions": symbols.iter().map(describe).collect::<Vec<_>>(),
        "socs": socs,
        "inputs": inputs,
        "outputs": outputs,
    });
    let rows = symbols.iter().map(|it| {
        let sync_address = if it.takes_sync_address { "first" } else { "no" };
        [it.name.to_string(), it.entry.to_string(), cores.to_owned(), sync_address.to_owned()]
    });
    let header = ["FUNCTION", "ENTRY", "CORES", "SYNC ADDRESS"];
    table::print(args.json, report, |text, _| {
        table::write(text, header, rows)?;
        if !inputs.is_empty() || !outputs.is_empty() {
            writeln!(text)?;
            let rows = operand_rows("input", &inputs).chain(operand_rows("output", &outputs));
            table::write(text, ["OPERAND", "NAME", "DTYPE", "FORMAT", "SHAPE"], rows)?;
        }
        match socs {
            [] => Ok(()),
            _ => writeln!(text, "\nSoC: {}", socs.join(" or ")),
        }
    })
}

fn operand_rows(kind: &str, operands: &[Operand]) -> impl Iterator<Item = [String; 5]> {
    operands.iter().enumerate().map(move |(index, Operand { name, dtype, format, shape })| {
        let shape = shape.as_deref().map(|shape| match shape {
            [-2] => "any".to_owned(),
            _ => format!("{shape:?}"),
        });
        let cells = [&Some(format!("{kind} {index}")), name, dtype, format, &shape];
        cells.map(|cell| cell.as_deref().unwrap_or("-").to_owned())
    })
}
