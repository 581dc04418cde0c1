//! The checkpoints that a folder holds, judged by the names of its files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::file_name::{FileName, Role};
use crate::files::name_of;

/// The files of one checkpoint.
#[derive(Clone)]
pub enum Files {
    Whole(PathBuf),
    Index(PathBuf),
    /// Shards with no index, by number. Some may be missing.
    Series {
        count: u64,
        shards: BTreeMap<u64, PathBuf>,
    },
}

impl Files {
    /// The file by which the checkpoint is known.
    pub fn first(&self) -> &Path {
        match self {
            Self::Whole(path) | Self::Index(path) => path,
            Self::Series { shards, .. } => shards.values().next().map_or(Path::new(""), |it| it),
        }
    }
}

pub struct Candidate {
    pub stem: String,
    pub files: Files,
}

/// Returns the folder's entries in order.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<_> =
        entries.with_context(|| format!("could not list {}", folder.display()))?;
    entries.sort();
    Ok(entries)
}

pub fn is_hidden(path: &Path) -> bool {
    name_of(path).starts_with('.')
}

pub fn candidates<'a>(entries: impl Iterator<Item = &'a PathBuf>) -> Vec<Candidate> {
    let (mut found, mut series) = (Vec::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
    for path in entries.cloned() {
        let Some(FileName { stem, role }) = FileName::parse(&name_of(&path)) else { continue };
        match role {
            _ if path.is_dir() => {}
            Role::Whole => found.push(Candidate { stem, files: Files::Whole(path) }),
            Role::Index => found.push(Candidate { stem, files: Files::Index(path) }),
            Role::Shard { number, count } => {
                series.entry((stem, count)).or_default().entry(number).or_insert(path);
            }
        }
    }
    let series = series
        .into_iter()
        .map(|((stem, count), shards)| Candidate { stem, files: Files::Series { count, shards } });
    found.into_iter().chain(series).collect()
}

fn is_weights(path: &Path) -> bool {
    !is_hidden(path) && FileName::parse(&name_of(path)).is_some() && !path.is_dir()
}

/// Returns the safetensors files and indexes among `entries`, and down to `depth` folders below.
pub fn weights_among(entries: &[PathBuf], depth: usize) -> Vec<PathBuf> {
    let mut found: Vec<_> = entries.iter().filter(|it| is_weights(it)).cloned().collect();
    for folder in entries.iter().filter(|it| depth > 0 && !is_hidden(it) && it.is_dir()) {
        found.extend(weights_among(&self::entries(folder).unwrap_or_default(), depth - 1));
    }
    found
}
