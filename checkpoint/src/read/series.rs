//! Shards whose names are numbered, as in `model-00001-of-00004.safetensors`.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::header::Header;
use crate::files::{folder_of, name_of};
use crate::find::file_name::{FileName, Role};
use crate::find::hub::download_advice;
use crate::listed;

/// Lists the numbers that a series lacks. `count` comes from a name, so it may be huge.
fn gaps(numbers: &BTreeSet<u64>, count: u64) -> Option<String> {
    // A series that starts at 0 may end at `count`, or one before it.
    let last = if numbers.contains(&0) { count.saturating_sub(1) } else { count };
    let (mut gaps, mut previous) = (Vec::new(), 0);
    let ends = numbers.iter().filter(|&&it| 0 < it && it <= last).map(|it| it - 1).chain([last]);
    for end in ends {
        match end.saturating_sub(previous) {
            0 => {}
            1 => gaps.push(end.to_string()),
            _ => gaps.push(format!("{} to {end}", previous + 1)),
        }
        previous = end.saturating_add(1);
    }
    (!gaps.is_empty()).then(|| listed(gaps))
}

/// Reads the headers of shards that have no index.
pub fn read_shards(
    count: u64,
    shards: &BTreeMap<u64, PathBuf>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Header>> {
    let first = shards.values().next().context("there is no shard")?;
    if let Some(gaps) = gaps(&shards.keys().copied().collect(), count) {
        bail!(
            "{} is one shard of several, and of its {count} shards these are missing: {gaps}. {}",
            first.display(),
            download_advice(folder_of(first))
        );
    }
    if !shards.contains_key(&count) {
        warnings.push(format!(
            "the shards are numbered from 0, and have no index. If the model also has a shard \
             {count}, that shard is missing"
        ));
    }
    let read = |(number, path): (_, &PathBuf)| Header::read(path, name_of(path), number);
    let headers = shards.values().enumerate().map(read).collect::<Result<Vec<_>>>()?;
    distinct_names(&headers)
        .with_context(|| format!("could not use the shards beside {}", first.display()))?;
    Ok(headers)
}

/// Warns of each series of which an index names only a part.
pub fn omissions(index: &str, shards: BTreeSet<&str>) -> Vec<String> {
    let mut series = BTreeMap::<_, BTreeSet<_>>::new();
    for FileName { stem, role } in shards.into_iter().filter_map(FileName::parse) {
        if let Role::Shard { number, count } = role {
            series.entry((stem, count)).or_default().insert(number);
        }
    }
    let warning = |((stem, count), numbers)| {
        let gaps = gaps(&numbers, count)?;
        Some(format!(
            "the set may be only part of the model: of the {count} shards of {stem}, {index} omits {gaps}"
        ))
    };
    series.into_iter().filter_map(warning).collect()
}

pub fn distinct_names(headers: &[Header]) -> Result<HashSet<&str>> {
    let mut names = HashSet::with_capacity(headers.iter().map(|it| it.tensors.len()).sum());
    if let Some(twice) =
        headers.iter().flat_map(|it| &it.tensors).find(|it| !names.insert(&*it.name))
    {
        let holders = headers.iter().filter(|it| it.tensors.iter().any(|it| it.name == twice.name));
        bail!(
            "several shards hold {:?}, and no index says which to use: {}. If each shard is for one \
             rank, load each as its own set",
            twice.name,
            listed(holders.map(|it| &it.shard.name))
        );
    }
    Ok(names)
}

#[test]
fn gaps_are_listed_as_ranges() {
    let of = |numbers: &[u64], count| gaps(&numbers.iter().copied().collect(), count);
    assert_eq!(
        [of(&[1, 2], 2), of(&[0, 1], 2), of(&[0, 1, 2], 2), of(&[0], 0)],
        [None, None, None, None]
    );
    assert_eq!(of(&[2, 6], 7).unwrap(), "1, 3 to 5, 7");
    assert_eq!(of(&[0, 2], 2).unwrap(), "1");
    assert_eq!(of(&[u64::MAX], u64::MAX).unwrap(), format!("1 to {}", u64::MAX - 1));
}
