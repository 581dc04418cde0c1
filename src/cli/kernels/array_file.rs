//! The files of a kernel's arrays: `.npy` files, and raw bytes.

use std::fs::{File, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::npy::{self, Layout};

/// This much of a file shows what it is.
const START_BYTES: u64 = 512;
const OTHER_FORMATS: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a zip archive, as numpy.savez and torch.save write"),
    (b"\x1F\x8B\x08", "compressed with gzip"),
    (b"\x89HDF\r\n", "an HDF5 file"),
    (b"\x7FELF", "an ELF object"),
    (b"\x80\x02\x8A\x0Al\xFC\x9CF", "a pickle, as torch.save once wrote"),
    (b"version https://git-lfs", "a Git LFS pointer, so the file itself was not fetched"),
];

pub struct Array {
    /// A raw file has none.
    pub layout: Option<Layout>,
    pub data: Vec<u8>,
}

/// What a file that is not a `.npy` file may hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Raw {
    Anything,
    /// A known format is refused, because its bytes are not the elements that its user means.
    Elements,
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|it| it.eq_ignore_ascii_case(extension))
}

fn known_format(start: &[u8]) -> Option<&'static str> {
    match start {
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => Some("a safetensors file"),
        [0x80, 4 | 5, 0x95, _, _, _, _, 0, 0, 0, 0, ..] => Some("a Python pickle"),
        _ => OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)).map(|it| it.1),
    }
}

/// Reads a `.npy` file of any name, or else at most `most` raw bytes.
pub fn read(path: &Path, raw: Raw, most: u64) -> Result<Array> {
    let (mut file, mut start) = (BufReader::new(File::open(path)?), Vec::new());
    file.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    if start.starts_with(npy::MAGIC) {
        let (layout, data) = npy::read(start.chain(file))?;
        return Ok(Array { layout: Some(layout), data });
    }
    let is_text = start.iter().all(|it| it.is_ascii_graphic() || it.is_ascii_whitespace());
    if has_extension(path, "npy") {
        let other = match (&start[..], is_text) {
            ([], _) => "empty",
            (_, true) => "text",
            _ => "raw bytes with no header; name such a file .bin",
        };
        bail!("it is not a .npy file: it is {}", known_format(&start).unwrap_or(other));
    }
    let is_table = is_text && ["csv", "json", "txt"].iter().any(|it| has_extension(path, it));
    if let (Raw::Elements, Some(format)) =
        (raw, known_format(&start).or(is_table.then_some("text")))
    {
        bail!("it is {format}; save the array with numpy.save or with its tofile method");
    }
    let over = |size| format!("{}: {size} bytes are over the limit of {most}", path.display());
    let size = file.get_ref().metadata()?.len();
    ensure!(size <= most, over(size.to_string()));
    // A pipe has no size.
    file.take(most.saturating_add(1)).read_to_end(&mut start)?;
    ensure!(start.len() as u64 <= most, over("its".to_owned()));
    Ok(Array { layout: None, data: start })
}

/// Writes a `.npy` file if there is a `layout`. `path` is replaced only after all has been written.
pub fn save(path: &Path, layout: Option<&Layout>, data: &[u8]) -> Result<()> {
    let mut file = temporary_file_beside(path)?;
    layout.map(|layout| layout.write_header(&mut file)).transpose()?;
    file.write_all(data)?;
    if let Ok(old) = path.metadata() {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.persist(path)?;
    Ok(())
}

/// The real path of a file that may not exist yet.
pub fn real_path(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    Ok(match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(_), Some((folder, name))) => folder.canonicalize().context("its folder")?.join(name),
        (existing, _) => existing?,
    })
}

/// The real path of the file that a save to `path` would write. Fails if that is not possible.
pub fn destination(path: &Path) -> Result<PathBuf> {
    let path = real_path(path)?;
    ensure!(!path.exists() || path.is_file(), "it is not a file");
    temporary_file_beside(&path).context("its folder cannot be written")?;
    Ok(path)
}

fn temporary_file_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(Path::new("."));
    tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
}
