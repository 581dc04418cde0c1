//! Creates the socket's file, and removes it when the daemon stops.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::net::{UnixListener, UnixSocket, UnixStream};

const BACKLOG: u32 = 1024;

pub struct SocketFile {
    pub listener: UnixListener,
    path: PathBuf,
    /// This is `None` if the service manager owns the socket, which must then not be removed.
    inode: Option<u64>,
}

impl SocketFile {
    pub async fn bind(path: &Path, mode: u32) -> anyhow::Result<Self> {
        if let Some(inherited) = crate::systemd::inherited_socket(path)? {
            let listener = UnixListener::from_std(inherited)?;
            return Ok(Self { listener, path: path.to_owned(), inode: None });
        }
        let listener = bind_unix(path, mode)
            .await
            .with_context(|| format!("could not listen on {}", path.display()))?;
        Ok(Self { listener, path: path.to_owned(), inode: Some(fs::metadata(path)?.ino()) })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| Some(file.ino()) == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

async fn bind_unix(path: &Path, mode: u32) -> anyhow::Result<UnixListener> {
    std::os::unix::net::SocketAddr::from_pathname(path)
        .context("a socket's path has at most 107 bytes")?;
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    let _lock = lock_briefly(folder).await;
    if let Ok(existing) = fs::symlink_metadata(path) {
        ensure!(existing.file_type().is_socket(), "that is not a socket, and it was left alone");
        match UnixStream::connect(path).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
            _ => bail!("another daemon is already serving there"),
        }
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    // Nobody can connect before `listen`, so the umask's mode is never in force.
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(socket.listen(BACKLOG)?)
}

/// Keeps two daemons that start together from both replacing one stale socket. Anyone can lock a
/// folder like /tmp, so this gives up after a second.
async fn lock_briefly(folder: &Path) -> Option<File> {
    let folder = File::open(folder).ok()?;
    for _ in 0..100 {
        if folder.try_lock().is_ok() {
            return Some(folder);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    None
}
