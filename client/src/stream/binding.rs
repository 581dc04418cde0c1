//! Binds a stream to the fastest transport that works: a ring, or else `Submit`.

use std::sync::Arc;

use npud_ring::Channel;
use npud_ring::handshake::Resource;
use tokio::sync::oneshot;

use crate::connection::handle::Handle;
use crate::connection::releases::{Release, Releases};
use crate::rings::Watch;
use crate::stream::link::Link;
use crate::stream::submission::Submission;
use crate::{Error, Result};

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
        match stream.client.open_ring(Resource::Ring(stream.id)).await {
            Some((channel, watch)) => Ok(Self::to_ring(stream, channel, watch)),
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

    fn to_ring(stream: Arc<Handle>, channel: Channel, mut watch: Watch) -> Self {
        let submission = Submission::new(Link::Ring(channel));
        let (binding, held) = Self::new(&submission, stream);
        submission.on_doorbell();
        tokio::spawn(async move {
            let _held = held;
            while submission.has_ring() {
                let rang = tokio::select! {
                    rang = watch.rang() => rang,
                    () = submission.ending.notified() => Ok(()),
                };
                submission.on_doorbell();
                rang.unwrap_or_else(|cause| submission.end(cause));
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
