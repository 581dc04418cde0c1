//! The messages of one request. They are taken from h2 as they arrive, so that each byte that waits
//! in the daemon is charged. The stream's window opens again only as the messages are used.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt};
use h2::RecvStream;
use parking_lot::Mutex;

use super::{Data, Shared};
use crate::bounds::wire::malformed;
use crate::bounds::{Budget, Held, Priority};
use crate::error::{Because, Error, Reason, Result};
use crate::limits::Limit;

/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;
/// The largest size of a field's key and length together.
const FIELD_HEADER_BYTES: usize = 6;
/// A smaller frame is copied, because a slice of it could keep a much larger buffer alive.
const MIN_SHARED_BYTES: usize = 128 << 10;
/// The memory of a waiting message, without its bytes.
const MESSAGE_BYTES: usize = 256;
/// One frame can hold 200,000 empty messages, so one poll takes at most this many steps.
const STEPS_PER_POLL: usize = 256;

pub fn prefix(length: usize) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes();
    [0, a, b, c, d]
}

/// How the messages of a call are received.
#[derive(Clone, Copy)]
pub struct Terms {
    pub priority: Priority,
    pub size: Limit,
    /// A message may be in two parts, so that its data is not copied.
    pub may_split: bool,
}

/// The end that takes frames from h2.
pub struct Receiver(Arc<Mutex<State>>);

/// The end that the call's handler reads. The stream ends after an error.
pub struct Messages(Arc<Mutex<State>>);

struct State {
    stream: RecvStream,
    connection: Arc<Shared>,
    budget: Arc<Budget>,
    terms: Terms,
    /// What is left of the newest frame.
    arrived: Bytes,
    /// The start of the next prefix or message.
    gathered: Vec<u8>,
    /// The length of the next message and its charge, once its prefix has arrived.
    announced: Option<(usize, Held)>,
    complete: VecDeque<Data>,
    /// The bytes of the stream's window that have not been given back.
    owed: usize,
    /// After the end, anything more that arrives is dropped.
    end: Option<Result<()>>,
    is_closed: bool,
    reader: Option<Waker>,
}

pub fn receive(
    stream: RecvStream,
    connection: Arc<Shared>,
    budget: Arc<Budget>,
    terms: Terms,
) -> (Receiver, Messages) {
    let (arrived, gathered, announced, complete, owed, end, is_closed, reader) = Default::default();
    let state = Arc::new(Mutex::new(State {
        stream,
        connection,
        budget,
        terms,
        arrived,
        gathered,
        announced,
        complete,
        owed,
        end,
        is_closed,
        reader,
    }));
    (Receiver(state.clone()), Messages(state))
}

impl Receiver {
    /// The caller polls its handler next, so a reader in the same task is not woken.
    pub fn poll(&self, context: &mut Context<'_>) {
        let mut state = self.0.lock();
        if (0..STEPS_PER_POLL).all(|_| state.step(context)) {
            context.waker().wake_by_ref();
        }
        state.open_window(0);
        if (!state.complete.is_empty() || state.end.is_some())
            && let Some(reader) = state.reader.take()
            && !reader.will_wake(context.waker())
        {
            reader.wake();
        }
    }
}

/// A handler in another task must not take a cancelled call for a complete one.
impl Drop for Receiver {
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) > 1 {
            let mut state = self.0.lock();
            state.fail(Error::caller_left());
            state.reader.take().into_iter().for_each(Waker::wake);
        }
    }
}

impl State {
    /// Returns whether there may be more to do.
    fn step(&mut self, context: &mut Context<'_>) -> bool {
        if !self.arrived.is_empty() {
            self.gather().unwrap_or_else(|error| self.fail(error));
            return true;
        }
        if self.is_closed {
            return false;
        }
        let Poll::Ready(frame) = self.stream.poll_data(context) else { return false };
        self.is_closed = !matches!(frame, Some(Ok(_)));
        match frame {
            Some(Ok(frame)) => {
                self.owed += frame.len();
                self.connection.parked_bytes.fetch_add(frame.len(), Relaxed);
                if self.end.is_none() && !frame.is_empty() {
                    self.arrived = frame;
                }
            }
            _ if self.end.is_some() => {}
            Some(Err(error)) => self.fail(Reason::Cancelled.because(error.to_string())),
            None if self.announced.is_none() && self.gathered.is_empty() => self.end = Some(Ok(())),
            None => self.end_with(malformed("could not decode the last message: it is cut short")),
        }
        true
    }

    /// Takes the bytes of at most one message from `arrived`.
    fn gather(&mut self) -> Result<()> {
        let (length, held) = match self.announced.take() {
            Some(announced) => announced,
            None => {
                let part = self.take(PREFIX_BYTES - self.gathered.len());
                self.gathered.extend_from_slice(&part);
                let [flag, a, b, c, d] = self.gathered[..] else { return Ok(()) };
                self.gathered.clear();
                match self.length(flag, u32::from_be_bytes([a, b, c, d])) {
                    Ok(length) => (length, self.charge(length)?),
                    Err(error) => {
                        self.end_with(error);
                        return Ok(());
                    }
                }
            }
        };
        let (before, missing) = (self.gathered.len(), length - self.gathered.len());
        let part = self.take(missing);
        let most_before = if self.terms.may_split { FIELD_HEADER_BYTES } else { 0 };
        if part.len() == missing && missing >= MIN_SHARED_BYTES && before <= most_before {
            let header = Bytes::from(std::mem::take(&mut self.gathered));
            self.complete.push_back(header.chain(Held::attach(held, part)));
            return Ok(());
        }
        if before + part.len() > FIELD_HEADER_BYTES {
            self.gathered.reserve_exact(missing);
        }
        self.gathered.extend_from_slice(&part);
        if part.len() < missing {
            self.announced = Some((length, held));
        } else {
            let message = Held::attach(held, std::mem::take(&mut self.gathered));
            self.complete.push_back(Bytes::new().chain(message));
        }
        Ok(())
    }

    fn take(&mut self, most: usize) -> Bytes {
        match most < self.arrived.len() {
            true => self.arrived.split_to(most),
            false => std::mem::take(&mut self.arrived),
        }
    }

    fn length(&self, flag: u8, length: u32) -> Result<usize> {
        match flag {
            0 => self.terms.size.check(length),
            _ => Err(malformed("could not decode a message marked as compressed")),
        }
    }

    fn charge(&self, length: usize) -> Result<Held> {
        let is_first = self.complete.is_empty();
        let priority = if is_first { self.terms.priority } else { Priority::Ordinary };
        self.budget.charge(length + MESSAGE_BYTES, priority.for_size(length))
    }

    /// The reader gets the error after the messages that are complete.
    fn end_with(&mut self, error: Error) {
        (self.arrived, self.gathered, self.announced) = Default::default();
        self.end = Some(Err(error));
    }

    /// The reader gets the error next.
    fn fail(&mut self, error: Error) {
        self.complete = VecDeque::new();
        self.end_with(error);
        self.open_window(0);
    }

    /// Gives back `used` bytes. A reader that has no message gets the whole window.
    fn open_window(&mut self, used: usize) {
        let bytes = if self.complete.is_empty() { self.owed } else { used.min(self.owed) };
        if bytes > 0 {
            self.owed -= bytes;
            self.connection.parked_bytes.fetch_sub(bytes, Relaxed);
            // This fails only if the stream has ended.
            let _ = self.stream.flow_control().release_capacity(bytes);
        }
    }
}

impl Messages {
    /// Returns the message of a unary request, once the request has ended.
    pub async fn only(&mut self) -> Result<Bytes> {
        let missing = || Err(malformed("the request has no message"));
        let (_, message) = self.next().await.unwrap_or_else(missing)?.into_inner();
        while self.next().await.transpose()?.is_some() {}
        Ok(message)
    }
}

impl Stream for Messages {
    type Item = Result<Data>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut state = self.0.lock();
        if let Some(message) = state.complete.pop_front() {
            if state.complete.is_empty() {
                state.complete.shrink_to(16);
            }
            state.open_window(PREFIX_BYTES + message.remaining());
            return Poll::Ready(Some(Ok(message)));
        }
        match &mut state.end {
            Some(end) => Poll::Ready(std::mem::replace(end, Ok(())).err().map(Err)),
            None => {
                state.reader = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        (state.complete, state.arrived, state.gathered, state.announced) = Default::default();
        (state.end, state.reader) = (Some(Ok(())), None);
        state.open_window(0);
    }
}
