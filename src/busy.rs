//! For how long a chip has had work queued on it. Work that overlaps counts once.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The times of this many users with no lease are kept, so that a short job still shows in a scrape.
const MOST_ABSENT_USERS: usize = 1024;

/// Only the chip's worker changes this, and it passes times that it has already read.
#[derive(Default)]
pub struct BusyTime(Mutex<State>);

#[derive(Default)]
struct State {
    busy_lanes: usize,
    /// This is `None` while no lane is busy.
    since: Option<Instant>,
    earlier: Duration,
    reported: Duration,
}

impl BusyTime {
    /// Counts a lane that has become busy or idle.
    pub fn change(&self, is_busy: bool, now: Instant) {
        let mut state = self.0.lock();
        if is_busy {
            state.busy_lanes += 1;
            state.since.get_or_insert(now);
            return;
        }
        state.busy_lanes -= 1;
        if state.busy_lanes == 0
            && let Some(since) = state.since.take()
        {
            state.earlier += now.saturating_duration_since(since);
        }
    }

    pub fn total(&self, now: Instant) -> Duration {
        let mut state = self.0.lock();
        let current = state.since.map(|since| now.saturating_duration_since(since));
        // The worker's time may be older than the last reader's, and a counter must never fall.
        state.reported = state.reported.max(state.earlier + current.unwrap_or_default());
        state.reported
    }
}

/// One user's busy time on each chip, with the chip's id.
pub type BusyByChip = Arc<[(u32, BusyTime)]>;

pub struct BusyByUser<User> {
    chips: Vec<u32>,
    /// Each time is the start of the user's latest lease.
    users: Mutex<HashMap<User, (BusyByChip, Instant)>>,
}

impl<User: Copy + Eq + Hash> BusyByUser<User> {
    pub fn new(chips: Vec<u32>) -> Self {
        Self { chips, users: Mutex::default() }
    }

    /// Call this for each new lease.
    pub fn of(&self, user: User) -> BusyByChip {
        let mut users = self.users.lock();
        if users.len() >= MOST_ABSENT_USERS && !users.contains_key(&user) {
            let absent = users.iter().filter(|(_, (times, _))| Arc::strong_count(times) == 1);
            let mut absent: Vec<_> = absent.map(|(&user, &(_, latest))| (latest, user)).collect();
            absent.sort_unstable_by_key(|&(latest, _)| std::cmp::Reverse(latest));
            absent.iter().skip(MOST_ABSENT_USERS - 1).for_each(|(_, it)| drop(users.remove(it)));
        }
        let new = || self.chips.iter().map(|&chip| (chip, BusyTime::default())).collect();
        let (times, latest) = users.entry(user).or_insert_with(|| (new(), Instant::now()));
        *latest = Instant::now();
        times.clone()
    }

    pub fn all(&self) -> Vec<(User, BusyByChip)> {
        self.users.lock().iter().map(|(&user, (times, _))| (user, times.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_work_counts_once_and_the_total_never_falls() {
        let (busy, start) = (BusyTime::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (is_busy, seconds) in [(true, 1), (true, 2), (false, 3), (false, 4), (true, 10)] {
            busy.change(is_busy, at(seconds));
        }
        assert_eq!(busy.total(at(12)).as_secs(), 5);
        busy.change(false, at(11));
        assert_eq!(busy.total(at(20)).as_secs(), 5);
    }

    #[test]
    fn only_users_with_no_lease_are_forgotten() {
        let users = BusyByUser::new(vec![0]);
        let present = users.of(0);
        (1..=MOST_ABSENT_USERS + 50).for_each(|user| drop(users.of(user)));
        assert_eq!(users.all().len(), MOST_ABSENT_USERS + 1);
        assert!(Arc::ptr_eq(&present, &users.of(0)));
    }
}
