//! Reads the headers of a safetensors checkpoint: one file, or the shards that an index names.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use npud_proto::MAX_METADATA_BYTES;
use safetensors::tensor::Metadata;

/// The format's own limit on a header. The same limit applies to an index.
const HEADER_BYTES: u64 = 100_000_000;
const INDEX_ENDING: &str = ".safetensors.index.json";

#[derive(Default)]
pub struct Checkpoint {
    pub files: Vec<PathBuf>,
    /// In the order of the files, and of their bytes in each.
    pub tensors: Vec<StoredTensor>,
    pub metadata: BTreeMap<String, String>,
}

pub struct StoredTensor {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    /// An index into the checkpoint's files.
    pub file: usize,
    pub position: u64,
    pub size: u64,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// `path` is a safetensors file, an index, or a folder with one of either.
    pub fn open(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { find_in(path)? } else { path.to_owned() };
        let mut checkpoint = Self::default();
        if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
            checkpoint
                .add_shards(&path)
                .with_context(|| format!("could not use the index {}", path.display()))?;
        } else {
            checkpoint.add_file(&path, |_| true)?;
        }
        ensure!(!checkpoint.tensors.is_empty(), "{} holds no tensor", path.display());
        let metadata_bytes = npud_proto::metadata_bytes(&checkpoint.metadata);
        ensure!(
            metadata_bytes <= MAX_METADATA_BYTES,
            "its {metadata_bytes} bytes of metadata are over the limit of {MAX_METADATA_BYTES}"
        );
        Ok(checkpoint)
    }

    fn add_shards(&mut self, index: &Path) -> Result<()> {
        let size = fs::metadata(index)?.len();
        ensure!(size <= HEADER_BYTES, "{size} is over the limit of {HEADER_BYTES} bytes");
        let text = fs::read_to_string(index)?;
        let Index { weight_map } = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let folder = index.parent().unwrap_or(Path::new(""));
        for shard in weight_map.values().collect::<BTreeSet<_>>() {
            // A downloaded index must not be able to name any file of the host.
            let stays_below = Path::new(shard).components().all(|part| {
                matches!(part, std::path::Component::Normal(_) | std::path::Component::CurDir)
            });
            ensure!(stays_below, "its shard {shard:?} lies outside its folder");
            // Skip a tensor that the index assigns to another shard. Keep a tensor that it omits.
            self.add_file(&folder.join(shard), |name| {
                weight_map.get(name).is_none_or(|home| home == shard)
            })?;
        }
        let mut found = HashSet::new();
        if let Some(twice) = self.tensors.iter().find(|tensor| !found.insert(&tensor.name)) {
            bail!("several shards hold {:?}, and it does not say which to use", twice.name);
        }
        if let Some((name, shard)) = weight_map.iter().find(|(name, _)| !found.contains(name)) {
            bail!("it puts {name:?} in {shard}, which does not hold it");
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let file =
            File::open(path).with_context(|| format!("could not open {}", path.display()))?;
        let (header, data_start) = read_header(&file)
            .with_context(|| format!("{} is not a whole safetensors file", path.display()))?;
        self.metadata.extend(
            header.metadata().iter().flatten().map(|(key, value)| (key.clone(), value.clone())),
        );
        let mut tensors: Vec<_> =
            header.tensors().into_iter().filter(|(name, _)| wanted(name)).collect();
        tensors.sort_by(|(name, info), (other, others)| {
            (info.data_offsets, name).cmp(&(others.data_offsets, other))
        });
        self.tensors.extend(tensors.into_iter().map(|(name, info)| StoredTensor {
            name,
            dtype: info.dtype.to_string(),
            shape: info.shape.iter().map(|&length| length as u64).collect(),
            file: self.files.len(),
            position: data_start + info.data_offsets.0 as u64,
            size: (info.data_offsets.1 - info.data_offsets.0) as u64,
        }));
        self.files.push(path.to_owned());
        Ok(())
    }
}

/// Also returns the position of the tensors' bytes.
fn read_header(file: &File) -> Result<(Metadata, u64)> {
    let file_size = file.metadata()?.len();
    let mut length = [0; 8];
    file.read_exact_at(&mut length, 0).with_context(|| format!("it has only {file_size} bytes"))?;
    ensure!(
        &length != b"version ",
        "it is a Git LFS pointer; fetch the file itself with `git lfs pull`"
    );
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= HEADER_BYTES,
        "it does not begin with a header's length: {length} is over the limit of {HEADER_BYTES}"
    );
    ensure!(
        8 + length <= file_size,
        "its header needs {length} bytes, but the file has {file_size}"
    );
    let mut header = vec![0; usize::try_from(length)?];
    file.read_exact_at(&mut header, 8)?;
    // This also checks each tensor's shape against its offsets, and that the tensors leave no gap.
    let header: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    ensure!(
        expected == file_size,
        "its header describes {expected} bytes, but the file has {file_size}"
    );
    Ok((header, 8 + length))
}

fn find_in(folder: &Path) -> Result<PathBuf> {
    let entries =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let files: Vec<PathBuf> =
        entries.with_context(|| format!("could not list {}", folder.display()))?;
    for ending in [INDEX_ENDING, ".safetensors"] {
        match files
            .iter()
            .filter(|file| file.to_string_lossy().ends_with(ending))
            .collect::<Vec<_>>()[..]
        {
            [] => {}
            [only] if is_one_of_several_shards(only) => {
                bail!(
                    "{} is one shard of several, and the others and their index are missing",
                    only.display()
                )
            }
            [only] => return Ok(only.clone()),
            _ => {
                bail!("{} has several *{ending} files; name one, or their index", folder.display())
            }
        }
    }
    bail!("{} has no .safetensors file", folder.display())
}

/// A shard has a name like `model-00001-of-00004.safetensors`.
fn is_one_of_several_shards(path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem.rsplit_once("-of-")
        .and_then(|(_, count)| count.parse().ok())
        .is_some_and(|count: u32| count > 1)
}
