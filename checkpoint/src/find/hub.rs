//! The local Hugging Face cache. Nothing here uses the network.
//!
//! A model's folder is `models--ORG--NAME`. Its `refs/REVISION` holds a commit, and
//! `snapshots/COMMIT` holds that commit's files, usually as links to `blobs`.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::listing::entries;
use crate::files::{name_of, stays_below};
use crate::listed;

const MODEL_PREFIX: &str = "models--";
/// Git abbreviates a commit to no fewer digits.
const SHORTEST_COMMIT: usize = 7;

/// The variables in huggingface_hub's order, each with the way from its folder to the cache.
const CACHE_VARIABLES: [(&str, &str); 4] = [
    ("HF_HUB_CACHE", ""),
    ("HUGGINGFACE_HUB_CACHE", ""),
    ("HF_HOME", "/hub"),
    ("XDG_CACHE_HOME", "/huggingface/hub"),
];

fn cache_folder() -> PathBuf {
    let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    let stated = CACHE_VARIABLES.iter().find_map(|(name, rest)| Some(variable(name)? + rest));
    let folder = stated.unwrap_or_else(|| "~/.cache/huggingface/hub".to_owned());
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(&folder, home, variable).into_owned().into()
}

/// Returns `path` as `NAME` or `ORG/NAME`, if it could be a model's id.
pub fn as_id(path: &Path) -> Option<&str> {
    let is_part = |part: &str| {
        !part.is_empty()
            && !part.starts_with(['.', '-'])
            && part.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
    };
    let is_file =
        |id: &str| [".safetensors", ".json"].iter().any(|it| id.to_lowercase().ends_with(it));
    path.to_str()
        .filter(|id| id.split('/').count() <= 2 && id.split('/').all(is_part) && !is_file(id))
}

fn id_of(model: &Path) -> Option<String> {
    Some(name_of(model).strip_prefix(MODEL_PREFIX)?.replace("--", "/"))
}

fn download_command(id: &str, revision: Option<&str>) -> String {
    let revision = revision.map(|it| format!(" --revision {it}")).unwrap_or_default();
    format!("`hf download {id}{revision}`")
}

pub fn model_folder(id: &str, revision: Option<&str>) -> Result<PathBuf> {
    let (cache, name) = (cache_folder(), format!("{MODEL_PREFIX}{}", id.replace('/', "--")));
    let model = cache.join(&name);
    if model
        .try_exists()
        .with_context(|| format!("could not look for {id} in {}", cache.display()))?
    {
        return Ok(model);
    }
    // The hub ignores case, and redirects an old id such as `gpt2`. The cache does neither.
    let last_part = format!("--{}", id.rsplit('/').next().unwrap_or(id).to_lowercase());
    let cached = entries(&cache).unwrap_or_default();
    let similar = cached.iter().filter(|it| name_of(it).to_lowercase().ends_with(&last_part));
    let similar = Some(listed(similar.filter_map(|it| id_of(it)))).filter(|it| !it.is_empty());
    bail!(
        "{id} is no file or folder, and no model in the Hugging Face cache at {}{}. npud does not \
         download: fetch a model with {}, or name another cache in HF_HUB_CACHE",
        cache.display(),
        similar.map(|ids| format!(", which has {ids}")).unwrap_or_default(),
        download_command(id, revision)
    )
}

pub fn is_model_folder(folder: &Path) -> bool {
    let has = |name| folder.join(name).is_dir();
    // A mount may give the folder another name.
    (has("snapshots") && (has("refs") || has("blobs")))
        || (id_of(folder).is_some() && (has("snapshots") || has("blobs") || has("refs")))
}

pub fn snapshot(model: &Path, revision: Option<&str>) -> Result<PathBuf> {
    let (wanted, folder) = (revision.unwrap_or("main"), model.join("snapshots"));
    ensure!(!wanted.is_empty() && stays_below(wanted.as_ref()), "{wanted:?} is not a revision");
    let mut snapshots = if folder.exists() { entries(&folder)? } else { Vec::new() };
    snapshots.retain(|it| it.is_dir());
    let reference = model.join("refs").join(wanted);
    let commit = reference.is_file().then(|| fs::read_to_string(&reference)).transpose();
    let commit = commit.with_context(|| format!("could not read {}", reference.display()))?;
    let is_wanted = |name: String| match &commit {
        Some(commit) => name == commit.trim(),
        // A download by commit writes no `refs/main`.
        None if revision.is_none() => true,
        None => name == wanted || (wanted.len() >= SHORTEST_COMMIT && name.starts_with(wanted)),
    };
    if let [only] = Vec::from_iter(snapshots.iter().filter(|it| is_wanted(name_of(it))))[..] {
        return Ok(only.clone());
    }
    let references = entries(&model.join("refs")).unwrap_or_default();
    let others = references.iter().filter(|it| it.is_file() && **it != reference).chain(&snapshots);
    let choice = match listed(others.map(|it| name_of(it))) {
        others if others.is_empty() => others,
        others => format!(", or choose with --revision from {others}"),
    };
    let command =
        download_command(&id_of(model).unwrap_or_else(|| "ORG/NAME".to_owned()), revision);
    bail!(
        "{} has no snapshot of the revision {wanted}. Fetch it with {command}{choice}",
        model.display()
    )
}

/// A folder in a snapshot.
pub struct InSnapshot {
    id: String,
    commit: String,
    subfolder: PathBuf,
}

impl InSnapshot {
    pub fn of(folder: &Path) -> Option<Self> {
        let folder = folder.canonicalize().ok()?;
        folder.ancestors().find_map(|snapshot| {
            let id = id_of(snapshot.parent().filter(|it| it.ends_with("snapshots"))?.parent()?)?;
            let subfolder = folder.strip_prefix(snapshot).ok()?.to_owned();
            Some(Self { id, commit: name_of(snapshot), subfolder })
        })
    }

    /// Names a file in the same way wherever the cache is.
    pub fn location_of(&self, file_name: &str) -> String {
        format!("{}@{}/{}", self.id, self.commit, self.subfolder.join(file_name).display())
    }

    pub fn download_command(&self) -> String {
        download_command(&self.id, Some(&self.commit))
    }
}

/// Says how to fetch the files that a folder lacks.
pub fn download_advice(folder: &Path) -> String {
    match InSnapshot::of(folder) {
        Some(place) => format!("Finish the download with {}", place.download_command()),
        None => "Finish the download or the copy".to_owned(),
    }
}
