//! The daemons and servers that the rows use. Each process starts when a row first needs it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use npud_client::{Argument, Client, Device, Launch, Stream};
use npud_process::Daemon;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::Args;
use crate::floors::{Direct, Launcher, Servers};
use crate::pinning::{Apart, Pinned};
use crate::row::Skipped;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Unix,
    Tcp,
}

/// A kernel that takes one u64 and does nothing.
struct Nop {
    object: Bytes,
    sidecar: Option<String>,
    function: String,
}

pub struct Rig {
    pub direct: Direct,
    /// The chip, as this process's CANN numbers it.
    pub device_index: usize,
    pub shrink: u16,
    may_pin: bool,
    nop: Option<Nop>,
    back_end: Vec<OsString>,
    config_variables: Vec<String>,
    /// Present with `--sim`.
    simulator_dir: Option<PathBuf>,
    earlier_violations: usize,
    slowed_down: RefCell<HashSet<u32>>,
    only_flag_names_cann: bool,
    unix_daemon: OnceCell<Daemon>,
    tcp_daemon: OnceCell<Daemon>,
    servers: OnceCell<Servers>,
    folder: TempDir,
}

impl Rig {
    pub fn new(args: &Args, config_variables: Vec<String>) -> Result<Self> {
        // Hundreds of clients live in this process.
        npud_process::raise_open_file_limit();
        let folder = npud_process::child::temporary_folder("npud-bench-")?;
        let (functions, back_end, simulator_dir) = if args.sim {
            let mut config = npud_sim::Config::from_env()?;
            let dir = config.dir.get_or_insert_with(|| folder.path().join("sim")).clone();
            npud_sim::install(config)?;
            (npud_sim::functions(), vec!["--sim".into()], Some(dir))
        } else {
            #[allow(unsafe_code)]
            // SAFETY: the user installed or named this CANN, and trusts it as much as this program.
            // No other thread calls C code that reads the environment.
            let loaded = unsafe { npud_acl::load_with_packages(args.cann_dir.as_deref()) };
            let (functions, dir) = loaded.map_err(|error| {
                anyhow!("{error}. Name CANN's folder with --cann-dir, or use --sim")
            })?;
            (functions, vec!["--cann-dir".into(), dir.into()], None)
        };
        let mut direct = Direct::open(functions, args.device)?;
        let nop = match args.kernel.clone().zip(args.function.clone()) {
            Some((path, function)) => {
                let (object, sidecar) = npud_object::read_files(&path, None)?;
                Some(Nop { object: object.into(), sidecar, function })
            }
            None => args.sim.then(|| Nop {
                object: npud_sim::kernel_object().into(),
                sidecar: None,
                function: "nop".to_owned(),
            }),
        };
        if let Some(Nop { object, sidecar, function }) = &nop {
            direct.load(object, sidecar.as_deref(), function).context("--kernel cannot be used")?;
        }
        Ok(Self {
            direct,
            device_index: args.device,
            shrink: args.shrink,
            may_pin: !args.no_pin,
            nop,
            back_end,
            config_variables,
            earlier_violations: violations(simulator_dir.as_deref())?.len(),
            simulator_dir,
            slowed_down: RefCell::default(),
            only_flag_names_cann: args.cann_dir.is_some()
                && std::env::var_os("NPUD_CANN_DIR").is_none(),
            unix_daemon: OnceCell::new(),
            tcp_daemon: OnceCell::new(),
            servers: OnceCell::new(),
            folder,
        })
    }

    pub fn count(&self, full: usize) -> usize {
        full.div_ceil(self.shrink.into())
    }

    /// Shrinks a size, and rounds it up to whole pages.
    pub fn size(&self, full: usize) -> usize {
        self.count(full).next_multiple_of(4096)
    }

    pub fn period(&self, full: Duration) -> Duration {
        full / u32::from(self.shrink)
    }

    /// The machine's speed changes over time, so a row and its floor take turns. Turn 0 is a
    /// warm-up.
    pub fn turns(&self, full: usize) -> RangeInclusive<usize> {
        0..=self.count(full)
    }

    /// Starts a separate daemon, for a row that changes the daemon or measures its whole process.
    pub async fn new_daemon(&self, flags: &[&str]) -> Result<Daemon> {
        Daemon::start(self.command("serve")?.args(flags), self.folder.path()).await
    }

    /// Makes a command of this program that uses the benchmark's chips.
    pub fn command(&self, subcommand: &str) -> Result<tokio::process::Command> {
        let mut command = npud_process::child::subcommand(subcommand, &self.config_variables)?;
        command
            .envs(self.simulator_dir.as_ref().map(|dir| ("NPUD_SIM_DIR", dir)))
            .args(&self.back_end);
        Ok(command)
    }

    pub async fn daemon(&self, transport: Transport) -> Result<&Daemon> {
        let (daemon, flags) = match transport {
            Transport::Unix => (&self.unix_daemon, [].as_slice()),
            Transport::Tcp => (&self.tcp_daemon, ["--plain-tcp", "127.0.0.1:0"].as_slice()),
        };
        daemon.get_or_try_init(|| self.new_daemon(flags)).await
    }

    pub async fn connect(&self, transport: Transport) -> Result<(Client, Device)> {
        let daemon = self.daemon(transport).await?;
        let client = match transport {
            Transport::Unix => daemon.connect().await?,
            Transport::Tcp => daemon.connect_tcp().await?,
        };
        let device = self.device(&client);
        Ok((client, device))
    }

    pub fn device(&self, client: &Client) -> Device {
        client.physical_device(self.direct.physical_id)
    }

    /// Fails if the stream has no ring, because the row would then measure `Submit` by mistake.
    pub async fn connect_stream(&self, transport: Transport) -> Result<(Device, Stream)> {
        let (_, device) = self.connect(transport).await?;
        let stream = device.create_stream().await?;
        ensure!(stream.uses_ring() || stream.uses_remote_ring(), "the stream got no ring");
        Ok((device, stream))
    }

    pub async fn servers(&self) -> Result<&Servers> {
        self.servers.get_or_try_init(|| Servers::start(self.folder.path())).await
    }

    /// Call this after the job's threads have started.
    pub async fn pin(&self, transport: Transport, apart: Apart) -> Result<Option<Pinned>> {
        self.pin_with(&[self.daemon(transport).await?.pid, self.servers().await?.pid], apart)
    }

    pub fn pin_with(&self, processes: &[u32], apart: Apart) -> Result<Option<Pinned>> {
        if self.may_pin { Pinned::new(apart, processes) } else { Ok(None) }
    }

    /// In a recording, the launch's argument is parameter 0.
    pub async fn nop(&self, device: &Device) -> Result<Launch> {
        let Nop { object, sidecar, function } = self.nop.as_ref().ok_or(NO_KERNEL)?;
        let module = device.load_module(object.clone(), sidecar.as_deref()).await?;
        Ok(Launch::new(&module.function(function)?, 1).arg(Argument::from(0_u64).marked(0)))
    }

    /// The object of [`Self::nop`], for a rude client to load.
    pub fn module(&self) -> Option<npud_rude::Module> {
        let Nop { object, sidecar, .. } = self.nop.as_ref()?;
        let (object, sidecar) = (object.clone(), sidecar.clone());
        Some(npud_rude::Module { object, sidecar, hanging_function: None })
    }

    /// Saves the object of [`Self::nop`] with its sidecar, and returns the function's name.
    pub fn write_nop(&self, path: &Path) -> Result<&str> {
        let Nop { object, sidecar, function } = self.nop.as_ref().ok_or(NO_KERNEL)?;
        std::fs::write(path, object)?;
        sidecar.iter().try_for_each(|text| std::fs::write(path.with_extension("json"), text))?;
        Ok(function)
    }

    /// Returns the `libascendcl.so` of the benchmark's chips. The simulator's is written into `scratch`.
    pub async fn cann_library(&self, scratch: &Path) -> Result<PathBuf> {
        const NAME: &str = "libascendcl.so";
        if let [_, folder] = &self.back_end[..] {
            return Ok(std::path::absolute(folder)?.join(NAME));
        }
        let mut write = npud_process::child::subcommand("sim", &[])?;
        let written = write.args(["cann", "--output"]).arg(scratch).output().await?;
        ensure!(written.status.success(), Skipped("it needs the libraries that come with npud"));
        Ok(scratch.join("lib64").join(NAME))
    }

    pub fn direct_nop(&self) -> Result<Launcher<'_>> {
        self.direct.launcher().ok_or(NO_KERNEL)?
    }

    pub fn simulator_dir(&self) -> Result<&Path> {
        Ok(self.simulator_dir.as_deref().ok_or(Skipped("it needs --sim"))?)
    }

    /// The client library loads CANN by itself to map shared memory, and does not see the flag.
    pub fn check_can_attach(&self) -> Result<()> {
        ensure!(!self.only_flag_names_cann, Skipped("name CANN in NPUD_CANN_DIR too"));
        Ok(())
    }

    /// From now on, each simulated launch in that process takes as much host time as CANN's does.
    pub fn slow_down_launches(&self, pid: u32) -> Result<()> {
        // A second rule would add its time to the first one's.
        if !self.slowed_down.borrow_mut().insert(pid) {
            return Ok(());
        }
        let delay = format!("{}:1+:busy=5us", self.direct.launch_path().function());
        Ok(npud_sim::inspect::inject(self.simulator_dir()?, pid, &delay)?)
    }

    /// Stops the daemons, and checks that the simulator saw nothing wrong.
    pub async fn finish(mut self) -> Result<()> {
        for daemon in [self.unix_daemon.take(), self.tcp_daemon.take()].into_iter().flatten() {
            daemon.stop().await?;
        }
        let seen = violations(self.simulator_dir.as_deref())?;
        let seen = seen.get(self.earlier_violations..).unwrap_or_default();
        ensure!(seen.is_empty(), "the simulator saw: {}", seen.join("; "));
        Ok(())
    }
}

pub const NO_KERNEL: Skipped = Skipped("it needs a kernel: give --kernel and --function");

fn violations(simulator_dir: Option<&Path>) -> Result<Vec<String>> {
    Ok(simulator_dir.map(npud_sim::inspect::violations).transpose()?.unwrap_or_default())
}
