//! The header of one safetensors file.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use safetensors::tensor::Metadata;

use crate::files::{self, HEADER_BYTES};
use crate::fingerprint::Stamp;
use crate::{Shard, StoredTensor};

pub struct Header {
    pub shard: Shard,
    /// In the order of their bytes.
    pub tensors: Vec<StoredTensor>,
    pub metadata: BTreeMap<String, String>,
}

impl Header {
    /// `number` is the file's place among the checkpoint's shards.
    pub fn read(path: &Path, name: String, number: usize) -> Result<Self> {
        let file = files::open(path)?;
        let status = file.metadata()?;
        let (header, data_start) = parse(&file, status.len())
            .map_err(|error| files::real_kind(&file).map_or(error, Error::msg))
            .with_context(|| format!("{} is not a whole safetensors file", path.display()))?;
        let tensors = header.tensors().into_iter().map(|(name, info)| StoredTensor {
            name,
            dtype: info.dtype.to_string(),
            shape: info.shape.iter().map(|&length| length as u64).collect(),
            shard: number,
            position: data_start + info.data_offsets.0 as u64,
            size: (info.data_offsets.1 - info.data_offsets.0) as u64,
        });
        let mut tensors: Vec<_> = tensors.collect();
        tensors.sort_unstable_by(|one, other| {
            (one.position, one.size, &one.name).cmp(&(other.position, other.size, &other.name))
        });
        Ok(Self {
            shard: Shard { path: path.to_owned(), name, stamp: Stamp::of(&status) },
            tensors,
            metadata: header.metadata().clone().into_iter().flatten().collect(),
        })
    }
}

/// Also returns the position of the tensors' bytes.
fn parse(file: &File, file_size: u64) -> Result<(Metadata, u64)> {
    const CUT_SHORT: &str = ". Its download or copy has probably not finished";
    let mut length = [0; 8];
    ensure!(file_size >= 8, "it has only {file_size} bytes{CUT_SHORT}");
    file.read_exact_at(&mut length, 0)?;
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= HEADER_BYTES,
        "it does not begin with a header's length: {length} is over the limit of {HEADER_BYTES}"
    );
    ensure!(
        8 + length <= file_size,
        "its header needs {length} bytes, but the file has {file_size}{CUT_SHORT}"
    );
    let mut header = vec![0; usize::try_from(length)?];
    file.read_exact_at(&mut header, 8)?;
    // This also checks each tensor's shape against its offsets, and that the tensors leave no gap.
    let header: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    ensure!(
        expected == file_size,
        "its header describes {expected} bytes, but the file has {file_size}{}",
        if file_size < expected { CUT_SHORT } else { "" }
    );
    Ok((header, 8 + length))
}
