//! Keeps two instances from serving one chip. Each holds a lock on a file for each of its chips.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use npud_acl::Acl;

use crate::config::Options;

/// A daemon that was just killed may hold its locks for this long.
const EXIT_TIME: Duration = Duration::from_secs(3);
const DESCRIPTION_BYTES: u64 = 1024;

/// The locks last until this is dropped, or until the process ends.
#[must_use]
pub struct ChipLocks {
    _files: Vec<File>,
}

impl ChipLocks {
    /// `simulated_host` is the folder of the linked-in simulator's host.
    pub async fn take(
        options: &Options,
        config: Option<&Path>,
        (acl, simulated_host): (&Acl, Option<&Path>),
        chips: &[u32],
    ) -> Result<Self> {
        let (Some(folder), Some(host)) = (&options.lock_dir, host_prefix(acl, simulated_host))
        else {
            return Ok(Self { _files: Vec::new() });
        };
        let (description, start) = (describe(&options.socket, config), Instant::now());
        let mut files = Vec::new();
        for chip in chips {
            let path = folder.join(format!("{host}npu{chip}.lock"));
            let unusable = || format!("`lock-dir` cannot be used: {}", path.display());
            let mut file = open(folder, &path).with_context(unusable)?;
            while let Err(error) = file.try_lock() {
                match error {
                    TryLockError::Error(error) => return Err(error).with_context(unusable),
                    TryLockError::WouldBlock if start.elapsed() > EXIT_TIME => bail!(
                        "chip {chip} is served by another instance: {}. Give each instance its own \
                         `devices`, or stop that instance",
                        holder(&file, &path)
                    ),
                    TryLockError::WouldBlock => tokio::time::sleep(EXIT_TIME / 100).await,
                }
            }
            let written = file.set_len(0).and_then(|()| file.write_all(description.as_bytes()));
            written.with_context(unusable)?;
            files.push(file);
        }
        Ok(Self { _files: files })
    }
}

/// Each simulated host has chips of its own. A private one has no folder, and needs no lock.
fn host_prefix(acl: &Acl, simulated_host: Option<&Path>) -> Option<String> {
    if !acl.is_simulated() {
        return Some(String::new());
    }
    let from_variable = || npud_sim::Config::from_env().ok()?.dir;
    let folder = simulated_host.map(PathBuf::from).or_else(from_variable)?.canonicalize().ok()?;
    Some(format!("sim-{:08x}-", crc32fast::hash(folder.as_os_str().as_bytes())))
}

fn describe(socket: &Path, config: Option<&Path>) -> String {
    let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let file = config.map(|path| format!(", with the file {}", absolute(path).display()));
    let (pid, socket) = (std::process::id(), absolute(socket));
    format!("process {pid}, at {}{}\n", socket.display(), file.unwrap_or_default())
}

fn holder(file: &File, path: &Path) -> String {
    let mut text = String::new();
    match file.take(DESCRIPTION_BYTES).read_to_string(&mut text) {
        Ok(1..) => text.trim_end().to_owned(),
        _ => format!("the process that has locked {}", path.display()),
    }
}

/// Instances may run as different users, so each of them must be able to write the file.
fn open(folder: &Path, path: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    // In a sticky folder, Linux may refuse O_CREAT for the existing file of another user.
    let file = match options.clone().create_new(true).open(path) {
        Ok(file) => file.set_permissions(Permissions::from_mode(0o666)).map(|()| file)?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => options.open(path)?,
        Err(error) => return Err(error),
    };
    // Another user may have put a link to one of the daemon's files there.
    match file.metadata()? {
        found if found.is_file() && found.nlink() == 1 => Ok(file),
        _ => Err(io::Error::other("it is not a plain file; remove it")),
    }
}
