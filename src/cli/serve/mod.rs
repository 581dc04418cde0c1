//! `npud serve`

mod check;
mod chip_locks;
mod known_accounts;
mod reload;

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::Context;
use bytes::Bytes;
use futures_util::future::OptionFuture;
use npud_acl::{Acl, LaunchPath};
use npud_process::StopSignals;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use self::chip_locks::ChipLocks;
use self::known_accounts::KnownAccounts;
use self::reload::Reloader;
use super::cann::{self, SimulatedHost};
use super::preload::Preloader;
use super::{deadline, keeper};
use crate::broker::{Broker, Configuration, Settings};
use crate::config::{Access, Config, Flags, Misconfigured};
use crate::device::{Host, KeeperSettings};
use crate::rpc::{self, Listeners, Monitoring, Tls};
use crate::{logging, systemd};

/// After this time the daemon exits anyway, and the driver frees its resources.
const CLOSE_TIME: Duration = Duration::from_millis(2500);

#[derive(clap::Args)]
#[command(after_help = "Each option from --socket on is also a key of the file and a variable: \
    --launch-timeout, launch-timeout and NPUD_LAUNCH_TIMEOUT.\n\
    A flag overrides a variable, which overrides the file.")]
pub struct Args {
    /// A TOML file of settings, rights, quotas and checkpoints to preload
    #[arg(long, env = "NPUD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the configuration, print it, and exit
    #[arg(long)]
    check: bool,
    /// With --check, read the files as this user and its groups, as a service would
    #[arg(long, requires = "check", value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.user.as_deref().map_or(Ok(()), check::become_user)?;
    let loaded = Config::load(args.config.as_deref(), &args.flags);
    if args.check {
        // A check is no start of the service, so its exit status is always that of any failure.
        let checked = loaded.and_then(|(config, access)| check::run(&config, &access));
        return checked.map_err(|error| {
            error.downcast().map_or_else(|other| other, |Misconfigured(cause)| cause)
        });
    }
    let (config, access) = loaded.map_err(Misconfigured)?;
    logging::start(config.options.log.clone(), config.options.log_format)?;
    // Each local client takes a socket and a pidfd.
    npud_process::raise_open_file_limit();

    // The other cores are for the chips' workers and for the clients.
    let threads = thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, 8);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(serve(args, config, access));
    runtime.shutdown_background();
    outcome
}

async fn serve(args: Args, config: Config, mut access: Access) -> anyhow::Result<()> {
    let (options, warnings) = (&config.options, access.log_warnings());
    // Do this before CANN loads: CANN's signal handlers call the handlers that were there before.
    let mut stop = StopSignals::catch()?;
    let mut hangup = signal(SignalKind::hangup())?;
    let _deadline = deadline::enforce_on_signal()?;
    let cann =
        if options.sim { None } else { Some(cann::load_or_advise(options.cann_dir.as_deref())?) };
    let tls = access.tls.take().map(|tls| watch::Sender::new(Arc::new(tls)));
    tls.iter().for_each(|tls| drop(tokio::spawn(Tls::warn_of_expiry(tls.subscribe()))));
    let secure = options.listen.zip(tls.as_ref().map(watch::Sender::subscribe));
    let listeners =
        Listeners::bind(&options.socket, options.socket_mode, options.plain_tcp, secure).await?;
    let mut accounts = KnownAccounts::beside(&options.socket);
    accounts.adopt(&mut access);
    let monitoring = OptionFuture::from(options.metrics.map(Monitoring::bind)).await.transpose()?;
    let cann_dir = cann.as_ref().map(|(_, folder)| folder.clone());
    let (functions, simulator) = match cann {
        Some((functions, _)) => (functions, None),
        None => SimulatedHost::start(options).map(|(functions, host)| (functions, Some(host)))?,
    };
    let missing = functions.missing();
    options
        .launch_path
        .map_or(Ok(()), |path| path.check_present(&functions))
        .context("--launch-path cannot be used")
        .map_err(Misconfigured)?;
    let launch_path = options.launch_path.unwrap_or_else(|| LaunchPath::best(&functions));
    let profile_dir = options
        .profile_dir
        .as_ref()
        .map(|dir| fs::create_dir_all(dir).and_then(|()| dir.canonicalize()));
    let profile_dir = profile_dir.transpose().context("--profile-dir cannot be used")?;
    if options.no_tracing {
        crate::trace::disable();
    }
    let acl = Acl::init(functions).context("could not start CANN")?;
    if !missing.is_empty() {
        tracing::info!(
            ?missing,
            "this CANN lacks some functions; older ones stand in where they can"
        );
    }
    let (visible_ids, devices): (Vec<_>, Vec<_>) = access.chips.find(&acl)?.into_iter().unzip();
    let simulated_host = simulator.as_ref().map(|host| &*host.dir);
    let locks = ChipLocks::take(options, args.config.as_deref(), (&acl, simulated_host), &devices);
    let locks = locks.await.map_err(Misconfigured)?;
    let (events, keeper_events) = mpsc::unbounded_channel();
    let folder = options.keeper_dir.as_deref().map(std::path::absolute).transpose()?;
    let keepers = folder.map(|folder| {
        let starter = keeper::detached_starter(&folder, cann_dir.as_deref(), simulated_host);
        KeeperSettings { folder, starter, events }
    });
    let host = Host::start_with(acl.clone(), &visible_ids, keepers.as_ref())?;
    let first = host.chips[0].facts.clone();

    let settings = Settings {
        launch_timeout: options.launch_timeout,
        launch_path,
        profile_dir,
        shared_memory: !options.no_shared_memory,
        lease_idle_time: options.lease_idle_time,
        lease_grace_time: options.lease_grace_time,
        chip_idle_time: options.chip_idle_time,
        chip_stuck_time: options.chip_stuck_time,
        parking_limit: options.parking_limit.map(|size| size.0),
        auto_park: options.auto_park,
        cann_dir,
        simulator_dir: simulator
            .as_ref()
            .map(|host| Bytes::copy_from_slice(host.dir.as_os_str().as_bytes()))
            .unwrap_or_default(),
    };
    let broker = Broker::start(host, settings, access.policy);
    broker.recover(keeper_events).await?;
    if let Err(error) = broker.host.check_pid_namespace() {
        tracing::warn!("sharing is off: {error}");
    }
    let metrics = monitoring.as_ref().and_then(Monitoring::address);
    let [tcp, listen, metrics] = [listeners.plain_address(), listeners.tls_address(), metrics]
        .map(|address| address.map(tracing::field::display));
    let (socket, keepalive_time) = (options.socket.display().to_string(), options.keepalive_time);
    monitoring.map(|monitoring| tokio::spawn(monitoring.serve(broker.clone())));
    let mut preloader = Preloader::new(broker.clone(), listeners.own_connections());
    preloader.apply(access.preloads);
    let source = (args.config, args.flags);
    let reloader =
        Reloader::new(source, (config, warnings, accounts), (broker.clone(), acl), tls, preloader);
    broker.admin.set_configuration(Arc::<Reloader>::downgrade(&reloader));
    locks.reserve().map_err(Misconfigured)?;
    let for_status = broker.clone();
    systemd::announce_ready(move || for_status.admin.status())?;
    tracing::info!(%socket, tcp, listen, metrics, ?devices, soc = %first.soc_name, simulated = first.simulated, "serving");

    let stopped = async {
        let reload_on_hangup = async {
            while hangup.recv().await.is_some() {
                // The reloader logs the outcome.
                let _ = reloader.clone().reload().await;
            }
        };
        tokio::select! {
            () = stop.received() => {}
            () = reload_on_hangup => {}
        }
        reloader.stop();
        systemd::announce_stopping();
        tracing::info!("stopping");
    };
    rpc::serve(broker.clone(), listeners, keepalive_time, stopped).await?;
    if tokio::time::timeout(CLOSE_TIME, broker.close()).await.is_err() {
        tracing::warn!("a chip is still busy; leaving it to the driver");
    }
    Ok(())
}
