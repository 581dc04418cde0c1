//! What the other files of a folder say about whether a chosen file is the whole model.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::file_name::{FileName, Role};
use super::folder::is_standard;
use super::hub::download_advice;
use super::listing::{self, Files, is_hidden};
use crate::files::{folder_of, name_of};
use crate::listed;
use crate::read::index::Index;

const UNFINISHED_ENDINGS: [&str; 7] =
    ["incomplete", "part", "partial", "crdownload", "download", "aria2", "tmp"];
pub const PYTORCH_ENDINGS: [&str; 4] = ["bin", "pt", "pth", "ckpt"];
/// The names that transformers and diffusers give to a model's PyTorch files start with these.
const PYTORCH_MODELS: [&str; 2] = ["pytorch_model", "diffusion_pytorch_model"];
/// Beside a standard safetensors file, these hold the same weights.
const OTHER_COPIES: [&str; 3] = ["model", "consolidated", "openvino"];
const TRAINING_STATE: [&str; 6] =
    ["training_args", "optimizer", "scheduler", "scaler", "rng_state", "random_states"];

pub fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|it| endings.iter().any(|ending| it.eq_ignore_ascii_case(ending)))
}

fn starts_with_any(path: &Path, starts: &[&str]) -> bool {
    let name = name_of(path);
    starts.iter().any(|start| name.starts_with(start))
}

fn is_the_model(chosen: &Files) -> bool {
    FileName::parse(&name_of(chosen.first()))
        .is_some_and(|it| is_standard(&it.stem) || it.stem.starts_with("pytorch_model"))
}

/// Returns the PyTorch models in those subfolders that have no safetensors file.
pub fn pytorch_models_below(entries: &[PathBuf]) -> Vec<PathBuf> {
    let folders = entries.iter().filter(|it| !is_hidden(it) && it.is_dir());
    let lists = folders.filter_map(|it| listing::entries(it).ok());
    let files = lists.filter(|it| listing::weights_among(it, 0).is_empty()).flatten();
    files.filter(|it| starts_with_any(it, &PYTORCH_MODELS) && has_ending(it, &["bin"])).collect()
}

/// Returns the weights in other formats that are probably not a copy of the chosen ones.
pub fn in_other_formats(entries: &[PathBuf], chosen: &Files) -> Vec<PathBuf> {
    let is_model = is_the_model(chosen);
    let is_copy = |path: &Path| {
        path.file_stem() == chosen.first().file_stem()
            || (is_model
                && (starts_with_any(path, &PYTORCH_MODELS) || starts_with_any(path, &OTHER_COPIES)))
    };
    let is_weights = |path: &Path| {
        has_ending(path, &PYTORCH_ENDINGS) || (!is_model && has_ending(path, &["gguf"]))
    };
    let beside = entries.iter().filter(|it| {
        is_weights(it) && !is_hidden(it) && !is_copy(it) && !starts_with_any(it, &TRAINING_STATE)
    });
    beside.cloned().chain(pytorch_models_below(entries)).collect()
}

/// Returns the folder's unfinished files, and those that `hf download` keeps elsewhere for it.
pub fn unfinished(folder: &Path, entries: &[PathBuf]) -> Vec<PathBuf> {
    let real = folder.canonicalize().unwrap_or_default();
    let snapshots = real.ancestors().find(|it| it.ends_with("snapshots"));
    let places = [
        Some(folder.join(".cache/huggingface/download")),
        snapshots.map(|it| it.with_file_name("blobs")),
    ];
    let elsewhere = places.iter().flatten().filter_map(|it| listing::entries(it).ok()).flatten();
    let all = entries.iter().cloned().chain(elsewhere);
    all.filter(|it| has_ending(it, &UNFINISHED_ENDINGS)).collect()
}

/// A file with a name of its own may only be the first one that a download has finished.
pub fn check_download_finished(folder: &Path, entries: &[PathBuf], chosen: &Files) -> Result<()> {
    if is_the_model(chosen) || matches!(chosen, Files::Index(_)) {
        return Ok(());
    }
    let may_be_other_weights = |it: &&PathBuf| {
        let is_weights = has_ending(it, &["incomplete"]) || name_of(it).contains(".safetensors");
        is_weights && it.with_extension("") != chosen.first()
    };
    let names = listed(
        unfinished(folder, entries).iter().filter(may_be_other_weights).map(|it| name_of(it)),
    );
    ensure!(
        names.is_empty(),
        "{} has unfinished downloads: {names}. {}, or name {} to load only that file",
        folder.display(),
        download_advice(folder),
        name_of(chosen.first())
    );
    Ok(())
}

/// A user may want one shard alone, but must learn that it is not the whole model.
pub fn part_warning(path: &Path) -> Option<String> {
    let name = name_of(path);
    let is_only = |part| format!("{name} is only {part}. To load the whole model, name its folder");
    if let Role::Shard { number, count: count @ 2.. } = FileName::parse(&name)?.role {
        return Some(is_only(format!("shard {number} of {count}")));
    }
    let entries = listing::entries(folder_of(path)).ok()?;
    let is_its_index = |it: &&PathBuf| {
        FileName::parse(&name_of(it)).is_some_and(|it| it.role == Role::Index)
            && Index::read(it).is_ok_and(|index| index.has_among_others(path))
    };
    if let Some(index) = entries.iter().find(is_its_index) {
        return Some(is_only(format!("one of the shards that {} names", name_of(index))));
    }
    let pattern = |name: &str| name.replace(|it: char| it.is_ascii_digit(), "0");
    let is_alike = |other: &String| *other != name && pattern(other) == pattern(&name);
    let others = listed(entries.iter().map(|it| name_of(it)).filter(is_alike));
    (!others.is_empty())
        .then(|| format!("{name} may be only one part, because its folder also has {others}"))
}
