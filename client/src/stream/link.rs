//! The transport of a stream's commands: a ring, or batches for a `Submit` call.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use npud_proto::v1 as pb;
use npud_ring::{Channel, ClientMessage, Corrupt};

/// A batch grows until the connection takes it, or until it is this large.
const BATCH_BYTES: u64 = 64 << 10;

pub(crate) enum Link {
    Ring(Channel),
    Batches(Batches),
    Ended,
}

#[derive(Default)]
pub(crate) struct Batches {
    unsent: VecDeque<pb::SubmitRequest>,
    newest_bytes: u64,
    sender: Option<Waker>,
    /// No batch follows the unsent batches.
    closed: bool,
}

impl Link {
    pub fn batches(stream: u64) -> Self {
        let first = pb::SubmitRequest { stream, ..Default::default() };
        Self::Batches(Batches { unsent: [first].into(), ..Batches::default() })
    }

    pub fn ring(&mut self) -> Option<&mut Channel> {
        match self {
            Self::Ring(ring) => Some(ring),
            _ => None,
        }
    }

    /// Returns false if part of the message still waits for space in the ring.
    pub fn send(
        &mut self,
        message: ClientMessage,
        bytes: u64,
        next_number: u64,
    ) -> Result<bool, Corrupt> {
        match self {
            Self::Ring(ring) => return ring.send(&message).map(|()| ring.is_flushed()),
            Self::Batches(batches) => batches.add(message, bytes, next_number),
            Self::Ended => {}
        }
        Ok(true)
    }

    pub fn poll_batch(&mut self, context: &Context<'_>) -> Poll<Option<pb::SubmitRequest>> {
        let Self::Batches(batches) = self else { return Poll::Ready(None) };
        match batches.unsent.pop_front() {
            None if !batches.closed => {
                batches.sender = Some(context.waker().clone());
                Poll::Pending
            }
            batch => Poll::Ready(batch),
        }
    }

    pub fn end(&mut self) {
        if let Self::Batches(mut batches) = std::mem::replace(self, Self::Ended) {
            batches.wake_sender();
        }
    }
}

impl Batches {
    fn add(&mut self, message: ClientMessage, bytes: u64, first_number: u64) {
        let empty = pb::SubmitRequest { first_number, ..Default::default() };
        match message {
            ClientMessage::Command(command) => {
                let has_room = self.newest_bytes + bytes <= BATCH_BYTES;
                match self.unsent.back_mut().filter(|batch| has_room && !batch.cancel) {
                    Some(batch) => batch.commands.push(command),
                    None => self.start(pb::SubmitRequest { commands: vec![command], ..empty }),
                }
                self.newest_bytes += bytes;
            }
            ClientMessage::Acknowledge => {
                self.start(pb::SubmitRequest { acknowledge: true, ..empty })
            }
            ClientMessage::Cancel => self.start(pb::SubmitRequest { cancel: true, ..empty }),
            ClientMessage::Close => self.closed = true,
        }
        self.wake_sender();
    }

    fn start(&mut self, batch: pb::SubmitRequest) {
        self.unsent.push_back(batch);
        self.newest_bytes = 0;
    }

    fn wake_sender(&mut self) {
        if let Some(sender) = self.sender.take() {
            sender.wake();
        }
    }
}
