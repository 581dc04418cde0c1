//! From what the user has named to the files of one checkpoint.

pub mod file_name;
mod folder;
pub mod hub;
pub mod listing;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::file_name::{FileName, Role};
use self::listing::Files;
use crate::Source;
use crate::files::{folder_of, name_of, stays_below};
use crate::read::index::Index;

pub struct Found {
    pub files: Files,
    /// If the user has named a folder, these are all the weights in it and in its subfolders.
    pub nearby: Vec<PathBuf>,
}

pub fn find(source: &Source, warnings: &mut Vec<String>) -> Result<Found> {
    let (mut path, revision) = (source.base.join(&source.path), source.revision.as_deref());
    let is_absent = path.symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound);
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
        let files = folder::choose(&path, &entries, source.variant.as_deref())?;
        let nearby = [listing::weights_among(&entries, 1), folder::pytorch_model(&entries, &files)];
        return Ok(Found { files, nearby: nearby.concat() });
    }
    if let Some(variant) = &source.variant {
        let stem = FileName::parse(&name_of(&path)).map(|it| it.stem).unwrap_or_default();
        let problem = "--variant chooses among a folder's files";
        ensure!(
            stem.ends_with(&format!(".{variant}")),
            "{problem}, and {} is no folder",
            path.display()
        );
    }
    let files = by_ending(path);
    if let Files::Whole(path) = &files {
        warnings.extend(part_warning(path));
    }
    Ok(Found { files, nearby: Vec::new() })
}

fn by_ending(path: PathBuf) -> Files {
    match path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
        true => Files::Index(path),
        false => Files::Whole(path),
    }
}

/// A user may want one shard alone, but must learn that it is not the whole model.
fn part_warning(path: &Path) -> Option<String> {
    let name = name_of(path);
    let part = match FileName::parse(&name)?.role {
        Role::Shard { number, count } if count > 1 => format!("shard {number} of {count}"),
        _ => {
            let is_its_index = |it: &&PathBuf| {
                FileName::parse(&name_of(it)).is_some_and(|it| it.role == Role::Index)
                    && Index::read(it).is_ok_and(|index| index.has_among_others(path))
            };
            let entries = listing::entries(folder_of(path)).ok()?;
            format!("one of the shards that {} names", name_of(entries.iter().find(is_its_index)?))
        }
    };
    Some(format!("{name} is only {part}. To load the whole model, name its folder"))
}
