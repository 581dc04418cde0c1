//! Loads the checkpoints of the configuration while the daemon serves.
//!
//! The preloader is an ordinary client on a thread of its own. Its connections never leave the
//! process, and carry the identity of each set's owner, so the owner's rights and quotas apply.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use npud_checkpoint::{Checkpoint, LoadOptions, Outcome};
use npud_client::{Client, Finding};
use npud_text::{counted, table};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::broker::{Broker, Credentials, Preloaded, User};
use crate::checkup::Check;
use crate::config::Preload;
use crate::names;
use crate::rpc::OwnConnections;

const CHECK: Check<'_> = Check("preload");
/// How long a table waits while another loader's draft has its name. Later tables wait behind it.
const DRAFT_WAIT: Duration = Duration::from_secs(600);
const KEEPER_POLL_TIME: Duration = Duration::from_millis(100);

/// Dropping this ends the load that is under way.
pub struct Preloader {
    tables: watch::Sender<Vec<Preload>>,
    /// This is present until the first table needs the thread.
    unstarted: Option<Loader>,
}

struct Loader {
    broker: Arc<Broker>,
    connections: OwnConnections,
}

impl Preloader {
    pub fn new(broker: Arc<Broker>, connections: OwnConnections) -> Self {
        Self { tables: watch::Sender::default(), unstarted: Some(Loader { broker, connections }) }
    }

    /// Ends the load that is under way, and goes through these tables.
    pub fn apply(&mut self, tables: Vec<Preload>) {
        let loader = self.unstarted.take_if(|_| !tables.is_empty());
        self.tables.send_replace(tables);
        let Some(loader) = loader else { return };
        let (tables, admin) = (self.tables.subscribe(), loader.broker.admin.clone());
        admin.report_preloads(tables.borrow().iter().map(not_loaded_yet).collect());
        let fail = move |error: io::Error| {
            tracing::error!(%error, "the preloader could not start");
            let detail = format!("the preloader could not start: {error}");
            admin.report_preloads(vec![CHECK.failure(detail, "Restart the daemon.")]);
        };
        let fail_later = fail.clone();
        let run = move || loader.follow(tables).unwrap_or_else(fail_later);
        thread::Builder::new().name("preloader".to_owned()).spawn(run).map_or_else(fail, drop);
    }
}

fn not_loaded_yet(table: &Preload) -> Finding {
    CHECK.warning(
        format!("{} is not loaded yet", table.label()),
        "Wait. The tables are loaded in the file's order.",
    )
}

impl Loader {
    fn follow(&self, mut tables: watch::Receiver<Vec<Preload>>) -> io::Result<()> {
        loop {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let current = tables.borrow_and_update().clone();
            let change = runtime.block_on(async {
                tokio::select! {
                    biased;
                    change = tables.changed() => change,
                    () = self.load_all(&current) => tables.changed().await,
                }
            });
            // This closes the connections, which ends their leases, and so releases any draft.
            runtime.shutdown_background();
            if change.is_err() {
                return Ok(());
            }
        }
    }

    async fn load_all(&self, tables: &[Preload]) {
        let admin = &self.broker.admin;
        admin.report_preloads(tables.iter().map(not_loaded_yet).collect());
        self.wait_for_keepers(tables).await;
        for (place, table) in tables.iter().enumerate() {
            let outcome = self.load(table).await;
            let loaded = outcome.is_ok().then(|| preloaded(table));
            let finding = outcome.unwrap_or_else(|error| {
                let (set, error) = (table.label(), format!("{error:#}"));
                tracing::error!(set, error, "preload failed");
                let remedy = "Fix the cause, and run `systemctl reload npud`. The daemon reads the \
                              files as its own user. Each flag of `npud load` that the error names \
                              is a key of [[preload]].";
                CHECK.failure(format!("{set}: {error}"), remedy)
            });
            admin.report_preload(place, finding, loaded);
        }
    }

    /// A set may have been moved to any chip, so any silent keeper could hold it.
    async fn wait_for_keepers(&self, tables: &[Preload]) {
        let (admin, mut reported) = (&self.broker.admin, Vec::new());
        while let silent = admin.silent_keepers()
            && !silent.is_empty()
            && !tables.is_empty()
        {
            if silent != reported {
                let devices = table::list(silent.iter().copied());
                tracing::info!(devices, "preloading waits for keepers that have not answered");
                let waiting = |table: &Preload| {
                    CHECK.warning(
                        format!(
                            "{} waits for the keeper of device {devices}, which may hold it",
                            table.label()
                        ),
                        "Preloading continues when that keeper answers, or ends.",
                    )
                };
                admin.report_preloads(tables.iter().map(waiting).collect());
                reported = silent;
            }
            tokio::time::sleep(KEEPER_POLL_TIME).await;
        }
        admin.report_preloads(tables.iter().map(not_loaded_yet).collect());
    }

    async fn load(&self, table: &Preload) -> Result<Finding> {
        let (set, source, owner) = (table.label(), table.source.clone(), table.owner);
        let checkpoint = Arc::new(spawn_blocking(move || Checkpoint::open(&source)).await??);
        let (connections, gids) =
            (self.connections.clone(), spawn_blocking(move || groups_of(owner)).await?);
        let client = Client::connect_with(move || {
            connections.connect(Credentials::configured(owner, &gids))
        })
        .await;
        let client = client.with_context(|| format!("could not act as user {}", owner.label()))?;
        let options = LoadOptions { wait: Some(DRAFT_WAIT), ..table.options.clone() };
        let (files, mut warnings) = (checkpoint.describe_files(), checkpoint.warnings.clone());
        let state = match npud_checkpoint::load(&client, &checkpoint, &options, drop).await? {
            Outcome::Loaded { size_bytes, fingerprint } => {
                tracing::info!(set, %owner, owner_name = owner.name(), files, fingerprint, "preloaded");
                let tensors = counted(checkpoint.tensors.len(), "tensor");
                format!(
                    "was loaded: {tensors}, {}, on device {}",
                    table::size(size_bytes),
                    options.device
                )
            }
            Outcome::SameFingerprint(found) | Outcome::SameContents(found) => {
                tracing::info!(set, %owner, owner_name = owner.name(), fingerprint = found.fingerprint, "preload is up to date");
                if found.devices != [options.device] {
                    warnings.push(format!(
                        "it is not on device {}; move it with `npud park` and `npud restore`",
                        options.device
                    ));
                }
                "was already up to date".to_owned()
            }
        };
        warnings.iter().for_each(|warning| tracing::warn!(set, warning, "preload has a warning"));
        Ok(match warnings.is_empty() {
            true => CHECK.ok(format!("{set} {state}")),
            false => CHECK.warning(
                format!("{set} {state}, but {}", warnings.join("; ")),
                "Check that this is the model that you mean. A `path` that names a file or an index leaves no choice.",
            ),
        })
    }
}

fn preloaded(table: &Preload) -> Preloaded {
    let name = table.options.name.clone();
    let if_gone = CHECK.warning(
        format!("{} is no longer resident", table.label()),
        "To load it again, run `systemctl reload npud`.",
    );
    Preloaded { set: (table.owner, name.namespace, name.name), if_gone }
}

/// The groups that the user would have after a login, for the rules that name groups.
fn groups_of(user: User) -> Vec<u32> {
    let User::Uid(uid) = user else { return Vec::new() };
    uzers::get_user_by_uid(uid).as_ref().map(names::groups_of).unwrap_or_default()
}
