//! One chip's files in the keepers' folder.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A process that was just killed may hold its lock for this long.
const EXIT_TIME: Duration = Duration::from_secs(3);
const LOG_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Files {
    pub folder: PathBuf,
    pub device: u32,
}

impl Files {
    fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("npu{}.{extension}", self.device))
    }

    pub fn socket(&self) -> PathBuf {
        self.path("sock")
    }

    pub fn log(&self) -> PathBuf {
        self.path("log")
    }

    /// The log keeps what earlier keepers wrote, until it has grown too large.
    pub fn open_log(&self) -> io::Result<File> {
        let log = open(&self.log())?;
        if log.metadata()?.len() > LOG_BYTES {
            log.set_len(0)?;
        }
        Ok(log)
    }

    /// Replaces the socket's file, so call this only while no keeper runs.
    pub fn bind(&self) -> io::Result<UnixListener> {
        let path = self.socket();
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener)
    }

    /// The chip's keeper holds this lock for as long as it runs.
    pub fn lock_as_keeper(&self) -> io::Result<File> {
        self.lock("lock", "keeper")
    }

    pub fn lock_as_daemon(&self) -> io::Result<File> {
        self.lock("daemon.lock", "daemon")
    }

    /// Returns the pid of the chip's keeper, if one runs. It is 0 while the keeper starts.
    pub fn running_keeper(&self) -> io::Result<Option<u32>> {
        let file = match File::open(self.path("lock")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        match file.try_lock_shared() {
            Ok(()) => Ok(None),
            Err(TryLockError::WouldBlock) => Ok(Some(pid_in(&file))),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Someone may have removed the lock file of a running keeper, so a socket without it counts too.
    pub fn may_have_keeper(&self) -> bool {
        !matches!(self.running_keeper(), Ok(None))
            || (self.socket().exists() && !self.path("lock").exists())
    }

    /// The pid in the lock file means another process if the keeper is in another pid namespace.
    pub fn is_keeper(&self, pid: u32) -> io::Result<bool> {
        let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
        let (lock, open) = (identity(self.path("lock"))?, fs::read_dir(format!("/proc/{pid}/fd"))?);
        Ok(open.flatten().any(|file| identity(file.path()).is_ok_and(|file| file == lock)))
    }

    /// Returns false if the keeper still runs after a few seconds.
    pub fn wait_for_exit(&self) -> io::Result<bool> {
        wait_until(|| Ok(self.running_keeper()?.is_none()))
    }

    fn lock(&self, extension: &str, holder: &str) -> io::Result<File> {
        fs::create_dir_all(&self.folder)?;
        let mut file = open(&self.path(extension))?;
        let is_locked = wait_until(|| match file.try_lock() {
            Err(TryLockError::Error(error)) => Err(error),
            outcome => Ok(outcome.is_ok()),
        })?;
        if !is_locked {
            let (pid, device) = (pid_in(&file), self.device);
            let message = format!("another {holder}, process {pid}, already has device {device}");
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
        }
        file.set_len(0)?;
        file.write_all(format!("{}\n", std::process::id()).as_bytes()).map(|()| file)
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)
}

fn pid_in(mut file: &File) -> u32 {
    let mut text = String::new();
    file.read_to_string(&mut text).ok().and_then(|_| text.trim().parse().ok()).unwrap_or(0)
}

fn wait_until(mut condition: impl FnMut() -> io::Result<bool>) -> io::Result<bool> {
    let start = Instant::now();
    while !condition()? {
        if start.elapsed() > EXIT_TIME {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(true)
}

/// Fails unless the other end runs as this process's user, or as one of `others`.
pub fn check_own_user(socket: &UnixStream, others: &[u32]) -> io::Result<()> {
    let uid = peer_uid(socket)?;
    let own = rustix::process::geteuid().as_raw();
    if uid == own || others.contains(&uid) {
        return Ok(());
    }
    let message = format!("a keeper and its daemon must run as one user, not as {own} and {uid}");
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}

/// rustix cannot represent the pid 0, which a peer in another pid namespace has.
#[allow(unsafe_code)]
fn peer_uid(socket: &UnixStream) -> io::Result<u32> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
    let mut size = libc::socklen_t::try_from(size_of_val(&peer)).map_err(io::Error::other)?;
    let (socket, output) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the output is a live local of the stated size.
    match unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, output, &mut size)
    } {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}
