//! What the daemon adds: each row beside a floor from the same run, on simulated chips.

mod bare_tonic;
mod commands;
mod direct;
mod measure;
mod sharing;
mod signals;
mod tracing;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use npud_client::Client;
use tokio::process::{Child, Command};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let Some(socket) = std::env::var_os(bare_tonic::SOCKET_VARIABLE) {
        return bare_tonic::serve(socket.as_ref()).await;
    }
    let folder = tempfile::tempdir()?;
    let daemon = Daemon::start(folder.path(), &[], "").await?;
    // The direct rows run on the daemon's simulated host, as a second process.
    npud_sim::install(npud_sim::Config {
        dir: Some(daemon.simulator_dir.clone()),
        ..Default::default()
    })?;
    let mut direct = direct::Direct::open()?;
    let mut bare = bare_tonic::Bare::start(&folder.path().join("bare.sock")).await?;

    println!("npud's overhead on simulated chips, over a Unix socket. This is not an NPU's speed.");
    measure::print_header();
    commands::run(&daemon.client, &mut direct, &mut bare).await?;
    sharing::run(&daemon).await?;
    signals::run(&daemon, &mut direct).await?;
    tracing::run().await?;
    let violations = npud_sim::inspect::violations(&daemon.simulator_dir)?;
    ensure!(violations.is_empty(), "{violations:?}");
    Ok(())
}

pub struct Daemon {
    pub client: Client,
    pub pid: u32,
    pub socket: PathBuf,
    pub simulator_dir: PathBuf,
    _process: Child,
}

impl Daemon {
    async fn start(folder: &Path, flags: &[&str], faults: &str) -> Result<Self> {
        let (socket, simulator_dir) = (folder.join("npud.sock"), folder.join("sim"));
        let process = Command::new(env!("CARGO_BIN_EXE_npud"))
            .args(["serve", "--sim", "--socket"])
            .arg(&socket)
            .args(flags)
            .env("NPUD_SIM_FAULTS", faults)
            .env("NPUD_SIM_DIR", &simulator_dir)
            .env("NPUD_LOG", "warn")
            .kill_on_drop(true)
            .spawn()?;
        let client = once_listening(async || Client::connect_unix(&socket).await).await?;
        Ok(Self {
            client,
            pid: process.id().context("the daemon has gone")?,
            socket,
            simulator_dir,
            _process: process,
        })
    }
}

async fn once_listening<T, E>(connect: impl AsyncFn() -> Result<T, E>) -> Result<T, E> {
    for _ in 0..500 {
        if let Ok(connection) = connect().await {
            return Ok(connection);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    connect().await
}
