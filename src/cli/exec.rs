//! `npud exec`

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use super::libraries;
use super::options::Target;

/// The exit statuses that a shell gives.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The program's calls to libascendcl.so and libruntime.so go to the daemon, so it needs no CANN and no
/// device file. You need the `launch` right. aclnn operators, and so PyTorch, do not run this way.
#[derive(clap::Args)]
pub struct Args {
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    #[command(flatten)]
    daemon: Target,
}

/// Checks what would otherwise reach the user only as a code in the program's output.
pub async fn prepare(Args { command, daemon }: Args) -> Result<Command> {
    let library = libraries::find("libnpud_exec.so")?.canonicalize()?;
    let path = library.as_os_str();
    ensure!(
        !path.as_bytes().contains(&b':'),
        "the dynamic linker cannot use a path with a colon: {path:?}"
    );
    let client = daemon.connect().await?;
    let (may_launch, has_chips) =
        (client.identity().may_launch, !client.visible_devices().await?.is_empty());
    ensure!(
        may_launch,
        "running a program needs the `launch` right; `npud whoami` shows your rights"
    );
    let listed = std::env::var(npud_client::VISIBLE_DEVICES).unwrap_or_default();
    ensure!(
        has_chips,
        "{}={listed:?} names no chip that you may use; `npud devices` lists them",
        npud_client::VISIBLE_DEVICES
    );

    let (program, arguments) = command.split_first().context("no program is named")?;
    let mut command = Command::new(program);
    daemon.pass_on(command.args(arguments))?;
    let others = std::env::var_os("LD_AUDIT").unwrap_or_default();
    let others =
        std::env::split_paths(&others).filter(|it| *it != library && !it.as_os_str().is_empty());
    command.env("LD_AUDIT", std::env::join_paths(others.chain([library.clone()]))?);
    Ok(command)
}

/// The program takes this process's place, so it gets the signals and gives the exit status. This
/// returns only if the program could not start.
pub fn replace_this_process(mut command: Command) -> ExitCode {
    let error = command.exec();
    eprintln!("npud: could not run {:?}: {error}", command.get_program());
    ExitCode::from(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN })
}
