//! Limits what h2 reads and writes in one round. By itself, h2 goes on until the socket would block.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::bounds::{Budget, Held, Priority};
use crate::limits::UNANSWERED_FRAMES;
use crate::rpc::sockets::Connection;

/// One round moves about this much in each direction.
const ROUND_BYTES: usize = 1 << 20;
/// Handling a frame, or making a system call, takes about as long as copying this many bytes.
const FRAME_COST: usize = 4 << 10;
/// One read goes no further than this past the current frame, which bounds the frames that it brings.
const READ_AHEAD_BYTES: usize = (16 << 10) + 2 * FRAME_HEADER_BYTES;
const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
/// h2 may keep this much for a frame, until it has written the answer.
const ANSWER_BYTES: usize = 1 << 10;

pub struct Pace(Mutex<State>);

struct State {
    round: Round,
    last_read: Instant,
    /// This pays for the frames that have arrived since h2 last wrote all that it had.
    unanswered: Held,
    /// The peer is not reading, so the daemon does not read either.
    is_paused: bool,
}

#[derive(Default)]
struct Round {
    read_cost: usize,
    write_cost: usize,
    frames: usize,
    /// A read or a write was refused, and so nothing will wake the task for it.
    is_cut_short: bool,
    has_unwritten: bool,
}

impl Pace {
    pub fn new(budget: &Arc<Budget>) -> Self {
        let (round, last_read, unanswered) = (Round::default(), Instant::now(), budget.nothing());
        Self(Mutex::new(State { round, last_read, unanswered, is_paused: false }))
    }

    pub fn begin_round(&self) {
        self.0.lock().round = Round::default();
    }

    /// Returns whether the next round should start without waiting for the socket.
    pub fn end_round(&self) -> bool {
        let State { round, last_read, unanswered, is_paused } = &mut *self.0.lock();
        if round.read_cost > 0 {
            *last_read = Instant::now();
        }
        if !round.has_unwritten {
            unanswered.shrink_to(0);
            return std::mem::take(is_paused) || round.is_cut_short;
        }
        if round.frames > 0 {
            *is_paused = unanswered.grow(round.frames * ANSWER_BYTES, Priority::Urgent).is_err()
                || unanswered.bytes() >= UNANSWERED_FRAMES.most * ANSWER_BYTES;
        }
        round.is_cut_short
    }

    pub fn silent_for(&self) -> Duration {
        self.0.lock().last_read.elapsed()
    }
}

pub struct Paced {
    socket: Connection,
    pace: Arc<Pace>,
    frames: Frames,
}

impl Paced {
    pub fn new(socket: Connection, pace: Arc<Pace>) -> Self {
        Self { socket, pace, frames: Frames { left: PREFACE_BYTES, ..Frames::default() } }
    }

    fn write(
        &mut self,
        write: impl FnOnce(Pin<&mut Connection>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let round = &mut self.pace.0.lock().round;
        let is_over = round.write_cost >= ROUND_BYTES;
        let written = if is_over { Poll::Pending } else { write(Pin::new(&mut self.socket)) };
        round.is_cut_short |= is_over;
        round.has_unwritten |= written.is_pending();
        if let Poll::Ready(Ok(bytes @ 1..)) = written {
            round.write_cost += bytes + FRAME_COST;
        }
        written
    }
}

/// Follows the boundaries of the frames that are read.
#[derive(Default)]
struct Frames {
    /// The bytes up to the next header.
    left: usize,
    /// The length at the start of a header, and how many of its three bytes have arrived.
    length: (usize, usize),
}

impl Frames {
    /// Returns the number of frames that begin in `bytes`.
    fn count(&mut self, mut bytes: &[u8]) -> usize {
        let mut count = 0;
        while let Some([byte, rest @ ..]) = bytes.get(self.left..) {
            (bytes, self.left) = (rest, 0);
            self.length = (self.length.0 << 8 | usize::from(*byte), self.length.1 + 1);
            if self.length.1 == 3 {
                self.left = std::mem::take(&mut self.length).0 + FRAME_HEADER_BYTES - 3;
                count += 1;
            }
        }
        self.left -= bytes.len();
        count
    }
}

impl AsyncRead for Paced {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, pace, frames } = self.get_mut();
        let State { round, is_paused, .. } = &mut *pace.0.lock();
        round.is_cut_short |= round.read_cost >= ROUND_BYTES;
        if *is_paused || round.read_cost >= ROUND_BYTES {
            return Poll::Pending;
        }
        let (start, most) = (buffer.filled().len(), frames.left + READ_AHEAD_BYTES);
        ready!(Pin::new(&mut socket.take(most as u64)).poll_read(context, buffer))?;
        let arrived = &buffer.filled()[start..];
        let count = frames.count(arrived);
        round.frames += count;
        round.read_cost += arrived.len() + count * FRAME_COST;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Paced {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.write(|socket| socket.poll_write(context, data))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(|socket| socket.poll_write_vectored(context, data))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.socket).poll_flush(context);
        self.pace.0.lock().round.has_unwritten |= flushed.is_pending();
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_counted_however_they_are_split() {
        let frame =
            |length: u32| [&length.to_be_bytes()[1..], &vec![7; 6 + length as usize]].concat();
        let bytes = [0, 300, 0, 1, 70_000].map(frame).concat();
        for size in (1..40).chain([bytes.len()]) {
            let mut frames = Frames::default();
            assert_eq!(bytes.chunks(size).map(|it| frames.count(it)).sum::<usize>(), 5);
            assert_eq!((frames.left, frames.length), (0, (0, 0)));
        }
    }
}
