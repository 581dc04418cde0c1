//! Who really holds the memory: leases, resident sets, and the importers of what has been freed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use npud_proto::v1::{self as pb, HolderKind};
use tokio::sync::Semaphore;

use super::handles::{Object, Owner};
use super::identity::{Identity, User};
use super::lease::{lease_ended, unknown_lease};
use super::process::ProcessKey;
use super::{Broker, Call, whereabouts};
use crate::device::{Buffer, BufferKind};
use crate::error::{Error, Result};
use crate::text;

pub struct Holder {
    /// All but its process and its usage.
    pub summary: pb::Holder,
    pub usage: BTreeMap<u32, pb::Usage>,
    process: Option<ProcessKey>,
    /// Whose it is. A set has only a user, and the daemon's own work has neither.
    identity: Option<Identity>,
    user: Option<User>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Lease(u64),
    Set(u64),
    Importer(Option<ProcessKey>, Identity),
    Work,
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

    fn hold(&mut self, buffer: &Buffer) {
        let usage = self.on(buffer.chip().id);
        match buffer.kind {
            BufferKind::Published | BufferKind::Remote => usage.published_bytes += buffer.size,
            _ => usage.held_bytes += buffer.allocated_bytes(),
        }
    }

    fn held_bytes(&self) -> u64 {
        self.usage.values().map(|usage| usage.held_bytes).sum()
    }
}

impl Broker {
    /// It walks every handle, so it is done off the runtime's threads.
    pub(super) async fn holders(self: &Arc<Self>) -> Vec<Holder> {
        /// Any caller may ask, and would otherwise get a thread for each call.
        static TURN: Semaphore = Semaphore::const_new(1);
        let (broker, turn) = (self.clone(), TURN.acquire().await);
        let census = tokio::task::spawn_blocking(move || (broker.take_census(), turn).0);
        census.await.unwrap_or_default()
    }

    fn take_census(&self) -> Vec<Holder> {
        let allocated_before: Vec<_> = self.host.chips().iter().map(|it| it.allocated()).collect();
        let (mut holders, mut lease_of_process) = (HashMap::new(), HashMap::new());
        let mut leases = self.leases.all();
        leases.sort_by_key(|lease| Reverse(lease.began));
        for lease in leases {
            let mut holder = Holder::of(HolderKind::Lease, &lease.identity, lease.process);
            (holder.summary.lease, holder.summary.start_time) =
                (lease.id, Some(lease.began.into()));
            holder.summary.address = lease.address.map(|it| it.to_string()).unwrap_or_default();
            let meter = &lease.tenant.meter;
            holder.summary.queued_commands = meter.queued.load(Ordering::Relaxed);
            holder.summary.completed_commands = meter.completed.load(Ordering::Relaxed);
            holders.insert(Key::Lease(lease.id), holder);
            lease_of_process.extend(lease.process.map(|process| (process, lease.id)));
        }

        // The shareable buffers that somebody has been counted as holding.
        let (mut sets, mut counted) = (Vec::new(), HashSet::new());
        self.handles.for_each(|handle, entry| match (entry.owner, &entry.object) {
            (Owner::User(user), Object::Set(set)) => sets.push((handle, user, set.clone())),
            (Owner::User(_), _) => {}
            (Owner::Lease(lease), object) => {
                let Some(holder) = holders.get_mut(&Key::Lease(lease)) else { return };
                holder.summary.handles += 1;
                let Some(device) = object.device() else { return };
                holder.on(device).streams += u32::from(matches!(object, Object::Stream(_)));
                if let Object::Buffer(held) = object {
                    holder.hold(&held.buffer);
                    counted.extend(held.share.as_ref().map(|share| share.handle));
                }
            }
        });
        for (handle, user, set) in sets {
            let mut holder = Holder::new(HolderKind::Set, Some(user));
            let pb::SetSummary { name, commit_time, .. } = set.summary();
            let pb::Name { namespace, name, .. } = name.unwrap_or_default();
            holder.summary.name = format!("{namespace}/{name}");
            holder.summary.start_time = commit_time;
            for share in set.shares.iter().filter(|share| counted.insert(share.handle)) {
                share.buffer().inspect(|buffer| holder.hold(buffer));
            }
            holders.insert(Key::Set(handle), holder);
        }

        let mut attachments: Vec<_> = self
            .attachments
            .iter()
            .map(|it| (*it.key(), it.share.clone(), it.process, it.caller.clone()))
            .collect();
        attachments.sort_by_key(|&(handle, ..)| handle);
        let mut mapped = HashSet::new();
        for (handle, share, process, caller) in attachments {
            let Some(buffer) = share.kept_by(handle) else { continue };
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
                holder.hold(&buffer);
            }
        }

        for (chip, before) in self.host.chips().iter().zip(allocated_before) {
            let usage = holders.values().filter_map(|holder| holder.usage.get(&chip.id));
            // What came or went during the walk is nobody's.
            let allocated = chip.allocated().min(before);
            let rest = allocated.saturating_sub(usage.map(|usage| usage.held_bytes).sum());
            if rest > 0 {
                let work = holders.entry(Key::Work).or_insert(Holder::new(HolderKind::Work, None));
                work.on(chip.id).held_bytes = rest;
            }
        }
        let mut holders: Vec<_> = holders.into_values().collect();
        holders.sort_by_cached_key(|holder| {
            let start = holder.summary.start_time.map(|time| (time.seconds, time.nanos));
            (Reverse(holder.held_bytes()), start, holder.process.map(|process| process.pid))
        });
        holders
    }

    /// What keeps a chip open, in words.
    pub(super) async fn users_of(self: &Arc<Self>, device: u32) -> String {
        let holders = self.holders().await;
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
}

impl Call {
    /// Callers who share a user only by name own no more than their container's, or lease's, things.
    fn is_own(&self, identity: &Identity, lease: u64) -> bool {
        match identity.user {
            User::PlainTcp => lease == self.lease.id,
            User::ContainerRoot => *identity == self.peer.identity,
            user => user == self.peer.user(),
        }
    }

    pub async fn list_holders(&self) -> Vec<pb::Holder> {
        let mut holders = self.broker.holders().await;
        holders.retain_mut(|holder| {
            let is_own = match &holder.identity {
                Some(identity) => self.is_own(identity, holder.summary.lease),
                None => holder.user == Some(self.peer.user()),
            };
            if is_own || self.peer.is_admin() {
                return holder.summary.lease != self.lease.id
                    || holder.summary.handles > 0
                    || !holder.usage.is_empty();
            }
            holder.usage.retain(|&device, _| self.peer.is_admin_on(device));
            !holder.usage.is_empty()
        });
        let processes = whereabouts::of(holders.iter().filter_map(|it| it.process).collect()).await;
        let complete = |holder: Holder| pb::Holder {
            process: holder.process.and_then(|process| processes.get(&process).cloned()),
            usage: holder.usage.into_values().collect(),
            ..holder.summary
        };
        holders.into_iter().map(complete).collect()
    }

    pub fn kill_lease(&self, id: u64) -> Result<()> {
        if id == 0 {
            return Err(Error::missing("lease"));
        }
        let lease = self.broker.leases.find(id).ok_or_else(|| unknown_lease(id))?;
        if !self.peer.is_admin() && !self.is_own(&lease.identity, id) {
            // The id is a secret, so the line leaves it out.
            self.peer.audit_refusal("kill another's lease", "UNKNOWN_LEASE");
            return Err(unknown_lease(id));
        }
        self.peer.audit_admin("kill", format_args!("lease {id} of user {}", lease.identity.user));
        let cause = lease_ended(&format!("user {} killed it", self.peer.user()));
        self.broker.end_lease(&lease, &cause);
        Ok(())
    }
}
