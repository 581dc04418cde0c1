//! A lease's ring of calls on one chip. The chip's worker reads the requests and runs the calls
//! itself, so a call that needs no side thread passes through no other thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_proto::v1::{self as pb, command::Kind};
use npud_ring::calls::{self, Action, MOST_CALLS, Reply, Request};
use npud_ring::{Channel, Wakeup};
use parking_lot::Mutex;
use tokio::runtime::Handle as Runtime;
use tokio::sync::SetOnce;

use crate::broker::command::{corrupt, execute_without_spinning};
use crate::broker::{Call, Peer};
use crate::device::{Chip, Feed, Workers};
use crate::error::{Because, Error, Reason, Result};
use crate::metrics::Method;
use crate::rpc::caller::Api;

/// One pump takes requests for about this long.
const TURN: Duration = Duration::from_micros(100);
/// A client that keeps to its limit on calls leaves less than this unread.
const MOST_UNREAD_BYTES: usize = 2 * MOST_CALLS * calls::MOST_BYTES;

struct Ring {
    /// This is `None` after the ring has ended.
    state: Mutex<Option<State>>,
    workers: Workers,
    device: u32,
    /// Whether the worker is polling the ring, or has been asked to.
    watched: AtomicBool,
    /// One of the calls can continue.
    is_woken: AtomicBool,
    broken: SetOnce<Error>,
}

struct State {
    api: Arc<Api>,
    peer: Arc<Peer>,
    lease: u64,
    channel: Channel,
    /// The calls' timers and tasks need this.
    runtime: Runtime,
    unfinished: Vec<(u64, BoxFuture<'static, Result<Reply>>)>,
    methods: HashMap<&'static str, Arc<Method>, foldhash::fast::RandomState>,
    waker: Waker,
    asked_for_doorbell: bool,
}

/// Serves the ring to its end, or until `cut` ends.
pub async fn serve(
    api: Arc<Api>,
    call: Call,
    chip: &Chip,
    channel: Channel,
    cut: impl Future<Output = Error>,
) {
    let (doorbell, replaced) = (channel.doorbell(), call.lease.begin_call_ring(chip.id));
    let ring = Arc::new(Ring {
        state: Mutex::default(),
        workers: call.lease.group.workers.clone(),
        device: chip.id,
        watched: AtomicBool::new(false),
        is_woken: AtomicBool::new(false),
        broken: SetOnce::new(),
    });
    *ring.state.lock() = Some(State {
        api,
        peer: call.peer.clone(),
        lease: call.lease.id,
        channel,
        runtime: Runtime::current(),
        unfinished: Vec::new(),
        methods: HashMap::default(),
        waker: ring.clone().into(),
        asked_for_doorbell: false,
    });
    let answer_doorbell = async {
        ring.wake_by_ref();
        while let Wakeup::Rang = doorbell.wait().await {
            ring.wake_by_ref();
        }
        Error::caller_left()
    };
    let cause = tokio::select! {
        cause = answer_doorbell => cause,
        cause = call.lease.ended.wait() => cause.clone(),
        cause = ring.broken.wait() => cause.clone(),
        cause = chip.health.stuck() => cause,
        cause = cut => cause,
        () = replaced.cancelled() => Reason::Cancelled.because("a newer ring has replaced this one"),
    };
    let state = ring.state.lock().take();
    if let Some(State { channel, unfinished, .. }) = state {
        drop((unfinished, call));
        channel.close(Some((&cause).into())).await;
    }
}

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, Ordering::SeqCst);
        if !self.watched.swap(true, Ordering::SeqCst) {
            self.workers.watch(self.device, self.clone());
        }
    }
}

impl Feed for Ring {
    fn pump(&self, _is_busy: bool) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let Some(state) = state.as_mut().filter(|_| !self.broken.initialized()) else {
            return false;
        };
        let is_woken =
            self.is_woken.load(Ordering::Relaxed) && self.is_woken.swap(false, Ordering::SeqCst);
        state.pump(is_woken).unwrap_or_else(|error| self.broken.set(error).is_ok())
    }

    fn release(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let Some(state) = state.as_mut().filter(|_| !self.broken.initialized()) else {
            return true;
        };
        self.watched.store(false, Ordering::SeqCst);
        state.asked_for_doorbell = true;
        let is_quiet = !self.is_woken.load(Ordering::SeqCst) && state.channel.may_sleep();
        is_quiet || self.watched.swap(true, Ordering::SeqCst)
    }

    fn client_core(&self) -> Option<usize> {
        self.state.try_lock()?.as_ref()?.channel.other_ends_core()
    }
}

impl State {
    /// Returns whether anything has moved.
    fn pump(&mut self, is_woken: bool) -> Result<bool> {
        if std::mem::take(&mut self.asked_for_doorbell) {
            self.channel.stay_awake();
        }
        let (position, mut began) = (self.channel.position(), None);
        if is_woken {
            self.continue_calls();
        }
        // A reply is written before the next read, which is a system call on a remote ring.
        let mut moved = !self.channel.is_flushed() && self.channel.flush()?;
        while let Some(request) = self.next_request()? {
            let began = *began.get_or_insert_with(std::time::Instant::now);
            self.start(request)?;
            moved = true;
            if self.channel.unparsed_bytes() == 0 || began.elapsed() > TURN {
                self.channel.flush()?;
                break;
            }
        }
        if self.channel.unwritten_bytes() > MOST_UNREAD_BYTES {
            return Err(corrupt("it sends calls and does not read their replies"));
        }
        Ok(moved || self.channel.position() != position)
    }

    fn next_request(&mut self) -> Result<Option<Request>> {
        let is_complete = self.channel.next_length()?.is_some();
        if self.channel.large_entry_bytes() > 0 {
            return Err(corrupt("a call is too large"));
        }
        Ok(if is_complete { self.channel.receive()? } else { None })
    }

    fn continue_calls(&mut self) {
        let (_entered, mut context) = (self.runtime.enter(), Context::from_waker(&self.waker));
        self.unfinished.retain_mut(|(id, call)| {
            let polled = call.poll_unpin(&mut context);
            polled.map(|outcome| reply(&mut self.channel, *id, outcome)).is_pending()
        });
    }

    fn start(&mut self, Request { id, action }: Request) -> Result<()> {
        let runtime = self.runtime.clone();
        let _entered = runtime.enter();
        let (name, work) = match action {
            Some(Action::Allocate(request)) if !request.shareable => {
                ("allocate", Work::Allocate(request))
            }
            Some(Action::Free(buffer)) => ("free", Work::Free(buffer)),
            Some(Action::Run(pb::Command { kind: Some(kind), .. })) => {
                let unsuitable = || corrupt("a command does not suit a ring of calls");
                (calls::method_of(&kind).ok_or_else(unsuitable)?, Work::Run(kind))
            }
            Some(Action::Cancel(())) => {
                if let Some(index) = self.unfinished.iter().position(|(other, _)| *other == id) {
                    drop(self.unfinished.remove(index));
                    reply(&mut self.channel, id, Err(Error::caller_left()));
                }
                return Ok(());
            }
            _ => return Err(corrupt("a call does not suit a ring of calls")),
        };
        if self.unfinished.len() == MOST_CALLS {
            return Err(corrupt("it holds too many calls"));
        }
        let method =
            self.methods.entry(name).or_insert_with(|| Arc::new(Method::named(name))).clone();
        let mut call =
            answer(self.api.clone(), self.peer.clone(), self.lease, method, work).boxed();
        match call.poll_unpin(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(outcome) => reply(&mut self.channel, id, outcome),
            Poll::Pending => self.unfinished.push((id, call)),
        }
        Ok(())
    }
}

fn reply(channel: &mut Channel, id: u64, outcome: Result<Reply>) {
    let failed = |error: Error| Reply { error: Some((&error).into()), ..Reply::default() };
    channel.queue(&Reply { id, ..outcome.unwrap_or_else(failed) });
}

#[allow(clippy::large_enum_variant)]
enum Work {
    Allocate(pb::AllocateRequest),
    Free(u64),
    Run(Kind),
}

/// The call is checked, counted and traced as its RPC would be.
async fn answer(
    api: Arc<Api>,
    peer: Arc<Peer>,
    lease: u64,
    method: Arc<Method>,
    work: Work,
) -> Result<Reply> {
    let (began, caller) = (method.begin(), api.caller(peer, Some(lease), 0));
    let exit = caller.enter(method.name);
    let outcome = async {
        caller.peer.check_accepted(method.name)?;
        let (call, mut reply) = (caller.call()?, Reply::default());
        match work {
            Work::Allocate(request) => reply.buffer = api.0.memory.allocate(&call, request).await?,
            Work::Free(buffer) => api.0.memory.free(&call, buffer)?,
            Work::Run(kind) => {
                let value = execute_without_spinning(&call, kind).await?.into_value();
                reply.result = Some(pb::CommandResult { number: 0, value });
            }
        }
        Result::Ok(reply)
    };
    let outcome = outcome.await;
    method.end(began, outcome.as_ref().err());
    exit.end(outcome.as_ref().err());
    outcome
}
