//! Opens a checkpoint's files, and says what a wrong file really is.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};

/// The format's own limit on a header. The same limit applies to a JSON file.
pub const HEADER_BYTES: u64 = 100_000_000;

pub const PYTORCH_ADVICE: &str = "npud reads only safetensors. Download the model's .safetensors \
    files, or convert it with transformers' save_pretrained or safetensors.torch.save_file";
pub const GGUF_ADVICE: &str =
    "npud reads only safetensors. Download the model's .safetensors files";

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A downloaded file must not be able to name any file of the host.
pub fn stays_below(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

pub fn open(path: &Path) -> Result<File> {
    let open = || {
        if let (Ok(false), Ok(target)) = (path.try_exists(), fs::read_link(path)) {
            bail!(
                "it is a dangling link to {}. A snapshot of the Hugging Face cache needs the blobs \
                 folder two levels above it: copy or mount the whole models--ORG--NAME folder, copy \
                 with `cp -L`, or download the model again",
                target.display()
            );
        }
        // Opening a FIFO would block.
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        // aria2 gives a file its full size at once, so the size does not show the missing parts.
        let control = path.with_added_extension("aria2");
        ensure!(
            !control.exists(),
            "its download has not finished, as {} shows. Finish the download, or remove that file",
            name_of(&control)
        );
        Ok(File::open(path)?)
    };
    open().with_context(|| format!("could not open {}", path.display()))
}

/// Reads a JSON object's text. A byte order mark may select UTF-16.
pub fn read_json(path: &Path) -> Result<String> {
    let (file, mut bytes) = (open(path)?, Vec::new());
    let size = file.metadata()?.len();
    ensure!(size <= HEADER_BYTES, "{size} is over the limit of {HEADER_BYTES} bytes");
    (&file).take(HEADER_BYTES).read_to_end(&mut bytes)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if !text.trim_start().starts_with('{') {
        bail!(real_kind(&file).unwrap_or_else(|| "it does not hold a JSON object".to_owned()));
    }
    ensure!(!is_malformed, "it is not UTF-8; save the file as UTF-8");
    Ok(text.into_owned())
}

fn first_bytes(file: &File) -> Vec<u8> {
    let mut start = vec![0; 512];
    let length = file.read_at(&mut start, 0).unwrap_or(0);
    start.truncate(length);
    start
}

/// Whether only a link or a pointer stands for a file that was never fetched.
pub fn is_placeholder(path: &Path) -> bool {
    !path.exists() || open(path).is_ok_and(|file| first_bytes(&file).starts_with(b"version http"))
}

/// Names the format of a file that could not be read, and says what to do.
pub fn real_kind(file: &File) -> Option<String> {
    let start = first_bytes(file);
    let text = encoding_rs::UTF_8.decode(&start).0.trim_start().to_lowercase();
    let is_text = !text.is_empty() && !text.contains(|it: char| it < '\t');
    let (kind, advice) = match &start[..] {
        [b'P', b'K', 3, 4, ..] => {
            ("a zip archive, such as PyTorch's torch.save writes", PYTORCH_ADVICE)
        }
        // A header of 640 bytes also begins with these two bytes.
        [0x80, 2..=5, rest @ ..] if rest.get(6) != Some(&b'{') => {
            ("a Python pickle, such as older PyTorch writes", PYTORCH_ADVICE)
        }
        [b'G', b'G', b'U', b'F', ..] => ("a GGUF file", GGUF_ADVICE),
        [0x89, b'H', b'D', b'F', ..] => ("an HDF5 file, such as Keras writes", GGUF_ADVICE),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
            ("a NumPy array", "Save it with safetensors.numpy.save_file")
        }
        [0x1f, 0x8b, 8, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            ("a compressed file", "Unpack it first")
        }
        [0, 5, 0x16, 7, ..] => {
            ("an AppleDouble file, which macOS writes beside a real file", "Name the real file")
        }
        _ if start.get(257..262) == Some(b"ustar") && start[8] != b'{' => {
            ("a tar archive", "Unpack it first")
        }
        _ if start.len() >= 16 && start.iter().all(|&byte| byte == 0) => {
            ("filled with zeros at its start", "Its download or copy has probably not finished")
        }
        _ if !is_text => return None,
        _ if text.starts_with("version ") => {
            ("a Git LFS pointer", "Fetch the file itself with `git lfs pull`")
        }
        _ if text.starts_with("# xet version") => {
            ("a Xet pointer", "Fetch the file itself with `hf download`")
        }
        _ if text.starts_with('<') => (
            "a web page (HTML or XML)",
            "The download got a sign-in, error or preview page. Fetch the file with `hf download`",
        ),
        _ if text.starts_with("../") && text.contains("blobs/") => (
            "a link that a copy has turned into text",
            "Copy the snapshot with `cp -L`, or download the model again",
        ),
        _ if text.contains(char::REPLACEMENT_CHARACTER) => return None,
        _ => (
            "a text file",
            "It may hold a server's error message. Read it, and download the file again",
        ),
    };
    Some(format!("it is {kind}. {advice}"))
}
