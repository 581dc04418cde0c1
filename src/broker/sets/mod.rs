//! Resident sets: named tensors that outlive the lease that made them.

mod commit;
mod draft;
mod family;
mod hashes;
mod lookup;
mod manifest;
mod parking;
mod place;
mod recovery;
mod resident;
mod verify;

use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use futures_util::future::{join, join_all, try_join_all};
use npud_proto::v1 as pb;
use parking_lot::Mutex;

pub use manifest::Manifest;
pub use parking::{Need, Parking};
pub use recovery::Recovery;
pub use resident::ResidentSet;

use super::access::Accounts;
use super::fields::{duration, within};
use super::lease::{Call, Leases};
use super::share::{Directory, GrantTarget, Name, Share, Shares};
use crate::device::Host;
use crate::error::{Because, Reason, Result};

pub struct Sets {
    /// The name of each committed set's newest version.
    names: Arc<Directory>,
    /// The name of each draft. A draft that replaces a set has the same name as that set.
    drafts: Arc<Directory>,
    superseded: Mutex<Vec<Weak<ResidentSet>>>,
    parking: Parking,
    host: Arc<Host>,
    leases: Arc<Leases>,
    shares: Arc<Shares>,
    accounts: Arc<Accounts>,
}

impl Sets {
    pub fn new(
        host: &Arc<Host>,
        leases: &Arc<Leases>,
        shares: &Arc<Shares>,
        accounts: &Arc<Accounts>,
        parking: Parking,
    ) -> Arc<Self> {
        let names = Arc::<Directory>::default();
        Arc::new(Self {
            drafts: names.sibling(),
            names,
            superseded: Mutex::default(),
            parking,
            host: host.clone(),
            leases: leases.clone(),
            shares: shares.clone(),
            accounts: accounts.clone(),
        })
    }

    fn with_handle(&self, handle: u64) -> Option<Arc<ResidentSet>> {
        self.leases.handles.peek(handle, |entry| entry.to_kind())
    }

    fn named(&self, name: &Name) -> Option<Arc<ResidentSet>> {
        self.with_handle(self.names.find(name)?)
    }

    fn check_manages(&self, call: &Call, set: &ResidentSet, act: &str) -> Result<()> {
        if set.name.owner == call.peer.user() || set.is_administered_by(&call.peer) {
            return Ok(());
        }
        Err(call.peer.neither_owner_nor_admin(act))
    }

    /// Writes an audit line if the caller has acted on another user's set.
    fn audit_admin(&self, call: &Call, set: &ResidentSet, act: &str) {
        if set.name.owner != call.peer.user() {
            call.peer
                .audit_admin(act, format_args!("{}, of user {}", set.name, set.name.owner.label()));
        }
    }

    /// The grants are those of all the set's versions.
    pub fn grant_target(&self, call: &Call, handle: u64) -> Result<GrantTarget<'_>> {
        let family = call.get::<ResidentSet>(handle)?.family.clone();
        Ok(GrantTarget {
            named: ("set", handle),
            grants: family.grants.clone(),
            is_shareable: true,
            scope: Box::new(move || family.scope()),
            names: &self.names,
        })
    }

    pub async fn evict(&self, call: &Call, request: pb::EvictSetRequest) -> Result<()> {
        let (timeout, force) = (duration(request.timeout, "timeout")?, request.force);
        let name = Name::parse(call, request.name)?;
        let set = self.latest(&name).and_then(|set| self.visible(call, set.handle));
        let set = set.ok_or_else(|| name.unknown("committed set"))?;
        self.check_manages(call, &set, "evict a set")?;
        let mut versions = set.family.superseded_versions();
        versions.retain(|it| it.handle != set.handle);
        versions.push(set.clone());
        let shares = || versions.iter().flat_map(|it| it.shares()).collect::<Vec<_>>();
        set.state.lock().evictions += 1;
        scopeguard::defer! {
            set.state.lock().evictions -= 1;
            self.names.announce_change();
        }
        let _refusals: Vec<_> = shares().iter().map(Share::begin_eviction).collect();
        let detached = async |version: &Arc<ResidentSet>| {
            let shares = version.shares();
            let all = join_all(shares.iter().map(|share| share.all_detached()));
            // A forced eviction may remove the version while this one waits.
            drop(version.unless_ended(all.map(Ok)).await);
        };
        let may_evict = join_all(versions.iter().map(detached));
        if !force && call.while_leased(within(timeout, may_evict).map(Ok)).await?.is_none() {
            let importers = resident::count_importers(shares());
            let message =
                format!("the set stays, since processes still have it attached ({importers})");
            return Err(Reason::StillInUse.because(message));
        }
        // A stop also ends the wait, but it must not remove a keeper's set. If a stop begins after
        // this check, the blocks are still here for the records to be erased.
        let _blocks: Vec<_> = shares().iter().filter_map(|share| share.kept()).collect();
        self.shares.check_not_stopping()?;
        let cause = Reason::Evicted.because(format!("the set {} was evicted", set.name));
        let destructions: Vec<_> = versions.iter().flat_map(|it| it.evict(&cause, force)).collect();
        set.log(if force { "set evicted by force" } else { "set evicted" });
        self.audit_admin(call, &set, "evict a set");
        let erasures = set.family.former_homes().into_iter().map(|home| home.save_if_alive());
        let (destroyed, erased) = join(join_all(destructions), try_join_all(erasures)).await;
        destroyed.into_iter().try_for_each(|outcome| outcome?).and(erased.map(drop))
    }
}
