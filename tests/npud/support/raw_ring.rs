//! A ring client that makes none of the client library's checks.

use std::fs::File;
use std::os::unix::fs::FileExt;

use npud_client::Client;
use npud_proto::v1::{self as pb, command::Kind};
use npud_ring::handshake::{self, Request, Resource};
use npud_ring::{Channel, ClientMessage, Connected, Doorbell, Frame, Wakeup, segment};

use super::bare::create_stream;
use super::{Daemon, TIMEOUT};

pub struct RawRing {
    pub channel: Channel,
    pub bell: Doorbell,
    /// A remote ring has none.
    shared: Option<File>,
}

impl RawRing {
    /// Returns once the daemon has granted its credits.
    pub async fn open(daemon: &Daemon, lease: u64, stream: u64) -> Self {
        Self::local(daemon, lease, Resource::Ring(stream)).await.with_credits().await
    }

    pub async fn local(daemon: &Daemon, lease: u64, resource: Resource) -> Self {
        let request = Request { version: handshake::VERSION, lease, resource: Some(resource) };
        let (socket, response, file) =
            handshake::send_request(&daemon.socket(), &request).await.unwrap();
        assert_eq!(response.error, None);
        let (bell, file) = (Doorbell::new(socket), file.unwrap());
        let channel = Channel::for_client(&file, bell.clone()).unwrap();
        bell.ring();
        Self { channel, bell, shared: Some(file.into()) }
    }

    pub async fn remote(
        connection: impl Connected,
        lease: u64,
        resource: Resource,
    ) -> Result<Self, pb::Error> {
        let request = Request { version: handshake::VERSION, lease, resource: Some(resource) };
        let channel = handshake::open_remote(connection, &request).await.unwrap()?;
        Ok(Self { bell: channel.doorbell(), channel, shared: None })
    }

    pub async fn with_credits(mut self) -> Self {
        assert!(self.report().await.credits.is_some());
        self
    }

    pub fn file(&self) -> &File {
        self.shared.as_ref().unwrap()
    }

    /// Opens a ring on a new stream of chip 0.
    pub async fn on_new_stream(daemon: &Daemon, client: &Client) -> Self {
        let lease = client.identity().lease;
        Self::open(daemon, lease, create_stream(&daemon.channel().await, lease, 0).await).await
    }

    pub fn send(&mut self, kind: Kind) {
        self.channel
            .send(&ClientMessage::Command(pb::Command { kind: Some(kind), external_id: 0 }))
            .unwrap();
    }

    pub async fn report(&mut self) -> pb::SubmitResponse {
        self.receive().await
    }

    pub async fn receive<F: Frame>(&mut self) -> F {
        loop {
            self.channel.flush().unwrap();
            if let Some(report) = self.channel.receive().unwrap() {
                return report;
            }
            if self.channel.may_sleep() {
                let rung = tokio::time::timeout(TIMEOUT, self.bell.wait()).await.unwrap();
                assert!(matches!(rung, Wakeup::Rang), "the ring has ended");
            }
        }
    }

    /// Writes at `offset` in the orders' bytes, and claims to have written up to `position`.
    pub fn forge(&self, offset: usize, bytes: &[u8], position: u32) {
        self.file().write_all_at(bytes, (segment::WORDS_BYTES + offset) as u64).unwrap();
        self.file().write_all_at(&position.to_ne_bytes(), 0).unwrap();
        self.bell.ring();
    }

    /// Waits for the daemon to end the ring, and returns the cause.
    pub async fn wait_for_end(&mut self) -> pb::Error {
        loop {
            let _ = self.channel.flush();
            // A remote ring's cause comes after its other entries.
            while self.channel.is_remote() && matches!(self.channel.next_length(), Ok(Some(_))) {
                self.channel.skip();
            }
            self.channel.may_sleep();
            if let Wakeup::Closed(cause) =
                tokio::time::timeout(TIMEOUT, self.bell.wait()).await.unwrap()
            {
                return cause.unwrap();
            }
        }
    }
}
