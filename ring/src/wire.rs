//! What moves a ring's bytes: two pipes in shared memory, or a connection.

use bytes::BytesMut;
use rustix::thread::sched_getcpu;

use crate::pipe::{Moved, Reader, Writer};
use crate::segment::Half;
use crate::socket::Socket;
use crate::{Corrupt, Doorbell};

pub enum Wire {
    Shared { writer: Writer<Half>, reader: Reader<Half>, doorbell: Doorbell },
    Socket(Socket),
}

fn announce(doorbell: &Doorbell, Moved { bytes, must_ring }: Moved) -> usize {
    if must_ring {
        doorbell.ring();
    }
    bytes
}

impl Wire {
    pub fn shared(outgoing: Half, incoming: Half, doorbell: Doorbell) -> Self {
        Self::Shared { writer: Writer::new(outgoing), reader: Reader::new(incoming), doorbell }
    }

    /// Writes as much as fits, and returns the number of bytes.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize, Corrupt> {
        Ok(match self {
            Self::Shared { writer, doorbell, .. } => announce(doorbell, writer.write(bytes)?),
            Self::Socket(socket) => socket.write(bytes),
        })
    }

    /// Appends up to `most` bytes to `output`, and returns their number.
    #[inline]
    pub fn read(&mut self, output: &mut BytesMut, most: u32) -> Result<usize, Corrupt> {
        Ok(match self {
            Self::Shared { reader, doorbell, .. } => announce(doorbell, reader.read(output, most)?),
            Self::Socket(socket) => socket.read(output, most as usize),
        })
    }

    pub fn may_sleep(&self, needs_room: bool) -> bool {
        match self {
            Self::Shared { reader, writer, .. } => {
                reader.announce_core(None);
                reader.may_sleep() && (!needs_room || writer.may_sleep())
            }
            Self::Socket(socket) => socket.may_sleep(needs_room),
        }
    }

    pub fn stay_awake(&self) {
        match self {
            Self::Shared { reader, .. } => {
                reader.stay_awake();
                reader.announce_core(u32::try_from(sched_getcpu()).ok());
            }
            Self::Socket(socket) => socket.stay_awake(),
        }
    }

    pub fn other_ends_core(&self) -> Option<usize> {
        let Self::Shared { writer, .. } = self else { return None };
        writer.reader_core().map(|core| core as usize)
    }

    pub fn position(&self) -> u32 {
        match self {
            Self::Shared { reader, .. } => reader.position(),
            Self::Socket(socket) => socket.position,
        }
    }

    #[inline]
    pub fn socket(&self) -> Option<&Socket> {
        if let Self::Socket(socket) = self { Some(socket) } else { None }
    }
}
