//! Small calls that travel through a ring, in place of gRPC.
//!
//! A client opens such a ring for a chip once it makes many calls there, and closes it when it has
//! made none for a while. A call that finds no ring, or no room in it, uses gRPC.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use npud_ring::calls::{Action, MOST_CALLS, Reply, Request};
use npud_ring::handshake::Resource;
use npud_ring::{Channel, Corrupt, Spinner};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::{Watch, spin_time};
use crate::connection::Connection;
use crate::{Client, Error, Result};

/// The client asks for a ring when it has made this many calls within `IDLE_TIME`.
const CALLS_BEFORE_RING: u32 = 16;
const IDLE_TIME: Duration = Duration::from_secs(5);

/// The rings of one client, by chip.
#[derive(Default)]
pub(crate) struct CallRings(Mutex<HashMap<u32, Slot>>);

enum Slot {
    /// This many calls have used gRPC since that time.
    Counting(u32, Instant),
    Opening,
    Open(Arc<Ring>),
}

/// The state is `None` after the ring has ended.
struct Ring(Mutex<Option<State>>);

struct State {
    channel: Channel,
    unanswered: Vec<(u64, oneshot::Sender<Result<Reply>>)>,
    last_id: u64,
    spinner: Spinner,
}

/// A call that has been sent.
pub(crate) struct Sent {
    ring: Arc<Ring>,
    id: u64,
    reply: oneshot::Receiver<Result<Reply>>,
    has_spun: bool,
}

/// The connection's end closes its rings at once.
impl Drop for CallRings {
    fn drop(&mut self) {
        for slot in self.0.get_mut().values() {
            if let Slot::Open(ring) = slot {
                end(&mut ring.0.lock(), &Error::disconnected("its client has ended"));
            }
        }
    }
}

impl Client {
    /// Sends a call through the chip's ring. `action` is called only if the ring takes the call.
    pub(crate) fn send_on_ring(
        &self,
        device: u32,
        action: impl FnOnce() -> Action,
    ) -> Option<Sent> {
        let ring = self.call_ring(device)?;
        let mut locked = ring.0.lock();
        let state = locked.as_mut().filter(|state| state.unanswered.len() < MOST_CALLS)?;
        state.last_id += 1;
        let (id, (sender, reply)) = (state.last_id, oneshot::channel());
        state.unanswered.push((id, sender));
        send(&mut locked, &Request { id, action: Some(action()) });
        drop(locked);
        Some(Sent { ring, id, reply, has_spun: false })
    }

    fn call_ring(&self, device: u32) -> Option<Arc<Ring>> {
        let mut slots = self.0.call_rings.0.lock();
        let slot = slots.entry(device).or_insert_with(|| Slot::Counting(0, Instant::now()));
        match slot {
            Slot::Open(ring) => return Some(ring.clone()),
            Slot::Opening => {}
            Slot::Counting(_, since) if since.elapsed() > IDLE_TIME => {
                *slot = Slot::Counting(1, Instant::now());
            }
            Slot::Counting(count @ ..CALLS_BEFORE_RING, _) => *count += 1,
            Slot::Counting(..) => {
                *slot = Slot::Opening;
                self.0.runtime.spawn(keep_ring(Arc::downgrade(&self.0), device));
            }
        }
        None
    }
}

/// Opens a ring, and serves it until it is idle. It holds the client only while it opens the ring.
async fn keep_ring(connection: Weak<Connection>, device: u32) {
    let set = |slot| connection.upgrade().map(|it| it.call_rings.0.lock().insert(device, slot));
    let Some(client) = connection.upgrade().map(Client) else { return };
    let opened = client.open_ring(Resource::Calls(device)).await;
    drop(client);
    if let Some((channel, watch)) = opened {
        let state = State { channel, unanswered: vec![], last_id: 0, spinner: Spinner::default() };
        let ring = Arc::new(Ring(Mutex::new(Some(state))));
        if set(Slot::Open(ring.clone())).is_some() {
            ring.serve(watch).await;
        }
    } else {
        tokio::time::sleep(IDLE_TIME).await;
    }
    set(Slot::Counting(0, Instant::now()));
}

impl Ring {
    async fn serve(&self, mut watch: Watch) {
        let (mut checks, mut seen_id) = (tokio::time::interval(IDLE_TIME), None);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        while self.0.lock().is_some() {
            drain(&mut self.0.lock());
            tokio::select! {
                rang = watch.rang() => if let Err(cause) = rang {
                    let mut state = self.0.lock();
                    exchange(&mut state);
                    end(&mut state, &cause);
                },
                _ = checks.tick() => {
                    self.0.lock().take_if(|state| {
                        seen_id.replace(state.last_id) == Some(state.last_id)
                            && state.unanswered.is_empty()
                    });
                }
            }
        }
    }

    /// Polls the ring briefly, because a sleep and a wake-up cost more than a short call does.
    fn spin_until(&self, is_done: impl Fn() -> bool) {
        let (mut locked, start) = (self.0.lock(), Instant::now());
        // With several calls under way, spinning for one would only delay the sending of the next.
        let may_spin =
            |it: &&mut State| it.unanswered.len() == 1 && !it.spinner.is_contended(start);
        let Some(state) = locked.as_mut().filter(may_spin) else { return };
        state.channel.stay_awake();
        let (mut spinner, end) =
            (std::mem::take(&mut state.spinner), start + spin_time(&state.channel));
        loop {
            exchange(&mut locked);
            let now = Instant::now();
            if is_done() || now > end {
                break;
            }
            MutexGuard::unlocked(&mut locked, || spinner.pause(now));
        }
        spinner.end_wait();
        if let Some(state) = &mut *locked {
            state.spinner = spinner;
        }
        drain(&mut locked);
    }
}

fn send(state: &mut Option<State>, request: &Request) {
    match state.as_mut().map(|it| it.channel.send(request).map(|()| it.channel.is_flushed())) {
        Some(Err(problem)) => end(state, &problem.into()),
        Some(Ok(false)) => drain(state),
        Some(Ok(true)) | None => {}
    }
}

/// Sends and receives as much as possible, and then requests the doorbell.
fn drain(state: &mut Option<State>) {
    loop {
        exchange(state);
        if state.as_ref().is_none_or(|state| state.channel.may_sleep()) {
            return;
        }
    }
}

fn exchange(state: &mut Option<State>) {
    if let Some(Err(problem)) = state.as_mut().map(State::exchange) {
        end(state, &problem.into());
    }
}

fn end(state: &mut Option<State>, cause: &Error) {
    for (_, sender) in state.take().into_iter().flat_map(|state| state.unanswered) {
        let _ = sender.send(Err(cause.clone()));
    }
}

impl State {
    fn exchange(&mut self) -> std::result::Result<(), Corrupt> {
        if !self.channel.is_flushed() {
            self.channel.flush()?;
        }
        while let Some(reply) = self.channel.receive::<Reply>()? {
            if let Some(index) = self.unanswered.iter().position(|(id, _)| *id == reply.id) {
                let _ = self.unanswered.swap_remove(index).1.send(Ok(reply));
            }
        }
        Ok(())
    }
}

impl Sent {
    /// The error says why the ring has ended. The call may then have run, or not.
    pub async fn reply(&mut self) -> Result<Reply> {
        if !std::mem::replace(&mut self.has_spun, true) {
            self.ring.spin_until(|| !self.reply.is_empty());
        }
        (&mut self.reply).await.unwrap_or_else(|_| Err(Error::disconnected("its ring was closed")))
    }

    /// The call still gets a reply.
    pub fn cancel(&self) {
        send(&mut self.ring.0.lock(), &Request { id: self.id, action: Some(Action::Cancel(())) });
    }
}

/// Waits for the reply. If the caller leaves first, `on_leaving` gets the call.
pub(crate) async fn reply_to(sent: Sent, on_leaving: impl FnOnce(Sent)) -> Result<Reply> {
    let mut sent = scopeguard::guard(sent, on_leaving);
    let reply = sent.reply().await;
    scopeguard::ScopeGuard::into_inner(sent);
    reply
}
