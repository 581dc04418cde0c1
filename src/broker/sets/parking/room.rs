//! The setting `auto-park`: which sets are parked when another set does not fit.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use crate::broker::access::User;
use crate::broker::lease::{Call, Owner};
use crate::broker::sets::Sets;
use crate::broker::sets::resident::ResidentSet;
use crate::error::{Error, Reason, Result};
use crate::quota::Resource;

/// Describes an allocation for a set.
#[derive(Clone, Copy)]
pub struct Need<'a> {
    pub user: User,
    pub device: u32,
    /// The chip and the size of each buffer that the set will need after this one.
    pub later: &'a [(u32, u64)],
}

/// What a set lacks.
struct Shortage<'a> {
    need: Need<'a>,
    bytes: u64,
    /// Only the user's own sets help with a quota. Otherwise only the sets on the chip help.
    is_of_quota: bool,
}

impl<'a> Shortage<'a> {
    fn of(error: &Error, need: Need<'a>) -> Option<Self> {
        let number = |key| error.detail(key)?.parse::<u64>().ok();
        let is_of_quota = error.detail("quota") == Some(Resource::DeviceMemory.name());
        let now = match error.reason() {
            Reason::OutOfMemory => number("value")?,
            Reason::OverQuota if is_of_quota => number("value")?.saturating_add(number("used")?),
            _ => return None,
        };
        let later = need.later.iter().filter(|(chip, _)| is_of_quota || *chip == need.device);
        let wanted = later.fold(now, |sum, (_, size)| sum.saturating_add(*size));
        Some(Self { need, bytes: wanted.saturating_sub(number("limit")?).max(1), is_of_quota })
    }

    /// Returns by how much parking the set would reduce the shortage.
    fn gain_from(&self, set: &ResidentSet) -> u64 {
        let helps = |chip| match self.is_of_quota {
            true => set.name.owner == self.need.user,
            false => chip == self.need.device,
        };
        let buffers = set.place().buffers().unwrap_or_default().into_iter();
        buffers.filter(|it| helps(it.chip().id)).map(|it| it.allocated_bytes()).sum()
    }
}

/// The sets that could not be parked, and the last cause.
#[derive(Default)]
struct Obstacles {
    sets: HashSet<u64>,
    last: Option<String>,
}

impl Obstacles {
    fn add(&mut self, call: &Call, set: &ResidentSet, cause: &Error) {
        // The cause may describe another user's set or quota.
        let may_know = set.name.owner == call.peer.user() || cause.reason() == Reason::OverLimit;
        self.sets.insert(set.handle);
        self.last = Some(match may_know {
            true => cause.to_string(),
            false => "another user's set could not be parked".to_owned(),
        });
    }
}

impl ResidentSet {
    /// Returns when the set was last used, if it is on its chips and nobody is using it.
    fn idle_since(&self) -> Option<SystemTime> {
        let (shares, last_lookup) = (self.shares(), self.state.lock().last_lookup);
        let is_idle = !shares.is_empty() && !shares.iter().any(|share| share.is_attached());
        let times = shares.iter().filter_map(|share| share.last_use());
        times.chain([last_lookup]).max().filter(|_| is_idle && !self.is_being_evicted())
    }
}

impl Sets {
    /// Whether other sets may be parked for this lease's shareable buffers, because it has a draft.
    pub fn may_park_for(&self, call: &Call) -> bool {
        let owner_of = |draft| self.leases.handles.peek(draft, |entry| Some(entry.owner));
        let is_own = |draft| owner_of(draft) == Some(Owner::Lease(call.lease.id));
        self.parking.is_automatic && self.drafts.handles().into_iter().any(is_own)
    }

    /// Repeats `allocate` for as long as it lacks memory that parking can free.
    pub async fn with_room<T, F: Future<Output = Result<T>>>(
        &self,
        call: &Call,
        need: Need<'_>,
        allocate: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            let moves = self.parking.moves();
            let error = match allocate().await {
                Err(error) if self.parking.is_automatic => error,
                outcome => return outcome,
            };
            let Some(shortage) = Shortage::of(&error, need) else { return Err(error) };
            let mut obstacles = Obstacles::default();
            // Any set that has been parked since the attempt makes the shortage out of date.
            while self.parking.moves() == moves {
                match self.next_to_park(call, &shortage, &mut obstacles) {
                    Some(set) => {
                        let parking = async {
                            let _turn = set.turn.lock().await;
                            let is_due = self.parking.moves() == moves;
                            if is_due { self.move_to_host(call, &set).await } else { Ok(()) }
                        };
                        if let Err(cause) = set.unless_ended(parking).await {
                            obstacles.add(call, &set, &cause);
                        }
                    }
                    None if self.parking.moves() != moves => {}
                    None => {
                        let too_little = "the sets that nobody is using take too little memory";
                        let cause = obstacles.last.as_deref().unwrap_or(too_little);
                        return Err(
                            error.during(format_args!("parking cannot make room, because {cause}"))
                        );
                    }
                }
            }
        }
    }

    /// Returns the least recently used set, if the sets that may be parked are enough together.
    fn next_to_park(
        &self,
        call: &Call,
        shortage: &Shortage<'_>,
        obstacles: &mut Obstacles,
    ) -> Option<Arc<ResidentSet>> {
        let sets = self.names.handles().into_iter().filter(|it| !obstacles.sets.contains(it));
        let sets = sets.filter_map(|handle| self.with_handle(handle));
        // A set that a draft will replace must stay as it is if the draft fails.
        let sets = sets.filter(|set| self.drafts.find(&set.name).is_none());
        let mut idle: Vec<_> = sets
            .filter_map(|set| Some((set.idle_since()?, shortage.gain_from(&set), set)))
            .collect();
        idle.retain(|&(_, gain, _)| gain > 0);
        idle.sort_by_key(|&(since, ..)| since);
        if idle.iter().map(|(_, gain, _)| gain).sum::<u64>() < shortage.bytes {
            return None;
        }
        let _turn = self.parking.planning.lock();
        let (mut first, mut gained, mut charges) = (None, 0, Vec::new());
        for (_, gain, set) in idle {
            // A set that is being parked has its charge already.
            if !set.state.lock().is_leaving {
                match self.parking.charge(&*self.payer_of(call, &set), set.place().size_bytes()) {
                    Ok(charge) => charges.push(charge),
                    Err(cause) => {
                        obstacles.add(call, &set, &cause);
                        continue;
                    }
                }
            }
            first.get_or_insert(set);
            gained += gain;
            if gained >= shortage.bytes {
                return first;
            }
        }
        None
    }
}
