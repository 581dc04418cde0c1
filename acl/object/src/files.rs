//! Reads a kernel object and its sidecar from files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::{MAX_OBJECT_BYTES, check_limit};

/// A sidecar travels in one request, so this equals the API's limit on a message.
pub const MAX_SIDECAR_BYTES: usize = 4 << 20;

/// Returns the object and its sidecar. The default sidecar is the `.json` beside the object.
pub fn read_files(path: &Path, sidecar: Option<&Path>) -> Result<(Vec<u8>, Option<String>)> {
    let object = read_within(path, MAX_OBJECT_BYTES, "bytes in a kernel object")?;
    ensure!(!object.is_empty(), "{} is empty", path.display());
    let beside = Some(path.with_extension("json")).filter(|it| it.exists() && it != path);
    let read = |path| {
        String::from_utf8(read_within(path, MAX_SIDECAR_BYTES, "bytes in one request")?)
            .with_context(|| format!("{} is not UTF-8", path.display()))
    };
    Ok((object, sidecar.or(beside.as_deref()).map(read).transpose()?))
}

/// Stops reading at the limit, so that even a huge wrong file is refused quickly.
pub fn read_within(path: &Path, most: usize, what: &'static str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("could not read {}", path.display()))?;
    // A pipe has no length.
    let length = usize::try_from(path.metadata().map_or(0, |file| file.len()))?;
    check_limit(most, what, length.max(bytes.len())).context(path.display().to_string())?;
    Ok(bytes)
}
