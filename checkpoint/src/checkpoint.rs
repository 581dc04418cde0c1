//! A checkpoint whose headers have been read and checked.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use npud_text::counted;

use crate::files::{folder_of, name_of};
use crate::find::listing::Files;
use crate::find::{Found, find};
use crate::fingerprint::{self, Stamp};
use crate::read::header::Header;
use crate::read::metadata::Metadata;
use crate::read::{index, series};
use crate::{Source, listed};

#[non_exhaustive]
pub struct Checkpoint {
    pub folder: PathBuf,
    pub index: Option<PathBuf>,
    pub shards: Vec<Shard>,
    /// The `config.json` that `metadata` holds.
    pub config: Option<PathBuf>,
    /// In the order of the shards, and of their bytes in each.
    pub tensors: Vec<StoredTensor>,
    pub metadata: BTreeMap<String, String>,
    /// Says where the checkpoint is, and changes when its contents do.
    pub fingerprint: String,
    /// Show these to the user. They say what the checkpoint leaves out.
    pub warnings: Vec<String>,
}

/// A safetensors file.
pub struct Shard {
    pub path: PathBuf,
    /// The path from the checkpoint's folder.
    pub name: String,
    pub(crate) stamp: Stamp,
}

#[non_exhaustive]
pub struct StoredTensor {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    /// An index into the checkpoint's shards.
    pub shard: usize,
    pub position: u64,
    pub size: u64,
}

impl Checkpoint {
    /// Chooses the files, and reads their headers but no weights. This blocks.
    pub fn open(source: &Source) -> Result<Self> {
        let mut warnings = Vec::new();
        let Found { files, nearby, folder } = find(source, &mut warnings)?;
        let headers = match &files {
            Files::Whole(path) => vec![Header::read(path, name_of(path), 0)?],
            Files::Index(path) => index::read_shards(path, source.allow_missing, &mut warnings)?,
            Files::Series { count, shards } => series::read_shards(*count, shards, &mut warnings)?,
        };
        let first = files.first();
        ensure!(
            headers.iter().any(|it| !it.tensors.is_empty()),
            "{} holds no tensor",
            first.display()
        );
        let mut metadata = Metadata::of_shards(&headers, &source.skip_metadata, &mut warnings)?;
        let config = metadata.add_config(first, folder.as_deref(), &mut warnings);
        let (mut shards, mut tensors) = (Vec::new(), Vec::new());
        for header in headers {
            shards.push(header.shard);
            tensors.extend(header.tensors);
        }
        let mut checkpoint = Self {
            folder: folder_of(first).to_owned(),
            index: matches!(files, Files::Index(_)).then(|| first.to_owned()),
            fingerprint: fingerprint::compute(first, &shards, &tensors, &metadata.entries),
            metadata: metadata.entries,
            shards,
            config,
            tensors,
            warnings,
        };
        checkpoint.warn_of_unused(&nearby);
        Ok(checkpoint)
    }

    fn warn_of_unused(&mut self, nearby: &[PathBuf]) {
        let used: HashSet<_> = self.shards.iter().map(|it| &it.path).chain(&self.index).collect();
        let unused = nearby.iter().filter(|path| !used.contains(path));
        let unused =
            listed(unused.map(|it| it.strip_prefix(&self.folder).unwrap_or(it).to_string_lossy()));
        if !unused.is_empty() {
            let taken = self.index.as_deref().map_or_else(|| self.shards[0].name.clone(), name_of);
            self.warnings
                .push(format!("these files are not part of {taken}, and are not loaded: {unused}"));
        }
    }

    /// Says which files were taken.
    pub fn describe_files(&self) -> String {
        let mut weights = listed(self.shards.iter().map(|it| &it.name));
        if self.index.is_some() || self.shards.len() > 1 {
            weights = format!("{} ({weights})", counted(self.shards.len(), "shard"));
        }
        let [index, config] = [&self.index, &self.config].map(|it| it.as_deref().map(name_of));
        let files: Vec<_> = index.into_iter().chain([weights]).chain(config).collect();
        format!("{} from {}", files.join(", "), self.folder.display())
    }

    /// The size of all the tensors, without the padding between them.
    pub fn tensor_bytes(&self) -> u64 {
        self.tensors.iter().fold(0, |sum, tensor| sum.saturating_add(tensor.size))
    }
}
