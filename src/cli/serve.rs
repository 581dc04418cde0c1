//! `npud serve`

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use npud_acl::{Acl, Functions, LaunchPath};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use super::options::Socket;
use crate::broker::{Broker, Settings};
use crate::device::Host;
use crate::rpc::{self, Listeners};

/// After this the daemon exits anyway, and the driver reclaims what it held.
const CLOSE_TIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: Socket,
    /// The socket's permissions, in octal. Whoever can open it may use the chips
    #[arg(long, default_value = "660", value_name = "MODE", value_parser = parse_mode)]
    socket_mode: u32,
    /// Also serve unauthenticated TCP on this loopback address, such as 127.0.0.1:7433
    #[arg(long, value_name = "ADDR")]
    plain_tcp: Option<SocketAddr>,
    /// Serve simulated chips, with no NPU and no CANN
    #[arg(long, conflicts_with = "cann_dir")]
    sim: bool,
    /// How many chips to simulate [default: NPUD_SIM_DEVICES, else 2]
    #[arg(long, requires = "sim", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(npud_sim::MAX_DEVICES)))]
    sim_devices: Option<u32>,
    /// A shared library of your own host twins, for the simulator to run in place of kernels
    #[arg(long, requires = "sim", value_name = "LIB")]
    sim_twins: Option<PathBuf>,
    /// CANN's toolkit folder, or its lib64 [default: the usual install places]
    #[arg(long, value_name = "DIR")]
    cann_dir: Option<PathBuf>,
    /// Launch kernels with this CANN function [default: the best that is present]
    #[arg(long, value_name = "FUNCTION", value_parser = launch_paths())]
    launch_path: Option<LaunchPath>,
    /// Let admins run CANN's profiler, with its files below this folder
    #[arg(long, value_name = "DIR")]
    profile_dir: Option<PathBuf>,
    /// Refuse trace subscriptions, and give replies no correlation id
    #[arg(long)]
    no_tracing: bool,
    /// How long a kernel may run, if its launch states no timeout
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = parse_period)]
    launch_timeout: Duration,
    /// How long a default lease lasts with no call
    #[arg(long, default_value = "10m", value_name = "TIME", value_parser = parse_period)]
    lease_idle_time: Duration,
    /// How long a chip stays open with nothing on it
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = parse_period)]
    chip_idle_time: Duration,
}

fn launch_paths() -> impl TypedValueParser<Value = LaunchPath> {
    let find = |name: String| {
        LaunchPath::ALL.into_iter().find(|path| path.function() == name).ok_or("no such path")
    };
    PossibleValuesParser::new(LaunchPath::ALL.map(LaunchPath::function)).try_map(find)
}

fn parse_mode(text: &str) -> anyhow::Result<u32> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|mode| *mode <= 0o777)
        .context("expected three octal digits")
}

fn parse_period(text: &str) -> anyhow::Result<Duration> {
    Some(humantime::parse_duration(text)?)
        .filter(|period| !period.is_zero())
        .context("it must be above zero")
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("NPUD_LOG");
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env().context("NPUD_LOG")?)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        // Reporting a closed stderr on stderr would panic.
        .log_internal_errors(false)
        .init();
    // Each local client takes a socket and a pidfd.
    let most_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });

    // The other cores are for the chips' workers and for the clients.
    let threads = thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, 8);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(serve(args));
    runtime.shutdown_background();
    outcome
}

async fn serve(args: Args) -> anyhow::Result<()> {
    // Before CANN loads: its own handlers hand the signal on to those they found.
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let cann = if args.sim { None } else { Some(load_cann(args.cann_dir.as_deref())?) };
    let listeners = Listeners::bind(&args.socket.path, args.socket_mode, args.plain_tcp).await?;
    let (functions, simulator) = match cann {
        Some(functions) => (functions, None),
        None => SimulatedHost::start(&args).map(|(functions, host)| (functions, Some(host)))?,
    };
    let missing = functions.missing();
    args.launch_path
        .map_or(Ok(()), |path| path.check_present(&functions))
        .context("--launch-path cannot be used")?;
    let launch_path = args.launch_path.unwrap_or_else(|| LaunchPath::best(&functions));
    let profile_dir = args
        .profile_dir
        .as_ref()
        .map(|dir| fs::create_dir_all(dir).and_then(|()| dir.canonicalize()));
    let profile_dir = profile_dir.transpose().context("--profile-dir cannot be used")?;
    if args.no_tracing {
        crate::trace::disable();
    }
    let acl = Acl::init(functions).context("could not start CANN")?;
    if !missing.is_empty() {
        tracing::info!(
            ?missing,
            "this CANN lacks some functions; older ones stand in where they can"
        );
    }
    let host = Host::start(acl).context("could not list the NPUs")?;
    ensure!(!host.chips().is_empty(), "CANN sees no NPU; `npud serve --sim` needs none");
    let first = host.chips()[0].facts.clone();
    let devices: Vec<_> = host.chips().iter().map(|chip| chip.id).collect();

    let settings = Settings {
        launch_timeout: args.launch_timeout,
        launch_path,
        profile_dir,
        lease_idle_time: args.lease_idle_time,
        chip_idle_time: args.chip_idle_time,
        simulator_dir: simulator
            .as_ref()
            .map(|host| Bytes::copy_from_slice(host.dir.as_os_str().as_bytes()))
            .unwrap_or_default(),
    };
    let broker = Broker::start(host, settings);
    if let Err(error) = broker.check_pid_namespace() {
        tracing::warn!("sharing is off: {error}");
    }
    let (socket, tcp) =
        (args.socket.path.display(), listeners.tcp_address().map(tracing::field::display));
    tracing::info!(%socket, tcp, ?devices, soc = %first.soc_name, simulated = first.simulated, "serving");

    let stop = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
    };
    rpc::serve(broker.clone(), listeners, stop).await?;
    if tokio::time::timeout(CLOSE_TIME, broker.closed()).await.is_err() {
        tracing::warn!("a chip is still busy; leaving it to the driver");
    }
    Ok(())
}

fn load_cann(folder: Option<&Path>) -> anyhow::Result<Functions> {
    let (functions, folder) = npud_acl::load(folder).map_err(|error| {
        anyhow!("{error}. Name CANN's folder with --cann-dir, or run on simulated chips with --sim")
    })?;
    tracing::info!(folder = %folder.display(), "loaded CANN");
    Ok(functions)
}

/// The folder through which other processes share the simulated chips.
struct SimulatedHost {
    dir: PathBuf,
    /// Nobody named it, so it goes with the daemon.
    temporary: bool,
}

impl SimulatedHost {
    fn start(args: &Args) -> anyhow::Result<(Functions, Self)> {
        let mut config = npud_sim::Config::from_env()?;
        let temporary = config.dir.is_none();
        let dir = std::path::absolute(
            config.dir.take().unwrap_or_else(|| args.socket.path.with_added_extension("sim")),
        )?;
        config.dir = Some(dir.clone());
        config.devices = args.sim_devices.or(config.devices);
        config.twins = args.sim_twins.clone().or(config.twins);
        npud_sim::install(config)?;
        Ok((npud_sim::functions(), Self { dir, temporary }))
    }
}

impl Drop for SimulatedHost {
    fn drop(&mut self) {
        if self.temporary
            && npud_sim::inspect::violations(&self.dir).is_ok_and(|found| found.is_empty())
        {
            let _ = fs::remove_dir_all(&self.dir);
        }
    }
}
