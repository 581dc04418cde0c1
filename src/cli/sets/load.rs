//! `npud load`

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use bytes::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use npud_client::{Buffer, Grant, Name, SetLayout, Tensor};
use npud_text::counted;
use npud_text::table;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::checkpoint::{Checkpoint, StoredTensor};
use crate::cli::options::{self, DEVICE_HELP, Target};

const CHUNK_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A .safetensors file, a sharded checkpoint's .index.json, or a folder with one of either
    file: PathBuf,
    /// The new set's name
    #[arg(long)]
    name: String,
    #[arg(long, help = DEVICE_HELP)]
    device: u32,
    /// The new set's namespace
    #[arg(long, default_value = "default")]
    namespace: String,
    /// Let this user attach it too; may be repeated
    #[arg(long, value_name = "UID")]
    grant_user: Vec<u32>,
    /// Let this group attach it too; may be repeated
    #[arg(long, value_name = "GID")]
    grant_group: Vec<u32>,
    #[command(flatten)]
    daemon: Target,
}

/// Where each of a checkpoint's tensors goes.
struct Plan {
    checkpoint: Checkpoint,
    /// In the checkpoint's order.
    manifest: Vec<Tensor>,
    buffer_sizes: Vec<u64>,
}

pub async fn run(args: Args) -> Result<()> {
    let started = Instant::now();
    let plan = Arc::new(Plan::new(Checkpoint::open(&args.file)?));
    let client = args.daemon.connect().await?;
    let device = options::device(&client, args.device).await?;
    // Until the commit, the lease owns the draft and its buffers, so any failure releases them.
    let mut draft = client.create_set(Name::new(&args.namespace, &args.name), None).await?;
    let mut buffers = Vec::new();
    for &size in &plan.buffer_sizes {
        let buffer = device.allocate_shareable(size).await?;
        draft.add_buffer(&buffer).await?;
        buffers.push(buffer);
    }
    draft.add_tensors(plan.manifest.iter().cloned()).await?;

    let total = plan.buffer_sizes.iter().sum();
    let style = ProgressStyle::with_template(
        "{wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}",
    )?;
    let progress =
        ProgressBar::new(total).with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
    for (index, buffer) in (0..).zip(&buffers) {
        upload(&plan, index, buffer, &progress).await?;
    }
    let users = args.grant_user.into_iter().map(Grant::attach_by_user);
    let grants = users.chain(args.grant_group.into_iter().map(Grant::attach_by_group));
    draft.commit(plan.checkpoint.metadata.clone(), grants.collect()).await?;
    progress.finish_and_clear();

    let (name, tensors, size) =
        (table::printable(&args.name), counted(plan.manifest.len(), "tensor"), table::size(total));
    let (device, elapsed) = (device.id(), started.elapsed());
    Ok(writeln!(
        io::stdout(),
        "Loaded {name}: {tensors}, {size}, on device {device}, in {elapsed:.1?}."
    )?)
}

async fn upload(
    plan: &Arc<Plan>,
    index: u32,
    buffer: &Buffer,
    progress: &ProgressBar,
) -> Result<()> {
    let (chunks, receiver) = mpsc::channel(2);
    let (plan, progress) = (plan.clone(), progress.clone());
    let reader = tokio::task::spawn_blocking(move || {
        plan.read_buffer(index, |chunk| {
            progress.inc(chunk.len() as u64);
            chunks.blocking_send(chunk).is_ok()
        })
    });
    let uploaded = buffer.upload(0, buffer.size(), ReceiverStream::new(receiver)).await;
    // A read error also cuts the upload short, so report the read error first.
    reader.await??;
    Ok(uploaded?)
}

impl Plan {
    fn new(checkpoint: Checkpoint) -> Self {
        let sizes = checkpoint.tensors.iter().map(|stored| stored.size);
        let layout = SetLayout::pack(sizes, SetLayout::BUFFER_BYTES);
        let entry = |(stored, (buffer_index, offset_bytes)): (&StoredTensor, _)| Tensor {
            name: stored.name.clone(),
            dtype: stored.dtype.clone(),
            shape: stored.shape.clone(),
            buffer_index,
            offset_bytes,
            size_bytes: stored.size,
            ..Default::default()
        };
        let manifest = checkpoint.tensors.iter().zip(layout.places).map(entry).collect();
        Self { checkpoint, manifest, buffer_sizes: layout.buffer_sizes }
    }

    /// Passes a buffer's bytes to `send` chunk by chunk, until `send` returns false.
    fn read_buffer(&self, index: u32, mut send: impl FnMut(Bytes) -> bool) -> Result<()> {
        let pairs = self.manifest.iter().zip(&self.checkpoint.tensors);
        let mut pairs = pairs.filter(|(placed, _)| placed.buffer_index == index).peekable();
        let mut open: Option<(usize, File)> = None;
        let size = self.buffer_sizes[index as usize];
        for start in (0..size).step_by(usize::try_from(CHUNK_BYTES)?) {
            let end = size.min(start + CHUNK_BYTES);
            let mut chunk = vec![0; usize::try_from(end - start)?];
            while let Some((placed, stored)) =
                pairs.peek().filter(|(placed, _)| placed.offset_bytes < end)
            {
                let (path, tensor_end) =
                    (&self.checkpoint.files[stored.file], placed.offset_bytes + stored.size);
                let context =
                    || format!("could not read {:?} from {}", stored.name, path.display());
                let file = match open.take() {
                    Some((number, file)) if number == stored.file => file,
                    _ => File::open(path).with_context(context)?,
                };
                let (from, to) = (placed.offset_bytes.max(start), tensor_end.min(end));
                let part = &mut chunk[usize::try_from(from - start)?..usize::try_from(to - start)?];
                file.read_exact_at(part, stored.position + from - placed.offset_bytes)
                    .with_context(context)?;
                open = Some((stored.file, file));
                if tensor_end > end {
                    break;
                }
                pairs.next();
            }
            if !send(chunk.into()) {
                break;
            }
        }
        Ok(())
    }
}
