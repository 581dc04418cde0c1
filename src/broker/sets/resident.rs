//! A committed set, which its user owns until it is evicted.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::OptionFuture;
use npud_proto::v1 as pb;
use tokio::task::JoinHandle;

use super::manifest::Manifest;
use crate::bounds::Held;
use crate::broker::access::{Grants, Peer};
use crate::broker::lease::{Ending, Handles, Holding, Object};
use crate::broker::share::{Listing, Name, Share, record_grants};
use crate::device::Kept;
use crate::error::{Error, Reason, Result};
use crate::quota::Charge;
use crate::records::{self, Key};

/// What a draft collects, and a committed set keeps.
pub struct Contents {
    pub listing: Listing,
    pub buffers: Vec<pb::BufferInfo>,
    pub manifest: Manifest,
    /// The host memory of the buffers' list, the manifest and the metadata.
    pub memory: Held,
    pub _charge: Charge,
}

pub struct ResidentSet {
    pub(super) handle: u64,
    pub(super) handles: Arc<Handles>,
    pub(super) contents: Contents,
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) commit_time: SystemTime,
    /// The set's buffers share these grants.
    pub(super) grants: Arc<Grants>,
    pub shares: Vec<Arc<Share>>,
}

impl ResidentSet {
    /// Returns the block whose records hold the set, if keepers hold the set.
    pub(super) fn home(&self) -> Option<Arc<Kept>> {
        self.shares.first()?.kept()
    }

    /// Notes the one write that commits the set for later daemons.
    pub(super) fn record(&self) {
        let blocks: Vec<_> = self.shares.iter().filter_map(|share| share.kept()).collect();
        let Some(home) = blocks.first() else { return };
        blocks.iter().for_each(|block| block.set_resident(true));
        let Name { owner, namespace, name } = self.contents.listing.name.clone();
        let record = records::Set {
            user: owner.to_string(),
            namespace,
            name,
            buffers: blocks.iter().map(|block| block.block_id()).collect(),
            tensors: self.contents.manifest.to_record(),
            metadata: self.metadata.clone(),
            commit_time: self.commit_time.into(),
        };
        record_grants(home, &self.grants);
        home.write(&Key::Set, &record);
    }

    /// Waits until a later daemon would find the set as it is now.
    pub(super) async fn save(&self) -> Result<()> {
        OptionFuture::from(self.home().map(|home| home.save())).await.unwrap_or(Ok(()))
    }

    /// Removes the set and its buffers' handles. With `force`, it also destroys their IPC names. The
    /// tasks finish even if nobody waits for them.
    pub(super) fn evict(&self, cause: &Error, force: bool) -> Vec<JoinHandle<Result<()>>> {
        let mut destructions = Vec::new();
        if let Some(home) = self.home() {
            home.erase(&Key::Set);
            destructions.push(tokio::spawn(home.save()));
        }
        for share in &self.shares {
            if force {
                share.end(cause);
                destructions.push(tokio::spawn(share.destroy_name()));
            }
            share.refuse_attaches(cause.clone());
            self.handles.remove(share.handle, Ending::Released);
        }
        self.handles.remove(self.handle, Ending::Released);
        self.log(if force { "set evicted by force" } else { "set evicted" });
        destructions
    }

    pub(super) fn log(&self, event: &str) {
        let Name { owner, namespace, name } = &self.contents.listing.name;
        tracing::info!(%owner, namespace, name, "{event}");
    }

    fn log_loss(&self, cause: &Error) {
        let Name { owner, namespace, name } = &self.contents.listing.name;
        tracing::error!(%owner, namespace, name, %cause, "set lost");
    }

    pub(super) fn is_administered_by(&self, peer: &Peer) -> bool {
        self.contents.buffers.iter().all(|buffer| peer.is_admin_on(buffer.device))
    }

    pub fn summary(&self) -> pb::SetSummary {
        let Contents { listing, buffers, manifest, .. } = &self.contents;
        let importers: HashSet<_> = self.shares.iter().flat_map(|it| it.importers()).collect();
        let devices: BTreeSet<_> = buffers.iter().map(|buffer| buffer.device).collect();
        pb::SetSummary {
            set: self.handle,
            name: Some((&listing.name).into()),
            devices: Vec::from_iter(devices),
            size_bytes: buffers.iter().map(|buffer| buffer.size_bytes).sum(),
            tensor_count: manifest.tensor_count() as u64,
            importers: u32::try_from(importers.len()).unwrap_or(u32::MAX),
            commit_time: Some(self.commit_time.into()),
            evicting: self.shares.iter().any(|share| share.is_being_evicted()),
        }
    }
}

impl Object for ResidentSet {
    fn kind() -> &'static str {
        "set"
    }

    fn is_on(&self, device: u32) -> bool {
        self.contents.buffers.iter().any(|buffer| buffer.device == device)
    }

    /// The set's buffers have handles of their own.
    fn holding(&self) -> Holding<'_> {
        Holding::Nothing
    }

    fn end(&self, ending: Ending<'_>) {
        if let Ending::Reset(cause) = ending {
            if cause.reason() == Reason::KeeperGone {
                self.log_loss(cause);
            }
            self.evict(cause, true);
        }
        self.contents.listing.release();
    }
}
