//! The rules: who owns what, who may use it, and when it is released.
//!
//! A transport identifies its [`Peer`], starts a [`Call`] under a lease, and gives the decoded
//! request to a group. Each group owns its state, and imports only the groups listed after it:
//! `admin`, `command`, `sets` and `teams`, `share` and `kernels`, `memory`, `lease`, `access`.

mod access;
mod admin;
pub mod command;
mod fields;
mod kernels;
mod lease;
mod memory;
mod sets;
mod share;
mod teams;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use npud_acl::LaunchPath;
use npud_proto::v1::{self as pb, grant_request, revoke_request};
use tokio::sync::mpsc::UnboundedReceiver;

pub use access::{
    Allowed, Chips, Credentials, Peer, Policy, Right, Rule, Selector, Unknown, User, audit,
    look_up_for_rules,
};
pub use admin::{Configuration, ConfigurationState, Preloaded};
pub use lease::Call;
pub use sets::Manifest;
pub use share::AttachOptions;

use self::fields::required;
use crate::device::{Host, KeeperEvent};
use crate::error::{Error, Result};

pub struct Settings {
    /// The timeout of a launch that states none.
    pub launch_timeout: Duration,
    pub launch_path: LaunchPath,
    /// CANN's profiler writes below this folder, and is disabled without it.
    pub profile_dir: Option<PathBuf>,
    /// Whether clients get rings and shared host buffers.
    pub shared_memory: bool,
    pub lease_idle_time: Duration,
    pub lease_grace_time: Duration,
    pub chip_idle_time: Duration,
    pub chip_stuck_time: Duration,
    /// The most bytes of all parked sets. The default depends on the host.
    pub parking_limit: Option<u64>,
    /// Whether the least recently used sets are parked when another set does not fit.
    pub auto_park: bool,
    /// The folder that CANN was loaded from. The simulator has none.
    pub cann_dir: Option<PathBuf>,
    /// This is passed to clients unchanged.
    pub simulator_dir: Bytes,
}

pub struct Broker {
    pub host: Arc<Host>,
    pub accounts: Arc<access::Accounts>,
    pub leases: Arc<lease::Leases>,
    pub memory: Arc<memory::Memory>,
    pub kernels: kernels::Kernels,
    pub shares: Arc<share::Shares>,
    pub sets: Arc<sets::Sets>,
    pub commands: command::Commands,
    pub admin: Arc<admin::Admin>,
}

impl Broker {
    pub fn start(host: Host, settings: Settings, policy: Policy) -> Arc<Self> {
        let host = Arc::new(host);
        let leases = lease::Leases::start(
            &host.workers,
            settings.lease_idle_time,
            settings.lease_grace_time,
        );
        let memory = Arc::new(memory::Memory::new(host.clone(), settings.shared_memory));
        let shares = Arc::new(share::Shares::new(host.clone(), leases.clone()));
        let Settings { profile_dir, cann_dir, simulator_dir, .. } = settings;
        let folders = admin::Folders { profile_dir, cann_dir, simulator_dir };
        let accounts = Arc::new(access::Accounts::new(policy));
        let admin = admin::Admin::new(
            host.clone(),
            accounts.clone(),
            leases.clone(),
            shares.clone(),
            folders,
        );
        admin.monitor_chips(settings.chip_idle_time, settings.chip_stuck_time);
        tokio::spawn(
            leases.stopping.clone().run_until_cancelled_owned(audit::report_each_second()),
        );
        let Settings { launch_path, launch_timeout, .. } = settings;
        let parking = sets::Parking::new(settings.parking_limit, settings.auto_park);
        Arc::new(Self {
            kernels: kernels::Kernels { host: host.clone(), launch_path, launch_timeout },
            sets: sets::Sets::new(&host, &leases, &shares, &accounts, parking),
            commands: command::Commands {
                host: host.clone(),
                memory: memory.clone(),
                lobby: Default::default(),
            },
            host,
            accounts,
            leases,
            memory,
            shares,
            admin,
        })
    }

    /// Takes over the resident sets that the keepers hold. Call this once, before serving.
    pub async fn recover(&self, events: UnboundedReceiver<KeeperEvent>) -> anyhow::Result<()> {
        self.admin.follow_keepers(sets::Recovery::new(self.sets.clone()), events).await
    }

    /// If the buffer is for a new set and does not fit, this may park other sets.
    pub async fn allocate(&self, call: &Call, request: pb::AllocateRequest) -> Result<u64> {
        let allocate = || self.memory.allocate(call, request);
        match request.device.filter(|_| request.shareable && self.sets.may_park_for(call)) {
            Some(device) => {
                let need = sets::Need { user: call.peer.user(), device, later: &[] };
                Box::pin(self.sets.with_room(call, need, allocate)).await
            }
            None => allocate().await,
        }
    }

    /// Call this before [`Self::set_policy`], or a caller may be taken for a deleted user.
    pub async fn look_up_callers_for(&self, policy: &Policy) {
        let mut subjects: Vec<_> =
            self.accounts.connected().iter().map(|peer| peer.subject.clone()).collect();
        subjects.extend(self.leases.all().iter().map(|lease| lease.subject.clone()));
        let ids: HashSet<_> = subjects.iter().flat_map(|it| policy.ids_to_look_up(it)).collect();
        access::look_up_for_rules(&Vec::from_iter(ids)).await;
    }

    /// The new policy also applies to open connections, from their next command on.
    pub fn set_policy(&self, policy: Policy) {
        self.accounts.set_policy(policy, |has_no_rights| {
            self.leases
                .end_where(has_no_rights, &lease::lease_ended("its user has no rights any more"));
        });
    }

    pub async fn grant(&self, call: &Call, request: pb::GrantRequest) -> Result<pb::GrantResponse> {
        access::audit::look_up_grantees(request.grant.as_slice()).await;
        let target = match required(request.target, "buffer")? {
            grant_request::Target::Buffer(buffer) => self.shares.grant_target(call, buffer),
            grant_request::Target::Set(set) => self.sets.grant_target(call, set),
        };
        target?.grant(call, required(request.grant, "grant")?).await
    }

    pub async fn revoke(
        &self,
        call: &Call,
        request: pb::RevokeRequest,
    ) -> Result<pb::RevokeResponse> {
        let target = match required(request.target, "buffer")? {
            revoke_request::Target::Buffer(buffer) => self.shares.grant_target(call, buffer),
            revoke_request::Target::Set(set) => self.sets.grant_target(call, set),
        };
        target?.revoke(call, request.grantee, request.destroy_name).await
    }

    /// Tells the importers, ends every lease, wait, attachment and set, and refuses new calls.
    /// The sets and attachments that keepers hold stay there for the next daemon.
    pub async fn stop(&self) {
        self.shares.dismiss_importers().await;
        self.leases.stopping.cancel();
        self.admin.finish_recovery().await;
        self.leases.end_where(&|_| true, &Error::stopping());
        self.leases.handles.clear();
        audit::report_omitted();
    }

    /// Call this after the last call has been answered.
    pub async fn close(&self) {
        self.shares.leave_attachments();
        self.host.close().await;
    }
}
