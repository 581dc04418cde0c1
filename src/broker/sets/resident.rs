//! One version of a committed set, which its user owns until it is evicted or superseded.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::try_join_all;
use npud_proto::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::task::JoinHandle;

use super::family::Family;
use super::manifest::Manifest;
use super::place::Place;
use crate::bounds::Held;
use crate::broker::access::{Grants, Peer, Subject};
use crate::broker::lease::{Ending, Handles, Holding, Object};
use crate::broker::share::{Listing, Name, Share, record_grants};
use crate::device::Home;
use crate::error::{Error, Reason, Result};
use crate::records::{self, Hashes, Key};

/// What never changes after the commit.
pub(super) struct Description {
    pub manifest: Manifest,
    pub metadata: BTreeMap<String, String>,
    pub fingerprint: String,
    /// The number of versions before this one.
    pub replaced: u64,
    pub commit_time: SystemTime,
    /// The owner as it committed the set. Its groups choose its quotas.
    pub subject: Subject,
    pub _memory: Held,
}

pub struct ResidentSet {
    pub(super) handle: u64,
    handles: Arc<Handles>,
    pub name: Name,
    pub(super) description: Description,
    pub(super) family: Arc<Family>,
    pub(super) state: Mutex<State>,
    /// Parking, restoring and verifying hold this, so they do not overlap.
    pub(super) turn: tokio::sync::Mutex<()>,
    ended: SetOnce<Error>,
}

pub(super) struct State {
    pub place: Arc<Place>,
    /// The home that the set is moving to. Until it has moved, changes are written to both homes.
    pub next_home: Option<Arc<Home>>,
    /// The set is being parked, so its buffers cannot be used.
    pub is_leaving: bool,
    pub hashes: Hashes,
    pub last_lookup: SystemTime,
    pub listing: Option<Listing>,
    pub is_superseded: bool,
    /// The number of evictions that are waiting for the importers to detach.
    pub evictions: usize,
}

impl State {
    pub fn homes(&self) -> Vec<Arc<Home>> {
        self.place.home.iter().chain(&self.next_home).cloned().collect()
    }
}

impl ResidentSet {
    pub(super) fn new(
        handle: u64,
        handles: &Arc<Handles>,
        name: Name,
        description: Description,
        family: &Arc<Family>,
        place: Arc<Place>,
        hashes: Hashes,
    ) -> Arc<Self> {
        let (last_lookup, (next_home, is_leaving, listing, is_superseded, evictions)) =
            (description.commit_time, Default::default());
        let state = Mutex::new(State {
            place,
            next_home,
            is_leaving,
            hashes,
            last_lookup,
            listing,
            is_superseded,
            evictions,
        });
        let (handles, (turn, ended)) = (handles.clone(), Default::default());
        let set =
            Self { handle, handles, name, description, family: family.clone(), state, turn, ended };
        let set = Arc::new(set);
        family.add(&set);
        set
    }

    pub(super) fn place(&self) -> Arc<Place> {
        self.state.lock().place.clone()
    }

    pub fn shares(&self) -> Vec<Arc<Share>> {
        self.place().shares()
    }

    pub fn parked_bytes(&self) -> u64 {
        Some(self.place()).filter(|it| it.is_parked()).map_or(0, |it| it.size_bytes())
    }

    pub fn is_parked(&self) -> bool {
        self.place().is_parked()
    }

    pub fn is_superseded(&self) -> bool {
        self.state.lock().is_superseded
    }

    pub(super) fn is_being_evicted(&self) -> bool {
        self.state.lock().evictions > 0
    }

    /// Whether loading `fingerprint` again would change nothing.
    pub(super) fn is_intact_copy_of(&self, fingerprint: &str) -> bool {
        let state = self.state.lock();
        let is_same = !fingerprint.is_empty() && fingerprint == self.description.fingerprint;
        is_same && state.hashes.changed_count == 0 && state.evictions == 0
    }

    pub(super) fn check_not_ended(&self) -> Result<()> {
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            cause = self.ended.wait() => Err(cause.clone()),
            outcome = work => outcome,
        }
    }

    /// Notes the records by which a later daemon finds the set in `place`. The last one commits it.
    pub(super) fn record(&self, place: &Place, grants: &Grants) {
        let Some(home) = &place.home else { return };
        let blocks: Vec<_> = place.shares().iter().filter_map(|share| share.kept()).collect();
        blocks.iter().for_each(|block| block.set_resident(true));
        let (Name { owner, namespace, name }, it) = (self.name.clone(), &self.description);
        let record = records::Set {
            user: owner.to_string(),
            namespace,
            name,
            buffers: blocks.iter().map(|block| block.block_id()).collect(),
            tensors: it.manifest.to_record(),
            metadata: it.metadata.clone(),
            commit_time: it.commit_time.into(),
            fingerprint: it.fingerprint.clone(),
            family: self.family.id,
            step: place.step,
            replaced: it.replaced,
            parked_buffers: if place.is_parked() { place.extents.clone() } else { vec![] },
            gids: it.subject.gids.to_vec(),
            in_daemon_namespaces: it.subject.in_daemon_namespaces,
        };
        record_grants(home, grants);
        let state = self.state.lock();
        home.write(&Key::Hashes, &state.hashes);
        home.write(&Key::Used, &prost_types::Timestamp::from(state.last_lookup));
        drop(state);
        home.write(&Key::Set, &record);
    }

    /// Waits until a later daemon would find the set as it is now.
    pub(super) async fn save(&self) -> Result<()> {
        let homes = self.state.lock().homes();
        try_join_all(homes.iter().map(|home| home.save_if_alive())).await.map(drop)
    }

    /// Removes the set and its buffers' handles. With `force`, it also destroys their IPC names. The
    /// tasks finish even if nobody waits for them.
    pub(super) fn evict(&self, cause: &Error, force: bool) -> Vec<JoinHandle<Result<()>>> {
        let (place, homes) = self.finish(cause);
        homes.into_iter().for_each(|home| self.family.erase(home));
        let mut destructions = Vec::new();
        for share in place.shares() {
            if force {
                share.end(cause);
                destructions.push(tokio::spawn(share.destroy_name()));
            }
            share.refuse_attaches(cause.clone());
            self.handles.remove(share.handle, Ending::Released);
        }
        self.handles.remove(self.handle, Ending::Released);
        destructions
    }

    /// Frees the name. The set cannot move after this, so the place that it returns is final.
    fn finish(&self, cause: &Error) -> (Arc<Place>, Vec<Arc<Home>>) {
        let mut state = self.state.lock();
        let _ = self.ended.set(cause.clone());
        state.listing = None;
        (state.place.clone(), state.homes())
    }

    pub(super) fn log(&self, event: &str) {
        let Name { owner, namespace, name } = &self.name;
        tracing::info!(%owner, owner_name = owner.name_for_log(), namespace, name, "{event}");
    }

    pub(super) fn is_administered_by(&self, peer: &Peer) -> bool {
        self.place().extents.iter().all(|it| peer.is_admin_on(it.device))
    }

    pub fn summary(&self) -> pb::SetSummary {
        let state = self.state.lock();
        let (place, evicting, changed_tensors) =
            (state.place.clone(), state.evictions > 0, state.hashes.changed_count);
        drop(state);
        let superseded = self.family.superseded_versions().into_iter().flat_map(|it| it.shares());
        let devices: BTreeSet<_> = place.extents.iter().map(|it| it.device).collect();
        pb::SetSummary {
            set: self.handle,
            name: Some((&self.name).into()),
            devices: Vec::from_iter(devices),
            size_bytes: place.size_bytes(),
            tensor_count: self.description.manifest.tensor_count() as u64,
            importers: count_importers(place.shares()),
            commit_time: Some(self.description.commit_time.into()),
            evicting,
            fingerprint: self.description.fingerprint.clone(),
            version: self.description.replaced + 1,
            parked: place.is_parked(),
            changed_tensors,
            superseded_importers: count_importers(superseded),
            owner_name: self.name.owner.name(),
        }
    }

    /// The owner, with the groups that it had when it made the set.
    pub fn creator(&self) -> &Subject {
        &self.description.subject
    }
}

pub(super) fn count_importers(shares: impl IntoIterator<Item = Arc<Share>>) -> u32 {
    let importers: HashSet<_> = shares.into_iter().flat_map(|it| it.importers()).collect();
    u32::try_from(importers.len()).unwrap_or(u32::MAX)
}

impl Object for ResidentSet {
    fn kind() -> &'static str {
        "set"
    }

    fn is_on(&self, device: u32) -> bool {
        self.place().parts().iter().any(|part| part.info.device == device)
    }

    /// The set's buffers have handles of their own.
    fn holding(&self) -> Holding<'_> {
        Holding::Nothing
    }

    fn end(&self, ending: Ending<'_>) {
        let Ending::Reset(cause) = ending else { return drop(self.finish(&Error::stopping())) };
        if cause.reason() == Reason::KeeperGone {
            let Name { owner, namespace, name } = &self.name;
            tracing::error!(%owner, owner_name = owner.name_for_log(), namespace, name, %cause, "set lost");
        } else {
            self.log("set evicted by force");
        }
        self.evict(cause, true);
    }
}
