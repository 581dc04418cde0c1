//! Who really holds the memory: leases, resident sets, and the importers of what has been freed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use npud_proto::v1::{self as pb, HolderKind};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::work_memory::WorkMemory;
use super::{Admin, process_info};
use crate::broker::access::{Identity, ProcessKey, User};
use crate::broker::lease::{Call, Holding, LeaseHolder, Owner, lease_ended, unknown_lease};
use crate::broker::sets::ResidentSet;
use crate::device::{Borrowed, Buffer, BufferKind, Chip, WorkOwner};
use crate::error::{Error, Reason, Result};
use crate::text;

/// If a worker does not answer in this time, its buffers are listed for those who allocated them.
const WORKER_ANSWER_TIME: Duration = Duration::from_millis(100);

/// Any caller may ask for a report, and each call would otherwise take a thread.
static TURN: Semaphore = Semaphore::const_new(1);

pub struct Holder {
    /// This has every field but the process and the usage.
    pub summary: pb::Holder,
    pub usage: BTreeMap<u32, pb::Usage>,
    process: Option<ProcessKey>,
    /// A set has only a user, and the daemon's own work has neither.
    identity: Option<Identity>,
    user: Option<User>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Lease(u64),
    Set(u64),
    Importer(Option<ProcessKey>, Identity),
    /// The unfinished work of the [`WorkOwner`] with this id.
    Work(u64),
}

impl Holder {
    fn new(kind: HolderKind, user: Option<User>) -> Self {
        let spelled = user.map(|user| user.to_string()).unwrap_or_default();
        let summary = pb::Holder { kind: kind.into(), user: spelled, ..Default::default() };
        Self { summary, usage: BTreeMap::new(), process: None, identity: None, user }
    }

    fn of(kind: HolderKind, identity: &Identity, process: Option<ProcessKey>) -> Self {
        Self { identity: Some(identity.clone()), process, ..Self::new(kind, Some(identity.user)) }
    }

    fn on(&mut self, device: u32) -> &mut pb::Usage {
        self.usage.entry(device).or_insert(pb::Usage { device, ..Default::default() })
    }

    fn of_work(owner: &WorkOwner) -> Self {
        let Some(it) = owner.description.get().and_then(|it| it.downcast_ref::<LeaseHolder>())
        else {
            return Self::new(HolderKind::Work, None);
        };
        let mut holder = Self::of(HolderKind::Work, &it.identity, it.process);
        holder.summary.lease = it.lease;
        holder
    }

    fn count(&mut self, buffer: &Buffer, rest: &mut WorkMemory) {
        rest.exclude(buffer);
        let usage = self.on(buffer.chip().id);
        usage.published_bytes += if buffer.is_imported() { buffer.size } else { 0 };
        usage.held_bytes += buffer.allocated_bytes();
    }

    fn held_bytes(&self) -> u64 {
        self.usage.values().map(|usage| usage.held_bytes).sum()
    }
}

impl Admin {
    /// Runs work that visits every handle, outside the runtime's threads.
    pub(super) async fn run_report<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let turn = TURN.acquire().await;
        Ok(tokio::task::spawn_blocking(move || (work(), turn).0).await?)
    }

    /// This visits every handle, so it runs outside the runtime's threads.
    pub(super) async fn usage_report(self: &Arc<Self>) -> Result<Vec<Holder>> {
        let (admin, turn) = (self.clone(), TURN.acquire().await);
        let ask =
            |chip: &Arc<Chip>| timeout(WORKER_ANSWER_TIME, self.host.workers.borrowed(chip.id));
        let answers = join_all(
            self.host.chips.iter().filter(|chip| !chip.bytes_by_owner.lock().is_empty()).map(ask),
        )
        .await;
        let borrowed = answers.into_iter().flatten().flatten().flatten().collect();
        Ok(tokio::task::spawn_blocking(move || (admin.find_holders(borrowed), turn).0).await?)
    }

    fn find_holders(&self, borrowed: Vec<Borrowed>) -> Vec<Holder> {
        let mut rest = WorkMemory::new(&self.host, borrowed);
        let (mut holders, mut lease_of_process) = (HashMap::new(), HashMap::new());
        let mut leases = self.leases.all();
        leases.sort_by_key(|lease| Reverse(lease.began));
        for lease in leases {
            let mut holder = Holder::of(HolderKind::Lease, &lease.identity, lease.process);
            (holder.summary.lease, holder.summary.start_time) =
                (lease.id, Some(lease.began.into()));
            holder.summary.address = lease.address.map(|it| it.to_string()).unwrap_or_default();
            holder.summary.queued_commands = lease.group.queued_commands.load(Ordering::Relaxed);
            holder.summary.completed_commands =
                lease.group.completed_commands.load(Ordering::Relaxed);
            holders.insert(Key::Lease(lease.id), holder);
            lease_of_process.extend(lease.process.map(|process| (process, lease.id)));
        }

        // `counted` has the shareable buffers that have already been counted for a holder.
        let (mut sets, mut counted) = (Vec::new(), HashSet::new());
        self.leases.handles.for_each(|handle, entry| match entry.owner {
            Owner::User(user) => {
                sets.extend(entry.to_kind::<ResidentSet>().map(|it| (handle, user, it)))
            }
            Owner::Lease(lease) => {
                let Some(holder) = holders.get_mut(&Key::Lease(lease)) else { return };
                holder.summary.handles += 1;
                match entry.object.holding() {
                    Holding::Nothing => {}
                    Holding::Chip(device) => _ = holder.on(device),
                    Holding::Stream(device) => holder.on(device).streams += 1,
                    Holding::Buffer(buffer) => {
                        holder.count(buffer, &mut rest);
                        counted.extend((buffer.kind == BufferKind::Shareable).then_some(handle));
                    }
                }
            }
        });
        for (handle, user, set) in sets {
            let mut holder = Holder::new(HolderKind::Set, Some(user));
            let pb::SetSummary { name, commit_time, .. } = set.summary();
            let pb::Name { namespace, name, .. } = name.unwrap_or_default();
            let states = [(set.is_superseded(), " (superseded)"), (set.is_parked(), " (parked)")];
            let state = states.into_iter().find(|it| it.0).map_or("", |it| it.1);
            holder.summary.name = format!("{namespace}/{name}{state}");
            holder.summary.start_time = commit_time;
            let shares = set.shares();
            let keepers = shares.iter().filter_map(|it| Some(it.kept()?.session.welcome.bare_tgid));
            holder.summary.keeper_bare_tgids = Vec::from_iter(BTreeSet::from_iter(keepers));
            for share in shares.iter().filter(|share| counted.insert(share.handle)) {
                share.buffer().inspect(|buffer| holder.count(buffer, &mut rest));
            }
            holders.insert(Key::Set(handle), holder);
        }

        let mut mapped = HashSet::new();
        for (handle, share, process, caller) in self.shares.attachments() {
            let Some(buffer) = share.held_by(handle) else { continue };
            let key = match process.and_then(|process| lease_of_process.get(&process)) {
                Some(&lease) => Key::Lease(lease),
                None => Key::Importer(process, caller.clone()),
            };
            let is_new = mapped.insert((key.clone(), share.handle));
            let holder = holders
                .entry(key)
                .or_insert_with(|| Holder::of(HolderKind::Importer, &caller, process));
            if is_new {
                holder.on(buffer.chip().id).attached_bytes += buffer.size;
            }
            if share.publication.is_none() && counted.insert(share.handle) {
                holder.count(&buffer, &mut rest);
            }
        }

        for (device, owner, bytes) in rest.by_owner(&self.host) {
            let key = Key::Work(owner.description.get().map_or(0, |_| owner.id));
            holders.entry(key).or_insert_with(|| Holder::of_work(&owner)).on(device).held_bytes +=
                bytes;
        }
        let mut holders: Vec<_> = holders.into_values().collect();
        holders.sort_by_cached_key(|holder| {
            let start = holder.summary.start_time.map(|time| (time.seconds, time.nanos));
            (Reverse(holder.held_bytes()), start, holder.process.map(|process| process.pid))
        });
        holders
    }

    /// Describes what keeps a chip open.
    pub(super) async fn users_of(self: &Arc<Self>, device: u32) -> String {
        let holders = self.usage_report().await.unwrap_or_default();
        let kinds = [
            (HolderKind::Set, "resident set"),
            (HolderKind::Lease, "client"),
            (HolderKind::Importer, "importer"),
        ];
        let users = kinds.into_iter().filter_map(|(kind, noun)| {
            let is_one = |it: &&Holder| it.summary.kind() == kind && it.usage.contains_key(&device);
            match holders.iter().filter(is_one).count() {
                0 => None,
                count => Some(text::counted(count, noun)),
            }
        });
        match &users.collect::<Vec<_>>()[..] {
            [] => "unfinished work".to_owned(),
            users => format!("{} (see `npud ps --device {device}`)", users.join(" and ")),
        }
    }

    pub async fn list_holders(self: &Arc<Self>, call: &Call) -> Result<Vec<pb::Holder>> {
        let _turn = call.owner().take_turn().await;
        let mut holders = self.usage_report().await?;
        holders.retain_mut(|holder| {
            let is_own = match &holder.identity {
                Some(identity) => is_own(call, identity, holder.summary.lease),
                None => holder.user == Some(call.peer.user()),
            };
            if is_own || call.peer.is_admin() {
                return holder.summary.lease != call.lease.id
                    || holder.summary.handles > 0
                    || !holder.usage.is_empty();
            }
            holder.usage.retain(|&device, _| call.peer.is_admin_on(device));
            !holder.usage.is_empty()
        });
        let processes =
            process_info::of(holders.iter().filter_map(|it| it.process).collect()).await;
        User::look_up_names(holders.iter().filter_map(|it| it.user).collect()).await;
        let complete = |holder: Holder| pb::Holder {
            user_name: holder.user.map(User::name).unwrap_or_default(),
            process: holder.process.and_then(|process| processes.get(&process).cloned()),
            usage: holder.usage.into_values().collect(),
            ..holder.summary
        };
        Ok(holders.into_iter().map(complete).collect())
    }

    pub fn kill_lease(&self, call: &Call, id: u64) -> Result<()> {
        if id == 0 {
            return Err(Error::missing("lease"));
        }
        let lease = self.leases.find(id).ok_or_else(|| unknown_lease(id))?;
        if !call.peer.is_admin() && !is_own(call, &lease.identity, id) {
            // The id is a secret, so the audit line leaves it out.
            call.peer.audit_refusal("kill another's lease", Reason::UnknownLease.as_str());
            return Err(unknown_lease(id));
        }
        call.peer.audit_admin(
            "kill",
            format_args!("lease {id} of user {}", lease.identity.user.label()),
        );
        let cause = lease_ended(&format!("user {} killed it", call.peer.user().label()));
        self.leases.end(&lease, &cause);
        Ok(())
    }
}

/// Many callers share the users `plain-tcp` and `container-root`. Such a caller owns only the
/// objects of its own lease, or of its own container.
fn is_own(call: &Call, identity: &Identity, lease: u64) -> bool {
    match identity.user {
        User::PlainTcp => lease == call.lease.id,
        User::ContainerRoot => *identity == call.peer.identity,
        user => user == call.peer.user(),
    }
}
