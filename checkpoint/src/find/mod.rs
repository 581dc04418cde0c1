//! From what the user has named to the files of one checkpoint.

pub mod file_name;
mod folder;
pub mod hub;
pub mod listing;
mod neighbours;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use self::file_name::FileName;
use self::listing::Files;
use crate::Source;
use crate::files::{name_of, stays_below};

pub struct Found {
    pub files: Files,
    /// If the user has named a folder, these are all the weights in it and in its subfolders.
    pub nearby: Vec<PathBuf>,
    /// The folder that the user has named. Its `config.json` may name weights in a subfolder.
    pub folder: Option<PathBuf>,
}

pub fn find(source: &Source, warnings: &mut Vec<String>) -> Result<Found> {
    let (mut path, revision) = (source.base.join(&source.path), source.revision.as_deref());
    let is_absent = path.symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound);
    if let Some(advice) = advice_for_absent(&source.path).filter(|_| is_absent) {
        bail!("there is no file or folder {}; {advice}", source.path.display());
    }
    let id = hub::as_id(&source.path).filter(|_| is_absent);
    if let Some(id) = id {
        path = hub::model_folder(id, revision)?;
    }
    if id.is_some()
        || (hub::is_model_folder(&path)
            && listing::weights_among(&listing::entries(&path)?, 0).is_empty())
    {
        path = hub::snapshot(&path, revision)?;
    } else {
        let problem = "--revision needs a model's id, or its models--ORG--NAME folder";
        ensure!(revision.is_none(), "{problem}, and {} is neither", path.display());
    }
    if let Some(subfolder) = &source.subfolder {
        ensure!(
            stays_below(subfolder),
            "the subfolder {subfolder:?} lies outside the model's folder"
        );
        ensure!(path.join(subfolder).is_dir(), "{} has no subfolder {subfolder:?}", path.display());
        path.push(subfolder);
    }
    if path.is_dir() {
        let entries = listing::entries(&path)?;
        let named = source.variant.is_none().then(|| folder::named_by_config(&path)).transpose()?;
        let files = match named.flatten() {
            Some(file) => named_file(file, warnings),
            None => folder::choose(&path, &entries, source.variant.as_deref())?,
        };
        let nearby =
            [listing::weights_among(&entries, 1), neighbours::in_other_formats(&entries, &files)];
        return Ok(Found { files, nearby: nearby.concat(), folder: Some(path) });
    }
    if let Some(variant) = &source.variant {
        let stem = FileName::parse(&name_of(&path)).map(|it| it.stem).unwrap_or_default();
        let problem = "--variant chooses among a folder's files";
        ensure!(
            stem.to_lowercase().ends_with(&format!(".{}", variant.to_lowercase())),
            "{problem}, and {} is no folder",
            path.display()
        );
    }
    Ok(Found { files: named_file(path, warnings), nearby: Vec::new(), folder: None })
}

fn named_file(path: PathBuf, warnings: &mut Vec<String>) -> Files {
    if neighbours::has_ending(&path, &["json"]) {
        return Files::Index(path);
    }
    warnings.extend(neighbours::part_warning(&path));
    Files::Whole(path)
}

/// Explains a path that does not exist, and that is probably meant as something else.
fn advice_for_absent(path: &Path) -> Option<&'static str> {
    let text = path.to_str()?;
    let id = text.split('@').next()?.trim_end_matches('/');
    if text.starts_with('~') {
        Some("only a shell expands `~`, so write the whole path")
    } else if text.contains("://") || (id != text && hub::as_id(id.as_ref()).is_some()) {
        Some(
            "name a model of the local Hugging Face cache as ORG/NAME, and its revision with --revision",
        )
    } else {
        None
    }
}
