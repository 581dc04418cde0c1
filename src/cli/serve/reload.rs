//! Reads the configuration again while the daemon runs, and knows how the last attempt ended.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_acl::Acl;
use npud_proto::v1::{Finding, ReloadResponse};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::known_accounts::KnownAccounts;
use crate::broker::{Broker, Configuration, ConfigurationState};
use crate::checkup::Check;
use crate::cli::preload::Preloader;
use crate::config::{Access, Config, Flags};
use crate::error::{Because, Error, Reason, Result};
use crate::rpc::Tls;

const CHECK: Check<'_> = Check("configuration");
/// The doctor waits this long for the file, and for a reload that is running.
const INSPECTION_TIME: Duration = Duration::from_secs(2);

pub struct Reloader {
    path: Option<PathBuf>,
    flags: Flags,
    /// The settings that the daemon started with.
    running: Config,
    accounts: Mutex<KnownAccounts>,
    broker: Arc<Broker>,
    acl: Arc<Acl>,
    tls: Option<watch::Sender<Arc<Tls>>>,
    /// This is `None` once the daemon stops.
    preloader: Mutex<Option<Preloader>>,
    /// A name service or a file system may never answer, so only one thread reads at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
    last: Mutex<LastRead>,
}

#[derive(Default)]
struct LastRead {
    /// The time and the cause, if the last reload was refused.
    refusal: Option<(SystemTime, String)>,
    /// These two describe the last file that was accepted.
    warnings: Vec<String>,
    needing_restart: Vec<String>,
}

impl Reloader {
    pub fn new(
        (path, flags): (Option<PathBuf>, Flags),
        (running, warnings, accounts): (Config, Vec<String>, KnownAccounts),
        (broker, acl): (Arc<Broker>, Arc<Acl>),
        tls: Option<watch::Sender<Arc<Tls>>>,
        preloader: Preloader,
    ) -> Arc<Self> {
        let (preloader, turn) = (Some(preloader).into(), Arc::default());
        let last = LastRead { warnings, ..LastRead::default() }.into();
        Arc::new(Self {
            path,
            flags,
            running,
            accounts: accounts.into(),
            broker,
            acl,
            tls,
            preloader,
            turn,
            last,
        })
    }

    /// Ends the preload that is under way. A reload that ends later changes nothing.
    pub fn stop(&self) {
        self.preloader.lock().take();
    }

    /// Also refuses a file that the next start would refuse.
    fn load(&self) -> anyhow::Result<(Config, Access)> {
        let (config, mut access) = Config::load(self.path.as_deref(), &self.flags)?;
        // Otherwise the old certificates would stay in use, and a revoked caller would keep access.
        ensure!(
            self.tls.is_none() || access.tls.is_some(),
            "the daemon listens with TLS until it restarts, so `listen` must stay set"
        );
        let changed = config.needing_restart(&self.running);
        let has_changed = |key: &str| changed.iter().any(|it| it == key);
        // With another CANN or another simulator, this daemon's chips say nothing about the next one's.
        if has_changed("devices")
            && !["sim", "sim-devices", "cann-dir"].into_iter().any(has_changed)
        {
            access.chips.find(&self.acl)?;
        }
        let mut accounts = self.accounts.lock();
        accounts.check_new_names(&access)?;
        accounts.adopt(&mut access);
        Ok((config, access))
    }

    /// Applies the settings that can change while the daemon runs. After an error, nothing has changed.
    async fn apply(self: &Arc<Self>) -> anyhow::Result<ReloadResponse> {
        let this = self.clone();
        let (config, access) = spawn_blocking(move || this.load()).await??;
        self.broker.look_up_callers_for(&access.policy).await;
        let mut preloader = self.preloader.lock();
        let preloader = preloader.as_mut().ok_or_else(Error::stopping)?;
        let warnings = access.log_warnings();
        let keys = config.needing_restart(&self.running);
        if !keys.is_empty() {
            tracing::warn!(?keys, "these settings change only at a restart");
        }
        self.broker.set_policy(access.policy);
        if let Some((current, new)) = self.tls.as_ref().zip(access.tls) {
            current.send_replace(new.into());
        }
        preloader.apply(access.preloads);
        Ok(ReloadResponse { settings_needing_restart: keys, warnings })
    }

    fn record(&self, outcome: anyhow::Result<ReloadResponse>) -> Result<ReloadResponse> {
        let outcome = outcome.map_err(|error| format!("{error:#}"));
        match outcome.clone() {
            Ok(ReloadResponse { settings_needing_restart: needing_restart, warnings }) => {
                *self.last.lock() = LastRead { refusal: None, warnings, needing_restart };
                tracing::info!(target: "audit", event = "admin", act = "reload", "reloaded the configuration");
            }
            Err(error) => {
                self.last.lock().refusal = Some((SystemTime::now(), error.clone()));
                tracing::error!(error, "the configuration was not reloaded; the old one stays");
            }
        }
        outcome.map_err(|cause| {
            let message = format!("the daemon keeps its old configuration: {cause}");
            Reason::BadConfiguration.because(message)
        })
    }

    /// Compares the file as it is now, because it may have been edited since the last reload.
    async fn inspect(self: Arc<Self>) -> Option<anyhow::Result<Vec<String>>> {
        let turn = self.turn.clone().lock_owned().await;
        let read = move || {
            let (config, _turn) = (Config::load_settings(self.path.as_deref(), &self.flags), turn);
            Ok(config?.needing_restart(&self.running))
        };
        spawn_blocking(read).await.ok()
    }

    fn findings(&self, inspection: Option<anyhow::Result<Vec<String>>>) -> Vec<Finding> {
        let (last, mut findings) = (self.last.lock(), Vec::new());
        let fix = "Fix the cause, and run `npud reload`. Until then, a restart may fail too.";
        if let Some((time, cause)) = &last.refusal {
            let time = humantime::format_rfc3339_seconds(*time);
            findings.push(CHECK.failure(format!("the reload at {time} was refused: {cause}"), fix));
        }
        let keys = match inspection {
            Some(Ok(keys)) => keys,
            Some(Err(error)) if last.refusal.is_none() => {
                findings.push(CHECK.warning(format!("the file is now invalid: {error:#}"), fix));
                last.needing_restart.clone()
            }
            _ => last.needing_restart.clone(),
        };
        if !keys.is_empty() {
            findings.push(CHECK.warning(
                format!("these settings have changed, and wait for a restart: {}", keys.join(", ")),
                "Restart the daemon. That ends every lease, and without keepers drops the resident sets.",
            ));
        }
        let remedy = "Fix the cause, and run `npud reload`.";
        findings.extend(last.warnings.iter().map(|warning| CHECK.warning(warning, remedy)));
        if findings.is_empty() {
            findings.push(CHECK.ok(match &self.path {
                Some(path) => format!("no setting of {} waits for a restart", path.display()),
                None => "the daemon has no file".to_owned(),
            }));
        }
        findings
    }
}

impl Configuration for Reloader {
    fn reload(self: Arc<Self>) -> BoxFuture<'static, Result<ReloadResponse>> {
        async move {
            let turn = self.turn.clone().lock_owned().await;
            // A reload that has begun runs to its end, even if its caller leaves.
            tokio::spawn(async move { (self.record(self.apply().await), turn).0 }).await?
        }
        .boxed()
    }

    fn check(self: Arc<Self>) -> BoxFuture<'static, Vec<Finding>> {
        async move {
            let inspection = tokio::time::timeout(INSPECTION_TIME, self.clone().inspect()).await;
            self.findings(inspection.ok().flatten())
        }
        .boxed()
    }

    fn state(&self) -> ConfigurationState {
        let last = self.last.lock();
        ConfigurationState {
            is_refused: last.refusal.is_some(),
            settings_needing_restart: last.needing_restart.len(),
            certificates: self.tls.iter().flat_map(|tls| tls.borrow().expiries.clone()).collect(),
        }
    }
}
