//! Each user's name, quotas and busy time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use npud_proto::v1 as pb;

use super::Admin;
use crate::broker::access::{Peer, Subject, User};
use crate::broker::lease::Call;
use crate::broker::sets::ResidentSet;
use crate::busy::BusyTime;
use crate::error::Result;
use crate::expiry::Expiry;
use crate::quota::Resource;

impl Admin {
    pub async fn list_users(self: &Arc<Self>, call: &Call) -> Result<Vec<pb::UserUsage>> {
        let _turn = call.owner().take_turn().await;
        if call.peer.is_admin() {
            return self.users().await;
        }
        let user = call.peer.user();
        User::look_up_names(vec![user]).await;
        let quotas = Resource::ALL.map(|resource| call.peer.quota(resource)).into();
        Ok(vec![pb::UserUsage { quotas, ..describe(user, &self.leases.busy.of(user)) }])
    }

    pub(super) async fn users(self: &Arc<Self>) -> Result<Vec<pb::UserUsage>> {
        let admin = self.clone();
        let subjects = Self::run_report(move || admin.present_users()).await?;
        let mut busy = BTreeMap::from_iter(self.leases.busy.all());
        subjects.keys().for_each(|&user| _ = busy.entry(user).or_default());
        User::look_up_names(busy.keys().copied().collect()).await;
        let complete = |(user, times): (User, Arc<[_]>)| pb::UserUsage {
            quotas: subjects.get(&user).map(|it| self.accounts.quotas_of(it)).unwrap_or_default(),
            ..describe(user, &times)
        };
        Ok(busy.into_iter().map(complete).collect())
    }

    /// A user's quotas depend on its groups, so the user's newest connection counts.
    fn present_users(&self) -> BTreeMap<User, Subject> {
        let mut subjects = BTreeMap::new();
        let mut add = |subject: &Subject| drop(subjects.insert(subject.user, subject.clone()));
        self.leases.handles.for_each(|_, entry| {
            entry.as_kind::<ResidentSet>().inspect(|set| add(set.creator()));
        });
        self.leases.all().iter().for_each(|lease| add(&lease.subject));
        self.accounts.connected().iter().for_each(|peer| add(&peer.subject));
        subjects
    }

    /// For each user with an open connection over TLS, the certificate that expires first.
    pub(super) fn caller_certificates(&self) -> Vec<Expiry> {
        let with_user = |peer: &Arc<Peer>| Some((peer.user(), peer.certificate?));
        let mut all: Vec<_> = self.accounts.connected().iter().filter_map(with_user).collect();
        all.sort_by_key(|(user, validity)| (*user, validity.end));
        all.dedup_by_key(|(user, _)| *user);
        all.into_iter()
            .map(|(user, validity)| Expiry { name: user.to_string(), validity })
            .collect()
    }
}

fn describe(user: User, times: &[(u32, BusyTime)]) -> pb::UserUsage {
    let now = Instant::now();
    let totals = times.iter().map(|(device, time)| (*device, time.total(now)));
    let busy = totals
        .filter(|(_, total)| !total.is_zero())
        .map(|(device, total)| pb::BusyTime { device, busy_time: total.try_into().ok() });
    pb::UserUsage {
        user: user.to_string(),
        user_name: user.name(),
        quotas: Vec::new(),
        busy: busy.collect(),
    }
}
