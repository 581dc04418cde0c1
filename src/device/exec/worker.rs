//! The thread that drives one NPU. It submits, polls, and sleeps when there is nothing to poll.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::Duration;

use crossbeam_channel::Receiver;
use foldhash::{HashMap, HashSet};
use npud_ring::Spinner;
use tokio::time::Instant;

use super::feeds::Feeds;
use super::inbox::{LaneMessage, Message, SchedulingGroup, Workers, next_id};
use super::job::Job;
use super::lane::{Lane, LaneKind, Next};
use super::placement::Placement;
use super::signals::updates::Updates;
use super::signals::waits::Waits;
use crate::device::chip;
use crate::device::command::Command;

/// The worker busy-polls for this long after its last progress, and then sleeps. This is longer than
/// a gRPC round trip, so that consecutive calls do not each have to wake the worker.
const SPIN: Duration = Duration::from_micros(250);
/// After that, the poll interval is an eighth of the quiet time so far, but never longer than this.
const LONGEST_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A scheduling group's lanes take turns for this long.
const TURN: Duration = Duration::from_micros(200);
/// One step can take longer than this, for example a copy into new host memory.
const LONG_TURN: Duration = Duration::from_millis(1);
const LONGEST_REST: Duration = Duration::from_millis(3);
/// A flood of messages must not delay the lanes' turns.
const MESSAGES_PER_ROUND: usize = 64;
/// A listing of who holds memory looks at no more than this many of the jobs' buffers.
const BUFFERS_PER_LISTING: usize = 16_384;

impl Workers {
    /// Starts a worker for each chip. The workers run for as long as the process.
    pub fn start(devices: &[u32]) -> io::Result<Self> {
        let channel = |&device| {
            let (sender, messages) = crossbeam_channel::unbounded();
            ((device, sender), (device, messages))
        };
        let (senders, receivers): (Vec<_>, Vec<_>) = devices.iter().map(channel).unzip();
        let workers = Self(senders.into());
        for (device, messages) in receivers {
            let updates = Updates::new(&workers);
            chip::spawn(device, "worker", move || {
                let (lanes, groups, rotation, timers, waits, feeds) = Default::default();
                Worker { lanes, groups, rotation, timers, updates, waits, feeds, rest: None }
                    .run(&messages);
            })?;
        }
        Ok(workers)
    }
}

struct Worker {
    lanes: HashMap<u64, Scheduled>,
    groups: HashMap<u64, GroupLanes>,
    /// The scheduling groups that have a lane which needs a turn.
    rotation: VecDeque<u64>,
    timers: BTreeSet<(Instant, u64)>,
    updates: Updates,
    waits: Waits,
    feeds: Feeds,
    rest: Option<Rest>,
}

/// After a long turn, a group leaves the worker to the others for as long, if they make progress.
/// A command takes several short turns, and would otherwise wait for a long turn before each.
struct Rest {
    group: u64,
    end: Instant,
    others_have_moved: bool,
}

struct Scheduled {
    lane: Lane,
    group: u64,
    next: Next,
}

struct GroupLanes {
    all: HashSet<u64>,
    ready: VecDeque<u64>,
    in_rotation: bool,
}

impl Worker {
    fn run(&mut self, messages: &Receiver<Message>) {
        let (mut last_moved, mut spinner) = (Instant::now(), Spinner::default());
        let (mut placement, mut has_moved) = (Placement::default(), false);
        loop {
            let received = messages
                .try_iter()
                .take(MESSAGES_PER_ROUND)
                .map(|message| self.receive(message))
                .count();
            let now = Instant::now();
            self.fire_timers(now);
            let has_signals = self.waits.advance(now) | self.updates.advance(&mut self.waits);
            let is_busy = self.give_turns();
            // The feeds come last, so that no feed is released while it has an unread report.
            if self.feeds.pump(now, is_busy) || is_busy || received > 0 {
                spinner.end_wait();
                has_moved = true;
                continue;
            }
            if has_signals {
                continue;
            }
            if std::mem::take(&mut has_moved) {
                last_moved = now;
            }
            let quiet = now - last_moved;
            if (quiet < SPIN && !spinner.is_contended(now.into_std())) || !self.feeds.release_all()
            {
                spinner.pause(now.into_std());
                if spinner.is_yielding() {
                    placement.leave_if(now.into_std(), |core| self.feeds.has_client_on(core));
                }
                continue;
            }
            npud_acl::leave_context();
            let device_poll =
                (!self.rotation.is_empty()).then(|| now + (quiet / 8).min(LONGEST_POLL_INTERVAL));
            let timer = self.timers.first().map(|&(due, _)| due);
            let message =
                match [device_poll, timer, self.waits.next_poll()].into_iter().flatten().min() {
                    Some(due) => messages.recv_deadline(due.into_std()).ok(),
                    None => messages.recv().ok(),
                };
            if let Some(message) = message {
                spinner.end_wait();
                self.receive(message);
                has_moved = true;
            }
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::RunAlone { chip, group, job } => {
                // Only a kernel can hold a stream for long, so launches have limits of their own.
                // A chip runs one reduce at a time, and that needs no limit.
                let (lease, budget) = (group.pooled_slots(chip.id), &chip.streams);
                let limits = match &*job.run.command {
                    Command::Replay(replay) if !replay.steps.has_launches => {
                        vec![&lease.copies, &budget.copies]
                    }
                    Command::Launch(_) | Command::Replay(_) => {
                        vec![&lease.launches, &budget.launches, &budget.named_or_launches]
                    }
                    Command::Reduce(..) => vec![],
                    _ => vec![&lease.copies, &budget.copies],
                };
                let kind = LaneKind::Alone(limits.into_iter().cloned().collect());
                let id = next_id();
                self.open(id, Lane::new(id, chip, group.clone(), kind, None), &group, vec![job]);
            }
            Message::OpenLane { lane: id, group, stream, slot } => {
                let (chip, kind) = (stream.chip.clone(), LaneKind::Named(slot, stream.config));
                self.open(
                    id,
                    Lane::new(id, chip, group.clone(), kind, Some(*stream)),
                    &group,
                    vec![],
                );
            }
            Message::Lane(lane, message) => self.deliver(lane, message),
            Message::EndGroup(group, cause) => {
                for lane in self.groups.get(&group).map(|it| it.all.clone()).unwrap_or_default() {
                    self.deliver(lane, LaneMessage::Close(cause.clone()));
                }
            }
            Message::Update(pending) => {
                self.waits.read_new(Instant::now());
                self.updates.receive(pending, &mut self.waits);
            }
            Message::EndWaits(addresses, cause) => self.waits.end(addresses, &cause),
            Message::Wait(owner, waiters) => self.waits.add(owner, waiters),
            Message::Borrowed(reply) => {
                let (mut borrowed, mut seen) = (Vec::new(), 0);
                for Scheduled { lane, .. } in self.lanes.values() {
                    seen += if seen < BUFFERS_PER_LISTING {
                        lane.borrowed(|it| borrowed.push(it))
                    } else {
                        break;
                    };
                }
                let _ = reply.send(borrowed);
            }
            Message::Watch(feed) => self.feeds.add(feed),
            Message::Ping(reply) => drop(reply),
            Message::LeaveContext => npud_acl::leave_context(),
        }
    }

    fn lanes_of(&mut self, group: u64) -> &mut GroupLanes {
        self.groups.entry(group).or_insert_with(|| GroupLanes {
            all: HashSet::default(),
            ready: VecDeque::new(),
            in_rotation: false,
        })
    }

    fn open(&mut self, id: u64, lane: Lane, group: &SchedulingGroup, jobs: Vec<Job>) {
        self.lanes.insert(id, Scheduled { lane, group: group.owner.id, next: Next::Wake(None) });
        self.lanes_of(group.owner.id).all.insert(id);
        self.deliver(id, LaneMessage::Enqueue(jobs));
        if let Some(cause) = group.owner.ended.get() {
            self.deliver(id, LaneMessage::Close(cause.clone()));
        }
    }

    /// A message for a removed lane is dropped, which also answers any call in that message.
    fn deliver(&mut self, id: u64, message: LaneMessage) {
        if let Some(scheduled) = self.lanes.get_mut(&id) {
            let next = scheduled.lane.receive(message);
            self.reschedule(id, next);
        }
    }

    fn reschedule(&mut self, id: u64, next: Next) {
        let Some(scheduled) = self.lanes.get_mut(&id) else { return };
        let (before, group) = (std::mem::replace(&mut scheduled.next, next), scheduled.group);
        if let Next::Wake(Some(due)) = before {
            self.timers.remove(&(due, id));
        }
        match next {
            Next::Turn if before == Next::Turn => {}
            Next::Turn => {
                let lanes = self.lanes_of(group);
                lanes.ready.push_back(id);
                // A group that had nothing to do goes before those that have just had their turns.
                if !std::mem::replace(&mut lanes.in_rotation, true) {
                    self.rotation.push_front(group);
                }
            }
            Next::Wake(due) => self.timers.extend(due.map(|due| (due, id))),
            Next::Removal => {
                self.lanes.remove(&id);
                let lanes = self.lanes_of(group);
                lanes.all.remove(&id);
                if lanes.all.is_empty() && !lanes.in_rotation {
                    self.groups.remove(&group);
                }
            }
        }
    }

    fn fire_timers(&mut self, now: Instant) {
        while let Some(&(_, lane)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.reschedule(lane, Next::Turn);
        }
    }

    /// Gives each scheduling group one turn. Returns whether any lane made progress.
    fn give_turns(&mut self) -> bool {
        let mut moved = false;
        for _ in 0..self.rotation.len() {
            let Some(group) = self.rotation.pop_front() else { break };
            let start = Instant::now();
            let rest = self.rest.as_ref().filter(|it| it.group == group && it.others_have_moved);
            let is_resting = rest.is_some_and(|it| start < it.end) && !self.rotation.is_empty();
            if !is_resting && self.give_turn(group, start) {
                self.note_progress(group, start);
                moved = true;
            }
            let lanes = self.lanes_of(group);
            lanes.in_rotation = !lanes.ready.is_empty();
            if lanes.in_rotation {
                self.rotation.push_back(group);
            } else if lanes.all.is_empty() {
                self.groups.remove(&group);
            }
        }
        moved
    }

    fn note_progress(&mut self, group: u64, start: Instant) {
        let time = start.elapsed();
        if time > LONG_TURN {
            let end = start + time + time.min(LONGEST_REST);
            self.rest = Some(Rest { group, end, others_have_moved: false });
        } else if let Some(rest) = &mut self.rest {
            rest.others_have_moved |= rest.group != group;
        }
    }

    /// Tries a group's lanes until its time is over, so that more streams do not give it more time.
    fn give_turn(&mut self, group: u64, start: Instant) -> bool {
        let mut has_moved = false;
        for index in 0..self.lanes_of(group).ready.len() {
            let now = if index == 0 { start } else { Instant::now() };
            if has_moved && now - start > TURN {
                break;
            }
            let Some(id) = self.lanes_of(group).ready.pop_front() else { break };
            let Some(scheduled) = self.lanes.get_mut(&id) else { continue };
            let (moved, next) = scheduled.lane.turn(now);
            if next == Next::Turn {
                self.lanes_of(group).ready.push_back(id);
            } else {
                self.reschedule(id, next);
            }
            has_moved |= moved;
        }
        has_moved
    }
}
