//! The client's half of one `Submit` call: batching, credits, and matching results to commands.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};

use npud_proto::MAX_MESSAGE_BYTES;
use npud_proto::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::command::{Command, Output};
use crate::handle::Handle;
use crate::{Error, ErrorKind, Result};

/// A batch grows until the connection takes it, or until it is this large.
const BATCH_BYTES: u64 = 64 << 10;
/// What a batch adds to its commands' own encoding.
const FRAMING_BYTES: u64 = 64;

pub(crate) type Reply = oneshot::Sender<Result<Output>>;

#[derive(Default)]
pub(crate) struct Submission {
    state: Mutex<State>,
    /// Credit has returned, or the stream has failed.
    changed: Notify,
    pub external_id: AtomicU64,
}

#[derive(Default)]
struct State {
    unsent: VecDeque<pb::SubmitRequest>,
    newest_batch_bytes: u64,
    sender: Option<Waker>,
    credits: pb::Credits,
    /// The commands that have not ended, of which the last has the number `numbered`.
    unfinished: VecDeque<Unfinished>,
    unfinished_bytes: u64,
    numbered: u64,
    failure: Option<Error>,
    /// The call is over, so the failure is for good.
    ended: bool,
    /// Nothing follows what is unsent.
    closed: bool,
}

struct Unfinished {
    bytes: u64,
    _uses: Vec<Arc<Handle>>,
    reply: Option<Reply>,
}

impl Submission {
    pub fn new(stream: u64) -> Arc<Self> {
        let submission = Self::default();
        submission
            .state
            .lock()
            .unsent
            .push_back(pb::SubmitRequest { stream, ..Default::default() });
        Arc::new(submission)
    }

    /// Queues a command once there is credit for it, and calls `on_queued` in the same step.
    pub async fn push(
        &self,
        Command { kind, uses }: Command,
        reply: Option<Reply>,
        on_queued: impl FnOnce(),
    ) -> Result<()> {
        let command =
            pb::Command { kind: Some(kind), external_id: self.external_id.load(Ordering::Relaxed) };
        let bytes = command.credit_bytes();
        if bytes + FRAMING_BYTES > MAX_MESSAGE_BYTES as u64 {
            let message =
                format!("the command's {bytes} bytes are over the limit of {MAX_MESSAGE_BYTES}");
            return Err(Error::new(ErrorKind::ResourceExhausted, "OVER_LIMIT", message));
        }
        // A caller that never has to wait would otherwise starve the connection's task.
        tokio::task::coop::consume_budget().await;
        loop {
            let changed = self.changed.notified();
            {
                let mut state = self.state.lock();
                if let Some(failure) = &state.failure {
                    return Err(failure.clone());
                }
                if (state.unfinished.len() as u64) < state.credits.commands
                    && state.unfinished_bytes + bytes <= state.credits.bytes
                {
                    state.queue(command, Unfinished { bytes, _uses: uses, reply });
                    on_queued();
                    return Ok(());
                }
            }
            changed.await;
        }
    }

    pub fn poll_batch(&self, context: &Context<'_>) -> Poll<Option<pb::SubmitRequest>> {
        let mut state = self.state.lock();
        match state.unsent.pop_front() {
            None if !state.ended && !state.closed => {
                state.sender = Some(context.waker().clone());
                Poll::Pending
            }
            batch => Poll::Ready(batch),
        }
    }

    pub fn receive(&self, response: pb::SubmitResponse) {
        let mut state = self.state.lock();
        state.credits = response.credits.unwrap_or(state.credits);
        let mut results = response.results.into_iter().peekable();
        let oldest = state.numbered + 1 - state.unfinished.len() as u64;
        for number in oldest..=response.completed_through {
            let Some(Unfinished { bytes, reply, _uses }) = state.unfinished.pop_front() else {
                break;
            };
            state.unfinished_bytes -= bytes;
            drop(_uses);
            let output =
                results.next_if(|result| result.number == number).and_then(|result| result.value);
            if let Some(reply) = reply {
                let _ = reply.send(Ok(output));
            }
        }
        if let Some(failure) = response.failure {
            state.fail(failure.into());
        }
        drop(state);
        self.changed.notify_waiters();
    }

    pub fn end(&self, cause: Error) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.ended, true) {
            state.unsent.clear();
            state.fail(cause);
            state.wake_sender();
        }
        drop(state);
        self.changed.notify_waiters();
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.request_cancel();
        state.closed = true;
        state.wake_sender();
    }

    pub fn cancel(&self) {
        self.state.lock().request_cancel();
    }

    pub async fn failure(&self) -> Error {
        loop {
            let changed = self.changed.notified();
            if let Some(failure) = &self.state.lock().failure {
                return failure.clone();
            }
            changed.await;
        }
    }

    pub fn acknowledge(&self) -> Option<Error> {
        let mut state = self.state.lock();
        if state.ended {
            return state.failure.clone();
        }
        let failure = state.failure.take()?;
        state.start_batch(true);
        state.wake_sender();
        Some(failure)
    }
}

impl State {
    fn start_batch(&mut self, acknowledge: bool) {
        self.unsent.push_back(pb::SubmitRequest {
            first_number: self.numbered + 1,
            acknowledge,
            ..Default::default()
        });
        self.newest_batch_bytes = 0;
    }

    fn queue(&mut self, command: pb::Command, unfinished: Unfinished) {
        if self.unsent.is_empty() || self.newest_batch_bytes + unfinished.bytes > BATCH_BYTES {
            self.start_batch(false);
        }
        self.newest_batch_bytes += unfinished.bytes;
        self.unfinished_bytes += unfinished.bytes;
        self.numbered += 1;
        self.unfinished.push_back(unfinished);
        if let Some(batch) = self.unsent.back_mut() {
            batch.commands.push(command);
        }
        self.wake_sender();
    }

    /// It travels with the batches, so it cannot overtake an acknowledgement.
    fn request_cancel(&mut self) {
        if self.failure.is_none() {
            self.unsent.push_back(pb::SubmitRequest { cancel: true, ..Default::default() });
            // Later commands belong behind it, in a batch of their own.
            self.newest_batch_bytes = BATCH_BYTES;
            self.wake_sender();
        }
    }

    fn wake_sender(&mut self) {
        if let Some(sender) = self.sender.take() {
            sender.wake();
        }
    }

    /// Unsent commands are still sent, to be dropped there: both ends must count alike.
    fn fail(&mut self, error: Error) {
        for reply in self.unfinished.drain(..).filter_map(|unfinished| unfinished.reply) {
            let _ = reply.send(Err(error.clone()));
        }
        self.unfinished_bytes = 0;
        self.failure = Some(error);
    }
}
