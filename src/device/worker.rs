//! The thread that drives one NPU. It submits, polls, and sleeps when there is nothing to poll.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use foldhash::{HashMap, HashSet};
use npud_ring::Spinner;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::feeds::{Feed, Feeds};
use super::lane::{Lane, LaneKind, Need};
use super::pool::{BorrowedQueue, Slot};
use super::stream::next_id;
use super::updates::Updates;
use super::waits::Waits;
use super::{Command, Job, OpenChip, Progress, Tenant, Update, Wait};
use crate::error::{Error, Result};
use crate::limits;

/// How long it keeps polling after the last sign of life, before it sleeps. That outlasts a gRPC
/// round trip, so that calls in a row do not each have to wake it.
const SPIN: Duration = Duration::from_micros(250);
/// Then it polls the device at an eighth of the time that has passed, but at least this often.
const LONGEST_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A flood of messages must not keep the lanes from their turns.
const MESSAGES_PER_ROUND: usize = 64;

pub enum Message {
    RunAlone {
        chip: Arc<OpenChip>,
        tenant: Arc<Tenant>,
        job: Job,
    },
    OpenLane {
        lane: u64,
        tenant: Arc<Tenant>,
        queue: BorrowedQueue,
        slot: Slot,
    },
    Lane(u64, LaneMessage),
    EndTenant(u64, Error),
    Update(Update, oneshot::Sender<Result<()>>),
    EndWaits {
        buffer: u64,
        range: std::ops::Range<u64>,
        cause: Error,
    },
    Wait(Wait, oneshot::Sender<Result<i32>>),
    Watch(Arc<dyn Feed>),
    /// The chip is closing, and a busy worker would not leave by itself.
    LeaveContext,
}

pub enum LaneMessage {
    Enqueue(Vec<Job>),
    Bind(mpsc::UnboundedSender<Progress>),
    Unbind,
    /// The sender is dropped when the work has stopped.
    Cancel(Error, oneshot::Sender<()>),
    Acknowledge(oneshot::Sender<Option<Error>>),
    /// Asks whether the lane has failed.
    Check(oneshot::Sender<Option<Error>>),
    /// Asks for CANN's id of its stream.
    Identify(oneshot::Sender<Option<u32>>),
    Wake,
    Close(Error),
}

/// The way to a worker. Sending never blocks; credits and call limits bound what is sent.
#[derive(Clone)]
pub struct Inbox(Sender<Message>);

impl Inbox {
    pub fn send(&self, message: Message) {
        // The worker runs for as long as the process.
        let _ = self.0.send(message);
    }

    /// Wakes the worker, which then gives `lane` a turn if there is such a lane.
    pub fn waker(&self, lane: u64) -> Waker {
        Waker::from(Arc::new(LaneWaker(self.clone(), lane)))
    }
}

struct LaneWaker(Inbox, u64);

impl Wake for LaneWaker {
    fn wake(self: Arc<Self>) {
        self.0.send(Message::Lane(self.1, LaneMessage::Wake));
    }
}

pub fn start(name: String) -> io::Result<Inbox> {
    let (sender, messages) = crossbeam_channel::unbounded();
    thread::Builder::new().name(name).spawn(move || Worker::default().run(&messages))?;
    Ok(Inbox(sender))
}

#[derive(Default)]
struct Worker {
    lanes: HashMap<u64, Scheduled>,
    tenants: HashMap<u64, TenantLanes>,
    /// The tenants that have a lane in need of a turn.
    rotation: VecDeque<u64>,
    timers: BTreeSet<(Instant, u64)>,
    updates: Updates,
    waits: Waits,
    feeds: Feeds,
}

struct Scheduled {
    lane: Lane,
    tenant: u64,
    need: Need,
}

struct TenantLanes {
    all: HashSet<u64>,
    in_need: VecDeque<u64>,
    in_rotation: bool,
    pool_share: Arc<Semaphore>,
}

impl Worker {
    fn run(&mut self, messages: &Receiver<Message>) {
        let (mut last_moved, mut spinner) = (Instant::now(), Spinner::default());
        let mut has_moved = false;
        loop {
            let received = messages
                .try_iter()
                .take(MESSAGES_PER_ROUND)
                .map(|message| self.receive(message))
                .count();
            let now = Instant::now();
            self.fire_timers(now);
            self.updates.advance(&mut self.waits);
            self.waits.poll_if_due(now);
            let is_busy = self.give_turns();
            // The feeds come last, so that none is released with a report unread.
            if self.feeds.pump(now, is_busy) || is_busy || received > 0 {
                spinner.end_wait();
                has_moved = true;
                continue;
            }
            if std::mem::take(&mut has_moved) {
                last_moved = now;
            }
            let quiet = now - last_moved;
            if (quiet < SPIN && !spinner.is_contended(now)) || !self.feeds.release_all() {
                spinner.pause(now);
                continue;
            }
            npud_acl::leave_context();
            let device_poll =
                (!self.rotation.is_empty()).then(|| now + (quiet / 8).min(LONGEST_POLL_INTERVAL));
            let timer = self.timers.first().map(|&(due, _)| due);
            let message =
                match [device_poll, timer, self.waits.next_poll()].into_iter().flatten().min() {
                    Some(due) => messages.recv_deadline(due),
                    None => messages.recv().map_err(RecvTimeoutError::from),
                };
            match message {
                Ok(message) => {
                    spinner.end_wait();
                    self.receive(message);
                    has_moved = true;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::RunAlone { chip, tenant, job } => {
                // Only a kernel can hold a queue for long, so other work need not wait for a
                // lease's kernels. A chip has one reduce at a time, which waits for nothing.
                let kind = LaneKind::Alone(match job.command {
                    Command::Launch(_) => {
                        vec![self.lanes_of(tenant.id).pool_share.clone(), chip.launch_slots.clone()]
                    }
                    Command::Reduce(_) => vec![],
                    _ => vec![chip.copy_slots.clone()],
                });
                self.open(next_id(), chip, tenant, kind, None, vec![job]);
            }
            Message::OpenLane { lane, tenant, queue, slot } => {
                self.open(
                    lane,
                    queue.chip.clone(),
                    tenant,
                    LaneKind::Named(slot, queue.config),
                    Some(queue),
                    vec![],
                );
            }
            Message::Lane(lane, message) => self.deliver(lane, message),
            Message::EndTenant(tenant, cause) => {
                for lane in
                    self.tenants.get(&tenant).map(|lanes| lanes.all.clone()).unwrap_or_default()
                {
                    self.deliver(lane, LaneMessage::Close(cause.clone()));
                }
            }
            Message::Update(update, reply) => self.updates.receive(update, reply, &mut self.waits),
            Message::EndWaits { buffer, range, cause } => self.waits.end(buffer, range, &cause),
            Message::Wait(wait, reply) => self.waits.add(wait, reply),
            Message::Watch(feed) => self.feeds.add(feed),
            Message::LeaveContext => npud_acl::leave_context(),
        }
    }

    fn lanes_of(&mut self, tenant: u64) -> &mut TenantLanes {
        self.tenants.entry(tenant).or_insert_with(|| TenantLanes {
            all: HashSet::default(),
            in_need: VecDeque::new(),
            in_rotation: false,
            pool_share: Arc::new(Semaphore::new(limits::LEASE_POOLED_LAUNCHES.most)),
        })
    }

    fn open(
        &mut self,
        id: u64,
        chip: Arc<OpenChip>,
        tenant: Arc<Tenant>,
        kind: LaneKind,
        queue: Option<BorrowedQueue>,
        jobs: Vec<Job>,
    ) {
        let waker = chip.worker.waker(id);
        let lane = Lane::new(chip, tenant.clone(), kind, queue, waker);
        self.lanes.insert(id, Scheduled { lane, tenant: tenant.id, need: Need::Wake(None) });
        self.lanes_of(tenant.id).all.insert(id);
        self.deliver(id, LaneMessage::Enqueue(jobs));
        if let Some(cause) = tenant.ended.get() {
            self.deliver(id, LaneMessage::Close(cause.clone()));
        }
    }

    /// A message for a lane that has gone is dropped, which answers any call in it.
    fn deliver(&mut self, id: u64, message: LaneMessage) {
        if let Some(scheduled) = self.lanes.get_mut(&id) {
            let lives = scheduled.lane.receive(message);
            self.reschedule(id, if lives { Need::Turn } else { Need::Removal });
        }
    }

    fn reschedule(&mut self, id: u64, need: Need) {
        let Some(scheduled) = self.lanes.get_mut(&id) else { return };
        let (before, tenant) = (std::mem::replace(&mut scheduled.need, need), scheduled.tenant);
        if let Need::Wake(Some(due)) = before {
            self.timers.remove(&(due, id));
        }
        match need {
            Need::Turn if before == Need::Turn => {}
            Need::Turn => {
                let lanes = self.lanes_of(tenant);
                lanes.in_need.push_back(id);
                if !std::mem::replace(&mut lanes.in_rotation, true) {
                    self.rotation.push_back(tenant);
                }
            }
            Need::Wake(due) => self.timers.extend(due.map(|due| (due, id))),
            Need::Removal => {
                self.lanes.remove(&id);
                let lanes = self.lanes_of(tenant);
                lanes.all.remove(&id);
                if lanes.all.is_empty() && !lanes.in_rotation {
                    self.tenants.remove(&tenant);
                }
            }
        }
    }

    fn fire_timers(&mut self, now: Instant) {
        while let Some(&(_, lane)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.reschedule(lane, Need::Turn);
        }
    }

    /// Goes once round the tenants. Returns whether anything moved.
    fn give_turns(&mut self) -> bool {
        let mut moved = false;
        for _ in 0..self.rotation.len() {
            let Some(tenant) = self.rotation.pop_front() else { break };
            moved |= self.give_turn(tenant);
            let lanes = self.lanes_of(tenant);
            lanes.in_rotation = !lanes.in_need.is_empty();
            if lanes.in_rotation {
                self.rotation.push_back(tenant);
            } else if lanes.all.is_empty() {
                self.tenants.remove(&tenant);
            }
        }
        moved
    }

    /// Tries a tenant's lanes until one moves, so that more streams do not buy more turns.
    fn give_turn(&mut self, tenant: u64) -> bool {
        for _ in 0..self.lanes_of(tenant).in_need.len() {
            let Some(id) = self.lanes_of(tenant).in_need.pop_front() else { break };
            let Some(scheduled) = self.lanes.get_mut(&id) else { continue };
            let (moved, need) = scheduled.lane.turn(Instant::now());
            if need == Need::Turn {
                self.lanes_of(tenant).in_need.push_back(id);
            } else {
                self.reschedule(id, need);
            }
            if moved {
                return true;
            }
        }
        false
    }
}
