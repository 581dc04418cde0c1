//! The daemon's settings. Each field is a flag, a key of the file and an `NPUD_*` variable.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use npud_acl::LaunchPath;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

#[derive(clap::Args)]
pub struct Options {
    /// The daemon's Unix socket
    #[arg(long, default_value = npud_proto::DEFAULT_SOCKET, value_name = "PATH")]
    pub socket: PathBuf,
    /// The socket's permissions, in octal
    #[arg(long, default_value = "660", value_name = "MODE", value_parser = parse_mode)]
    pub socket_mode: u32,
    /// Also serve remote callers on this address, such as 0.0.0.0:7433, with mutual TLS
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,
    /// The daemon's certificate, and any intermediates, in PEM
    #[arg(long, value_name = "FILE")]
    pub server_cert: Option<PathBuf>,
    /// The private key of that certificate, in PEM
    #[arg(long, value_name = "FILE")]
    pub server_key: Option<PathBuf>,
    /// The CAs that sign the certificates of remote callers, in PEM
    #[arg(long, value_name = "FILE")]
    pub client_ca: Option<PathBuf>,
    /// The revocation lists of those CAs, in PEM
    #[arg(long, value_name = "FILE")]
    pub client_crl: Option<PathBuf>,
    /// Also serve unauthenticated TCP on this loopback address, such as 127.0.0.1:7433
    #[arg(long, value_name = "ADDR", value_parser = parse_loopback)]
    pub plain_tcp: Option<SocketAddr>,
    /// The chips to serve, by their physical ids, such as 4,5,6 [default: all that CANN sees]
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = parse_device)]
    pub devices: Vec<u32>,
    /// Refuse to start unless --devices or ASCEND_RT_VISIBLE_DEVICES names the chips
    #[arg(long)]
    pub require_devices: bool,
    /// Lock each chip in this folder, and refuse a chip that another instance has locked there
    #[arg(long, value_name = "DIR")]
    pub lock_dir: Option<PathBuf>,
    /// Serve simulated chips, with no NPU and no CANN
    #[arg(long, conflicts_with = "cann_dir")]
    pub sim: bool,
    /// How many chips to simulate [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(npud_sim::MAX_DEVICES)))]
    pub sim_devices: Option<u32>,
    /// A shared library of your own host twins, for the simulator to run in place of kernels
    #[arg(long, value_name = "LIB")]
    pub sim_twins: Option<PathBuf>,
    /// CANN's toolkit folder, or its lib64 [default: the usual install places]
    #[arg(long, value_name = "DIR")]
    pub cann_dir: Option<PathBuf>,
    /// Hold shareable memory in keepers, whose sockets are in this folder, so that resident sets outlive the daemon
    #[arg(long, value_name = "DIR")]
    pub keeper_dir: Option<PathBuf>,
    /// The most host memory that all parked sets may take [default: a quarter of the host's memory]
    #[arg(long, value_name = "SIZE")]
    pub parking_limit: Option<ByteSize>,
    /// When a new or restored set does not fit on its chip, park the least recently used sets
    #[arg(long)]
    pub auto_park: bool,
    /// Launch kernels with this CANN function [default: the best that is present]
    #[arg(long, value_name = "FUNCTION", value_parser = launch_paths())]
    pub launch_path: Option<LaunchPath>,
    /// Let admins run CANN's profiler, with its files below this folder
    #[arg(long, value_name = "DIR")]
    pub profile_dir: Option<PathBuf>,
    /// Refuse trace subscriptions, and give replies no correlation id
    #[arg(long)]
    pub no_tracing: bool,
    /// Give clients no rings or shared host buffers: they use only gRPC, over TCP too
    #[arg(long)]
    pub no_shared_memory: bool,
    /// How long a kernel may run, if its launch states no timeout
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = parse_period)]
    pub launch_timeout: Duration,
    /// How long a default lease lasts with no call
    #[arg(long, default_value = "10m", value_name = "TIME", value_parser = parse_period)]
    pub lease_idle_time: Duration,
    /// How long a TCP peer may be silent before it is pinged, and how long it has to reply
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = parse_period)]
    pub keepalive_time: Duration,
    /// How long a remote client has to resume its lease, once its connection has broken
    #[arg(long, default_value = "20s", value_name = "TIME", value_parser = parse_period)]
    pub lease_grace_time: Duration,
    /// How long a chip stays open with nothing on it
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = parse_period)]
    pub chip_idle_time: Duration,
    /// How long a driver call may take before its chip is marked stuck
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = parse_period)]
    pub chip_stuck_time: Duration,
    /// Serve /metrics and /healthz over plain HTTP, to anyone who reaches this address
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub metrics: Option<SocketAddr>,
    /// How each line of the log is written
    #[arg(long, default_value = "text", value_name = "FORMAT")]
    pub log_format: crate::logging::Format,
    /// What to log: a level such as debug, or a filter such as warn,audit=info
    #[arg(long, default_value = "info", value_name = "FILTER", value_parser = parse_log_filter)]
    pub log: EnvFilter,
}

fn launch_paths() -> impl TypedValueParser<Value = LaunchPath> {
    let find = |name: String| {
        LaunchPath::ALL.into_iter().find(|path| path.function() == name).ok_or("no such path")
    };
    PossibleValuesParser::new(LaunchPath::ALL.map(LaunchPath::function)).try_map(find)
}

fn parse_device(text: &str) -> anyhow::Result<u32> {
    text.trim().parse().ok().context(
        "expected a list of physical ids, such as [4, 5, 6] in the file, or 4,5,6 elsewhere",
    )
}

fn parse_mode(text: &str) -> anyhow::Result<u32> {
    u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8)
        .ok()
        .filter(|mode| *mode <= 0o777)
        .context("expected three octal digits")
}

fn parse_address(text: &str) -> anyhow::Result<SocketAddr> {
    text.parse().ok().context("expected an IP address and a port, as in 127.0.0.1:7433")
}

fn parse_loopback(text: &str) -> anyhow::Result<SocketAddr> {
    Some(parse_address(text)?)
        .filter(|address| address.ip().is_loopback())
        .context("plain TCP has no authentication, so it is for loopback alone")
}

fn parse_period(text: &str) -> anyhow::Result<Duration> {
    /// A longer period would overflow a deadline.
    const CENTURY: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
    Some(humantime::parse_duration(text)?)
        .filter(|period| !period.is_zero() && *period <= CENTURY)
        .context("it must be above zero, and a hundred years at most")
}

fn parse_log_filter(text: &str) -> anyhow::Result<EnvFilter> {
    // `EnvFilter` would read a misspelled level as a target, and then log nothing.
    for word in text.split(',').map(str::trim).filter(|word| !word.contains(['=', ':'])) {
        if word != "npud" && word != "audit" {
            word.parse::<LevelFilter>().ok().context(
                "expected off, error, warn, info, debug or trace, or TARGET=LEVEL pairs",
            )?;
        }
    }
    Ok(EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).parse(text)?)
}
