//! Socket activation and notifications for systemd. Without systemd, these functions do nothing.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::os::unix::process::parent_id;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketType, sockopt};
use sd_notify::NotifyState;

const STATUS_INTERVAL: Duration = Duration::from_secs(2);

static MANAGER: OnceLock<Manager> = OnceLock::new();

/// The connections that wait on the socket that systemd passed.
pub struct WaitingCallers(OwnedFd);

impl WaitingCallers {
    /// Linux queues this many by default. The bound keeps new callers from delaying an exit.
    const MOST: usize = 4096;

    /// Call this before [`inherited_socket`].
    #[allow(unsafe_code)]
    pub fn of_inherited_socket() -> Option<Self> {
        let descriptor = sd_notify::listen_fds().ok()?.next()?;
        // SAFETY: `listen_fds` checked that the descriptor is open. Only the owner that
        // `inherited_socket` makes can close it, and that function has not run yet.
        unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().ok().map(Self)
    }

    /// Closes the connections. systemd before 247 has no `FlushPending=`, so one waiting connection
    /// would make it start a failing unit again and again.
    pub fn disconnect(self) {
        for _ in 0..Self::MOST {
            let ready =
                poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default()));
            if ready != Ok(1) || rustix::net::accept(&self.0).is_err() {
                return;
            }
        }
    }
}

/// Whether systemd holds the socket, which then stays open when this process ends.
pub fn has_inherited_socket() -> bool {
    sd_notify::listen_fds().is_ok_and(|descriptors| descriptors.len() > 0)
}

/// The socket that systemd passed to the daemon, which must be bound to `path`. Call this once.
#[allow(unsafe_code)]
pub fn inherited_socket(path: &Path) -> anyhow::Result<Option<UnixListener>> {
    let mut descriptors = sd_notify::listen_fds().context("LISTEN_FDS")?;
    let count = descriptors.len();
    let Some(descriptor) = descriptors.next() else { return Ok(None) };
    // SAFETY: `listen_fds` checked that the descriptor is open and was passed to this process. No
    // other code takes ownership of it.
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

/// A terminal may inherit INVOCATION_ID from its own unit, so that variable alone proves nothing.
pub fn is_a_service() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let is_main_process =
        std::env::var("SYSTEMD_EXEC_PID").is_ok_and(|it| it == std::process::id().to_string());
    is_set("NOTIFY_SOCKET") || is_main_process || (is_set("INVOCATION_ID") && parent_id() == 1)
}

pub fn stderr_is_the_journal() -> bool {
    let stream = std::env::var("JOURNAL_STREAM").ok();
    rustix::fs::fstat(io::stderr())
        .is_ok_and(|stderr| stream == Some(format!("{}:{}", stderr.st_dev, stderr.st_ino)))
}

/// Reports that the daemon is ready. Then it keeps pinging the watchdog, and reporting `status`.
///
/// The pings show only that the async runtime is running. A stuck chip does not stop them, because
/// a restart would lose the resident data of all other chips.
pub fn announce_ready(status: impl Fn() -> String + Send + 'static) -> anyhow::Result<()> {
    let Some(manager) = Manager::from_env().context("NOTIFY_SOCKET")? else { return Ok(()) };
    let manager = MANAGER.get_or_init(|| manager);
    let mut shown = status();
    manager.notify(&[NotifyState::Ready, NotifyState::Status(&shown)]).context("NOTIFY_SOCKET")?;
    // A busy service manager must not block calls.
    manager.socket.set_nonblocking(true)?;
    let watchdog = sd_notify::watchdog_enabled();
    let interval = watchdog.map_or(STATUS_INTERVAL, |limit| STATUS_INTERVAL.min(limit / 3));
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(interval).await;
            let status = status();
            if watchdog.is_some()
                && let Err(error) = manager.notify(&[NotifyState::Watchdog])
            {
                tracing::warn!(%error, "could not feed the watchdog");
            }
            if status != shown && manager.notify(&[NotifyState::Status(&status)]).is_ok() {
                shown = status;
            }
        }
    });
    Ok(())
}

pub fn announce_stopping() {
    if let Some(manager) = MANAGER.get() {
        let _ = manager.notify(&[NotifyState::Stopping]);
    }
}

/// Keeps one socket open. `sd_notify::notify` opens a socket for each message, so a daemon with no
/// free descriptors could not ping the watchdog, and would be killed.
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

    fn notify(&self, states: &[NotifyState<'_>]) -> io::Result<()> {
        let message: String = states.iter().map(|state| format!("{state}\n")).collect();
        self.socket.send_to_addr(message.as_bytes(), &self.address).map(drop)
    }
}
