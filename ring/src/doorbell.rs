//! How a sleeping end of a ring is woken.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use npud_proto::v1 as pb;
use prost::Message;
use rustix::net::SendFlags;
use tokio::net::UnixStream;

use crate::handshake;
use crate::socket::Readiness;

const RING: u8 = 0;
/// The reason for closing follows this byte, and then the socket closes.
const CLOSING: u8 = 1;
pub(crate) const LONGEST_REASON: usize = 16 << 10;

#[derive(Clone)]
pub struct Doorbell(pub(crate) Kind);

#[derive(Clone)]
pub(crate) enum Kind {
    /// This is not an eventfd, because a process that shares an eventfd can block it.
    Local(Arc<UnixStream>),
    /// The bytes themselves wake the other end.
    Remote(Arc<Readiness>),
}

pub enum Wakeup {
    Rang,
    /// The other end has closed the socket, perhaps with a reason.
    Closed(Option<pb::Error>),
}

impl Doorbell {
    pub fn new(socket: UnixStream) -> Self {
        Self(Kind::Local(Arc::new(socket)))
    }

    /// Answers the request that opened a local socket.
    pub fn answer(&self, response: &handshake::Response, file: Option<OwnedFd>) -> io::Result<()> {
        let Kind::Local(socket) = &self.0 else { return Err(io::ErrorKind::Unsupported.into()) };
        handshake::answer(socket, response, file.as_ref())
    }

    pub fn ring(&self) {
        self.send(&[RING]);
    }

    pub fn send_close_reason(&self, cause: &pb::Error) {
        self.send(&[&[CLOSING], &cause.encode_to_vec()[..]].concat());
    }

    fn send(&self, bytes: &[u8]) {
        if let Kind::Local(socket) = &self.0 {
            // A full socket already holds a wake-up, and a closed socket needs none.
            let _ = rustix::net::send(&**socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    pub async fn wait(&self) -> Wakeup {
        // Readiness never yields, and the other end can ring without pause.
        tokio::task::coop::consume_budget().await;
        match &self.0 {
            Kind::Local(socket) => wait_for_byte(socket).await,
            Kind::Remote(readiness) => readiness.wait().await,
        }
    }
}

async fn wait_for_byte(socket: &UnixStream) -> Wakeup {
    let mut received = Vec::new();
    loop {
        received.reserve(256);
        match socket.readable().await.and_then(|()| socket.try_read_buf(&mut received)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(1..) if !received.contains(&CLOSING) => return Wakeup::Rang,
            Ok(1..) if received.len() < LONGEST_REASON => {}
            _ => break,
        }
    }
    let reason = received.splitn(2, |&byte| byte == CLOSING).nth(1);
    Wakeup::Closed(reason.and_then(|cause| Message::decode(cause).ok()))
}
