//! What operators use: listings, metrics, drain and reset, keepers, the profiler, and trace subscriptions.

mod configuration;
mod controls;
mod gauges;
mod keepers;
mod lifecycle;
mod process_info;
mod status;
mod subscriptions;
mod usage_report;
mod users;
mod work_memory;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use tokio::sync::{Mutex, Semaphore};

pub use configuration::{Configuration, ConfigurationState};
pub use status::Preloaded;

use super::access::Accounts;
use super::lease::Leases;
use super::share::Shares;
use crate::device::Host;

pub struct Folders {
    pub profile_dir: Option<PathBuf>,
    pub cann_dir: Option<PathBuf>,
    pub simulator_dir: Bytes,
}

pub struct Admin {
    host: Arc<Host>,
    accounts: Arc<Accounts>,
    leases: Arc<Leases>,
    shares: Arc<Shares>,
    folders: Folders,
    /// CANN's profiler covers the whole process, so only one capture can run.
    profiling: Arc<Semaphore>,
    /// The task that follows the keepers holds this lock.
    following: Arc<Mutex<()>>,
    /// The keepers whose sets have not been taken over yet.
    unanswered: parking_lot::Mutex<Vec<npud_keeper::Files>>,
    /// The state of each `[[preload]]` table.
    preloads: parking_lot::Mutex<Vec<(npud_proto::v1::Finding, Option<Preloaded>)>>,
    configuration: OnceLock<Weak<dyn Configuration>>,
}

impl Admin {
    pub fn new(
        host: Arc<Host>,
        accounts: Arc<Accounts>,
        leases: Arc<Leases>,
        shares: Arc<Shares>,
        folders: Folders,
    ) -> Arc<Self> {
        Arc::new(Self {
            host,
            accounts,
            leases,
            shares,
            folders,
            profiling: Arc::new(Semaphore::new(1)),
            following: Arc::default(),
            unanswered: Default::default(),
            preloads: Default::default(),
            configuration: OnceLock::new(),
        })
    }
}
