//! An index, which says which shard holds each tensor.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use npud_text::counted;

use super::header::Header;
use super::series;
use crate::files::{self, PYTORCH_ADVICE, folder_of, name_of, stays_below};
use crate::find::hub::download_advice;
use crate::listed;

#[derive(serde::Deserialize)]
pub struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(serde_json::from_str(&files::read_json(path)?)?)
    }

    fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }

    pub fn absent_shards(&self, folder: &Path) -> Vec<&str> {
        let is_absent = |shard: &&str| {
            folder.join(shard).symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound)
        };
        self.shards().into_iter().filter(is_absent).collect()
    }

    /// Whether this index names the file beside it, and other shards too.
    pub fn has_among_others(&self, file: &Path) -> bool {
        let shards = self.shards();
        shards.len() > 1 && shards.contains(&*name_of(file))
    }
}

/// Reads the headers of the index's shards. Each tensor then is in exactly one of them.
pub fn read_shards(
    path: &Path,
    allow_missing: bool,
    warnings: &mut Vec<String>,
) -> Result<Vec<Header>> {
    let mut read = || {
        let index = Index::read(path)?;
        let mut headers =
            read_headers(&index, path.parent().unwrap_or(Path::new("")), folder_of(path))?;
        warnings.extend(series::omissions(&name_of(path), index.shards()));
        resolve_copies(&index, &mut headers, warnings);
        let found = series::distinct_names(&headers)?;
        let absent = index.weight_map.iter().filter(|(name, _)| !found.contains(name.as_str()));
        if let Some((name, shard)) = absent.clone().next() {
            let (count, names) =
                (counted(absent.clone().count(), "tensor"), listed(absent.map(|it| it.0)));
            ensure!(
                allow_missing,
                "it puts {name:?} in {shard}, which does not hold it. To load the model without \
                 {count} ({names}), give --allow-missing"
            );
            warnings.push(format!("the set lacks {count} that the index names: {names}"));
        }
        Ok(headers)
    };
    read().with_context(|| format!("could not use the index {}", path.display()))
}

fn read_headers(index: &Index, parent: &Path, folder: &Path) -> Result<Vec<Header>> {
    let shards = index.shards();
    if let Some(shard) = shards.iter().find(|shard| !stays_below(shard.as_ref())) {
        bail!("its shard {shard:?} lies outside its folder");
    }
    let absent = index.absent_shards(folder);
    if let Some(first) = absent.first() {
        ensure!(
            !first.ends_with(".bin"),
            "it names PyTorch files, such as {first}. {PYTORCH_ADVICE}"
        );
        bail!(
            "could not open {} of its {}, because these files are missing: {}. {}, or remove the \
             index if it is stale",
            absent.len(),
            counted(shards.len(), "shard"),
            listed(&absent),
            download_advice(folder)
        );
    }
    let read = |(number, shard): (_, &&str)| {
        Header::read(&parent.join(shard), (*shard).to_owned(), number)
    };
    shards.iter().enumerate().map(read).collect()
}

/// If the shard that the index names holds a tensor, the copies in other shards are dropped.
fn resolve_copies(index: &Index, headers: &mut [Header], warnings: &mut Vec<String>) {
    let is_elsewhere =
        |name: &str, shard: &str| index.weight_map.get(name).is_some_and(|home| home != shard);
    let mut misplaced = HashSet::new();
    for Header { shard, tensors, .. } in &*headers {
        misplaced.extend(
            tensors
                .iter()
                .filter(|it| is_elsewhere(&it.name, &shard.name))
                .map(|it| it.name.clone()),
        );
    }
    for Header { shard, tensors, .. } in &*headers {
        for tensor in tensors {
            if misplaced.contains(&tensor.name) && !is_elsewhere(&tensor.name, &shard.name) {
                misplaced.remove(&tensor.name);
            }
        }
    }
    for Header { shard, tensors, .. } in headers {
        tensors.retain(|it| misplaced.contains(&it.name) || !is_elsewhere(&it.name, &shard.name));
    }
    if !misplaced.is_empty() {
        let names = listed(BTreeSet::from_iter(misplaced));
        warnings.push(format!(
            "these tensors were found in another shard than the index says: {names}"
        ));
    }
}
