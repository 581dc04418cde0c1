//! Keeps two instances from serving one chip. Each holds a lock on a file for each of its chips.
//!
//! A lock ends with its process, so the file also names the socket that systemd holds for the instance.
//! The chip stays reserved while that socket is open. Otherwise a refused instance could take the chip,
//! and its keeper's sets, during a restart of the rightful instance.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use npud_acl::Acl;

use crate::config::Options;
use crate::systemd;

/// A daemon that was just killed may hold its locks for this long.
const EXIT_TIME: Duration = Duration::from_secs(3);
const HOLDER_BYTES: u64 = 16 * 1024;

/// The locks last until this is dropped, or until the process ends.
#[must_use]
pub struct ChipLocks {
    own: Holder,
    locks: Vec<(File, PathBuf)>,
}

impl ChipLocks {
    /// `simulated_host` is the folder of the linked-in simulator's host.
    pub async fn take(
        options: &Options,
        config: Option<&Path>,
        (acl, simulated_host): (&Acl, Option<&Path>),
        chips: &[u32],
    ) -> Result<Self> {
        let (own, mut locks) = (Holder::this_process(&options.socket, config), Vec::new());
        let (Some(folder), Some(host)) = (&options.lock_dir, host_prefix(acl, simulated_host))
        else {
            return Ok(Self { own, locks });
        };
        let start = Instant::now();
        for chip in chips {
            let path = folder.join(format!("{host}npu{chip}.lock"));
            let file = open(folder, &path).with_context(|| unusable(&path))?;
            while let Some(obstacle) = lock(&file, &path, &own).with_context(|| unusable(&path))? {
                if start.elapsed() > EXIT_TIME {
                    bail!("chip {chip} {obstacle}");
                }
                tokio::time::sleep(EXIT_TIME / 100).await;
            }
            locks.push((file, path));
        }
        Ok(Self { own, locks })
    }

    /// Reserves the locked chips for this instance, and no others. Call it when the daemon is ready,
    /// so that a failed start changes no reservation.
    pub fn reserve(&self) -> Result<()> {
        // A socket that the daemon has made ends with the daemon, and so reserves nothing.
        let socket = systemd::has_inherited_socket().then(|| self.own.socket.clone());
        let holder = Holder {
            description: self.own.description.clone(),
            socket: socket.unwrap_or_default(),
        };
        for (file, path) in &self.locks {
            holder.write(file).with_context(|| unusable(path))?;
        }
        let Some(folder) = self.locks.first().and_then(|(_, path)| path.parent()) else {
            return Ok(());
        };
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in paths.filter(|path| self.locks.iter().all(|(_, locked)| locked != path)) {
            let Ok(file) = open(folder, &path) else { continue };
            // This needs no lock, because no other instance writes a file that names an open socket.
            if Holder::read(&file).is_some_and(|it| it.socket == self.own.socket) {
                file.set_len(0).with_context(|| unusable(&path))?;
            }
        }
        Ok(())
    }
}

fn unusable(path: &Path) -> String {
    format!("`lock-dir` cannot be used: {}", path.display())
}

/// Takes the lock, or returns why the chip is not free.
fn lock(file: &File, path: &Path, own: &Holder) -> io::Result<Option<String>> {
    let advice = "Give each instance its own `devices`, or stop that instance";
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(error)) => return Err(error),
        Err(TryLockError::WouldBlock) => {
            let unnamed = || format!("the process that has locked {}", path.display());
            let holder = Holder::read(file).map_or_else(unnamed, |it| it.description);
            return Ok(Some(format!("is served by another instance: {holder}. {advice}")));
        }
    }
    let socket = Holder::read(file).map(|it| it.socket).unwrap_or_default();
    if socket == own.socket || !is_open(&socket) {
        Holder { description: own.description.clone(), socket }.write(file)?;
        return Ok(None);
    }
    file.unlock()?;
    Ok(Some(format!(
        "is reserved for another instance, which may be restarting. Its socket {} is still open. \
         {advice} and its socket unit",
        socket.display()
    )))
}

/// A real connection would make systemd start the other daemon. A datagram socket cannot connect to
/// a listener, and gets EPROTOTYPE from one that is open. The socket of another user gives EACCES
/// whether it is open or not, so the socket units remove their files when they stop.
fn is_open(socket: &Path) -> bool {
    let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(socket));
    match probe.map_err(|error| error.raw_os_error()) {
        Err(Some(libc::EPROTOTYPE)) => true,
        Err(Some(libc::EACCES)) => socket.exists(),
        _ => false,
    }
}

/// The last daemon that locked a chip, and the socket of the last one that served it. A lock file has
/// these two fields, with a NUL between them.
struct Holder {
    description: String,
    socket: PathBuf,
}

impl Holder {
    fn this_process(socket: &Path, config: Option<&Path>) -> Self {
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let file = config.map(|path| format!(", with the file {}", absolute(path).display()));
        let (pid, socket) = (std::process::id(), absolute(socket));
        Self {
            description: format!(
                "process {pid}, at {}{}",
                socket.display(),
                file.unwrap_or_default()
            ),
            socket: socket.canonicalize().unwrap_or(socket),
        }
    }

    fn read(mut file: &File) -> Option<Self> {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.take(HOLDER_BYTES).read_to_end(&mut bytes)).ok()?;
        let mut fields = bytes.split(|byte| *byte == 0);
        Some(Self {
            description: String::from_utf8_lossy(fields.next()?).into_owned(),
            socket: OsStr::from_bytes(fields.next()?).into(),
        })
    }

    fn write(&self, file: &File) -> io::Result<()> {
        let fields = [self.description.as_bytes(), self.socket.as_os_str().as_bytes()];
        file.set_len(0).and_then(|()| file.write_all_at(&fields.join(&0), 0))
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
