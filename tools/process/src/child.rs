//! Child processes that run this same executable, and that die with their parent.

use std::os::unix::process::parent_id;
use std::process::{self, Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;

const PARENT_VARIABLE: &str = "NPUD_PARENT_PID";

/// Spawn the command on the main thread: Linux kills the child when the spawning thread ends.
pub fn command() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(PARENT_VARIABLE, process::id().to_string());
    Ok(command)
}

/// Makes a [`command`] without `config_variables`, which may be set for the host's own daemon.
pub fn subcommand(name: &str, config_variables: &[String]) -> Result<tokio::process::Command> {
    let mut command = tokio::process::Command::from(command()?);
    for variable in config_variables {
        command.env_remove(variable);
    }
    command.arg(name).kill_on_drop(true);
    Ok(command)
}

/// The child's side of [`command`]. In any other process, it does nothing.
pub fn die_with_parent() -> Result<()> {
    if let Some(parent) = std::env::var_os(PARENT_VARIABLE).filter(|pid| !pid.is_empty()) {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        ensure!(parent == *parent_id().to_string(), "the parent process has already ended");
    }
    Ok(())
}

/// Sends SIGTERM to a daemon, and waits until it has exited.
pub async fn terminate(daemon: &mut tokio::process::Child) -> Result<ExitStatus> {
    let pid = daemon.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
    kill_process(pid.context("the daemon has gone")?, Signal::TERM)?;
    Ok(daemon.wait().await?)
}

/// A folder for the sockets and logs of the children.
pub fn temporary_folder(prefix: &str) -> Result<TempDir> {
    TempDir::with_prefix(prefix).context("could not make a temporary folder")
}
