//! What the daemon adds: each row beside a floor from the same run, on simulated chips.

mod bare_tonic;
mod commands;
mod direct;
mod measure;
mod sharing;

use std::path::Path;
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
    let daemon = Daemon::start(folder.path(), &[]).await?;
    // The direct rows run on the daemon's simulated host, as a second process.
    npud_sim::install(npud_sim::Config {
        dir: Some(folder.path().join("sim")),
        ..Default::default()
    })?;
    let mut direct = direct::Direct::open()?;
    let mut bare = bare_tonic::Bare::start(&folder.path().join("bare.sock")).await?;

    println!("npud's overhead on simulated chips, over a Unix socket. This is not an NPU's speed.");
    measure::print_header();
    commands::run(&daemon.client, &mut direct, &mut bare).await?;
    sharing::run(&daemon).await?;
    let violations = npud_sim::inspect::violations(&folder.path().join("sim"))?;
    ensure!(violations.is_empty(), "{violations:?}");
    Ok(())
}

pub struct Daemon {
    pub client: Client,
    pub pid: u32,
    _process: Child,
}

impl Daemon {
    async fn start(folder: &Path, env: &[(&str, &str)]) -> Result<Self> {
        let socket = folder.join("npud.sock");
        let process = Command::new(env!("CARGO_BIN_EXE_npud"))
            .args(["serve", "--sim", "--socket"])
            .arg(&socket)
            .env("NPUD_SIM_DIR", folder.join("sim"))
            .env("NPUD_LOG", "warn")
            .envs(env.iter().copied())
            .kill_on_drop(true)
            .spawn()?;
        let client = once_listening(async || Client::connect_unix(&socket).await).await?;
        Ok(Self { client, pid: process.id().context("the daemon has gone")?, _process: process })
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
