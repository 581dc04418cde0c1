//! The rules: who owns what, who may reach it, and when it goes.
//!
//! Each transport identifies its [`Peer`], starts a [`Call`] under a lease, and hands over the
//! decoded request.

mod admission;
mod attachments;
mod audit;
mod bulk;
mod claims;
mod controls;
mod directory;
mod events;
mod fields;
mod gauges;
mod grants;
mod handles;
mod holders;
mod holds;
mod host_buffers;
mod identity;
mod kernels;
mod lease;
mod lifecycle;
pub mod manifest;
mod memory;
mod notices;
mod policy;
mod process;
mod publications;
mod request_ids;
mod resolver;
mod rights;
mod ring;
mod sets;
mod share;
mod status;
mod streams;
mod submission;
mod submit;
mod subscriptions;
mod teams;
mod unary;
mod whereabouts;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::join_all;
use npud_acl::LaunchPath;
use npud_proto::v1 as pb;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use admission::Peer;
pub use audit::refused_stranger;
pub use identity::{Credentials, User};
pub use lease::Call;
pub use policy::{Allowed, Chips, Policy, Right, Rule, Whom};

use crate::device::Host;
use crate::error::{Code, Error, Result};

pub struct Settings {
    /// For a launch that states none.
    pub launch_timeout: Duration,
    pub launch_path: LaunchPath,
    /// CANN's profiler writes below this, and is off without it.
    pub profile_dir: Option<PathBuf>,
    /// Whether local clients get rings and shared host buffers.
    pub shared_memory: bool,
    pub lease_idle_time: Duration,
    pub lease_grace_time: Duration,
    pub chip_idle_time: Duration,
    pub chip_stuck_time: Duration,
    /// Where CANN was loaded from, if it was.
    pub cann_dir: Option<PathBuf>,
    /// Passed on to clients as it is.
    pub simulator_dir: Bytes,
}

pub struct Broker {
    host: Host,
    settings: Settings,
    admissions: admission::Admissions,
    leases: lease::Leases,
    handles: handles::Handles,
    attachments: attachments::Attachments,
    notices: notices::NoticeBoard,
    relay: publications::Relay,
    claims: Arc<claims::Claims>,
    publication_names: Arc<directory::Directory>,
    set_names: Arc<directory::Directory>,
    forming_teams: teams::Lobby,
    profiling: Arc<Semaphore>,
    host_usage: Arc<parking_lot::Mutex<host_buffers::HostUsage>>,
    /// A ring's commands are resolved on a worker, outside the runtime.
    runtime: tokio::runtime::Handle,
    started: SystemTime,
    stopping: CancellationToken,
}

impl Broker {
    pub fn start(host: Host, settings: Settings, policy: Policy) -> Arc<Self> {
        let broker = Arc::new(Self {
            host,
            settings,
            admissions: admission::Admissions::new(policy),
            leases: Default::default(),
            handles: handles::Handles::new(),
            attachments: Default::default(),
            notices: Default::default(),
            relay: Default::default(),
            claims: Default::default(),
            publication_names: Default::default(),
            set_names: Default::default(),
            forming_teams: Default::default(),
            profiling: Arc::new(Semaphore::new(1)),
            host_usage: Default::default(),
            runtime: tokio::runtime::Handle::current(),
            started: SystemTime::now(),
            stopping: CancellationToken::new(),
        });
        let for_leases = broker.clone();
        tokio::spawn(async move {
            while for_leases.pause_within(for_leases.settings.lease_idle_time).await {
                for_leases.end_idle_leases();
            }
        });
        tokio::spawn(broker.stopping.clone().run_until_cancelled_owned(audit::count_by_seconds()));
        broker.monitor_chips();
        broker
    }

    /// Sleeps for a small part of `period`. Returns whether the daemon is still running.
    async fn pause_within(&self, period: Duration) -> bool {
        let pause = (period / 8).clamp(Duration::from_millis(10), Duration::from_secs(5));
        self.stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_some()
    }

    pub async fn list_devices(&self, peer: &Peer) -> Vec<pb::Device> {
        join_all(self.chips_of(peer).map(|chip| chip.describe())).await
    }

    /// Socket credentials give a bare TGID only to a process in the host's initial pid namespace.
    pub fn check_pid_namespace(&self) -> Result<u32> {
        let own = std::process::id();
        let found = match &self.host.bare_tgid {
            Ok(bare) if *bare == own => return Ok(own),
            Ok(bare) => format!("its pid is {own}, but its bare TGID is {bare}"),
            Err(error) => error.to_string(),
        };
        Err(Code::FailedPrecondition.because(
            "NOT_IN_HOST_PID_NAMESPACE",
            format!(
                "the daemon cannot tell other processes' bare TGIDs from outside the host's initial pid \
                 namespace ({found}); run it on the host, or in a container with the host's pids"
            ),
        ))
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Refuses a call that was meant for another run of the daemon.
    pub fn check_run(&self, run: u64) -> Result<()> {
        if run == self.handles.first {
            return Ok(());
        }
        let started = humantime::format_rfc3339_seconds(self.started);
        let message = format!(
            "the daemon restarted at {started}, and every earlier lease, handle and resident set \
             has gone; connect again"
        );
        Err(Code::NotFound.because("DAEMON_RESTARTED", message).with("daemon_start_time", started))
    }

    /// Ends every lease, wait, attachment and resident set, and refuses new calls.
    pub fn stop(&self) {
        self.stopping.cancel();
        self.end_all_leases(&Error::stopping());
        self.handles.clear();
        audit::report_omitted();
    }

    /// After [`stop`](Self::stop): ends when every chip is closed.
    pub async fn closed(&self) {
        self.host.close().await;
    }
}
