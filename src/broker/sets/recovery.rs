//! Takes over what an earlier daemon has left in the keepers.
//!
//! Each block first becomes a buffer of its user, which nobody can look up. It then joins its set,
//! or is released. That decision waits for as long as a keeper that it depends on has not answered.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use npud_keeper::Files;

use super::Sets;
use super::commit::metadata_memory;
use super::family::Family;
use super::manifest::Manifest;
use super::place::{Part, Place, Storage};
use super::resident::{Description, ResidentSet};
use crate::broker::access::{Grants, Subject, User};
use crate::broker::lease::{Ending, Owner};
use crate::broker::memory::BufferEntry;
use crate::broker::share::{Listing, Name, enforce};
use crate::device::{Buffer, Home, ParkedMemory, Session, WorkOwner};
use crate::error::{Because, Error, Reason, Result};
use crate::quota::Resource;
use crate::records::{self, Anchor, BlockId, Stored, StoredBlock, StoredSet};

pub struct Recovery {
    sets: Arc<Sets>,
    families: HashMap<u64, Weak<Family>>,
    /// The chips whose keepers have listed their blocks, or that have no keeper.
    answered: HashSet<u32>,
    undecided: HashMap<BlockId, Undecided>,
    commits: Vec<Commit>,
}

struct Undecided {
    handle: u64,
    /// The chips whose keepers may hold the commit of the block's set.
    homes: Vec<u32>,
    /// An importer was told that the memory had gone, so its name must not stay.
    was_taken_away: bool,
}

struct Commit {
    set: records::Set,
    /// The set's other records.
    rest: StoredSet,
    /// This is present for a parked set.
    parked: Option<Arc<Place>>,
}

impl Recovery {
    pub fn new(sets: Arc<Sets>) -> Self {
        let (families, answered, undecided, commits) = Default::default();
        Self { sets, families, answered, undecided, commits }
    }

    pub fn has_answered(&self, device: u32) -> bool {
        self.answered.contains(&device)
    }

    pub fn is_waiting(&self) -> bool {
        !self.undecided.is_empty()
    }

    /// Takes over one keeper's blocks, with their attachments, and its parked sets. This frees nothing.
    pub fn take_over(&mut self, device: u32, keeper: Option<(Arc<Session>, Stored)>) {
        self.answered.insert(device);
        let (Some((session, stored)), owner) = (keeper, WorkOwner::new()) else { return };
        let report = |outcome: Result<()>| {
            if let Err(error) = outcome {
                tracing::error!(device, %error, "could not take over a keeper's memory");
            }
        };
        for block in stored.blocks {
            report(self.adopt(device, &owner, session.clone(), block));
        }
        for (step, parked) in stored.parked {
            report(self.adopt_parked(device, &session, step, parked));
        }
    }

    fn adopt_parked(
        &mut self,
        device: u32,
        session: &Arc<Session>,
        step: u64,
        mut rest: StoredSet,
    ) -> Result<()> {
        let Sets { host, accounts, parking, .. } = &*self.sets;
        let home = Home::new(host.chip(Some(device))?, session, Anchor::Parked(step));
        // The earlier daemon was killed while it wrote or erased these records.
        let Some((set, file)) = rest.set.take().zip(rest.memory.take()) else {
            drop(home.erase());
            return Ok(());
        };
        let (extents, user) = (set.parked_buffers.clone(), User::from_record(&set.user));
        let size = extents.iter().map(|it| it.size).sum();
        let storage = Storage::Parked {
            memory: Arc::new(ParkedMemory::adopt(&file, size)?),
            _charges: parking.force(accounts.restore(user, Resource::ParkedMemory, size), size),
        };
        let parked = Some(Arc::new(Place { step, home: Some(home), extents, storage }));
        self.commits.push(Commit { set, rest, parked });
        Ok(())
    }

    fn adopt(
        &mut self,
        device: u32,
        owner: &Arc<WorkOwner>,
        session: Arc<Session>,
        mut stored: StoredBlock,
    ) -> Result<()> {
        let (user, handles) = (User::from_record(&stored.label.user), &self.sets.leases.handles);
        let charge =
            self.sets.accounts.restore(user, Resource::DeviceMemory, stored.block.mapped_size);
        let buffer =
            Buffer::adopt(self.sets.host.chip(Some(device))?, owner, session, &stored, charge)?;
        let entry =
            Arc::new(BufferEntry::new(handles.next_handle(), buffer.clone(), Arc::default()));
        let share = self.sets.shares.share_of(&entry).ok_or_else(|| Error::internal("no share"))?;
        handles.restore(
            entry.handle,
            user,
            entry,
            self.sets.accounts.restore(user, Resource::Handles, 1),
        );
        self.sets.shares.restore(&share, &buffer, &mut stored, &self.sets.accounts);
        if buffer.kept().is_some_and(|kept| kept.has_revoked_name()) {
            share.require_new_name();
            drop(enforce(&Grants::default(), std::slice::from_ref(&share)));
        }
        let was_taken_away = stored.losses.values().any(|it| it.reason != Reason::Revoked.as_str());
        let undecided = Undecided { handle: share.handle, homes: stored.homes, was_taken_away };
        self.undecided.insert(BlockId { device, block: stored.block.id }, undecided);
        let mut rest = stored.commit;
        self.commits.extend(rest.set.take().map(|set| Commit { set, rest, parked: None }));
        Ok(())
    }

    /// Whether a keeper runs for the chip, and has not listed its blocks to this daemon. That is also
    /// so for a chip that this daemon does not serve.
    fn is_silent(&self, device: u32) -> bool {
        let link = self.sets.host.chips.iter().find_map(|chip| chip.keeper.as_ref());
        let files = link.map(|link| Files { device, ..link.files.clone() });
        !self.has_answered(device) && files.is_some_and(|it| it.may_have_keeper())
    }

    /// Shows each set that is whole, and releases each block that can belong to no set.
    pub fn decide(&mut self) {
        let mut commits = std::mem::take(&mut self.commits);
        // If two sets have one name, the newer set keeps it.
        commits.sort_by_key(|it| {
            Reverse((it.set.commit_time.seconds, it.set.commit_time.nanos, it.set.step))
        });
        for commit in commits {
            let entries: Vec<_> = commit.set.buffers.iter().map(|id| self.entry_of(id)).collect();
            let missing = commit.set.buffers.iter().zip(&entries).filter(|(_, it)| it.is_none());
            let missing: HashSet<_> = missing.map(|(id, _)| id.device).collect();
            match missing.iter().find(|&&device| !self.is_silent(device)) {
                Some(&device) => self.discard(&commit.set, device),
                None if missing.is_empty() => self.restore(commit, entries.into_iter().flatten()),
                None => self.commits.push(commit),
            }
        }
        let claimed: HashSet<_> =
            self.commits.iter().flat_map(|it| it.set.buffers.clone()).collect();
        let homes: HashSet<_> = self.undecided.values().flat_map(|it| it.homes.clone()).collect();
        let silent: HashSet<_> = homes.into_iter().filter(|&home| self.is_silent(home)).collect();
        let is_orphan = |id: &BlockId, it: &mut Undecided| {
            !claimed.contains(id) && !it.homes.iter().any(|home| silent.contains(home))
        };
        for (_, orphan) in self.undecided.extract_if(is_orphan).collect::<Vec<_>>() {
            let share =
                self.entry(orphan.handle).and_then(|entry| self.sets.shares.share_of(&entry));
            share.filter(|_| orphan.was_taken_away).map(|it| tokio::spawn(it.destroy_name()));
            self.sets.leases.handles.remove(orphan.handle, Ending::Released);
        }
    }

    fn entry(&self, handle: u64) -> Option<Arc<BufferEntry>> {
        self.sets.leases.handles.peek(handle, |entry| entry.to_kind())
    }

    fn entry_of(&self, id: &BlockId) -> Option<Arc<BufferEntry>> {
        self.entry(self.undecided.get(id)?.handle)
    }

    /// A part of the set has gone, so the importers of the other parts are told.
    fn discard(&mut self, set: &records::Set, device: u32) {
        let records::Set { user: owner, namespace, name, .. } = set;
        let message = format!("the keeper of device {device} no longer has its part of the set");
        let cause = Reason::KeeperGone.because(message).with("device", device);
        let owner_name = User::from_record(owner).name_for_log();
        tracing::error!(owner, owner_name, namespace, name, %cause, "set lost");
        for id in &set.buffers {
            let Some(share) = self.entry_of(id).and_then(|it| self.sets.shares.share_of(&it))
            else {
                continue;
            };
            share.kept().inspect(|kept| kept.erase(&records::Key::Set));
            share.end(&cause);
            self.undecided
                .entry(*id)
                .and_modify(|it| (it.homes, it.was_taken_away) = (vec![], true));
        }
    }

    fn restore(&mut self, commit: Commit, entries: impl Iterator<Item = Arc<BufferEntry>>) {
        let (Commit { set, rest, parked }, sets) = (commit, self.sets.clone());
        let (user, handles) = (User::from_record(&set.user), &sets.leases.handles);
        handles.skip_past(set.step);
        let handle = handles.next_handle();
        let id = if set.family == 0 { handle } else { set.family };
        let family = self.families.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let charge = sets.accounts.restore(user, Resource::Sets, 1);
            Family::new(id, Grants::of_record(&rest.grants.grants), charge)
        });
        self.families.insert(id, Arc::downgrade(&family));
        let newest = family.versions().into_iter().find(|it| !it.is_superseded());
        let mut parts = Vec::new();
        for old in entries {
            parts.extend(Part::of(&old, &sets.shares));
            handles.replace(old.handle, Owner::User(user), Arc::new(old.successor(&family.grants)));
        }
        set.buffers.iter().for_each(|id| drop(self.undecided.remove(id)));
        // If a kill has interrupted a replacement or a move, both copies are here.
        let is_superseded =
            rest.is_superseded || newest.as_ref().is_some_and(|it| it.place().step > set.step);
        let name = Name { owner: user, namespace: set.namespace, name: set.name };
        let reservation = (newest.is_none() && !is_superseded).then(|| self.reserve(&name, handle));
        let name = reservation
            .as_ref()
            .map(|it| &it.name)
            .or(newest.as_ref().map(|it| &it.name))
            .unwrap_or(&name);
        let manifest = Manifest::of_record(set.tensors);
        let bytes =
            manifest.memory_bytes() + metadata_memory(&set.metadata) + set.fingerprint.len();
        let in_daemon_namespaces = set.in_daemon_namespaces;
        let description = Description {
            manifest,
            metadata: set.metadata,
            fingerprint: set.fingerprint,
            replaced: set.replaced,
            commit_time: set.commit_time.try_into().unwrap_or(SystemTime::UNIX_EPOCH),
            subject: Subject { user, gids: set.gids.into(), in_daemon_namespaces },
            _memory: sets.leases.budgets.of_user(user).force(bytes),
        };
        let place = parked.unwrap_or_else(|| Place::on_chips(set.step, parts));
        let set = ResidentSet::new(
            handle,
            handles,
            name.clone(),
            description,
            &family,
            place,
            rest.hashes,
        );
        if let Some(used) = rest.used.and_then(|time| time.try_into().ok()) {
            set.state.lock().last_lookup = used;
        }
        set.shares().iter().for_each(|share| share.set_mark(set.mark()));
        // This finishes a revoke that the earlier daemon had only recorded.
        drop(enforce(&family.grants, &set.shares()));
        set.log("set recovered");
        handles.restore(
            handle,
            user,
            set.clone(),
            sets.accounts.restore(user, Resource::Handles, 1),
        );
        match is_superseded {
            true => drop(sets.supersede(set)),
            false => drop(sets.install(&set)),
        }
    }

    /// A client may have taken the name while the set's keeper was silent.
    fn reserve(&self, name: &Name, handle: u64) -> Listing {
        let (mut wanted, mut number) = (name.clone(), 0);
        loop {
            let reservation = self.sets.drafts.take(&wanted, handle).ok();
            if let Some(reservation) = reservation.filter(|_| self.sets.named(&wanted).is_none()) {
                return reservation;
            }
            number += 1;
            let start = &name.name[..name.name.floor_char_boundary(200)];
            wanted.name = format!("{start}.recovered-{number}");
            tracing::warn!(%name, other = wanted.name, "a recovered set's name is taken, so it gets another");
        }
    }
}
