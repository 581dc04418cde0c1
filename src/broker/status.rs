//! What the daemon says of itself, and of how it sees a caller.

use npud_proto::v1 as pb;

use super::policy::{Chips, Right};
use super::{Broker, Call};
use crate::checkup;
use crate::error::Result;
use crate::quota::Resource;

impl Broker {
    /// It asks the driver nothing.
    pub fn devices_as_last_seen(&self) -> Vec<pb::Device> {
        self.host.chips().iter().map(|chip| chip.as_last_seen()).collect()
    }

    /// One line, for `systemctl status`.
    pub fn status(&self) -> String {
        let devices = self.devices_as_last_seen();
        let serving = devices.iter().filter(|device| device.is_in_service()).count();
        let mut status = format!("Serving {serving} of {} chips", devices.len());
        for device in devices.iter().filter(|device| !device.is_in_service()) {
            status += &format!("; {}: {}", device.id, device.condition());
        }
        status
    }
}

impl Call {
    pub fn who_am_i(&self) -> pb::WhoAmIResponse {
        let Self { broker, peer, lease, .. } = self;
        let process = broker.check_pid_namespace().ok().and(peer.process.as_ref());
        pb::WhoAmIResponse {
            uid: peer.user().uid(),
            gids: peer.subject.gids.to_vec(),
            bare_tgid: process.map(|process| process.key().pid),
            lease: lease.id,
            may_launch: peer.chips_with(Right::Launch) != Chips::NONE,
            admin: peer.is_admin(),
            daemon_uid: rustix::process::geteuid().as_raw(),
            daemon_bare_tgid: broker.host.bare_tgid.as_ref().ok().copied(),
            daemon_version: env!("CARGO_PKG_VERSION").to_owned(),
            daemon_start_time: Some(broker.started.into()),
            daemon_run: broker.handles.first,
            simulator_dir: broker.settings.simulator_dir.clone(),
            user: peer.user().to_string(),
            rights: broker.chips_of(peer).map(|chip| peer.rights_on(chip.id)).collect(),
            quotas: Resource::ALL.map(|resource| peer.quota(resource)).into(),
        }
    }

    pub fn diagnose(&self) -> Result<Vec<pb::Finding>> {
        self.peer.check_admin("diagnose the daemon")?;
        let host = &self.broker.host;
        let runtime = checkup::Runtime {
            simulated: host.acl().is_simulated(),
            bare_tgid: host.bare_tgid.as_ref().ok().copied(),
        };
        let mut findings = vec![
            checkup::libraries(self.broker.settings.cann_dir.as_deref()),
            checkup::symbols(host.acl().functions()),
        ];
        findings.extend(checkup::environment(runtime));
        Ok(findings)
    }
}
