//! Who may park and restore a set, how much can be parked, and which sets make room for another.

use std::sync::Arc;
use std::time::SystemTime;

use npud_proto::v1 as pb;

use super::Sets;
use super::resident::ResidentSet;
use crate::broker::access::User;
use crate::broker::lease::{Call, Owner};
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::quota::{Account, Charge, Payer, Resource};

pub struct Parking {
    limit: u64,
    is_automatic: bool,
    /// What all the parked sets take together.
    usage: Arc<Account>,
}

impl Parking {
    pub fn new(limit: Option<u64>, is_automatic: bool) -> Self {
        let limit = limit.unwrap_or_else(|| limits::host_memory_bytes() / 4);
        Self { limit, is_automatic, usage: Arc::default() }
    }

    pub(super) fn charge(&self, payer: &dyn Payer, size: u64) -> Result<[Charge; 3]> {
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

/// What an allocation lacks.
struct Shortage {
    bytes: u64,
    /// Only the user's own sets help with a quota. Otherwise only the sets on the chip help.
    is_of_quota: bool,
}

impl Shortage {
    fn of(error: &Error) -> Option<Self> {
        let number = |key| error.detail(key)?.parse::<u64>().ok();
        let is_of_quota = error.detail("quota") == Some(Resource::DeviceMemory.name());
        let wanted = match error.reason() {
            Reason::OutOfMemory => number("value")?,
            Reason::OverQuota if is_of_quota => number("value")?.saturating_add(number("used")?),
            _ => return None,
        };
        Some(Self { bytes: wanted.saturating_sub(number("limit")?), is_of_quota })
    }
}

impl ResidentSet {
    /// Returns when the set was last used, if it is on its chips and nobody is using it.
    fn idle_since(&self) -> Option<SystemTime> {
        let (shares, last_lookup) = (self.shares(), self.state.lock().last_lookup);
        let is_idle = !shares.is_empty() && !shares.iter().any(|share| share.is_attached());
        let times = shares.iter().filter_map(|share| share.last_detach());
        times.chain([last_lookup]).max().filter(|_| is_idle && !self.is_being_evicted())
    }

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

impl Sets {
    pub async fn park(&self, call: &Call, request: pb::ParkSetRequest) -> Result<pb::SetSummary> {
        let set = self.reach(call, request.name)?;
        self.check_manages(call, &set, "park a set")?;
        let parking = async {
            let _turn = set.turn.lock().await;
            if !set.place().is_parked() {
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
            if moves && !set.place().is_parked() {
                let (name, devices) = (&set.name, set.summary().devices);
                let message = format!("the set {name} is on devices {devices:?}; park it first");
                return Err(Reason::NotParked.because(message));
            }
            let moved = Box::pin(self.move_to_chips(call, set, &destinations)).await;
            moved.map_err(|error| {
                error.during(format_args!("could not restore the set {}", set.name))
            })
        };
        call.while_leased(set.unless_ended(restoring)).await
    }

    /// Whether other sets may be parked for this lease's shareable buffers, because it has a draft.
    pub fn may_park_for(&self, call: &Call) -> bool {
        let owner_of = |draft| self.leases.handles.peek(draft, |entry| Some(entry.owner));
        let is_own = |draft| owner_of(draft) == Some(Owner::Lease(call.lease.id));
        self.parking.is_automatic && self.drafts.handles().into_iter().any(is_own)
    }

    /// Parks one set, so that an allocation for `user` that has failed with `error` can try again.
    pub async fn make_room(
        &self,
        call: &Call,
        user: User,
        device: u32,
        error: Error,
    ) -> Result<()> {
        let Some(shortage) = Shortage::of(&error).filter(|_| self.parking.is_automatic) else {
            return Err(error);
        };
        let gain = |set: &ResidentSet| {
            let buffers = set.place().buffers().unwrap_or_default().into_iter();
            let helps =
                |chip| if shortage.is_of_quota { set.name.owner == user } else { chip == device };
            buffers.filter(|it| helps(it.chip().id)).map(|it| it.allocated_bytes()).sum::<u64>()
        };
        let sets = self.names.handles().into_iter().filter_map(|handle| self.with_handle(handle));
        // A set that a draft will replace must stay as it is if the draft fails.
        let sets = sets.filter(|set| self.drafts.find(&set.name).is_none());
        let mut idle: Vec<_> =
            sets.filter_map(|set| Some((set.idle_since()?, gain(&set), set))).collect();
        idle.retain(|&(_, gain, _)| gain > 0);
        idle.sort_by_key(|&(since, ..)| since);
        let mut left: u64 = idle.iter().map(|(_, gain, _)| gain).sum();
        let mut obstacle = "the sets that nobody is using take too little memory".to_owned();
        for (_, gain, set) in idle {
            if left < shortage.bytes {
                break;
            }
            left -= gain;
            let Ok(_turn) = set.turn.try_lock() else { continue };
            if set.place().is_parked() {
                return Ok(());
            }
            match set.unless_ended(self.move_to_host(call, &set)).await {
                Ok(()) => return Ok(()),
                // The error may describe another user's set or quota.
                Err(cause)
                    if set.name.owner == call.peer.user()
                        || cause.reason() == Reason::OverLimit =>
                {
                    obstacle = cause.to_string()
                }
                Err(_) => obstacle = "another user's set could not be parked".to_owned(),
            }
        }
        Err(error.during(format_args!("parking cannot make room, because {obstacle}")))
    }
}
