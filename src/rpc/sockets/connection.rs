//! An accepted connection, which carries its peer's identity to each of its calls.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::broker::{Broker, Credentials, Peer};
use crate::descriptors::{self, Descriptors};
use crate::limits;
use crate::logging::Throttle;
use crate::quota::Charge;

/// A connection that is over its user's quota stays open this long, so that its first call gets the error.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// Above this number, such connections are closed at once, or they would take other users' slots.
const REFUSALS_AT_ONCE: usize = 64;

pub trait Socket: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Socket for T {}

/// Room for one connection. Only a local connection has a descriptor set aside for it.
type Slot = (OwnedSemaphorePermit, Option<Descriptors>);

/// The Unix socket and TCP have separate limits, so that remote callers cannot block local ones.
pub struct Acceptor {
    broker: Arc<Broker>,
    slots: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
}

impl Acceptor {
    pub fn new(broker: Arc<Broker>) -> Arc<Self> {
        let slots = Semaphore::new(*limits::CONNECTION_SLOTS).into();
        Arc::new(Self { broker, slots, refusals: Semaphore::new(REFUSALS_AT_ONCE).into() })
    }

    pub async fn slot(&self) -> Slot {
        static WARNING: Throttle = Throttle::new();
        if self.slots.available_permits() == 0 && WARNING.allows() {
            let limit = *limits::CONNECTION_SLOTS;
            tracing::warn!(limit, "the limit on connections is reached; new ones wait");
        }
        (self.slots.clone().acquire_owned().await.expect("nothing closes the semaphore"), None)
    }

    pub async fn remote_slot(&self) -> Slot {
        (self.slot().await.0, Some(descriptors::for_remote_connection().await))
    }

    pub fn accept(&self, credentials: Credentials, slot: Slot) -> Option<ConnectionPermit> {
        let (peer, charge) = self.broker.accounts.accept(credentials);
        let turn = match charge {
            Some(_) => None,
            None => Some(self.refusals.clone().try_acquire_owned().ok()?),
        };
        let deadline = turn.is_some().then(|| Instant::now() + REFUSAL_TIME);
        Some(ConnectionPermit { peer, deadline, _held: (slot, charge, turn) })
    }
}

/// A connection's identity, and its share of the daemon's and its user's limits.
pub struct ConnectionPermit {
    pub peer: Arc<Peer>,
    /// This is present if the connection is over its user's quota.
    deadline: Option<Instant>,
    _held: (Slot, Option<Charge>, Option<OwnedSemaphorePermit>),
}

impl ConnectionPermit {
    /// Applies the deadline to work that the peer could delay.
    pub async fn in_time<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        match self.deadline {
            Some(deadline) => timeout_at(deadline, work).await?,
            None => work.await,
        }
    }
}

/// This takes the connections that use gRPC.
pub type Accepted = mpsc::UnboundedSender<Connection>;

pub struct Connection {
    socket: Pin<Box<dyn Socket>>,
    permit: ConnectionPermit,
    /// The connection is closed when this future ends.
    end: Option<BoxFuture<'static, ()>>,
}

impl Connection {
    pub fn new(socket: impl Socket + 'static, permit: ConnectionPermit) -> Self {
        let ConnectionPermit { peer, deadline, .. } = &permit;
        let end = match deadline {
            Some(deadline) => Some(sleep_until(*deadline).boxed()),
            None => peer.is_remote().then(|| peer.disconnect.clone().cancelled_owned().boxed()),
        };
        Self { socket: Box::pin(socket), permit, end }
    }

    /// Closes the connection when `end` ends, at the latest.
    pub fn until(mut self, end: impl Future<Output = ()> + Send + 'static) -> Self {
        self.end = Some(match self.end.take() {
            Some(other) => future::select(other, end.boxed()).map(drop).boxed(),
            None => end.boxed(),
        });
        self
    }

    pub fn peer(&self) -> Arc<Peer> {
        self.permit.peer.clone()
    }

    fn open_socket(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn Socket>> {
        if self.end.as_mut().is_some_and(|end| end.poll_unpin(context).is_ready()) {
            self.end = Some(future::poll_fn(|_| Poll::Ready(())).boxed());
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(self.socket.as_mut())
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.open_socket(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.open_socket(context)?.poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.open_socket(context)?.poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open_socket(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open_socket(context)?.poll_shutdown(context)
    }
}
