//! Counts each user's attachments, and the processes that the daemon watches for them.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::broker::access::User;
use crate::error::Result;
use crate::limits::{USER_ATTACHMENTS, USER_IMPORTERS};

#[derive(Default)]
pub struct Tally(Mutex<HashMap<User, Held>>);

#[derive(Default)]
struct Held {
    attachments: usize,
    /// The number of attachments of each local process, by its pid.
    importers: HashMap<u32, usize>,
}

/// One attachment, which counts until this is dropped.
pub struct Counted {
    tally: Arc<Tally>,
    user: User,
    pid: Option<u32>,
}

impl Tally {
    pub fn count(self: &Arc<Self>, user: User, pid: Option<u32>) -> Result<Counted> {
        let mut users = self.0.lock();
        let held = users.entry(user).or_default();
        USER_ATTACHMENTS.check(held.attachments + 1)?;
        let is_new = pid.is_some_and(|pid| !held.importers.contains_key(&pid));
        USER_IMPORTERS.check(held.importers.len() + usize::from(is_new))?;
        Ok(self.add(held, user, pid))
    }

    /// Counts an attachment of an earlier daemon, whatever the limits.
    pub fn restore(self: &Arc<Self>, user: User, pid: Option<u32>) -> Counted {
        self.add(self.0.lock().entry(user).or_default(), user, pid)
    }

    fn add(self: &Arc<Self>, held: &mut Held, user: User, pid: Option<u32>) -> Counted {
        pid.inspect(|&pid| *held.importers.entry(pid).or_default() += 1);
        held.attachments += 1;
        Counted { tally: self.clone(), user, pid }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut users = self.tally.0.lock();
        let Some(held) = users.get_mut(&self.user) else { return };
        if let Some(pid) = self.pid
            && let Some(count @ 2..) = held.importers.remove(&pid)
        {
            held.importers.insert(pid, count - 1);
        }
        held.attachments -= 1;
        if held.attachments == 0 {
            users.remove(&self.user);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_stops_only_its_user_and_only_while_it_is_reached() {
        let (tally, alice) = (Arc::new(Tally::default()), User::Uid(1));
        let refusal = |pid| tally.count(alice, pid).err().unwrap().to_string();
        let pids = (1..).take(USER_IMPORTERS.most);
        let mut held: Vec<_> = pids.map(|pid| tally.count(alice, Some(pid)).unwrap()).collect();
        assert!(refusal(Some(u32::MAX)).contains(USER_IMPORTERS.what));
        held.resize_with(USER_ATTACHMENTS.most, || tally.count(alice, Some(1)).unwrap());
        assert!(refusal(None).contains(USER_ATTACHMENTS.what));
        tally.count(User::Uid(2), Some(u32::MAX)).unwrap();
        held.swap_remove(1);
        tally.count(alice, Some(u32::MAX)).unwrap();
        drop(held);
        assert!(tally.0.lock().is_empty());
    }
}
