//! A private daemon, with its socket and its log in a temporary folder.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use npud_client::Client;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::child;

const SOCKET: &str = "npud.sock";
const LOG: &str = "log";

/// Dropping this kills the daemon.
pub struct Daemon {
    process: Child,
    pub pid: u32,
    folder: TempDir,
}

impl Daemon {
    /// `npud serve` without `config_variables`, which may be set for the host's own daemon.
    pub fn command(config_variables: &[String]) -> Result<Command> {
        child::subcommand("serve", config_variables)
    }

    /// Runs a [`Daemon::command`], and waits until the daemon serves.
    pub async fn start(command: &mut Command, within: &Path) -> Result<Self> {
        let folder = tempfile::tempdir_in(within)?;
        let process = command
            .arg("--socket")
            .arg(folder.path().join(SOCKET))
            .env("NPUD_LOG", "info")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(folder.path().join(LOG))?)
            // Only the parent gets Ctrl-C. It would otherwise report the child's exit as a failure.
            .process_group(0)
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

    /// The complete lines that the daemon has logged so far.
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
        Ok(Client::connect_plain_tcp(self.tcp_address()?).await?)
    }

    pub fn tcp_address(&self) -> Result<SocketAddr> {
        let address = |word: &str| word.strip_prefix("tcp=")?.parse::<SocketAddr>().ok();
        let address = self.log()?.split_whitespace().find_map(address);
        address.context("the daemon logged no TCP address")
    }

    pub async fn kill(mut self) -> Result<()> {
        Ok(self.process.kill().await?)
    }

    /// Stops the daemon, and returns its log.
    pub async fn stop(mut self) -> Result<String> {
        let status = child::terminate(&mut self.process).await?;
        ensure!(status.success(), "the daemon ended with {status}: {}", self.log()?);
        self.log()
    }
}
