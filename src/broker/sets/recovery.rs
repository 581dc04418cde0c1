//! Takes over what an earlier daemon has left in the keepers.
//!
//! Each block first becomes a buffer of its user, which nobody can look up. It then joins its set,
//! or is released. That decision waits for as long as a keeper that it depends on has not answered.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use npud_keeper::Files;

use super::Sets;
use super::draft::metadata_memory;
use super::manifest::Manifest;
use super::resident::{Contents, ResidentSet};
use crate::broker::access::{Accounts, Grants, User};
use crate::broker::lease::{Ending, Leases, Owner};
use crate::broker::memory::BufferEntry;
use crate::broker::share::{Directory, Listing, Name, Shares, enforce};
use crate::device::{Buffer, Host, Session, WorkOwner};
use crate::error::{Because, Error, Reason, Result};
use crate::quota::Resource;
use crate::records::{self, BlockId, StoredBlock};

pub struct Recovery {
    host: Arc<Host>,
    leases: Arc<Leases>,
    shares: Arc<Shares>,
    accounts: Arc<Accounts>,
    names: Arc<Directory>,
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
    grants: records::Grants,
}

impl Recovery {
    pub fn new(
        host: &Arc<Host>,
        leases: &Arc<Leases>,
        accounts: &Arc<Accounts>,
        sets: &Sets,
    ) -> Self {
        Self {
            host: host.clone(),
            leases: leases.clone(),
            shares: sets.shares.clone(),
            accounts: accounts.clone(),
            names: sets.names.clone(),
            answered: HashSet::new(),
            undecided: HashMap::new(),
            commits: Vec::new(),
        }
    }

    pub fn has_answered(&self, device: u32) -> bool {
        self.answered.contains(&device)
    }

    pub fn is_waiting(&self) -> bool {
        !self.undecided.is_empty()
    }

    /// Takes over one keeper's blocks, with their attachments. This frees nothing.
    pub fn take_over(&mut self, device: u32, keeper: Option<(Arc<Session>, Vec<StoredBlock>)>) {
        self.answered.insert(device);
        let (Some((session, blocks)), owner) = (keeper, WorkOwner::new()) else { return };
        for block in blocks {
            if let Err(error) = self.adopt(device, &owner, session.clone(), block) {
                tracing::error!(device, %error, "could not take over a keeper's memory");
            }
        }
    }

    fn adopt(
        &mut self,
        device: u32,
        owner: &Arc<WorkOwner>,
        session: Arc<Session>,
        mut stored: StoredBlock,
    ) -> Result<()> {
        let (user, handles) = (User::from_record(&stored.label.user), &self.leases.handles);
        let charge = self.accounts.restore(user, Resource::DeviceMemory, stored.block.mapped_size);
        let buffer = Buffer::adopt(self.host.chip(Some(device))?, owner, session, &stored, charge)?;
        let entry =
            Arc::new(BufferEntry::new(handles.next_handle(), buffer.clone(), Arc::default()));
        let share = self.shares.share_of(&entry).ok_or_else(|| Error::internal("no share"))?;
        handles.restore(
            entry.handle,
            user,
            entry,
            self.accounts.restore(user, Resource::Handles, 1),
        );
        self.shares.restore(&share, &buffer, &mut stored, &self.accounts);
        if buffer.kept().is_some_and(|kept| kept.has_revoked_name()) {
            share.require_new_name();
            drop(enforce(&Grants::default(), std::slice::from_ref(&share)));
        }
        let was_taken_away = stored.losses.values().any(|it| it.reason != Reason::Revoked.as_str());
        let undecided = Undecided { handle: share.handle, homes: stored.homes, was_taken_away };
        self.undecided.insert(BlockId { device, block: stored.block.id }, undecided);
        self.commits.extend(stored.set.map(|set| Commit { set, grants: stored.grants }));
        Ok(())
    }

    /// Whether a keeper runs for the chip, and has not listed its blocks to this daemon. That is also
    /// so for a chip that this daemon does not serve.
    fn is_silent(&self, device: u32) -> bool {
        let link = self.host.chips.iter().find_map(|chip| chip.keeper.as_ref());
        let files = link.map(|link| Files { device, ..link.files.clone() });
        !self.has_answered(device) && files.is_some_and(|it| it.may_have_keeper())
    }

    /// Shows each set that is whole, and releases each block that can belong to no set.
    pub fn decide(&mut self) {
        let mut commits = std::mem::take(&mut self.commits);
        // If two sets have one name, the newer set keeps it.
        commits.sort_by_key(|it| Reverse((it.set.commit_time.seconds, it.set.commit_time.nanos)));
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
            let share = self.entry(orphan.handle).and_then(|entry| self.shares.share_of(&entry));
            share.filter(|_| orphan.was_taken_away).map(|it| tokio::spawn(it.destroy_name()));
            self.leases.handles.remove(orphan.handle, Ending::Released);
        }
    }

    fn entry(&self, handle: u64) -> Option<Arc<BufferEntry>> {
        self.leases.handles.peek(handle, |entry| entry.to_kind())
    }

    fn entry_of(&self, id: &BlockId) -> Option<Arc<BufferEntry>> {
        self.entry(self.undecided.get(id)?.handle)
    }

    /// A part of the set has gone, so the importers of the other parts are told.
    fn discard(&mut self, set: &records::Set, device: u32) {
        let records::Set { user: owner, namespace, name, .. } = set;
        let message = format!("the keeper of device {device} no longer has its part of the set");
        let cause = Reason::KeeperGone.because(message).with("device", device);
        tracing::error!(owner, namespace, name, %cause, "set lost");
        for id in &set.buffers {
            let Some(share) = self.entry_of(id).and_then(|it| self.shares.share_of(&it)) else {
                continue;
            };
            share.kept().inspect(|kept| kept.erase(&records::Key::Set));
            share.end(&cause);
            self.undecided
                .entry(*id)
                .and_modify(|it| (it.homes, it.was_taken_away) = (vec![], true));
        }
    }

    fn restore(
        &mut self,
        Commit { set, grants }: Commit,
        entries: impl Iterator<Item = Arc<BufferEntry>>,
    ) {
        let (user, handles) = (User::from_record(&set.user), self.leases.handles.clone());
        let (handle, grants) = (handles.next_handle(), Grants::of_record(&grants.grants));
        let (mut buffers, mut shares) = (Vec::new(), Vec::new());
        for old in entries {
            buffers.push(old.info());
            shares.extend(self.shares.share_of(&old));
            let new = BufferEntry::new(old.handle, old.buffer.clone(), grants.clone());
            let new = BufferEntry { sharing: old.sharing.clone(), ..new };
            handles.replace(old.handle, Owner::User(user), Arc::new(new));
        }
        set.buffers.iter().for_each(|id| drop(self.undecided.remove(id)));
        let manifest = Manifest::of_record(set.tensors);
        let bytes =
            manifest.memory_bytes() + size_of_val(&buffers[..]) + metadata_memory(&set.metadata);
        let contents = Contents {
            listing: self
                .take_name(Name { owner: user, namespace: set.namespace, name: set.name }, handle),
            buffers,
            manifest,
            memory: self.leases.budgets.of_user(user).force(bytes),
            _charge: self.accounts.restore(user, Resource::Sets, 1),
        };
        let commit_time = set.commit_time.try_into().unwrap_or(SystemTime::UNIX_EPOCH);
        let (metadata, table) = (set.metadata, handles.clone());
        let set = ResidentSet { handle, handles, contents, metadata, commit_time, grants, shares };
        // This finishes a revoke that the earlier daemon had only recorded.
        drop(enforce(&set.grants, &set.shares));
        set.log("set recovered");
        table.restore(
            handle,
            user,
            Arc::new(set),
            self.accounts.restore(user, Resource::Handles, 1),
        );
        self.names.announce_change();
    }

    /// A client may have taken the name while the set's keeper was silent.
    fn take_name(&self, name: Name, handle: u64) -> Listing {
        let (mut wanted, mut number) = (name.clone(), 0);
        loop {
            if let Ok(listing) = self.names.take(&wanted, handle) {
                return listing;
            }
            number += 1;
            let start = &name.name[..name.name.floor_char_boundary(200)];
            wanted.name = format!("{start}.recovered-{number}");
            tracing::warn!(%name, other = wanted.name, "a recovered set's name is taken, so it gets another");
        }
    }
}
