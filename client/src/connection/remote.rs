//! Connections over TCP, which reconnect after a network failure.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either;
use hyper_util::rt::TokioIo;
use npud_ring::handshake::{self, PROTOCOL, Request};
use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tonic::transport::{Channel, Endpoint, Uri};

use crate::connection::{no_answer, tuned, unreachable};
use crate::{Error, Reason, Result, Tls};

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// These two detect a silent failure long before the daemon's default settings end the lease.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIME: Duration = Duration::from_secs(10);
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// The inner error is the daemon's refusal.
pub(crate) type Answer<T> = io::Result<std::result::Result<T, npud_proto::v1::Error>>;

pub(crate) struct Remote {
    pub address: String,
    tls: Option<(Tls, ServerName<'static>)>,
    /// Whether the lease is to survive a network failure.
    pub resumes: bool,
    /// How long the daemon keeps the lease after a failure. Zero while there is no lease to keep.
    grace: Mutex<Duration>,
    /// Why the lease's connection last broke.
    breaks: watch::Sender<Option<Error>>,
}

impl Remote {
    pub fn new(address: String, tls: Option<&Tls>) -> Result<Arc<Self>> {
        let invalid = |message| Error::new(Reason::BadAddress, message);
        let (host, _) = address
            .rsplit_once(':')
            .filter(|(host, port)| !host.contains('/') && port.parse::<u16>().is_ok())
            .ok_or_else(|| invalid(format!("{address:?} is not HOST:PORT")))?;
        let secure = |tls: &Tls| {
            let name = tls.server_name.as_deref().unwrap_or(host.trim_matches(['[', ']']));
            let checked = ServerName::try_from(name.to_owned())
                .map_err(|_| invalid(format!("{name:?} is no host name or IP address")))?;
            Result::Ok((tls.clone(), checked))
        };
        let (tls, (grace, breaks)) = (tls.map(secure).transpose()?, Default::default());
        Ok(Arc::new(Self { tls, address, resumes: true, grace, breaks }))
    }

    /// The same daemon, for a connection that holds no lease and so fails without retrying.
    pub fn without_grace(&self) -> Arc<Self> {
        self.copy(self.resumes)
    }

    /// The same daemon, for a lease that ends with its connection.
    pub fn never_resuming(&self) -> Arc<Self> {
        self.copy(false)
    }

    fn copy(&self, resumes: bool) -> Arc<Self> {
        let (address, tls) = (self.address.clone(), self.tls.clone());
        Arc::new(Self {
            address,
            tls,
            resumes,
            grace: Mutex::default(),
            breaks: Default::default(),
        })
    }

    pub fn grace(&self) -> Duration {
        *self.grace.lock()
    }

    pub fn set_grace(&self, grace: Duration) {
        *self.grace.lock() = grace;
    }

    pub fn note_break(&self, cause: &Error) {
        self.breaks.send_replace(Some(cause.clone()));
    }

    /// The future ends when the lease's connection next breaks. A ring has no pings of its own.
    pub fn next_break(&self) -> impl Future<Output = Error> + use<> {
        let mut breaks = self.breaks.subscribe();
        async move {
            let _ = breaks.changed().await;
            breaks.borrow().clone().unwrap_or_else(|| Error::disconnected("its client has ended"))
        }
    }

    /// Makes a new connection into a ring.
    pub async fn open_ring(&self, request: &Request) -> Answer<npud_ring::Channel> {
        match self.dial_without_grpc().await? {
            Either::Left(plain) => handshake::open_remote(plain, request).await,
            Either::Right(secure) => handshake::open_remote(secure, request).await,
        }
    }

    pub async fn open_transfer(&self, request: &Request) -> Answer<Box<dyn Socket>> {
        let mut socket: Box<dyn Socket> = match self.dial_without_grpc().await? {
            Either::Left(plain) => Box::new(plain),
            Either::Right(secure) => Box::new(secure),
        };
        Ok(handshake::ask_remote(&mut socket, request).await?.map(|()| socket))
    }

    async fn dial_without_grpc(&self) -> io::Result<Either<TcpStream, TlsStream<TcpStream>>> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        // A firewall may forget an idle connection, while the lease's own connection stays.
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, PING_INTERVAL)?;
        sockopt::set_tcp_keepintvl(&socket, PING_INTERVAL)?;
        let Some((tls, name)) = &self.tls else { return Ok(Either::Left(socket)) };
        let connector = TlsConnector::from(tls.config.clone());
        // With only the ring's protocol on offer, an older daemon would log a failed handshake.
        let protocols = vec![PROTOCOL.to_vec(), b"h2".to_vec()];
        let stream = connector.with_alpn(protocols).connect(name.clone(), socket).await?;
        if stream.get_ref().1.alpn_protocol() != Some(PROTOCOL) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Either::Right(stream))
    }

    pub async fn channel(self: &Arc<Self>, stream_window: u32) -> Result<Channel> {
        let failed = |error| unreachable(&self.address, &error);
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let origin = Uri::try_from(format!("{scheme}://{}", self.address));
        let origin = origin.map_err(|error| unreachable(&self.address, &error))?;
        let remote = self.clone();
        // The connector handles TLS, so tonic gets a plain HTTP endpoint.
        tuned(Endpoint::from_static("http://npud"), stream_window)
            .origin(origin)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIME)
            .connect_with_connector(tower::service_fn(move |_| remote.clone().redial()))
            .await
            .map_err(failed)
    }

    /// Calls that have not been sent wait for this, so they survive a network failure.
    async fn redial(self: Arc<Self>) -> io::Result<TokioIo<Box<dyn Socket>>> {
        let (start, mut pause) = (Instant::now(), RETRY_PAUSE);
        loop {
            let dialled = timeout(CONNECT_TIME, self.dial()).await;
            let dialled = dialled.unwrap_or_else(|_| Err(no_answer(CONNECT_TIME)));
            match dialled {
                Ok(socket) => return Ok(TokioIo::new(socket)),
                // With `InvalidData`, one end has refused the other's certificate.
                Err(error)
                    if error.kind() == io::ErrorKind::InvalidData
                        || start.elapsed() >= self.grace() =>
                {
                    self.set_grace(Duration::ZERO);
                    return Err(error);
                }
                Err(_) => sleep(pause).await,
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    async fn dial(&self) -> io::Result<Box<dyn Socket>> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        let Some((tls, name)) = &self.tls else { return Ok(Box::new(socket)) };
        let stream = TlsConnector::from(tls.config.clone()).connect(name.clone(), socket).await;
        let mut stream = stream.map_err(|error| tls.explain_handshake(error))?;
        // TLS 1.3 accepts or refuses a client after the handshake, so wait for the daemon's data.
        match stream.fill_buf().await {
            Ok([_, ..]) => Ok(Box::new(stream)),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(tls.explain_alert(&error))
            }
            _ => Err(tls.explain_hang_up()),
        }
    }
}
