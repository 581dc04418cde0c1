//! The client's half of one `Submit` call or ring: credits, and matching results to commands.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use npud_proto::MAX_MESSAGE_BYTES;
use npud_proto::v1::{self as pb, command::Kind};
use npud_ring::{Channel, ClientMessage, Corrupt, Spinner};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, oneshot};

use crate::command::{Command, Output};
use crate::connection::handle::Handle;
use crate::connection::room::{Class, Permit, Room};
use crate::rings::spin_time;
use crate::stream::link::Link;
use crate::{Error, Reason, Result};

/// A remote ring sends its queued commands when they have this size, even if more are about to follow.
const PACKET_BYTES: u64 = 8 << 10;
/// Otherwise it sends them after this long. With no delay, a background task on another thread would
/// send each command by itself, and the caller would wait for each of those system calls.
const GATHERING_TIME: Duration = Duration::from_micros(50);
/// The bytes that a batch adds to the encoding of its commands.
const FRAMING_BYTES: u64 = 64;

/// A command of this size needs room in its client too, because credits bound only one stream.
const LARGE_BYTES: u64 = 4 << 10;

pub(crate) type Reply = oneshot::Sender<Result<Output>>;

pub(crate) struct Submission {
    state: Mutex<State>,
    /// Notified when credit returns or the stream fails.
    changed: Notify,
    /// Tells a ring's background task that the ring has ended.
    pub ending: Notify,
    pub external_id: AtomicU64,
}

struct State {
    link: Link,
    credits: pb::Credits,
    /// The commands that have not ended. The last of them has the number `numbered`.
    unfinished: VecDeque<Unfinished>,
    /// Each value is dropped when the command with its number has ended.
    kept: VecDeque<(u64, Arc<dyn Send + Sync>)>,
    unfinished_bytes: u64,
    numbered: u64,
    /// The number of the newest command that waits, or 0.
    newest_wait: u64,
    failure: Option<Error>,
    /// The call has ended, so the failure is permanent.
    ended: bool,
    /// Set when a command with a result is queued, and cleared when a spin times out.
    may_spin: bool,
    spinner: Spinner,
}

struct Unfinished {
    bytes: u64,
    uses: Vec<Arc<Handle>>,
    permit: Option<Permit>,
    reply: Option<Reply>,
}

impl Submission {
    pub fn new(link: Link) -> Arc<Self> {
        let state = State {
            link,
            credits: pb::Credits::default(),
            unfinished: VecDeque::new(),
            kept: VecDeque::new(),
            unfinished_bytes: 0,
            numbered: 0,
            newest_wait: 0,
            failure: None,
            ended: false,
            may_spin: false,
            spinner: Spinner::default(),
        };
        let (changed, ending, external_id) = Default::default();
        Arc::new(Self { state: Mutex::new(state), changed, ending, external_id })
    }

    pub fn has_ring(&self) -> bool {
        self.state.lock().link.ring().is_some()
    }

    pub fn has_local_ring(&self) -> bool {
        self.state.lock().link.ring().is_some_and(|ring| !ring.is_remote())
    }

    pub fn keep_until_done(&self, value: Arc<dyn Send + Sync>) {
        let mut state = self.state.lock();
        if !state.unfinished.is_empty() {
            let newest = state.numbered;
            state.kept.push_back((newest, value));
        }
    }

    pub fn is_idle(&self) -> bool {
        let mut state = self.state.lock();
        if !state.unfinished.is_empty() {
            self.drain_ring(&mut state);
        }
        state.unfinished.is_empty()
    }

    /// Queues a command once there is credit for it, and calls `on_queued` in the same step.
    pub async fn push(
        &self,
        room: &Room,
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
            return Err(Error::new(Reason::OverLimit, message));
        }
        // A caller that never has to wait would otherwise starve the connection's task.
        tokio::task::coop::consume_budget().await;
        let is_wait = matches!(
            command.kind,
            Some(
                Kind::Wait(_)
                    | Kind::WaitMany(_)
                    | Kind::WaitEvent(_)
                    | Kind::Barrier(_)
                    | Kind::Replay(_)
            )
        );
        let (mut changed, mut permit) = (pin!(None), None);
        loop {
            {
                let mut state = self.state.lock();
                if let Some(failure) = &state.failure {
                    return Err(failure.clone());
                }
                let has_credit = (state.unfinished.len() as u64) < state.credits.commands
                    && state.unfinished_bytes + bytes <= state.credits.bytes;
                // A command that waits for credit holds no room.
                let permit = permit.take();
                if has_credit && (bytes < LARGE_BYTES || permit.is_some()) {
                    state.may_spin |= reply.is_some();
                    state.add(Unfinished { bytes, uses, permit, reply });
                    self.send(&mut state, ClientMessage::Command(command), bytes);
                    if is_wait {
                        state.newest_wait = state.numbered;
                    }
                    on_queued();
                    return Ok(());
                }
                changed.set((!has_credit).then(|| self.changed.notified()));
            }
            match changed.as_mut().as_pin_mut() {
                Some(changed) => changed.await,
                None => permit = Some(Box::pin(self.take_room(room, bytes)).await),
            }
        }
    }

    /// Other streams may fill the shared room while they wait for this stream, so an idle stream
    /// has other room.
    async fn take_room(&self, room: &Room, bytes: u64) -> Permit {
        let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
        let class = match &*self.state.lock() {
            state if state.newest_wait > state.numbered - state.unfinished.len() as u64 => {
                Class::Blocked(bytes)
            }
            _ => Class::Queued(bytes),
        };
        let when_idle = async {
            loop {
                let changed = self.changed.notified();
                if self.state.lock().unfinished.is_empty() {
                    return room.take(Class::First(bytes)).await;
                }
                changed.await;
            }
        };
        tokio::select! {
            biased;
            permit = room.take(class) => permit,
            permit = when_idle => permit,
        }
    }

    fn send(&self, state: &mut State, message: ClientMessage, bytes: u64) {
        let next_number = state.numbered + 1;
        state.numbered += u64::from(matches!(message, ClientMessage::Command(_)));
        // Behind unfinished work, a command with no result can share a packet with the next ones.
        let may_wait = matches!(message, ClientMessage::Command(_))
            && state.unfinished.len() > 1
            && state.unfinished.back().is_some_and(|newest| newest.reply.is_none());
        let is_gathering = |ring: &&mut Channel| {
            may_wait && ring.is_remote() && ring.unwritten_bytes() as u64 + bytes < PACKET_BYTES
        };
        if let Some(ring) = state.link.ring().filter(is_gathering)
            && (!ring.is_flushed() || ring.ring_after(GATHERING_TIME))
        {
            return ring.queue(&message);
        }
        match state.link.send(message, bytes, next_number) {
            Ok(true) => {}
            Ok(false) => self.drain_ring(state),
            Err(problem) => self.end_locked(state, problem.into()),
        }
    }

    pub fn poll_batch(&self, context: &Context<'_>) -> Poll<Option<pb::SubmitRequest>> {
        self.state.lock().link.poll_batch(context)
    }

    pub fn receive(&self, response: pb::SubmitResponse) {
        self.state.lock().receive(response);
        self.changed.notify_waiters();
    }

    /// Call this when the ring's doorbell has rung.
    pub fn on_doorbell(&self) {
        self.drain_ring(&mut self.state.lock());
    }

    /// Sends and receives as much as possible through the ring, and then requests the doorbell.
    fn drain_ring(&self, state: &mut State) {
        loop {
            self.exchange(state);
            if state.link.ring().is_none_or(|ring| ring.may_sleep()) {
                return;
            }
        }
    }

    fn exchange(&self, state: &mut State) {
        match state.exchange() {
            Ok(true) => self.changed.notify_waiters(),
            Ok(false) => {}
            Err(problem) => self.end_locked(state, problem.into()),
        }
    }

    /// Polls the ring briefly, because a sleep and a wake-up cost more than a short command does.
    pub fn spin_until(&self, is_done: impl Fn() -> bool) {
        let mut state = self.state.lock();
        let start = Instant::now();
        let may_spin = state.may_spin && !state.spinner.is_contended(start);
        let Some(ring) = state.link.ring().filter(|_| may_spin) else { return };
        ring.stay_awake();
        let spin_time = spin_time(ring);
        let mut spinner = std::mem::take(&mut state.spinner);
        loop {
            self.exchange(&mut state);
            if is_done() {
                break;
            }
            let now = Instant::now();
            if now - start > spin_time {
                state.may_spin = false;
                break;
            }
            MutexGuard::unlocked(&mut state, || spinner.pause(now));
        }
        spinner.end_wait();
        state.spinner = spinner;
        self.drain_ring(&mut state);
    }

    pub fn end(&self, cause: Error) {
        self.end_locked(&mut self.state.lock(), cause);
    }

    fn end_locked(&self, state: &mut State, cause: Error) {
        if !std::mem::replace(&mut state.ended, true) {
            state.link.end();
            self.ending.notify_one();
            state.fail(cause);
        }
        self.changed.notify_waiters();
    }

    pub fn close(&self) {
        self.cancel();
        self.send(&mut self.state.lock(), ClientMessage::Close, 0);
    }

    /// The cancel is sent in order with the commands, so it cannot overtake an acknowledgement.
    pub fn cancel(&self) {
        let mut state = self.state.lock();
        if state.failure.is_none() {
            self.send(&mut state, ClientMessage::Cancel, 0);
        }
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
        self.send(&mut state, ClientMessage::Acknowledge, 0);
        Some(failure)
    }
}

impl State {
    /// If two consecutive commands use the same handles, only the later one must hold them, because it
    /// ends last. That leaves less to release between the end of a burst and its reply.
    #[inline]
    fn add(&mut self, command: Unfinished) {
        let later = || command.uses.iter().map(Arc::as_ptr);
        if let Some(earlier) = self.unfinished.back_mut()
            && earlier.uses.iter().map(Arc::as_ptr).eq(later())
        {
            earlier.uses = Vec::new();
        }
        self.unfinished_bytes += command.bytes;
        self.unfinished.push_back(command);
    }

    /// Returns whether a response arrived.
    fn exchange(&mut self) -> std::result::Result<bool, Corrupt> {
        let mut received = false;
        while let Some(ring) = self.link.ring() {
            if !ring.is_flushed() {
                ring.flush()?;
            }
            let Some(response) = ring.receive()? else { break };
            self.receive(response);
            received = true;
        }
        Ok(received)
    }

    fn receive(&mut self, response: pb::SubmitResponse) {
        self.credits = response.credits.unwrap_or(self.credits);
        while self.kept.pop_front_if(|(number, _)| *number <= response.completed_through).is_some()
        {
        }
        let mut results = response.results.into_iter().peekable();
        let oldest = self.numbered + 1 - self.unfinished.len() as u64;
        for number in oldest..=response.completed_through {
            let Some(Unfinished { bytes, uses, permit, reply }) = self.unfinished.pop_front()
            else {
                break;
            };
            self.unfinished_bytes -= bytes;
            drop((uses, permit));
            let output =
                results.next_if(|result| result.number == number).and_then(|result| result.value);
            if let Some(reply) = reply {
                let _ = reply.send(Ok(output));
            }
        }
        if let Some(failure) = response.failure {
            self.fail(failure.into());
        }
    }

    /// Unsent commands are still sent. The daemon drops them, but both ends must count them.
    fn fail(&mut self, error: Error) {
        self.kept.clear();
        // All the handles are dropped before any caller learns of the failure.
        let replies: Vec<_> = self.unfinished.drain(..).filter_map(|it| it.reply).collect();
        for reply in replies {
            let _ = reply.send(Err(error.clone()));
        }
        self.unfinished_bytes = 0;
        self.failure = Some(error);
    }
}
