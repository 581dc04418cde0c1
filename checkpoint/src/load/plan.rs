//! Where each tensor goes, and how a buffer's bytes are read and hashed, one chunk at a time.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use crc32fast::Hasher;
use npud_client::{SetLayout, Tensor};
use parking_lot::Mutex;

use crate::fingerprint::Stamp;
use crate::{Checkpoint, Shard, StoredTensor, files};

pub struct Plan {
    pub checkpoint: Arc<Checkpoint>,
    pub layout: SetLayout,
    /// Only one shard stays open, because a checkpoint may have more shards than a process has descriptors.
    open: Mutex<Option<(usize, Arc<File>)>>,
}

/// A range of one buffer.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub buffer: u32,
    pub offset: u64,
    pub size: usize,
}

/// The CRC of each tensor's bytes within one chunk, with the tensor's index.
pub type ChunkHashes = Vec<(usize, Hasher)>;

/// The CRC of each tensor, as far as it has been read.
#[derive(Default)]
pub struct Hashes(pub Vec<u32>);

impl Hashes {
    /// The chunks must come in order.
    pub fn add(&mut self, parts: ChunkHashes) {
        for (index, part) in parts {
            if let Some(hash) = self.0.get_mut(index) {
                let mut whole = Hasher::new_with_initial(*hash);
                whole.combine(&part);
                *hash = whole.finalize();
            } else {
                // The CRC of an empty tensor is 0.
                self.0.resize(index, 0);
                self.0.push(part.finalize());
            }
        }
    }

    pub fn finish(mut self, plan: &Plan) -> Vec<u32> {
        self.0.resize(plan.layout.places.len(), 0);
        self.0
    }
}

impl Plan {
    pub fn new(checkpoint: Arc<Checkpoint>) -> Arc<Self> {
        let layout =
            SetLayout::pack(checkpoint.tensors.iter().map(|it| it.size), SetLayout::BUFFER_BYTES);
        Arc::new(Self { checkpoint, layout, open: Mutex::default() })
    }

    pub fn manifest(&self) -> Vec<Tensor> {
        let entry = |(stored, &(buffer_index, offset_bytes)): (&StoredTensor, _)| Tensor {
            name: stored.name.clone(),
            dtype: stored.dtype.clone(),
            shape: stored.shape.clone(),
            buffer_index,
            offset_bytes,
            size_bytes: stored.size,
            ..Default::default()
        };
        self.checkpoint.tensors.iter().zip(&self.layout.places).map(entry).collect()
    }

    pub fn chunks(&self, most: usize) -> impl Iterator<Item = Chunk> + Send + use<> {
        (0..).zip(self.layout.buffer_sizes.clone()).flat_map(move |(buffer, end)| {
            (0..end).step_by(most).map(move |offset| Chunk {
                buffer,
                offset,
                size: usize::try_from(end - offset).map_or(most, |it| it.min(most)),
            })
        })
    }

    /// The tensors that may have bytes in the chunk.
    fn tensors_in(&self, Chunk { buffer, offset, size }: Chunk) -> Range<usize> {
        let places = &self.layout.places;
        let first = places.partition_point(|&place| place <= (buffer, offset)).saturating_sub(1);
        first..places.partition_point(|&place| place < (buffer, offset + size as u64))
    }

    /// Fills `bytes` with the chunk, whose padding is zeros. This blocks.
    pub fn read(&self, chunk: Chunk, bytes: &mut [u8]) -> Result<ChunkHashes> {
        let (mut hashes, mut filled) = (Vec::new(), 0);
        for index in self.tensors_in(chunk) {
            let (tensor, (_, start)) = (&self.checkpoint.tensors[index], self.layout.places[index]);
            let (from, to) = (
                start.max(chunk.offset),
                (start + tensor.size).min(chunk.offset + chunk.size as u64),
            );
            if from >= to {
                continue;
            }
            let part = usize::try_from(from - chunk.offset)?..usize::try_from(to - chunk.offset)?;
            bytes[filled..part.start].fill(0);
            filled = part.end;
            let (part, shard) = (&mut bytes[part], &self.checkpoint.shards[tensor.shard]);
            if let Err(error) =
                self.file(tensor.shard)?.read_exact_at(part, tensor.position + from - start)
            {
                open_unchanged(shard)?;
                return Err(error).context(format!(
                    "could not read {:?} from {}",
                    tensor.name,
                    shard.path.display()
                ));
            }
            let mut hash = Hasher::new();
            hash.update(part);
            hashes.push((index, hash));
        }
        bytes[filled..].fill(0);
        Ok(hashes)
    }

    fn file(&self, shard: usize) -> Result<Arc<File>> {
        let mut open = self.open.lock();
        if let Some((_, file)) = open.as_ref().filter(|(number, _)| *number == shard) {
            return Ok(file.clone());
        }
        let file = Arc::new(open_unchanged(&self.checkpoint.shards[shard])?);
        Ok(open.insert((shard, file)).1.clone())
    }

    /// Call this after the last read. Otherwise a set could mix two versions of a model. This blocks.
    pub fn check_files_unchanged(&self) -> Result<()> {
        self.checkpoint.shards.iter().try_for_each(|shard| open_unchanged(shard).map(drop))
    }
}

fn open_unchanged(shard: &Shard) -> Result<File> {
    let file = files::open(&shard.path)?;
    let now = Stamp::of(&file.metadata()?);
    let problem = "changed while it was read; load it again when it is complete";
    ensure!(!now.was_written_since(&shard.stamp), "{} {problem}", shard.path.display());
    Ok(file)
}
