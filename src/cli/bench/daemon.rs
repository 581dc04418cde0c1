//! A daemon of the benchmark's own, and what it costs the host.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use npud_client::Client;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::Child;

use super::child::{self, Role};

const SOCKET: &str = "npud.sock";
const LOG: &str = "log";

/// Dropping it kills it.
pub struct Daemon {
    process: Child,
    pub pid: u32,
    folder: TempDir,
}

impl Daemon {
    pub async fn start(
        within: &Path,
        flags: impl Iterator<Item = &OsStr>,
        simulator_dir: Option<&Path>,
    ) -> Result<Self> {
        let folder = tempfile::tempdir_in(within)?;
        let mut command = child::command(Role::Daemon)?;
        // The host's own daemon may be configured by variables.
        for variable in crate::config::variables() {
            command.env_remove(variable);
        }
        let process = command
            .arg("--socket")
            .arg(folder.path().join(SOCKET))
            .args(flags)
            .envs(simulator_dir.map(|dir| ("NPUD_SIM_DIR", dir)))
            .env("NPUD_LOG", "info")
            .stderr(File::create(folder.path().join(LOG))?)
            .spawn()?;
        let pid = process.id().context("the daemon has gone")?;
        let mut daemon = Self { process, pid, folder };
        while !daemon.log()?.lines().any(|line| line.contains(" serving ")) {
            if let Some(status) = daemon.process.try_wait()? {
                bail!("the daemon ended with {status}: {}", daemon.log()?.trim_end());
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(daemon)
    }

    /// Its whole lines so far.
    fn log(&self) -> Result<String> {
        let mut log = fs::read_to_string(self.folder.path().join(LOG))?;
        log.truncate(log.rfind('\n').unwrap_or(0));
        Ok(log)
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join(SOCKET)
    }

    pub async fn connect(&self) -> Result<Client> {
        Ok(Client::connect_unix(self.socket()).await?)
    }

    pub async fn connect_tcp(&self) -> Result<Client> {
        let address = |word: &str| word.strip_prefix("tcp=")?.parse::<SocketAddr>().ok();
        let address = self.log()?.split_whitespace().find_map(address);
        Ok(Client::connect_plain_tcp(address.context("the daemon logged no TCP address")?).await?)
    }

    pub fn anonymous_bytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid))?;
        let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
        Ok(kib.context("this kernel reports no RssAnon")?.trim().parse::<f64>()? * 1024.0)
    }

    /// The percentage of a core that it takes while `period` runs.
    pub async fn cpu_percent(&self, period: impl Future<Output = Result<()>>) -> Result<f64> {
        let (before, start) = (cpu_time(self.pid)?, std::time::Instant::now());
        period.await?;
        Ok(cpu_time(self.pid)?.saturating_sub(before).div_duration_f64(start.elapsed()) * 100.0)
    }

    pub async fn stop(self) -> Result<()> {
        self.stop_for_its_log().await.map(drop)
    }

    pub async fn stop_for_its_log(mut self) -> Result<String> {
        let pid = Pid::from_raw(self.pid.cast_signed()).context("the daemon has gone")?;
        kill_process(pid, Signal::TERM)?;
        let status = self.process.wait().await?;
        ensure!(status.success(), "the daemon ended with {status}: {}", self.log()?);
        self.log()
    }
}

/// What a process's live threads have used, to the nanosecond: its `stat` counts whole ticks.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    // This brings the calling thread's own count up to date.
    std::thread::yield_now();
    let mut nanoseconds = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        // A thread may end meanwhile.
        let counters = fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
        nanoseconds +=
            counters.split(' ').next().and_then(|running| running.parse().ok()).unwrap_or(0);
    }
    ensure!(nanoseconds > 0, "this kernel keeps no schedstat");
    Ok(Duration::from_nanos(nanoseconds))
}
