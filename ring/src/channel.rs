//! One end of a ring. An entry may be larger than a pipe, and then passes through it in parts.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use npud_proto::{MAX_MESSAGE_BYTES, v1 as pb};
use prost::Message;

use crate::doorbell::Kind;
use crate::doorbell::LONGEST_REASON;
use crate::segment::Half;
use crate::socket::{PIECE_BYTES, Socket};
use crate::wire::Wire;
use crate::{Connected, Corrupt, Doorbell, Frame, Wakeup};

/// An entry's length in three bytes, little-endian, and then its tag.
const HEADER_BYTES: usize = 4;
/// A larger entry shares its bytes with the decoded message, so its buffer is not reused.
const SMALL_BYTES: u32 = 16 << 10;

/// On a connection, an entry with this tag holds the reason for closing.
const CLOSING: u8 = 0xFF;
/// The other end has this long to read a connection's last entries.
const CLOSING_TIME: Duration = Duration::from_secs(1);

pub struct Channel {
    wire: Wire,
    unwritten: BytesMut,
    has_written_large: bool,
    unparsed: BytesMut,
}

impl Channel {
    pub fn for_client(file: &OwnedFd, doorbell: Doorbell) -> io::Result<Self> {
        let [requests, responses] = Half::both(file)?;
        Ok(Self::new(Wire::shared(requests, responses, doorbell)))
    }

    pub fn for_daemon(file: &OwnedFd, doorbell: Doorbell) -> io::Result<Self> {
        let [requests, responses] = Half::both(file)?;
        Ok(Self::new(Wire::shared(responses, requests, doorbell)))
    }

    /// Makes either end of a remote ring, from a connection whose handshake is complete.
    pub fn over(connection: impl Connected) -> io::Result<Self> {
        Ok(Self::new(Wire::Socket(Socket::new(connection)?)))
    }

    fn new(wire: Wire) -> Self {
        let (unwritten, unparsed) = Default::default();
        Self { wire, unwritten, has_written_large: false, unparsed }
    }

    pub fn doorbell(&self) -> Doorbell {
        match &self.wire {
            Wire::Shared { doorbell, .. } => doorbell.clone(),
            Wire::Socket(socket) => Doorbell(Kind::Remote(socket.readiness.clone())),
        }
    }

    /// Each write of a remote ring is a system call and a packet.
    #[inline]
    pub fn is_remote(&self) -> bool {
        self.wire.socket().is_some()
    }

    /// Bytes that do not fit are kept for a [`flush`](Self::flush). Credits limit their amount.
    #[inline]
    pub fn send(&mut self, frame: &impl Frame) -> Result<(), Corrupt> {
        self.queue(frame);
        self.flush().map(drop)
    }

    /// Keeps the entry for the next [`flush`](Self::flush).
    #[inline]
    pub fn queue(&mut self, frame: &impl Frame) {
        self.queue_with(|output| frame.encode(output));
    }

    #[inline]
    fn queue_with(&mut self, encode: impl FnOnce(&mut BytesMut) -> u8) {
        let start = self.unwritten.len();
        self.unwritten.put_u32(0);
        let tag = encode(&mut self.unwritten);
        let [low, middle, high, ..] = (self.unwritten.len() - start - HEADER_BYTES).to_le_bytes();
        self.unwritten[start..start + HEADER_BYTES].copy_from_slice(&[low, middle, high, tag]);
        self.has_written_large |= self.unwritten.len() > SMALL_BYTES as usize;
    }

    /// Returns whether anything was written.
    pub fn flush(&mut self) -> Result<bool, Corrupt> {
        let count = self.wire.write(&self.unwritten)?;
        if count < self.unwritten.len() {
            self.unwritten.advance(count);
        } else if std::mem::take(&mut self.has_written_large) {
            self.unwritten = BytesMut::new();
        } else {
            self.unwritten.clear();
        }
        Ok(count > 0)
    }

    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.unwritten.is_empty() && self.wire.socket().is_none_or(Socket::is_flushed)
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.unwritten.len()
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

    /// The length of the next entry, once all of it has been copied out of the shared memory. A
    /// remote ring may need several calls for a large entry.
    #[inline]
    pub fn next_length(&mut self) -> Result<Option<usize>, Corrupt> {
        let start = self.unparsed.len();
        loop {
            let header = self.header()?;
            let length = header.map(|(length, _)| length);
            let missing = (HEADER_BYTES + length.unwrap_or(0)).saturating_sub(self.unparsed.len());
            match (missing, header, self.wire.socket()) {
                (0, Some((_, CLOSING)), Some(socket)) => {
                    let cause = self.peek().filter(|it| it.len() <= LONGEST_REASON);
                    if !socket.is_closed() {
                        socket.note_closed(cause.and_then(|it| Message::decode(it).ok()));
                    }
                    return Ok(None);
                }
                (0, ..) => return Ok(length),
                (.., Some(_)) if self.unparsed.len() - start >= 2 * PIECE_BYTES => return Ok(None),
                _ => {}
            }
            self.unparsed.reserve(missing);
            let most = match u32::try_from(missing).unwrap_or(u32::MAX) {
                missing if length > Some(SMALL_BYTES as usize) => missing,
                _ => SMALL_BYTES,
            };
            if self.wire.read(&mut self.unparsed, most)? == 0 {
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
        self.wire.may_sleep(!self.is_flushed())
    }

    /// Makes a remote ring's own doorbell ring once, after `delay`. Returns false if it cannot.
    pub fn ring_after(&mut self, delay: Duration) -> bool {
        let Wire::Socket(socket) = &mut self.wire else { return false };
        socket.ring_after(delay).is_ok()
    }

    /// Tells the other end not to ring until the next [`may_sleep`](Self::may_sleep).
    pub fn stay_awake(&self) {
        self.wire.stay_awake();
    }

    /// The core on which the other end of a local ring says that it is polling now.
    pub fn other_ends_core(&self) -> Option<usize> {
        self.wire.other_ends_core()
    }

    /// The number of bytes that were copied out of the shared memory but not yet decoded.
    pub fn unparsed_bytes(&self) -> usize {
        self.unparsed.len()
    }

    /// How far this end has read.
    pub fn position(&self) -> u32 {
        self.wire.position()
    }

    /// Ends the ring, and tells the other end why.
    pub async fn close(mut self, cause: Option<pb::Error>) {
        if !self.is_remote() {
            return cause.iter().for_each(|cause| self.doorbell().send_close_reason(cause));
        }
        if let Some(cause) = cause {
            self.queue_with(|output| (cause.encode_raw(output), CLOSING).1);
        }
        let _ = tokio::time::timeout(CLOSING_TIME, self.linger()).await;
    }

    /// Closing a socket with unread bytes would reset it, and could discard what was just written.
    async fn linger(&mut self) -> Result<(), Corrupt> {
        let doorbell = self.doorbell();
        loop {
            self.flush()?;
            self.wire.socket().filter(|_| self.is_flushed()).inspect(|it| it.end_writing());
            self.wire.read(&mut BytesMut::new(), u32::MAX)?;
            if self.may_sleep()
                && let Wakeup::Closed(_) = doorbell.wait().await
            {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }
}
