//! What the daemon takes from a service manager and tells it. With none, all of this does nothing.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::net::{AddressFamily, SocketType, sockopt};
use sd_notify::NotifyState;

const STATUS_INTERVAL: Duration = Duration::from_secs(2);

static MANAGER: OnceLock<Manager> = OnceLock::new();

/// The socket that the daemon was activated by, which must be the one at `path`. Call it once.
#[allow(unsafe_code)]
pub fn inherited_socket(path: &Path) -> anyhow::Result<Option<UnixListener>> {
    let mut descriptors = sd_notify::listen_fds().context("LISTEN_FDS")?;
    let count = descriptors.len();
    let Some(descriptor) = descriptors.next() else { return Ok(None) };
    // SAFETY: it was passed to this very process, `listen_fds` found it open, and only this takes it.
    let socket = unsafe { OwnedFd::from_raw_fd(descriptor) };
    ensure!(
        count == 1
            && sockopt::socket_domain(&socket) == Ok(AddressFamily::UNIX)
            && sockopt::socket_type(&socket) == Ok(SocketType::STREAM)
            && sockopt::socket_acceptconn(&socket) == Ok(true),
        "the socket unit must have one ListenStream=, with a path, and Accept=no; TCP addresses \
         belong in npud's own configuration"
    );
    let socket = UnixListener::from(socket);
    // Other files are named after the socket's path, so the two must agree.
    let address = socket.local_addr()?;
    let real = |path: &Path| path.canonicalize().ok();
    ensure!(
        address.as_pathname().and_then(real).is_some_and(|given| Some(given) == real(path)),
        "the daemon was handed the socket {address:?}, but --socket is {}",
        path.display()
    );
    socket.set_nonblocking(true)?;
    Ok(Some(socket))
}

pub fn stderr_is_the_journal() -> bool {
    let stream = std::env::var("JOURNAL_STREAM").ok();
    rustix::fs::fstat(io::stderr())
        .is_ok_and(|stderr| stream == Some(format!("{}:{}", stderr.st_dev, stderr.st_ino)))
}

/// Reports readiness now. From then on it feeds the watchdog, and keeps `status` up to date.
///
/// The watchdog proves that the runtime turns. A stuck chip does not starve it: a restart would
/// cost every other chip its resident data.
pub fn announce_ready(status: impl Fn() -> String + Send + 'static) -> anyhow::Result<()> {
    let Some(manager) = Manager::from_env().context("NOTIFY_SOCKET")? else { return Ok(()) };
    let manager = MANAGER.get_or_init(|| manager);
    let mut shown = status();
    manager.tell(&[NotifyState::Ready, NotifyState::Status(&shown)]).context("NOTIFY_SOCKET")?;
    // A manager that is busy must not hold up calls.
    manager.socket.set_nonblocking(true)?;
    let watchdog = sd_notify::watchdog_enabled();
    let interval = watchdog.map_or(STATUS_INTERVAL, |limit| STATUS_INTERVAL.min(limit / 3));
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(interval).await;
            let status = status();
            if watchdog.is_some()
                && let Err(error) = manager.tell(&[NotifyState::Watchdog])
            {
                tracing::warn!(%error, "could not feed the watchdog");
            }
            if status != shown && manager.tell(&[NotifyState::Status(&status)]).is_ok() {
                shown = status;
            }
        }
    });
    Ok(())
}

pub fn announce_stopping() {
    if let Some(manager) = MANAGER.get() {
        let _ = manager.tell(&[NotifyState::Stopping]);
    }
}

/// `sd_notify::notify` opens a socket for each message, so running out of descriptors would starve
/// the watchdog, and end the daemon. This keeps one.
struct Manager {
    socket: UnixDatagram,
    address: SocketAddr,
}

impl Manager {
    fn from_env() -> io::Result<Option<Self>> {
        let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(name),
        }?;
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(1)))?;
        Ok(Some(Self { socket, address }))
    }

    fn tell(&self, states: &[NotifyState<'_>]) -> io::Result<()> {
        let message: String = states.iter().map(|state| format!("{state}\n")).collect();
        self.socket.send_to_addr(message.as_bytes(), &self.address).map(drop)
    }
}
