//! `npud serve`

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::future::OptionFuture;
use npud_acl::{Acl, LaunchPath};
use npud_checkpoint::Checkpoint;
use npud_process::StopSignals;
use npud_text::table;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use super::cann::{self, SimulatedHost};
use super::preload::Preloader;
use super::{deadline, keeper};
use crate::broker::{Broker, Policy, Settings};
use crate::config::{Access, Config, Flags, Preload, Stated};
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
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (config, access) = Config::load(args.config.as_deref(), &args.flags)?;
    if args.check {
        return Ok(report(&config, &access)?);
    }
    logging::start(config.options.log.clone(), config.options.log_format)?;
    log_warnings(&access);
    // Each local client takes a socket and a pidfd.
    npud_process::raise_open_file_limit();

    // The other cores are for the chips' workers and for the clients.
    let threads = thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, 8);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(serve(&args, &config, access));
    runtime.shutdown_background();
    outcome
}

fn log_warnings(access: &Access) {
    access.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
}

/// Prints each setting that is not left at its default, and where it came from.
fn report(config: &Config, access: &Access) -> io::Result<()> {
    let mut output = io::stdout().lock();
    let rows = config.stated.iter().map(|(key, Stated { values, place, .. })| {
        [key.clone(), values.join(",".as_ref()).to_string_lossy().into_owned(), place.clone()]
    });
    if !config.stated.is_empty() {
        table::write(&mut output, ["SETTING", "VALUE", "FROM"], rows)?;
    }
    let Policy { rights, quotas } = &access.policy;
    if !rights.is_empty() || !quotas.is_empty() {
        writeln!(output, "Rules: {} of rights, {} of quotas.", rights.len(), quotas.len())?;
    }
    access.preloads.iter().try_for_each(|preload| report_preload(&mut output, preload))?;
    for warning in &access.warnings {
        writeln!(output, "Warning: {}", table::printable(warning))?;
    }
    writeln!(output, "The configuration is valid.")
}

/// A checkpoint that cannot be read is only a warning, because the daemon serves without it.
fn report_preload(output: &mut impl Write, preload: &Preload) -> io::Result<()> {
    let (set, owner, device) = (preload.label(), preload.owner, preload.options.device);
    let mut print = |line: String| writeln!(output, "{}", table::printable(&line));
    match Checkpoint::open(&preload.source) {
        Ok(checkpoint) => {
            let files = checkpoint.describe_files();
            print(format!("Preload: {set} of user {owner}, on device {device}: {files}"))?;
            checkpoint.warnings.iter().try_for_each(|it| print(format!("Warning: {set}: {it}")))
        }
        Err(error) => print(format!("Warning: {set} cannot be preloaded: {error:#}")),
    }
}

/// Applies the settings that can change while the daemon runs. After an error, nothing has changed.
fn reload(
    args: &Args,
    running: &Config,
    broker: &Broker,
    tls: Option<&watch::Sender<Arc<Tls>>>,
    preloader: &mut Preloader,
) -> anyhow::Result<()> {
    // Looking up a user's name may ask a server.
    let load = || Config::load(args.config.as_deref(), &args.flags);
    let (config, access) = tokio::task::block_in_place(load)?;
    // Otherwise the old certificates would stay in use, and a revoked caller would keep access.
    ensure!(
        tls.is_none() || access.tls.is_some(),
        "the daemon listens with TLS until it restarts, so `listen` must stay set"
    );
    log_warnings(&access);
    let keys = config.needing_restart(running);
    if !keys.is_empty() {
        tracing::warn!(?keys, "these settings change only at a restart");
    }
    broker.set_policy(access.policy);
    if let Some((current, new)) = tls.zip(access.tls) {
        current.send_replace(new.into());
    }
    preloader.apply(access.preloads);
    tracing::info!(target: "audit", event = "admin", act = "reload", "reloaded the configuration");
    Ok(())
}

async fn serve(args: &Args, config: &Config, access: Access) -> anyhow::Result<()> {
    let options = &config.options;
    // Do this before CANN loads: CANN's signal handlers call the handlers that were there before.
    let mut stop = StopSignals::catch()?;
    let mut hangup = signal(SignalKind::hangup())?;
    let _deadline = deadline::enforce_on_signal()?;
    let cann =
        if options.sim { None } else { Some(cann::load_or_advise(options.cann_dir.as_deref())?) };
    let tls = access.tls.map(|tls| watch::Sender::new(Arc::new(tls)));
    let secure = options.listen.zip(tls.as_ref().map(watch::Sender::subscribe));
    let listeners =
        Listeners::bind(&options.socket, options.socket_mode, options.plain_tcp, secure).await?;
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
        .context("--launch-path cannot be used")?;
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
    let (events, keeper_events) = mpsc::unbounded_channel();
    let folder = options.keeper_dir.as_deref().map(std::path::absolute).transpose()?;
    let keepers = folder.map(|folder| {
        let simulator = simulator.as_ref().map(|host| &*host.dir);
        let starter = keeper::detached_starter(&folder, cann_dir.as_deref(), simulator);
        KeeperSettings { folder, starter, events }
    });
    let host = Host::start(acl, keepers.as_ref())?;
    ensure!(!host.chips.is_empty(), "CANN sees no NPU; {}", advice_on_no_chips());
    let first = host.chips[0].facts.clone();
    let devices: Vec<_> = host.chips.iter().map(|chip| chip.id).collect();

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
    let socket = options.socket.display();
    monitoring.map(|monitoring| tokio::spawn(monitoring.serve(broker.clone())));
    let mut preloader = Preloader::new(broker.clone(), listeners.own_connections());
    preloader.apply(access.preloads);
    let for_status = broker.clone();
    systemd::announce_ready(move || for_status.admin.status())?;
    tracing::info!(%socket, tcp, listen, metrics, ?devices, soc = %first.soc_name, simulated = first.simulated, "serving");

    let stopped = async {
        loop {
            tokio::select! {
                () = stop.received() => break,
                _ = hangup.recv() => if let Err(error) = reload(args, config, &broker, tls.as_ref(), &mut preloader) {
                    let error = format!("{error:#}");
                    tracing::error!(error, "the configuration was not reloaded; the old one stays");
                },
            }
        }
        drop(preloader);
        systemd::announce_stopping();
        tracing::info!("stopping");
    };
    rpc::serve(broker.clone(), listeners, options.keepalive_time, stopped).await?;
    if tokio::time::timeout(CLOSE_TIME, broker.close()).await.is_err() {
        tracing::warn!("a chip is still busy; leaving it to the driver");
    }
    Ok(())
}

fn advice_on_no_chips() -> String {
    let variable = npud_client::VISIBLE_DEVICES;
    match std::env::var_os(variable) {
        Some(ids) => format!("{variable} is {ids:?}, and its ids must exist and ascend"),
        None => "`npud serve --sim` needs none".to_owned(),
    }
}
