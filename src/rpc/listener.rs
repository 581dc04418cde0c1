//! Takes the socket's path, and accepts connections.

use std::fs::{self, File, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::{Stream, StreamExt};
use npud_ring::handshake;
use tokio::net::{TcpListener, UnixListener, UnixSocket, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::caller::Api;
use super::connection::Connection;
use super::credentials::identify;
use super::shared_memory;
use crate::broker::Peer;
use crate::limits;

/// Accepting fails at once while descriptors are short, and would otherwise spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: u32 = 1024;

pub struct Listeners {
    unix: UnixListener,
    tcp: Option<TcpListener>,
    path: PathBuf,
    inode: u64,
}

impl Listeners {
    pub async fn bind(
        path: &Path,
        mode: u32,
        plain_tcp: Option<SocketAddr>,
    ) -> anyhow::Result<Self> {
        let tcp = match plain_tcp {
            Some(address) => {
                ensure!(
                    address.ip().is_loopback(),
                    "plain TCP has no authentication, so it is for loopback alone, and {address} is not"
                );
                Some(
                    TcpListener::bind(address)
                        .await
                        .with_context(|| format!("could not listen on {address}"))?,
                )
            }
            None => None,
        };
        let unix = bind_unix(path, mode)
            .await
            .with_context(|| format!("could not listen on {}", path.display()))?;
        Ok(Self { unix, tcp, path: path.to_owned(), inode: fs::metadata(path)?.ino() })
    }

    pub fn tcp_address(&self) -> Option<SocketAddr> {
        self.tcp.as_ref()?.local_addr().ok()
    }

    /// The connections that speak gRPC. Each has a task until that is known, so that a silent one
    /// holds up no other.
    pub(super) fn incoming(self, api: Arc<Api>) -> impl Stream<Item = io::Result<Connection>> {
        let (ready, connections) = mpsc::unbounded_channel();
        let slots = Arc::new(Semaphore::new(limits::CONNECTIONS.most));
        let accepting = async move {
            while let Ok(slot) = slots.clone().acquire_owned().await {
                if let Err(error) = self.accept(slot, &api, &ready).await {
                    tracing::warn!(%error, "could not accept a connection");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        };
        UnboundedReceiverStream::new(connections).map(Ok).take_until(accepting)
    }

    async fn accept(
        &self,
        slot: OwnedSemaphorePermit,
        api: &Arc<Api>,
        ready: &mpsc::UnboundedSender<Connection>,
    ) -> io::Result<()> {
        tokio::select! {
            accepted = self.unix.accept() => {
                let (socket, _) = accepted?;
                let (peer, api, ready) = (identify(&socket)?, api.clone(), ready.clone());
                tokio::spawn(async move {
                    if handshake::is_asking(&socket).await? {
                        return shared_memory::serve(&api, socket, Arc::new(peer), slot).await;
                    }
                    let _ = ready.send(Connection::new(socket, peer, slot));
                    Ok(())
                });
            }
            Some(accepted) = async { Some(self.tcp.as_ref()?.accept().await) } => {
                let (socket, _) = accepted?;
                socket.set_nodelay(true)?;
                let _ = ready.send(Connection::new(socket, Peer::plain_tcp(), slot));
            }
        }
        Ok(())
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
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
