//! What the daemon reports about itself, its chips, and the caller's identity.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use npud_proto::v1 as pb;

use super::Admin;
use crate::broker::access::User;
use crate::broker::access::{Chips, Peer, Right};
use crate::broker::lease::Call;
use crate::broker::sets::ResidentSet;
use crate::checkup;
use crate::error::Result;
use crate::expiry::Expiry;
use crate::quota::Resource;

/// A set that a `[[preload]]` table has loaded.
pub struct Preloaded {
    /// Its owner, its namespace and its name.
    pub set: (User, String, String),
    pub if_gone: pb::Finding,
}

impl Admin {
    pub async fn list_devices(&self, peer: &Peer) -> Vec<pb::Device> {
        join_all(peer.usable_chips(&self.host).map(|chip| chip.describe())).await
    }

    /// This makes no call to the driver.
    pub fn devices_as_last_seen(&self) -> Vec<pb::Device> {
        self.host.chips.iter().map(|chip| chip.as_last_seen()).collect()
    }

    /// Returns one line, for `systemctl status`.
    pub fn status(&self) -> String {
        let devices = self.devices_as_last_seen();
        let serving = devices.iter().filter(|device| device.is_in_service()).count();
        let mut status = format!("Serving {serving} of {} chips", devices.len());
        for device in devices.iter().filter(|device| !device.is_in_service()) {
            status += &format!("; {}: {}", device.id, device.condition());
        }
        status
    }

    /// Any caller may ask for this, so it says nothing about the daemon.
    pub fn describe_caller(&self, peer: &Peer) -> pb::WhoAmIResponse {
        let process = self.host.check_pid_namespace().ok().and(peer.process.as_ref());
        pb::WhoAmIResponse {
            uid: peer.user().uid(),
            gids: peer.subject.gids.to_vec(),
            bare_tgid: process.map(|process| process.key().pid),
            may_launch: peer.chips_with(Right::Launch) != Chips::NONE,
            admin: peer.is_admin(),
            user: peer.user().to_string(),
            user_name: peer.user().name(),
            certificate_expiry_time: peer.certificate.map(|validity| validity.end.into()),
            rights: peer.usable_chips(&self.host).map(|chip| peer.rights_on(chip.id)).collect(),
            quotas: Resource::ALL.map(|resource| peer.quota(resource)).into(),
            ..Default::default()
        }
    }

    pub fn who_am_i(&self, Call { peer, lease, .. }: &Call) -> pb::WhoAmIResponse {
        let daemon_uid = rustix::process::geteuid().as_raw();
        pb::WhoAmIResponse {
            lease: lease.id,
            daemon_uid,
            daemon_user_name: User::Uid(daemon_uid).name(),
            daemon_bare_tgid: self.host.bare_tgid.as_ref().ok().copied(),
            daemon_version: env!("CARGO_PKG_VERSION").to_owned(),
            daemon_start_time: Some(lease.handles.started.into()),
            daemon_run: lease.handles.first,
            has_keepers: self.host.has_keepers(),
            simulator_dir: self.folders.simulator_dir.clone(),
            ..self.describe_caller(peer)
        }
    }

    /// Sets what [`Self::diagnose`] says about the `[[preload]]` tables.
    pub fn report_preloads(&self, findings: Vec<pb::Finding>) {
        *self.preloads.lock() = findings.into_iter().map(|it| (it, None)).collect();
    }

    pub fn report_preload(&self, place: usize, finding: pb::Finding, loaded: Option<Preloaded>) {
        if let Some(slot) = self.preloads.lock().get_mut(place) {
            *slot = (finding, loaded);
        }
    }

    fn check_preloads(&self) -> Vec<pb::Finding> {
        let mut names = BTreeSet::new();
        self.leases.handles.for_each(|_, entry| {
            let set = entry.as_kind::<ResidentSet>().filter(|it| !it.is_superseded());
            names.extend(
                set.map(|it| (it.name.owner, it.name.namespace.clone(), it.name.name.clone())),
            );
        });
        let finding = |(finding, loaded): &(pb::Finding, Option<Preloaded>)| match loaded {
            Some(it) if !names.contains(&it.set) => it.if_gone.clone(),
            _ => finding.clone(),
        };
        self.preloads.lock().iter().map(finding).collect()
    }

    pub async fn diagnose(&self, call: &Call) -> Result<Vec<pb::Finding>> {
        call.peer.check_admin("diagnose the daemon")?;
        let host = &self.host;
        let runtime = checkup::Runtime {
            simulated: host.acl.is_simulated(),
            bare_tgid: host.bare_tgid.as_ref().ok().copied(),
            chips: host.chips.iter().map(|chip| chip.id).collect(),
        };
        let mut findings = vec![
            checkup::libraries(self.folders.cann_dir.as_deref()),
            checkup::symbols(host.acl.functions()),
        ];
        if let Some(configuration) = self.configuration() {
            findings.extend(configuration.clone().check().await);
            findings.extend(configuration.state().certificates.iter().map(Expiry::check));
        }
        findings.extend(self.caller_certificates().iter().filter_map(Expiry::check_caller));
        findings.extend(self.check_keepers());
        findings.extend(self.check_preloads());
        findings.extend(checkup::environment(runtime));
        Ok(findings)
    }
}
