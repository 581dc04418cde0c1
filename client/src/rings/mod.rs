//! How a client gets a ring, and how a caller waits on one.

pub(crate) mod calls;
mod transfer;

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt};
use npud_ring::handshake::{self, Request, Resource, Response};
use npud_ring::{Channel, Doorbell, Wakeup};
use parking_lot::Mutex;
use tokio::net::UnixStream;

use crate::connection::remote::Answer;
use crate::connection::target::Target;
use crate::{Client, Error};

/// A proxy in front of the daemon may never answer.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// After a remote address has not answered with a ring, the client uses only gRPC for this long.
const REMOTE_PAUSE: Duration = Duration::from_secs(60);

/// How long a caller polls a ring for its result, before it sleeps.
pub(crate) fn spin_time(channel: &Channel) -> Duration {
    Duration::from_micros(if channel.is_remote() { 100 } else { 50 })
}

/// What a ring's background task waits for.
pub(crate) struct Watch {
    doorbell: Doorbell,
    network_failure: BoxFuture<'static, Error>,
}

impl Watch {
    /// Waits for the doorbell. The error says why the ring has ended.
    pub async fn rang(&mut self) -> Result<(), Error> {
        let closed = || Error::disconnected("its ring was closed");
        tokio::select! {
            biased;
            wakeup = self.doorbell.wait() => match wakeup {
                Wakeup::Rang => Ok(()),
                Wakeup::Closed(cause) => Err(cause.map_or_else(closed, Error::from)),
            },
            cause = &mut self.network_failure => Err(cause),
        }
    }
}

/// When the client may next ask for a remote ring.
#[derive(Default)]
pub(crate) struct RemotePause(Mutex<Option<Instant>>);

impl Client {
    /// Errors are ignored here, because the fallback to gRPC either works or reports the cause.
    pub(crate) async fn open_ring(&self, resource: Resource) -> Option<(Channel, Watch)> {
        let Some(remote) = &self.0.remote else {
            let answer = tokio::time::timeout(OPEN_TIMEOUT, self.request_memory(resource)).await;
            let (socket, _, file) = answer.ok()??;
            let doorbell = Doorbell::new(socket);
            let channel = Channel::for_client(&file?, doorbell.clone()).ok()?;
            doorbell.ring();
            let network_failure = std::future::pending().boxed();
            return Some((channel, Watch { doorbell, network_failure }));
        };
        let (request, network_failure) = (self.request(resource), remote.next_break().boxed());
        let channel = self.ask_remote(Box::pin(remote.open_ring(&request))).await?;
        let doorbell = channel.doorbell();
        Some((channel, Watch { doorbell, network_failure }))
    }

    async fn ask_remote<T>(&self, ask: impl Future<Output = Answer<T>>) -> Option<T> {
        let pause = &self.0.remote_ring_pause.0;
        if pause.lock().is_some_and(|end| Instant::now() < end) {
            return None;
        }
        let Ok(Ok(answer)) = tokio::time::timeout(OPEN_TIMEOUT, ask).await else {
            *pause.lock() = Some(Instant::now() + REMOTE_PAUSE);
            return None;
        };
        answer.ok()
    }

    /// Returns `None` if the daemon is remote, or does not understand the request.
    pub(crate) async fn request_memory(
        &self,
        resource: Resource,
    ) -> Option<(UnixStream, Response, Option<OwnedFd>)> {
        let request = self.request(resource);
        match &self.0.target {
            Target::Socket(path) => handshake::send_request(path, &request).await.ok(),
            Target::Custom(connect) => {
                handshake::send_request_on(connect().ok()?, &request).await.ok()
            }
            Target::Remote(_) => None,
        }
    }

    fn request(&self, resource: Resource) -> Request {
        let (version, lease) = (handshake::VERSION, self.identity().lease);
        Request { version, lease, resource: Some(resource) }
    }
}
