//! Serves one HTTP/2 connection, and all of its calls, in one task that takes turns with the others.
//!
//! This uses `h2` directly. hyper and tonic have no setting for some of its limits, give each call a
//! task of its own, and hold bytes that nobody can be charged for.

mod call;
mod messages;
mod pacing;

use std::future::{pending, poll_fn};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_task::Runnable;
use futures_util::FutureExt;
use h2::{Ping, PingPong};
use npud_proto::http2;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

pub use self::call::{Body, Data, Incoming};
pub use self::messages::{Messages, Terms, prefix};
use self::pacing::{Pace, Paced};
use super::routes::Routes;
use super::sockets::Connection;
use crate::bounds::{Budget, Turns};
use crate::broker::Peer;
use crate::limits::{CONNECTION_CALLS, HEADER_BYTES, SPARE_CALLS};

/// h2 takes more of a stream's replies only while it holds less than this of them.
const SEND_BUFFER_BYTES: usize = 400 << 10;
/// The socket is read at least this often, so that a busy connection still answers its peer's pings.
const LONGEST_ROUND: Duration = Duration::from_millis(250);
/// The wait for a pong has this many steps. A delay in the daemon then costs the peer only one step.
const PONG_STEPS: u32 = 8;

/// What the calls of one connection share.
pub struct Shared {
    pub peer: Arc<Peer>,
    pub turns: Turns,
    /// This pays for the calls that belong to no lease.
    pub budget: Arc<Budget>,
    /// This pays for the calls that name no lease, and so use the default lease.
    pub default_budget: Arc<Budget>,
    slots: Semaphore,
    unfinished_calls: AtomicUsize,
    /// The bytes that have arrived, and still take a part of the connection's window.
    parked_bytes: AtomicUsize,
}

fn settings() -> h2::server::Builder {
    let narrow = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
    let mut builder = h2::server::Builder::new();
    builder
        .initial_window_size(http2::STREAM_WINDOW)
        .initial_connection_window_size(http2::CONNECTION_WINDOW)
        .max_frame_size(http2::FRAME_BYTES)
        .max_header_list_size(narrow(HEADER_BYTES.most))
        .max_concurrent_streams(narrow(CONNECTION_CALLS.most + SPARE_CALLS.most))
        .max_send_buffer_size(SEND_BUFFER_BYTES)
        // Each of these limits ends the connection, and a client that cancels calls can reach each.
        // `Pace` bounds the same memory instead, by reading less.
        .max_pending_accept_reset_streams(usize::MAX)
        .max_local_error_reset_streams(None)
        .data_frame_budget(usize::MAX);
    builder
}

/// Returns when the connection has closed and its calls have ended. `drain` closes it gracefully.
pub async fn serve(
    socket: Connection,
    routes: Arc<Routes>,
    keepalive_time: Duration,
    drain: CancellationToken,
) {
    let (peer, budgets) = (socket.peer(), &routes.api.0.leases.budgets);
    let shared = Arc::new(Shared {
        turns: Turns::default(),
        budget: budgets.new_for(&peer),
        default_budget: budgets.default_of(&peer),
        slots: Semaphore::new(CONNECTION_CALLS.most),
        unfinished_calls: 0.into(),
        parked_bytes: 0.into(),
        peer,
    });
    let (schedule, ready) = mpsc::unbounded_channel();
    let mut calls = Calls { shared, routes, schedule, ready, next: None };
    if let Err(error) = calls.carry(socket, keepalive_time, drain).await {
        tracing::debug!(%error, "a connection failed");
    }
    // Closing has woken every call.
    while calls.shared.unfinished_calls.load(Relaxed) > 0 {
        poll_fn(|context| calls.poll_ready(context)).await;
        calls.run_ready().await;
    }
}

struct Calls {
    shared: Arc<Shared>,
    routes: Arc<Routes>,
    schedule: mpsc::UnboundedSender<Runnable>,
    ready: mpsc::UnboundedReceiver<Runnable>,
    next: Option<Runnable>,
}

impl Calls {
    /// Each round moves a bounded amount through the socket, and then runs the calls that are ready.
    /// So the daemon reads requests no faster than it starts them.
    async fn carry(
        &mut self,
        socket: Connection,
        keepalive_time: Duration,
        drain: CancellationToken,
    ) -> Result<(), h2::Error> {
        let (shared, pace) = (self.shared.clone(), Arc::new(Pace::new(&self.shared.budget)));
        let handshake = settings().handshake(Paced::new(socket, pace.clone()));
        let Some(connection) = drain.run_until_cancelled(handshake).await else { return Ok(()) };
        let mut connection = connection?;
        // A local client is not pinged: it may be stopped in a debugger, and its process is watched.
        let pings = shared.peer.is_remote().then(|| connection.ping_pong()).flatten();
        let mut silence = pin!(until_silent(pings, &pace, keepalive_time));
        let (mut drain, mut window) = (pin!(drain.cancelled().fuse()), http2::CONNECTION_WINDOW);
        let mut poll_socket = |calls: &mut Self, context: &mut Context<'_>| {
            if drain.poll_unpin(context).is_ready() {
                connection.graceful_shutdown();
            }
            let wanted = window_beside(shared.parked_bytes.load(Relaxed));
            if std::mem::replace(&mut window, wanted) != wanted {
                connection.set_target_window_size(wanted);
            }
            pace.begin_round();
            while let Poll::Ready(accepted) = connection.poll_accept(context) {
                let Some(accepted) = accepted else { return Poll::Ready(Ok(false)) };
                let (request, respond) = accepted?;
                if let Some(call) = call::start(request, respond, &shared, &calls.routes) {
                    calls.spawn(call);
                }
            }
            let has_more = pace.end_round();
            if silence.poll_unpin(context).is_ready() {
                tracing::debug!("a peer did not answer a ping");
                return Poll::Ready(Ok(false));
            }
            let is_busy = calls.poll_ready(context).is_ready() || has_more;
            if is_busy { Poll::Ready(Ok::<_, h2::Error>(true)) } else { Poll::Pending }
        };
        while poll_fn(|context| shared.turns.timed(|| poll_socket(self, context))).await? {
            self.run_ready().await;
        }
        Ok(())
    }

    fn spawn(&self, call: impl Future<Output = ()> + Send + 'static) {
        let (shared, schedule) = (self.shared.clone(), self.schedule.clone());
        shared.unfinished_calls.fetch_add(1, Relaxed);
        let call = Box::pin(call);
        let call = async move {
            // A panic fails only its call.
            let _ = AssertUnwindSafe(call).catch_unwind().await;
            shared.unfinished_calls.fetch_sub(1, Relaxed);
        };
        let (runnable, task) = async_task::spawn(call, move |it| drop(schedule.send(it)));
        task.detach();
        runnable.schedule();
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.ready.poll_recv(context).map(|runnable| self.next = runnable)
    }

    /// A call that becomes ready meanwhile waits for the next round.
    async fn run_ready(&mut self) {
        let (turns, began) = (&self.shared.turns, Instant::now());
        for _ in 0..=self.ready.len() {
            turns.wait().await;
            if let Some(runnable) = self.next.take().or_else(|| self.ready.try_recv().ok()) {
                turns.timed(|| runnable.run());
            }
            if began.elapsed() > LONGEST_ROUND {
                break;
            }
        }
    }
}

/// Returns the size of the connection's window. It grows if stalled calls have taken half of it, so
/// that they cannot block the call that would end them. Their bytes are charged to their lease.
fn window_beside(parked_bytes: usize) -> u32 {
    const LARGEST: u32 = (1 << 31) - 1;
    let parked = u32::try_from(parked_bytes.next_multiple_of(1 << 20)).unwrap_or(LARGEST);
    parked.saturating_add(http2::CONNECTION_WINDOW / 2).clamp(http2::CONNECTION_WINDOW, LARGEST)
}

/// Pings a peer that has sent nothing for `time`, and returns if it then sends nothing for `time` again.
async fn until_silent(pings: Option<PingPong>, pace: &Pace, time: Duration) {
    let Some(mut pings) = pings else { return pending().await };
    loop {
        let silent_for = pace.silent_for();
        if silent_for < time {
            tokio::time::sleep(time - silent_for).await;
            continue;
        }
        let (mut pong, mut silent_steps) = (pin!(pings.ping(Ping::opaque())), 0);
        loop {
            match tokio::time::timeout(time / PONG_STEPS, &mut pong).await {
                Ok(Ok(_)) => break,
                // The connection is closing by itself.
                Ok(Err(_)) => return pending().await,
                // The pong may be behind the peer's other frames.
                Err(_) if pace.silent_for() < time => silent_steps = 0,
                Err(_) if silent_steps + 1 == PONG_STEPS => return,
                Err(_) => silent_steps += 1,
            }
        }
    }
}
