//! Who may park and restore a set, and how much can be parked.

mod moving;
mod room;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use npud_proto::v1 as pb;
use parking_lot::ReentrantMutex;

pub use room::Need;

use super::Sets;
use super::lookup::may_use;
use super::resident::ResidentSet;
use crate::broker::lease::Call;
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::quota::{Account, Charge, Payer, Resource};

pub struct Parking {
    limit: u64,
    is_automatic: bool,
    /// What all the parked sets take together.
    usage: Arc<Account>,
    /// A plan takes charges only to see whether they fit. They must not make another charge fail.
    planning: ReentrantMutex<()>,
    moves: AtomicU64,
}

impl Parking {
    pub fn new(limit: Option<u64>, is_automatic: bool) -> Self {
        let limit = limit.unwrap_or_else(|| limits::host_memory_bytes() / 4);
        let (usage, planning, moves) = Default::default();
        Self { limit, is_automatic, usage, planning, moves }
    }

    /// Returns how often a set has been parked.
    fn moves(&self) -> u64 {
        self.moves.load(Ordering::Acquire)
    }

    fn count_move(&self) {
        self.moves.fetch_add(1, Ordering::Release);
    }

    fn charge(&self, payer: &dyn Payer, size: u64) -> Result<[Charge; 3]> {
        let _turn = self.planning.lock();
        let of_user = payer.charge(Resource::ParkedMemory, size)?;
        let of_host =
            self.usage.charge(Resource::ParkedMemory, size, self.limit).map_err(|used| {
                let [most, held, more] =
                    [self.limit, used, size].map(|it| Resource::ParkedMemory.spell(it));
                let error = Reason::OverLimit.because(format!(
                "the host's `parking-limit` is {most} and parked sets take {held}, so {more} more \
                 would pass it"
            ));
                error.with("value", size).with("used", used).with("limit", self.limit)
            })?;
        let count = self.usage.charge(Resource::Sets, 1, limits::PARKED_SETS.most as u64);
        Ok([of_user, of_host, count.map_err(|_| limits::PARKED_SETS.reached())?])
    }

    /// Charges for a set that an earlier daemon has parked, whatever the limits are now.
    pub(super) fn force(&self, of_user: Charge, size: u64) -> [Charge; 3] {
        [
            of_user,
            self.usage.force(Resource::ParkedMemory, size),
            self.usage.force(Resource::Sets, 1),
        ]
    }
}

impl ResidentSet {
    /// Returns the chip of each buffer, after each of the set's chips is replaced as `wanted` says.
    fn destinations(&self, wanted: &[u32]) -> Result<Vec<u32>> {
        let (former, place) = (self.summary().devices, self.place());
        if wanted.len() > 1 && wanted.len() != former.len() {
            let problem = format!("has {} chips, but the set was on {former:?}", wanted.len());
            return Err(Error::invalid("devices", problem));
        }
        let destination = |device| match wanted {
            [] => device,
            [only] => *only,
            _ => wanted[former.partition_point(|&it| it < device)],
        };
        Ok(place.extents.iter().map(|it| destination(it.device)).collect())
    }
}

/// A grant does not let its user learn what the owner holds.
fn without_owners_figures(call: &Call, set: &ResidentSet, error: Error) -> Error {
    let may_know = set.name.owner == call.peer.user() || set.is_administered_by(&call.peer);
    let Some(quota) = error.detail("quota").filter(|_| !may_know) else { return error };
    let message = format!("its owner's `{quota}` quota has no room for it");
    Reason::OverQuota.because(message).with("quota", quota)
}

impl Sets {
    pub async fn park(&self, call: &Call, request: pb::ParkSetRequest) -> Result<pb::SetSummary> {
        let set = self.reach(call, request.name)?;
        self.check_manages(call, &set, "park a set")?;
        let parking = async {
            let _turn = set.turn.lock().await;
            if !set.is_parked() {
                self.move_to_host(call, &set).await?;
                self.audit_admin(call, &set, "park a set");
            }
            Ok(set.summary())
        };
        call.while_leased(set.unless_ended(parking)).await
    }

    pub async fn restore(
        &self,
        call: &Call,
        request: pb::RestoreSetRequest,
    ) -> Result<pb::SetSummary> {
        let set = self.reach(call, request.name)?;
        self.restore_on(call, &set, &request.devices).await.map(|()| set.summary())
    }

    /// With no `devices`, the set returns to the chips that it was on.
    pub(super) async fn restore_on(
        &self,
        call: &Call,
        set: &ResidentSet,
        devices: &[u32],
    ) -> Result<()> {
        let restoring = async {
            let _turn = set.turn.lock().await;
            let destinations = set.destinations(devices)?;
            let moves = destinations != set.destinations(&[])?;
            if moves {
                self.check_manages(call, set, "move a set to another chip")?;
            }
            if moves && !set.is_parked() {
                let (name, devices) = (&set.name, set.summary().devices);
                let message = format!("the set {name} is on devices {devices:?}; park it first");
                return Err(Reason::NotParked.because(message));
            }
            let needs_management = moves || (set.is_parked() && !may_use(call, set));
            Box::pin(self.move_to_chips(call, set, &destinations)).await.map_err(|error| {
                let error = without_owners_figures(call, set, error);
                error.during(format_args!("could not restore the set {}", set.name))
            })?;
            if needs_management {
                self.audit_admin(call, set, "restore a set");
            }
            Ok(())
        };
        call.while_leased(set.unless_ended(restoring)).await
    }
}
