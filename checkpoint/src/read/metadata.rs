//! A set's metadata: that of the shards, and the model's configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use npud_proto::{MAX_METADATA_BYTES, metadata_bytes};

use super::header::Header;
use crate::files::{self, folder_of, name_of};
use crate::listed;

pub struct Metadata<'a> {
    pub entries: BTreeMap<String, String>,
    bytes: usize,
    skipped: &'a [String],
}

impl<'a> Metadata<'a> {
    /// Each key has the value of the last shard that has it. If the shards disagree about a key,
    /// each shard's value is also kept as `SHARD:KEY`.
    pub fn of_shards(
        headers: &[Header],
        skipped: &'a [String],
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut metadata = Self { entries: BTreeMap::new(), bytes: 0, skipped };
        let (mut disputed, mut left_out) = (BTreeSet::new(), Vec::new());
        for (key, value) in headers.iter().flat_map(|it| &it.metadata) {
            if !metadata.skips(key)
                && metadata
                    .entries
                    .insert(key.clone(), value.clone())
                    .is_some_and(|it| it != *value)
            {
                disputed.insert(key);
            }
        }
        metadata.bytes = metadata_bytes(&metadata.entries);
        let largest = metadata.entries.iter().max_by_key(|(key, value)| key.len() + value.len());
        if let Some((key, value)) = largest.filter(|_| metadata.bytes > MAX_METADATA_BYTES) {
            bail!(
                "its {} bytes of metadata are over the limit of {MAX_METADATA_BYTES}. The largest \
                 value has {} bytes. Leave it out with --skip-metadata {:?}, or leave out all keys \
                 with --skip-metadata '*'",
                metadata.bytes,
                value.len(),
                &key[..key.floor_char_boundary(200)]
            );
        }
        for Header { shard, metadata: own, .. } in headers {
            for (key, value) in own.iter().filter(|(key, _)| disputed.contains(key)) {
                let key = format!("{}:{key}", shard.name);
                if !metadata.skips(&key) && !metadata.add(&key, value) {
                    left_out.push(key);
                }
            }
        }
        if !left_out.is_empty() {
            let keys = listed(left_out);
            warnings.push(format!(
                "the shards' metadata differ, and there is no room for these keys: {keys}"
            ));
        }
        Ok(metadata)
    }

    fn skips(&self, key: &str) -> bool {
        self.skipped.iter().any(|it| it == key || it == "*")
    }

    /// Returns false if the entry does not fit, or if its key has another value.
    fn add(&mut self, key: &str, value: &str) -> bool {
        if let Some(present) = self.entries.get(key) {
            return present == value;
        }
        let entry = BTreeMap::from([(key.to_owned(), value.to_owned())]);
        let bytes = self.bytes + metadata_bytes(&entry);
        if bytes <= MAX_METADATA_BYTES {
            self.bytes = bytes;
            self.entries.extend(entry);
        }
        bytes <= MAX_METADATA_BYTES
    }

    /// Keeps the configuration in `folder` or beside `weights`, and returns its path. The weights are
    /// usable without it, so a fault in it is only a warning.
    pub fn add_config(
        &mut self,
        weights: &Path,
        folder: Option<&Path>,
        warnings: &mut Vec<String>,
    ) -> Option<PathBuf> {
        let is_adapter = name_of(weights).starts_with("adapter_model");
        let name = if is_adapter { "adapter_config.json" } else { "config.json" };
        let beside = [weights.to_owned(), weights.canonicalize().unwrap_or_default()];
        let beside =
            beside.iter().filter(|it| it.file_name().is_some()).map(|it| folder_of(it).join(name));
        let path = folder
            .map(|it| it.join(name))
            .into_iter()
            .chain(beside)
            .find(|it| it.symlink_metadata().is_ok())
            .filter(|_| !self.skips(name))?;
        let problem = match files::read_json(&path) {
            // A shard's own key of this name keeps its value.
            Ok(text) if self.add(name, &text) || self.add(&format!("./{name}"), &text) => {
                return Some(path);
            }
            Ok(_) => format!("the metadata would pass the limit of {MAX_METADATA_BYTES} bytes"),
            Err(error) => format!("{error:#}"),
        };
        warnings.push(format!("{} is not kept: {problem}", path.display()));
        None
    }
}
