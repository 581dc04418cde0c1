//! Binds a stream to the fastest transport that works: a ring, or else `Submit`.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use npud_ring::handshake::{self, Request, Resource, Response};
use npud_ring::{Channel, Doorbell, Wakeup};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use crate::connection::handle::Handle;
use crate::connection::releases::{Release, Releases};
use crate::connection::target::Target;
use crate::stream::link::Link;
use crate::stream::submission::Submission;
use crate::{Client, Error, Result};

/// A proxy in front of the socket may never answer.
const RING_TIMEOUT: Duration = Duration::from_secs(2);

/// Closes the submission when the stream's last clone is dropped.
pub(crate) struct Binding {
    pub submission: Arc<Submission>,
    releases: Arc<Releases>,
    /// The background task has the receiver, and drops it after the stream's handle.
    closing: Option<oneshot::Sender<Release>>,
}

impl Drop for Binding {
    fn drop(&mut self) {
        drop(self.closing.take().map(|closing| closing.send(self.releases.begin())));
        self.submission.close();
    }
}

impl Binding {
    /// A background task holds `stream` until the daemon has received every command. The daemon
    /// must see all recordings of events, so that its count matches the client's.
    pub async fn open(stream: Arc<Handle>) -> Result<Self> {
        let ring = tokio::time::timeout(RING_TIMEOUT, open_ring(&stream)).await;
        match ring.ok().flatten() {
            Some((channel, doorbell)) => Ok(Self::to_ring(stream, channel, doorbell)),
            None => Self::to_submit(stream).await,
        }
    }

    /// Also returns what the background task must hold.
    fn new(submission: &Arc<Submission>, stream: Arc<Handle>) -> (Self, impl Send + use<>) {
        let ((closing, closed), releases) = (oneshot::channel(), stream.releases().clone());
        (
            Self { submission: submission.clone(), releases, closing: Some(closing) },
            (stream, closed),
        )
    }

    fn to_ring(stream: Arc<Handle>, channel: Channel, doorbell: Doorbell) -> Self {
        let submission = Submission::new(Link::Ring(channel));
        let (binding, held) = Self::new(&submission, stream);
        submission.on_doorbell();
        doorbell.ring();
        tokio::spawn(async move {
            let _held = held;
            loop {
                let wakeup = doorbell.wait().await;
                submission.on_doorbell();
                if let Wakeup::Closed(cause) = wakeup {
                    let closed = || Error::disconnected("its ring was closed");
                    return submission.end(cause.map_or_else(closed, Error::from));
                }
                if !submission.uses_ring() {
                    return;
                }
            }
        });
        binding
    }

    async fn to_submit(stream: Arc<Handle>) -> Result<Self> {
        let submission = Submission::new(Link::batches(stream.id));
        let (mut streams, sending) = (stream.client.stream_service(), submission.clone());
        let (binding, held) = Self::new(&submission, stream);
        let batches = futures_util::stream::poll_fn(move |context| sending.poll_batch(context));
        let mut responses = streams.submit(batches).await?.into_inner();
        tokio::spawn(async move {
            let _held = held;
            loop {
                match responses.message().await {
                    Ok(Some(response)) => submission.receive(response),
                    Ok(None) => {
                        return submission.end(Error::disconnected("the Submit call ended"));
                    }
                    Err(status) => return submission.end(status.into()),
                }
            }
        });
        Ok(binding)
    }
}

/// Errors are ignored here, because the fallback to `Submit` either works or reports the cause.
async fn open_ring(stream: &Handle) -> Option<(Channel, Doorbell)> {
    let (socket, _, file) = stream.client.request_memory(Resource::Ring(stream.id)).await?;
    let doorbell = Doorbell::new(socket);
    Some((Channel::for_client(&file?, doorbell.clone()).ok()?, doorbell))
}

impl Client {
    /// Returns `None` if the daemon is remote, or does not understand the request.
    pub(crate) async fn request_memory(
        &self,
        resource: Resource,
    ) -> Option<(UnixStream, Response, Option<OwnedFd>)> {
        let (version, lease) = (handshake::VERSION, self.identity().lease);
        let request = Request { version, lease, resource: Some(resource) };
        match &self.0.target {
            Target::Socket(path) => handshake::send_request(path, &request).await.ok(),
            Target::Custom(connect) => {
                handshake::send_request_on(connect().ok()?, &request).await.ok()
            }
            Target::Remote(_) => None,
        }
    }
}
