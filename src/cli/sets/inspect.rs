//! `npud inspect`

use std::collections::BTreeMap;
use std::io::{self, Write};

use npud_client::Tensor;
use npud_text::table;
use serde::Serialize;

use super::ls::{self, Row};
use super::set_name::{SetName, look_at};
use crate::cli::options::Target;

const FORMAT_ND: i32 = 2;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    name: SetName,
    /// Print a JSON object, which also has strides, formats and hashes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    set: Row,
    buffers: Vec<BufferRow>,
    metadata: BTreeMap<String, String>,
    tensors: Vec<TensorRow>,
}

#[derive(Serialize)]
struct BufferRow {
    /// This is a string, as in protobuf's JSON, because many readers keep only 53 bits of a number.
    buffer: String,
    device: u32,
    size_bytes: u64,
}

#[derive(Serialize)]
struct TensorRow {
    name: String,
    dtype: String,
    shape: Vec<u64>,
    stride: Vec<u64>,
    npu_format: i32,
    buffer_index: u32,
    offset_bytes: u64,
    size_bytes: u64,
    /// An older daemon gives no hashes.
    crc32: Option<u32>,
}

impl TensorRow {
    fn new(tensor: Tensor, crc32: Option<u32>) -> Self {
        Self {
            crc32,
            stride: tensor.strides(),
            name: tensor.name,
            dtype: tensor.dtype,
            shape: tensor.shape,
            npu_format: tensor.npu_format.unwrap_or(FORMAT_ND),
            buffer_index: tensor.buffer_index,
            offset_bytes: tensor.offset_bytes,
            size_bytes: tensor.size_bytes,
        }
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let set = look_at(&args.daemon.connect().await?, &args.name.into()).await?;
    let (tensors, hashes) = set.manifest_and_hashes().await?;
    let mut hashes = hashes.into_iter();
    let tensors = tensors.into_iter().map(|it| TensorRow::new(it, hashes.next())).collect();
    let buffers = set.buffers.iter().map(|buffer| BufferRow {
        buffer: buffer.handle().to_string(),
        device: buffer.device(),
        size_bytes: buffer.size(),
    });
    let report = Report {
        buffers: buffers.collect(),
        set: set.summary.into(),
        metadata: set.metadata,
        tensors,
    };
    table::print(args.json, report, write_tables)
}

fn write_tables(output: &mut impl Write, report: Report) -> io::Result<()> {
    ls::write_table(output, std::slice::from_ref(&report.set))?;
    writeln!(output)?;
    let Row { version, fingerprint, .. } = report.set;
    if version > 1 || !fingerprint.is_empty() {
        table::write(
            output,
            ["VERSION", "FINGERPRINT"],
            std::iter::once([version.to_string(), fingerprint]),
        )?;
        writeln!(output)?;
    }
    let buffers = report.buffers.into_iter().enumerate().map(|(index, row)| {
        [index.to_string(), row.buffer, row.device.to_string(), table::size(row.size_bytes)]
    });
    table::write(output, ["BUFFER", "HANDLE", "DEVICE", "SIZE"], buffers)?;
    if !report.metadata.is_empty() {
        writeln!(output)?;
        table::write(
            output,
            ["KEY", "VALUE"],
            report.metadata.into_iter().map(|(key, value)| [key, shortened(value)]),
        )?;
    }
    writeln!(output)?;
    // Only --json shows strides and formats, so that the table fits a terminal.
    let tensors = report.tensors.into_iter().map(|row| {
        let place = format!("{}+{}", row.buffer_index, row.offset_bytes);
        [row.name, row.dtype, format!("{:?}", row.shape), table::size(row.size_bytes), place]
    });
    table::write(output, ["TENSOR", "DTYPE", "SHAPE", "SIZE", "BUFFER+OFFSET"], tensors)
}

/// A value such as `config.json` would not fit a terminal.
fn shortened(value: String) -> String {
    match value.char_indices().nth(200) {
        Some((end, _)) => format!("{}... (--json shows all {} bytes)", &value[..end], value.len()),
        None => value,
    }
}
