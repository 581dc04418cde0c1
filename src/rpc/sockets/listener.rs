//! The daemon's sockets, and the connections that come through them.

use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::OptionFuture;
use futures_util::{Stream, StreamExt};
use npud_ring::handshake;
use tokio::net::{TcpListener, UnixStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::connection::{Accepted, Acceptor, Connection, ConnectionPermit};
use super::credentials::identify;
use super::remote;
use super::socket_file::SocketFile;
use super::tls::CurrentTls;
use crate::broker::{Credentials, User, look_up_for_rules};
use crate::logging::Throttle;
use crate::names::NAMES;
use crate::rpc::caller::Api;
use crate::rpc::rings;

/// Accepting fails at once while no descriptor is free, so the loop pauses this long.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Listeners {
    unix: SocketFile,
    plain: Option<TcpListener>,
    tls: Option<(TcpListener, CurrentTls)>,
    own: (OwnConnections, mpsc::UnboundedReceiver<(StdUnixStream, Credentials)>),
}

/// Connects the daemon to itself, as any user. No other process can reach these connections.
#[derive(Clone)]
pub struct OwnConnections(mpsc::UnboundedSender<(StdUnixStream, Credentials)>);

impl OwnConnections {
    pub fn connect(&self, credentials: Credentials) -> io::Result<StdUnixStream> {
        let (client, server) = StdUnixStream::pair()?;
        server.set_nonblocking(true)?;
        self.0.send((server, credentials)).map_err(|_| io::ErrorKind::ConnectionRefused)?;
        Ok(client)
    }
}

impl Listeners {
    pub async fn bind(
        socket: &Path,
        socket_mode: u32,
        plain: Option<SocketAddr>,
        tls: Option<(SocketAddr, CurrentTls)>,
    ) -> anyhow::Result<Self> {
        let (secure, tls) = tls.unzip();
        let plain = OptionFuture::from(plain.map(bind_tcp)).await.transpose()?;
        let secure = OptionFuture::from(secure.map(bind_tcp)).await.transpose()?;
        let unix = SocketFile::bind(socket, socket_mode).await?;
        let (connections, own) = mpsc::unbounded_channel();
        Ok(Self { unix, plain, tls: secure.zip(tls), own: (OwnConnections(connections), own) })
    }

    pub fn own_connections(&self) -> OwnConnections {
        self.own.0.clone()
    }

    pub fn plain_address(&self) -> Option<SocketAddr> {
        self.plain.as_ref()?.local_addr().ok()
    }

    pub fn tls_address(&self) -> Option<SocketAddr> {
        self.tls.as_ref()?.0.local_addr().ok()
    }

    /// The connections that use gRPC. Dropping the stream closes the listening sockets.
    pub(in crate::rpc) fn incoming(self, api: Arc<Api>) -> impl Stream<Item = Connection> {
        let Self { unix, plain, tls, own: (_, own) } = self;
        let (accepted, connections) = mpsc::unbounded_channel();
        UnboundedReceiverStream::new(connections).take_until(async move {
            let acceptor = Acceptor::new(api.0.clone());
            let plain = plain.map(|it| remote::accept_plain(it, api.clone(), &acceptor, &accepted));
            let tls =
                tls.map(|(it, tls)| remote::accept_tls(it, tls, api.clone(), &acceptor, &accepted));
            let own = accept_own(own, api.clone(), accepted.clone());
            let local = accept_local(unix, api, accepted.clone());
            tokio::join!(local, own, OptionFuture::from(plain), OptionFuture::from(tls));
        })
    }
}

pub async fn bind_tcp(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("could not listen on {address}"))
}

async fn accept_local(unix: SocketFile, api: Arc<Api>, accepted: Accepted) {
    let acceptor = Acceptor::new(api.0.clone());
    loop {
        let slot = acceptor.slot().await;
        match unix.listener.accept().await.and_then(|(socket, _)| Ok((identify(&socket)?, socket)))
        {
            Ok((credentials, socket)) => {
                let ids = api.0.accounts.ids_to_look_up(&credentials);
                let user = credentials.user();
                // The first audit line of a user should have its name too.
                let is_new = user.account().is_some_and(|id| NAMES.is_new(id));
                let (acceptor, api, accepted) = (acceptor.clone(), api.clone(), accepted.clone());
                let accept = move || {
                    if let Some(permit) = acceptor.accept(credentials, slot) {
                        tokio::spawn(detect_protocol(socket, permit, api, accepted));
                    }
                };
                if ids.is_empty() && !is_new {
                    accept();
                } else {
                    // One caller's look-up must not delay the callers behind it.
                    tokio::spawn(async move {
                        look_up_for_rules(&ids).await;
                        User::look_up_names(vec![user]).await;
                        accept();
                    });
                }
            }
            Err(error) => pause_after(&error).await,
        }
    }
}

async fn accept_own(
    mut sockets: mpsc::UnboundedReceiver<(StdUnixStream, Credentials)>,
    api: Arc<Api>,
    accepted: Accepted,
) {
    let acceptor = Acceptor::new(api.0.clone());
    while let Some((socket, credentials)) = sockets.recv().await {
        look_up_for_rules(&api.0.accounts.ids_to_look_up(&credentials)).await;
        let permit = acceptor.accept(credentials, acceptor.slot().await);
        if let (Ok(socket), Some(permit)) = (UnixStream::from_std(socket), permit) {
            tokio::spawn(detect_protocol(socket, permit, api.clone(), accepted.clone()));
        }
    }
}

/// Each connection has a task until its protocol is known, so a silent connection delays no other.
async fn detect_protocol(
    socket: UnixStream,
    permit: ConnectionPermit,
    api: Arc<Api>,
    accepted: Accepted,
) {
    match permit.in_time(handshake::is_handshake(&socket)).await {
        Ok(true) => drop(rings::serve_local(api, socket, permit).await),
        Ok(false) => drop(accepted.send(Connection::new(socket, permit))),
        Err(_) => {}
    }
}

pub(super) async fn pause_after(error: &io::Error) {
    static WARNING: Throttle = Throttle::new();
    crate::metrics::ACCEPT_ERRORS.inc();
    if WARNING.allows() {
        tracing::warn!(%error, "could not accept a connection");
    }
    tokio::time::sleep(ACCEPT_PAUSE).await;
}
