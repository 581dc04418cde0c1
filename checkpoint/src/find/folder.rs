//! Chooses among a folder's checkpoints, in the order that transformers and diffusers use.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow, bail, ensure};

use super::hub::{InSnapshot, download_advice};
use super::listing::{self, Candidate, Files, is_hidden};
use super::neighbours::{
    PYTORCH_ENDINGS, check_download_finished, has_ending, pytorch_models_below, unfinished,
};
use crate::files::{self, GGUF_ADVICE, PYTORCH_ADVICE, folder_of, name_of, stays_below};
use crate::listed;
use crate::read::index::Index;

const TRANSFORMERS_STEM: &str = "model";
const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";

pub fn choose(folder: &Path, entries: &[PathBuf], variant: Option<&str>) -> Result<Files> {
    let mut all = listing::candidates(entries.iter().filter(|it| !is_hidden(it)));
    if all.is_empty() {
        // macOS writes a `._` file beside each file that it copies to another file system.
        all = listing::candidates(entries.iter().filter(|it| !name_of(it).starts_with("._")));
    }
    if all.is_empty() {
        return Err(no_checkpoint(folder, entries));
    }
    let suffix = variant.map(|it| format!(".{}", it.to_lowercase())).unwrap_or_default();
    let matching = all.iter().filter(|it| it.stem.to_lowercase().ends_with(&suffix));
    let is_adapter =
        folder.join("adapter_config.json").exists() && !folder.join("config.json").exists();
    let ranked: Vec<_> = matching.map(|it| (rank(it, &suffix, is_adapter), it)).collect();
    let Some(best) = ranked.iter().map(|(rank, _)| rank).min() else {
        let (variant, choices) = (variant.unwrap_or_default(), choices(all.iter()));
        bail!(
            "{} has no checkpoint of the variant {variant:?}; it has {choices}",
            folder.display()
        );
    };
    let tied: Vec<_> = ranked.iter().filter(|(rank, _)| rank == best).map(|(_, it)| *it).collect();
    let [chosen] = tied[..] else {
        bail!(
            "{} has several checkpoints: {}. Name one file or index, or choose with --variant. If \
             these files are parts of one model, they need an index",
            folder.display(),
            choices(tied.into_iter())
        );
    };
    let files = &all.iter().find(|other| is_more_complete(other, chosen)).unwrap_or(chosen).files;
    check_download_finished(folder, entries, files).map(|()| files.clone())
}

/// Whether the stem is one that transformers or diffusers writes, with or without a variant.
pub fn is_standard(stem: &str) -> bool {
    [TRANSFORMERS_STEM, DIFFUSERS_STEM].contains(&stem.split('.').next().unwrap_or_default())
}

/// The lowest rank is chosen.
fn rank(
    Candidate { stem, files }: &Candidate,
    suffix: &str,
    is_adapters_folder: bool,
) -> (u8, bool) {
    let lower_case = stem.to_lowercase();
    let rank = match (lower_case.strip_suffix(suffix).unwrap_or_default(), files) {
        (TRANSFORMERS_STEM, Files::Whole(_)) => 0,
        (TRANSFORMERS_STEM, Files::Index(_)) => 1,
        (DIFFUSERS_STEM, Files::Index(_)) => 2,
        (DIFFUSERS_STEM, Files::Whole(_)) => 3,
        (TRANSFORMERS_STEM | DIFFUSERS_STEM, Files::Series { .. }) => 5,
        (base, _) if base.starts_with("adapter_model") => {
            return (if is_adapters_folder { 7 } else { 9 }, false);
        }
        (base, Files::Index(_)) if is_standard(base) => return (6, false),
        (_, Files::Index(_)) => return (4, false),
        _ => return (8, false),
    };
    let name = name_of(files.first());
    (rank, name != name.to_lowercase())
}

/// A single file may be a placeholder or one of an index's shards, and an index may be stale.
fn is_more_complete(other: &Candidate, chosen: &Candidate) -> bool {
    let has_same_stem = other.stem == chosen.stem;
    match (&chosen.files, &other.files) {
        (Files::Whole(whole), Files::Index(index)) => {
            (has_same_stem && files::is_placeholder(whole))
                || Index::read(index).is_ok_and(|it| it.has_among_others(whole))
        }
        (Files::Index(index), Files::Whole(whole)) if has_same_stem => Index::read(index)
            .is_ok_and(|it| {
                !it.has_among_others(whole) && !it.absent_shards(folder_of(index)).is_empty()
            }),
        _ => false,
    }
}

/// transformers prefers the file that `config.json` names.
pub fn named_by_config(folder: &Path) -> Result<Option<PathBuf>> {
    #[derive(serde::Deserialize)]
    struct Config {
        transformers_weights: Option<PathBuf>,
    }
    let config = folder.join("config.json");
    let text = files::read_json(&config).unwrap_or_default();
    if !text.contains("\"transformers_weights\"") {
        return Ok(None);
    }
    let parsed: Config = serde_json::from_str(&text).map_err(|error| {
        anyhow!(
            "{} has the key transformers_weights, but cannot be read as JSON: {error}. Name the \
             file or index of the weights in place of the folder",
            config.display()
        )
    })?;
    let Some(name) = parsed.transformers_weights else { return Ok(None) };
    let (path, shown) = (folder.join(&name), folder.display());
    ensure!(stays_below(&name), "the weights {name:?} that config.json names lie outside {shown}");
    ensure!(
        path.symlink_metadata().is_ok(),
        "{shown} lacks the weights {name:?} that its config.json names. {}, or name another file",
        download_advice(folder)
    );
    Ok(Some(path))
}

fn choices<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> String {
    listed(candidates.map(|it| match &it.files {
        Files::Series { shards, .. } if shards.len() > 1 => {
            format!("{} with its other shards", name_of(it.files.first()))
        }
        files => name_of(files.first()),
    }))
}

/// Says what the folder holds in place of a checkpoint.
fn no_checkpoint(folder: &Path, entries: &[PathBuf]) -> Error {
    let names = |paths: &[PathBuf]| {
        let names = paths
            .iter()
            .map(|it| it.strip_prefix(folder).map_or(name_of(it), |it| it.display().to_string()));
        Some(listed(names)).filter(|it| !it.is_empty())
    };
    let ending_in = |endings: &[&str]| {
        names(&Vec::from_iter(entries.iter().filter(|it| has_ending(it, endings)).cloned()))
    };
    let (below, pytorch_below) =
        (listing::weights_among(entries, 2), names(&pytorch_models_below(entries)));
    let subfolders: BTreeSet<_> =
        below.iter().filter_map(|it| folder_of(it).strip_prefix(folder).ok()).collect();
    let explanation = if !subfolders.is_empty() {
        let subfolders = listed(subfolders.iter().map(|it| it.to_string_lossy()));
        let rest = pytorch_below
            .map(|it| format!(". Other parts are only PyTorch files: {it}"))
            .unwrap_or_default();
        format!(
            ", but these subfolders do: {subfolders}. Load each as its own set, with --subfolder{rest}"
        )
    } else if let Some(names) = names(&unfinished(folder, entries)) {
        format!(", but it has unfinished downloads: {names}. {}", download_advice(folder))
    } else if let Some(names) = ending_in(&PYTORCH_ENDINGS).or(pytorch_below) {
        format!(", but it has PyTorch files: {names}. {PYTORCH_ADVICE}")
    } else if let Some(names) = ending_in(&["gguf"]) {
        format!(", but it has GGUF files: {names}. {GGUF_ADVICE}")
    } else if let Some(names) = ending_in(&["onnx", "h5", "msgpack", "npz"]) {
        format!(", but it has weights in another format: {names}. {GGUF_ADVICE}")
    } else if folder.join("config.json").exists() {
        format!(", although it has a config.json. {}", download_advice(folder))
    } else if InSnapshot::of(folder).is_some() {
        format!(". {}", download_advice(folder))
    } else {
        String::new()
    };
    anyhow!("{} has no .safetensors file{explanation}", folder.display())
}
