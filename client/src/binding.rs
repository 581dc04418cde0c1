//! Binds a stream to the quickest way in that works: a ring, or else `Submit`.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use npud_ring::handshake::{self, Request, Resource, Response};
use npud_ring::{Channel, Doorbell, Wakeup};
use tokio::net::UnixStream;

use crate::handle::Handle;
use crate::link::Link;
use crate::submission::Submission;
use crate::{Client, Error, Result};

/// A proxy in front of the socket may never answer.
const RING_PATIENCE: Duration = Duration::from_secs(2);

/// Closes the submission with the stream's last clone.
pub(crate) struct Binding(pub Arc<Submission>);

impl Drop for Binding {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Binding {
    /// Its task holds `stream`, which is destroyed only once the daemon has had every command: it
    /// counts the recordings of events among them, as this end has.
    pub async fn open(stream: Arc<Handle>) -> Result<Self> {
        let ring = tokio::time::timeout(RING_PATIENCE, open_ring(&stream)).await;
        match ring.ok().flatten() {
            Some((channel, bell)) => Ok(Self::to_ring(stream, channel, bell)),
            None => Self::to_submit(stream).await,
        }
    }

    fn to_ring(stream: Arc<Handle>, channel: Channel, bell: Doorbell) -> Self {
        let submission = Submission::new(Link::Ring(channel));
        let binding = Self(submission.clone());
        submission.attend_ring();
        bell.ring();
        tokio::spawn(async move {
            let _stream = stream;
            loop {
                let rung = bell.wait().await;
                submission.attend_ring();
                if let Wakeup::Closed(cause) = rung {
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
        let (binding, sending) = (Self(submission.clone()), submission.clone());
        let batches = futures_util::stream::poll_fn(move |context| sending.poll_batch(context));
        let mut responses = stream.client.stream_service().submit(batches).await?.into_inner();
        tokio::spawn(async move {
            let _stream = stream;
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

/// Whatever stands in the way, `Submit` either works or says why not.
async fn open_ring(stream: &Handle) -> Option<(Channel, Doorbell)> {
    let (socket, _, file) = stream.client.ask_for_memory(Resource::Ring(stream.id)).await?;
    let bell = Doorbell::new(socket);
    Some((Channel::for_client(&file?, bell.clone()).ok()?, bell))
}

impl Client {
    /// Gives nothing if the daemon is remote, or does not understand.
    pub(crate) async fn ask_for_memory(
        &self,
        resource: Resource,
    ) -> Option<(UnixStream, Response, Option<OwnedFd>)> {
        let (version, lease) = (handshake::VERSION, self.identity().lease);
        let request = Request { version, lease, resource: Some(resource) };
        handshake::send_request(self.0.socket_path.as_ref()?, &request).await.ok()
    }
}
