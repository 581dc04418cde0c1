//! The versions of a set. They share its grants, and only the newest has its name.

use std::sync::{Arc, Weak};

use futures_util::future::{OptionFuture, join_all, try_join_all};
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;

use super::Sets;
use super::resident::ResidentSet;
use crate::broker::access::Grants;
use crate::broker::share::{GrantScope, Name, Share};
use crate::device::Home;
use crate::error::{Because, Reason, Result};
use crate::quota::Charge;
use crate::records::Key;

pub struct Family {
    pub id: u64,
    pub grants: Arc<Grants>,
    versions: Mutex<Vec<Weak<ResidentSet>>>,
    /// The homes whose erasure is not yet confirmed. A later daemon could still find a set there.
    former_homes: Mutex<Vec<Weak<Home>>>,
    _charge: Charge,
}

impl Family {
    pub fn new(id: u64, grants: Arc<Grants>, _charge: Charge) -> Arc<Self> {
        let (versions, former_homes) = Default::default();
        Arc::new(Self { id, grants, versions, former_homes, _charge })
    }

    pub fn add(&self, version: &Arc<ResidentSet>) {
        let mut versions = self.versions.lock();
        versions.retain(|it| it.strong_count() > 0);
        versions.push(Arc::downgrade(version));
    }

    pub fn versions(&self) -> Vec<Arc<ResidentSet>> {
        let all: Vec<_> = self.versions.lock().iter().filter_map(Weak::upgrade).collect();
        all.into_iter().filter(|it| it.check_not_ended().is_ok()).collect()
    }

    pub fn superseded_versions(&self) -> Vec<Arc<ResidentSet>> {
        self.versions().into_iter().filter(|it| it.is_superseded()).collect()
    }

    pub fn erase(&self, home: Arc<Home>) {
        drop(home.erase());
        let mut homes = self.former_homes.lock();
        homes.retain(|it| it.strong_count() > 0);
        homes.push(Arc::downgrade(&home));
        tokio::spawn(async move { home.settle().await });
    }

    pub fn former_homes(&self) -> Vec<Arc<Home>> {
        self.former_homes.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn scope(&self) -> GrantScope {
        let mut scope = GrantScope::default();
        for version in self.versions() {
            scope.shares.extend(version.shares());
            scope.homes.extend(version.state.lock().homes());
        }
        scope.homes.extend(self.former_homes());
        scope
    }
}

impl Sets {
    /// Gives a set its name. The future ends when a later daemon would know that the set which had
    /// the name is superseded.
    pub(super) fn install(
        &self,
        set: &Arc<ResidentSet>,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let (old, mut state) = (self.named(&set.name), set.state.lock());
        set.check_not_ended()?;
        state.listing = Some(self.names.take_over(&set.name, set.handle));
        drop(state);
        self.names.announce_change();
        let superseding = OptionFuture::from(old.map(|old| self.supersede(old)));
        Ok(superseding.map(|outcome| outcome.unwrap_or(Ok(()))))
    }

    pub(super) fn supersede(
        &self,
        set: Arc<ResidentSet>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let mut superseded = self.superseded.lock();
        superseded.retain(|it| it.strong_count() > 0);
        superseded.push(Arc::downgrade(&set));
        drop(superseded);
        set.supersede()
    }

    /// Returns the version that has the name. If that one was lost, it returns an earlier version that
    /// still has importers.
    pub(super) fn latest(&self, name: &Name) -> Option<Arc<ResidentSet>> {
        self.named(name).or_else(|| {
            let all: Vec<_> = self.superseded.lock().iter().filter_map(Weak::upgrade).collect();
            let versions = all.into_iter().filter(|it| it.name == *name);
            versions
                .filter(|it| it.check_not_ended().is_ok())
                .max_by_key(|it| it.description.replaced)
        })
    }
}

impl ResidentSet {
    /// Tells the importers, and removes the set when the last of them has detached.
    fn supersede(self: Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        let mut state = self.state.lock();
        state.is_superseded = true;
        state.place.shares().iter().for_each(|share| share.supersede());
        let homes = state.homes();
        drop(state);
        homes.iter().for_each(|home| home.write(&Key::Superseded, &()));
        self.log("set superseded");
        if !self.end_if_unused() {
            tokio::spawn(async move {
                let last_detach = async {
                    while !self.end_if_unused() {
                        join_all(self.shares().iter().map(|share| share.all_detached())).await;
                    }
                };
                drop(self.unless_ended(last_detach.map(Ok)).await);
            });
        }
        let saves: Vec<_> = homes.iter().map(|home| home.save_if_alive()).collect();
        try_join_all(saves).map_ok(drop)
    }

    fn end_if_unused(&self) -> bool {
        let shares = self.shares();
        let is_unused = || !shares.iter().any(|share| share.is_attached());
        // No attach may begin between the last check and the end.
        let refusals =
            is_unused().then(|| Vec::from_iter(shares.iter().map(Share::begin_eviction)));
        let ends = refusals.is_some() && is_unused();
        if ends {
            let message = format!("the set {} was replaced; look it up again", self.name);
            self.evict(&Reason::Evicted.because(message), false);
            self.log("superseded set released");
        }
        ends
    }
}
