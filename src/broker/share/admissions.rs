//! The processes that a grant has put on the whitelist of a buffer's present name.
//!
//! The driver cannot take a process off a whitelist, so detaching removes no entry. If a keeper holds
//! the buffer, each entry is also one of its records.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use npud_proto::v1::Access;

use crate::broker::access::{Grantee, Grants, ProcessKey, Subject};
use crate::broker::lease::{Call, Lease};
use crate::device::Kept;
use crate::records::{self, Key};

/// No lease has this id. It stands for all the ended leases of a process that no grant names.
const ENDED_LEASES: u64 = 0;

#[derive(Default)]
pub struct Admissions {
    /// The key is the process, and the lease under which it attached.
    entries: HashMap<(ProcessKey, u64), Admission>,
    /// Needless entries are removed when there are this many.
    prune_at: usize,
}

struct Admission {
    subject: Subject,
    lease: Weak<Lease>,
}

impl Admissions {
    pub fn add(&mut self, call: &Call, process: ProcessKey, grants: &Grants, kept: Option<&Kept>) {
        if self.entries.len() >= self.prune_at {
            self.remove_where(kept, |process| !process.is_alive());
            self.merge_ended_leases(grants, kept);
            self.prune_at = 2 * self.entries.len() + 64;
        }
        let (subject, lease) = (call.peer.subject.clone(), Arc::downgrade(&call.lease));
        self.insert((process, call.lease.id), Admission { subject, lease }, kept);
    }

    pub fn restore(&mut self, records: &[records::Admission]) {
        for record in records {
            let admission =
                Admission { subject: Subject::of_admission(record), lease: Weak::new() };
            self.entries.insert((record.process.into(), record.lease), admission);
        }
    }

    /// Whether `grants` still allow each live process that is on the whitelist.
    pub fn are_allowed_by(&self, grants: &Grants) -> bool {
        self.entries.iter().all(|(&(process, lease), Admission { subject, .. })| {
            grants.allow(Grantee { lease, subject }, Access::Attach) || !process.is_alive()
        })
    }

    pub fn clear(&mut self, kept: Option<&Kept>) {
        self.remove_where(kept, |_| true);
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    fn insert(&mut self, (process, lease): (ProcessKey, u64), new: Admission, kept: Option<&Kept>) {
        let key = Key::Admission(process.into(), lease);
        kept.inspect(|kept| kept.write(&key, &new.subject.admission(process, lease)));
        self.entries.insert((process, lease), new);
    }

    fn remove_where(&mut self, kept: Option<&Kept>, applies: impl Fn(ProcessKey) -> bool) {
        for ((process, lease), _) in self.entries.extract_if(|(it, _), _| applies(*it)) {
            kept.inspect(|kept| kept.erase(&Key::Admission(process.into(), lease)));
        }
    }

    /// One process can attach under any number of leases, one after another.
    fn merge_ended_leases(&mut self, grants: &Grants, kept: Option<&Kept>) {
        let has_ended = |&(_, lease): &(_, u64), it: &mut Admission| {
            let is_over = it.lease.upgrade().is_none_or(|lease| lease.ended.initialized());
            lease != ENDED_LEASES && is_over && !grants.name_lease(lease)
        };
        for ((process, lease), admission) in self.entries.extract_if(has_ended).collect::<Vec<_>>()
        {
            let merged = self.entries.get(&(process, ENDED_LEASES));
            if merged.is_some_and(|merged| merged.subject != admission.subject) {
                self.entries.insert((process, lease), admission);
                continue;
            }
            self.insert((process, ENDED_LEASES), admission, kept);
            kept.inspect(|kept| kept.erase(&Key::Admission(process.into(), lease)));
        }
    }
}
