//! The benchmark's other processes: this same executable, made to die with its parent.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::Path;
use std::process::{self, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::process::Command;

use super::floors;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    /// Its arguments are those of `npud serve`.
    Daemon,
    /// Its argument is the folder for the sockets.
    Floors,
}

#[derive(clap::Args)]
#[group(id = "child")]
pub struct Args {
    #[arg(long, hide = true, requires = "parent")]
    pub role: Option<Role>,
    #[arg(long, hide = true, requires = "role")]
    parent: Option<u32>,
    #[arg(last = true, hide = true, requires = "role")]
    arguments: Vec<OsString>,
}

/// Spawn it from the main thread: the child dies with the thread that did.
pub fn command(role: Role) -> Result<Command> {
    let role = clap::ValueEnum::to_possible_value(&role).context("the role has no name")?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["bench", "--role", role.get_name(), "--parent", &process::id().to_string(), "--"])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        // Ctrl-C is for the parent, which would otherwise take a child's end for a failure.
        .process_group(0)
        .kill_on_drop(true);
    Ok(command)
}

pub async fn play(role: Role, args: &Args) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(args.parent == Some(parent_id()), "the benchmark has already ended");
    match role {
        Role::Daemon => {
            let mut serve = process::Command::new(std::env::current_exe()?);
            Err(serve.arg("serve").args(&args.arguments).exec().into())
        }
        Role::Floors => {
            floors::serve(Path::new(args.arguments.first().context("no folder is named")?)).await
        }
    }
}
