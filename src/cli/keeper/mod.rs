//! `npud keeper`

mod detached;
mod supervisor;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use npud_acl::Acl;
use npud_keeper::protocol::{VERSION, Welcome};
use npud_keeper::{Files, Store};
use rustix::process::{Pid, Signal, kill_process};

pub use detached::detached_starter;

use super::cann::{self, SimulatedHost};
use crate::config::{ChipSelection, Config, Flags, Misconfigured, Options};
use crate::{logging, systemd};

/// The driver numbers chips below this.
const DEVICES: u32 = 64;

#[derive(clap::Args)]
#[command(after_help = "\
A keeper holds one chip's shareable memory, so that resident sets outlive the daemon. It exits when it \
holds nothing and its daemon disconnects. Outside systemd and Kubernetes, `npud serve --keeper-dir` \
starts keepers by itself. The file and the NPUD_* variables are those of `npud serve`.")]
pub struct Args {
    /// The chip's physical id [default: listen for each chip of `devices`, and start its keeper when needed]
    #[arg(long, value_name = "ID")]
    device: Option<u32>,
    /// End the running keepers, and with them their resident sets
    #[arg(long)]
    stop: bool,
    /// The daemon's TOML file of settings
    #[arg(long, env = "NPUD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder of the keepers' sockets
    #[arg(long, value_name = "DIR")]
    keeper_dir: Option<PathBuf>,
    /// Use simulated chips
    #[arg(long, conflicts_with = "cann_dir")]
    sim: bool,
    /// CANN's toolkit folder, or its lib64 [default: the usual install places]
    #[arg(long, value_name = "DIR")]
    cann_dir: Option<PathBuf>,
    /// Leave the session and the open files of the daemon that has started this keeper
    #[arg(long, hide = true, requires = "device")]
    detach: bool,
}

pub fn run(args: Args) -> Result<()> {
    if args.detach {
        detached::leave_parent()?;
    }
    let mut flags: Vec<OsString> = args.sim.then(|| "--sim".into()).into_iter().collect();
    for (flag, path) in [("--keeper-dir", &args.keeper_dir), ("--cann-dir", &args.cann_dir)] {
        flags.extend(path.iter().flat_map(|path| [flag.into(), path.into()]));
    }
    let config = Config::load_settings(args.config.as_deref(), &Flags::parse(&flags)?);
    let config = config.map_err(Misconfigured)?;
    let options = &config.options;
    let folder = options.keeper_dir.clone().context("name the keepers' folder with --keeper-dir");
    let folder = folder.map_err(Misconfigured)?;
    if args.stop {
        return stop(&folder, args.device);
    }
    logging::start(options.log.clone(), options.log_format)?;
    match args.device {
        // The file's `devices` are those of one instance, and a chip's keeper serves any instance.
        Some(device) => keep(&Files { folder, device }, options),
        None => {
            supervisor::run(&folder, options, &ChipSelection::of(&config).map_err(Misconfigured)?)
        }
    }
}

fn start_cann(options: &Options) -> Result<Arc<Acl>> {
    let functions = match options.sim {
        true => SimulatedHost::start(options)?.0,
        false => cann::load_or_advise(options.cann_dir.as_deref())?.0,
    };
    Acl::init(functions).context("could not start CANN")
}

fn keep(files: &Files, options: &Options) -> Result<()> {
    let unusable = || format!("--keeper-dir {} cannot be used", files.folder.display());
    let inherited = systemd::inherited_socket(&files.socket())?.or_else(socket_on_stdin);
    let lock = files.lock_as_keeper().with_context(unusable)?;
    let listener = inherited.map_or_else(|| files.bind(), Ok).with_context(unusable)?;
    // Each parked set is an open file.
    npud_process::raise_open_file_limit();
    let (acl, device) = (start_cann(options)?, files.device);
    let visible = acl.devices()?.into_iter().find(|&it| acl.physical_id(it).ok() == Some(device));
    let store =
        Store::new(acl.clone(), visible.with_context(|| format!("CANN sees no device {device}"))?)?;
    let welcome = Welcome {
        version: VERSION,
        refusal: String::new(),
        release: env!("CARGO_PKG_VERSION").to_owned(),
        device,
        bare_tgid: acl.bare_tgid()?,
        simulated: acl.is_simulated(),
    };
    tracing::info!(device, socket = %files.socket().display(), "keeping");
    npud_keeper::serve(&listener, store, &welcome)?;
    tracing::info!(device, "nothing is left to keep");
    acl.finalize()?;
    // The lock must last for as long as the process, because a daemon waits for it.
    std::mem::forget(lock);
    Ok(())
}

/// A daemon or a supervisor that starts a keeper passes the listening socket as stdin.
fn socket_on_stdin() -> Option<UnixListener> {
    let stdin = io::stdin().as_fd().try_clone_to_owned().ok()?;
    (rustix::net::sockopt::socket_acceptconn(&stdin) == Ok(true)).then(|| stdin.into())
}

fn stop(folder: &Path, device: Option<u32>) -> Result<()> {
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    let mut stopped = 0;
    for device in device.map_or(0..=DEVICES - 1, |device| device..=device) {
        let files = Files { folder: folder.to_owned(), device };
        let failed = || format!("could not stop the keeper of device {device}");
        let Some(pid) = files.running_keeper().with_context(failed)? else { continue };
        let unseen = "it is starting, or is in another pid namespace";
        let pid =
            Pid::from_raw(pid.cast_signed()).filter(|_| files.is_keeper(pid).unwrap_or(false));
        // A keeper has nothing to clean up, and SIGKILL also ends one that is stopped.
        kill_process(pid.context(unseen).with_context(failed)?, Signal::KILL)
            .with_context(failed)?;
        ensure!(files.wait_for_exit()?, "the keeper of device {device} has not exited yet");
        stopped += 1;
    }
    Ok(writeln!(io::stdout(), "Stopped {}.", npud_text::counted(stopped, "keeper"))?)
}
