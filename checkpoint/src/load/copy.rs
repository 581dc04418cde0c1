//! Copies a checkpoint's bytes to a chip. Some chunks are read and hashed while others are copied.

use std::sync::Arc;

use anyhow::Result;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use npud_client::{Buffer, Device, HostBuffer};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::plan::{Chunk, ChunkHashes, Hashes, Plan};

/// A chunk stays in the processor's cache from its read to its hash, and fits in one message.
const CHUNK_BYTES: usize = npud_proto::MAX_INLINE_BYTES;
const CHUNKS_AT_ONCE: usize = 4;
/// For a smaller checkpoint, setting up shared memory costs more than it saves.
const SHARED_MEMORY_FROM_BYTES: u64 = 16 << 20;

/// Returns as many host buffers as the daemon gives. A quota may allow none.
async fn host_buffers(device: &Device, total_bytes: u64) -> Vec<HostBuffer> {
    let mut buffers = Vec::new();
    while total_bytes >= SHARED_MEMORY_FROM_BYTES && buffers.len() < CHUNKS_AT_ONCE {
        match device.allocate_host(CHUNK_BYTES as u64).await {
            Ok(buffer) if buffer.is_shared() => buffers.push(buffer),
            _ => break,
        }
    }
    buffers
}

async fn copy_chunk(
    plan: Arc<Plan>,
    chunk: Chunk,
    buffer: &Buffer,
    spare: &Mutex<Vec<HostBuffer>>,
) -> Result<ChunkHashes> {
    let Some(mut host) = spare.lock().pop() else {
        let mut bytes = vec![0; chunk.size];
        let read = move || plan.read(chunk, &mut bytes).map(|hashes| (hashes, bytes));
        let (hashes, bytes) = spawn_blocking(read).await??;
        buffer.write(chunk.offset, bytes).await?;
        return Ok(hashes);
    };
    host.select(0, chunk.size)?;
    let (hashes, host) =
        spawn_blocking(move || plan.read(chunk, &mut host).map(|hashes| (hashes, host))).await??;
    buffer.write_from(chunk.offset, &host).await?;
    spare.lock().push(host);
    Ok(hashes)
}

/// Fills the buffers, and returns the hash of each tensor.
pub async fn upload(
    plan: &Arc<Plan>,
    device: &Device,
    buffers: &[Buffer],
    progress: impl Fn(u64),
) -> Result<Vec<u32>> {
    let spare = &Mutex::new(host_buffers(device, plan.checkpoint.tensor_bytes()).await);
    let copy = |chunk: Chunk| async move {
        let hashes =
            copy_chunk(plan.clone(), chunk, &buffers[chunk.buffer as usize], spare).await?;
        anyhow::Ok((hashes, chunk.size as u64))
    };
    let mut copies = stream::iter(plan.chunks(CHUNK_BYTES)).map(copy).buffered(CHUNKS_AT_ONCE);
    let mut hashes = Hashes::default();
    while let Some((parts, bytes)) = copies.try_next().await? {
        hashes.add(parts);
        progress(bytes);
    }
    Ok(hashes.finish(plan))
}

/// Whether the files' tensors have these hashes. This stops soon after the first that differs.
pub async fn has_hashes(plan: &Arc<Plan>, expected: &[u32]) -> Result<bool> {
    let read = |chunk: Chunk| {
        let plan = plan.clone();
        spawn_blocking(move || plan.read(chunk, &mut vec![0; chunk.size]))
    };
    let mut reads = stream::iter(plan.chunks(CHUNK_BYTES)).map(read).buffered(CHUNKS_AT_ONCE);
    let (mut hashes, mut compared) = (Hashes::default(), 0);
    while let Some(parts) = reads.try_next().await? {
        hashes.add(parts?);
        // The last tensor may continue in the next chunk.
        let complete = hashes.0.len().saturating_sub(1);
        if expected.get(compared..complete) != Some(&hashes.0[compared..complete]) {
            return Ok(false);
        }
        compared = complete;
    }
    Ok(hashes.finish(plan) == expected)
}
