//! One end of a ring. An entry may be larger than a pipe, and then passes through it in parts.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::{Buf, BufMut, BytesMut};
use npud_proto::{MAX_MESSAGE_BYTES, v1 as pb};
use prost::Message;
use rustix::net::SendFlags;
use tokio::net::UnixStream;

use crate::pipe::{Moved, Reader, Writer};
use crate::segment::Half;
use crate::{Corrupt, Frame, handshake};

/// An entry's length in three bytes, little-endian, and then its tag.
const HEADER_BYTES: usize = 4;
/// A larger entry shares its bytes with the decoded message, so its buffer is not reused.
const SMALL_BYTES: u32 = 16 << 10;

const RING: u8 = 0;
/// The reason for closing follows this byte, and then the socket closes.
const CLOSING: u8 = 1;

pub struct Channel {
    writer: Writer<Half>,
    reader: Reader<Half>,
    doorbell: Doorbell,
    unwritten: BytesMut,
    has_written_large: bool,
    unparsed: BytesMut,
}

impl Channel {
    pub fn for_client(file: &OwnedFd, doorbell: Doorbell) -> io::Result<Self> {
        Half::both(file).map(|[requests, responses]| Self::new(requests, responses, doorbell))
    }

    pub fn for_daemon(file: &OwnedFd, doorbell: Doorbell) -> io::Result<Self> {
        Half::both(file).map(|[requests, responses]| Self::new(responses, requests, doorbell))
    }

    fn new(outgoing: Half, incoming: Half, doorbell: Doorbell) -> Self {
        Self {
            writer: Writer::new(outgoing),
            reader: Reader::new(incoming),
            doorbell,
            unwritten: BytesMut::new(),
            has_written_large: false,
            unparsed: BytesMut::new(),
        }
    }

    /// Bytes that do not fit are kept for a [`flush`](Self::flush). Credits limit their amount.
    #[inline]
    pub fn send(&mut self, frame: &impl Frame) -> Result<(), Corrupt> {
        let start = self.unwritten.len();
        self.unwritten.put_u32(0);
        let tag = frame.encode(&mut self.unwritten);
        let [low, middle, high, ..] = (self.unwritten.len() - start - HEADER_BYTES).to_le_bytes();
        self.unwritten[start..start + HEADER_BYTES].copy_from_slice(&[low, middle, high, tag]);
        self.has_written_large |= self.unwritten.len() > SMALL_BYTES as usize;
        self.flush().map(drop)
    }

    /// Returns whether anything was written.
    pub fn flush(&mut self) -> Result<bool, Corrupt> {
        let moved = self.writer.write(&self.unwritten)?;
        if moved.bytes < self.unwritten.len() {
            self.unwritten.advance(moved.bytes);
        } else if std::mem::take(&mut self.has_written_large) {
            self.unwritten = BytesMut::new();
        } else {
            self.unwritten.clear();
        }
        Ok(self.announce(moved))
    }

    pub fn is_flushed(&self) -> bool {
        self.unwritten.is_empty()
    }

    fn announce(&self, Moved { bytes, must_ring }: Moved) -> bool {
        if must_ring {
            self.doorbell.ring();
        }
        bytes > 0
    }

    /// The length and the tag of the next entry, once its header has arrived.
    #[inline]
    fn header(&self) -> Result<Option<(usize, u8)>, Corrupt> {
        let Some(&[low, middle, high, tag]) = self.unparsed.first_chunk() else { return Ok(None) };
        match u32::from_le_bytes([low, middle, high, 0]) as usize {
            length @ ..=MAX_MESSAGE_BYTES => Ok(Some((length, tag))),
            length => Err(Corrupt::Length(length)),
        }
    }

    /// The length of the next entry, once all of it has been copied out of the shared memory.
    #[inline]
    pub fn next_length(&mut self) -> Result<Option<usize>, Corrupt> {
        loop {
            let length = self.header()?.map(|(length, _)| length);
            let missing = (HEADER_BYTES + length.unwrap_or(0)).saturating_sub(self.unparsed.len());
            if missing == 0 {
                return Ok(length);
            }
            self.unparsed.reserve(missing);
            let most = match u32::try_from(missing).unwrap_or(u32::MAX) {
                missing if length > Some(SMALL_BYTES as usize) => missing,
                _ => SMALL_BYTES,
            };
            let moved = self.reader.read(&mut self.unparsed, most)?;
            if !self.announce(moved) {
                return Ok(None);
            }
        }
    }

    /// The body of the next entry, if all of it has been copied out of the shared memory.
    pub fn peek(&self) -> Option<&[u8]> {
        self.unparsed.get(HEADER_BYTES..HEADER_BYTES + self.header().ok()??.0)
    }

    /// Drops the entry that [`peek`](Self::peek) returns.
    pub fn skip(&mut self) {
        if let Some(body) = self.peek() {
            self.unparsed = BytesMut::from(&self.unparsed[HEADER_BYTES + body.len()..]);
        }
    }

    /// The memory that the next entry takes, if it is a large entry whose header has arrived.
    #[inline]
    pub fn large_entry_bytes(&self) -> usize {
        let length = self.header().ok().flatten().map_or(0, |(length, _)| length);
        if length > SMALL_BYTES as usize { length } else { 0 }
    }

    #[inline]
    pub fn receive<F: Frame>(&mut self) -> Result<Option<F>, Corrupt> {
        let Some(length) = self.next_length()? else { return Ok(None) };
        let (tag, end) = (self.unparsed[HEADER_BYTES - 1], HEADER_BYTES + length);
        if length > SMALL_BYTES as usize {
            let rest = BytesMut::from(&self.unparsed[end..]);
            let entry = std::mem::replace(&mut self.unparsed, rest).freeze();
            return F::decode(tag, entry.slice(HEADER_BYTES..end)).map(Some);
        }
        let frame = F::decode(tag, &self.unparsed[HEADER_BYTES..end]);
        self.unparsed.advance(end);
        frame.map(Some)
    }

    /// Requests a doorbell for the next entry, and for free space if any bytes are unwritten.
    /// Returns false if there is no need to wait.
    pub fn may_sleep(&self) -> bool {
        self.reader.may_sleep() && (self.is_flushed() || self.writer.may_sleep())
    }

    /// Tells the other end not to ring until the next [`may_sleep`](Self::may_sleep).
    pub fn stay_awake(&self) {
        self.reader.stay_awake();
    }

    /// The number of bytes that were copied out of the shared memory but not yet decoded.
    pub fn unparsed_bytes(&self) -> usize {
        self.unparsed.len()
    }

    /// How far this end has read.
    pub fn position(&self) -> u32 {
        self.reader.position()
    }
}

/// A ring's socket. It is not an eventfd, because a process that shares an eventfd can block it.
#[derive(Clone)]
pub struct Doorbell(Arc<UnixStream>);

pub enum Wakeup {
    Rang,
    /// The other end has closed the socket, perhaps with a reason.
    Closed(Option<pb::Error>),
}

impl Doorbell {
    pub fn new(socket: UnixStream) -> Self {
        Self(Arc::new(socket))
    }

    /// Answers the request that opened the socket.
    pub fn answer(&self, response: &handshake::Response, file: Option<OwnedFd>) -> io::Result<()> {
        handshake::answer(&self.0, response, file.as_ref())
    }

    pub fn ring(&self) {
        self.send(&[RING]);
    }

    pub fn send_close_reason(&self, cause: &pb::Error) {
        self.send(&[&[CLOSING], &cause.encode_to_vec()[..]].concat());
    }

    fn send(&self, bytes: &[u8]) {
        // A full socket already holds a wake-up, and a closed socket needs none.
        let _ = rustix::net::send(&*self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    pub async fn wait(&self) -> Wakeup {
        let mut received = Vec::new();
        loop {
            received.reserve(256);
            match self.0.readable().await.and_then(|()| self.0.try_read_buf(&mut received)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(1..) if !received.contains(&CLOSING) => {
                    // `readable` never yields, and the other end can ring without pause.
                    tokio::task::coop::consume_budget().await;
                    return Wakeup::Rang;
                }
                Ok(1..) if received.len() < SMALL_BYTES as usize => {}
                _ => break,
            }
        }
        let reason = received.splitn(2, |&byte| byte == CLOSING).nth(1);
        Wakeup::Closed(reason.and_then(|cause| Message::decode(cause).ok()))
    }
}
