//! `npud reload`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use npud_client::{ErrorKind, Identity};
use npud_text::printable;
use rustix::process::{Pid, Signal, kill_process};

use crate::cli::options::Target;

/// This is shorter than the time that systemd gives to `ExecReload=`.
const RELOAD_TIME: Duration = Duration::from_secs(60);

pub async fn run(daemon: Target) -> Result<()> {
    let (client, mut output) = (daemon.connect().await?, io::stdout());
    let outcome = tokio::time::timeout(RELOAD_TIME, client.reload()).await.context(
        "the daemon is still reading its configuration; a name service or a disk may be silent",
    )?;
    let reloaded = match outcome {
        // An upgrade leaves the older daemon running, and that daemon knows only SIGHUP.
        Err(error) if error.kind() == ErrorKind::Unimplemented => {
            send_hangup(client.identity())?;
            let message =
                "The daemon is an older version, and got SIGHUP. Its log has the outcome.";
            return Ok(writeln!(output, "{message}")?);
        }
        outcome => outcome?,
    };
    for warning in &reloaded.warnings {
        writeln!(output, "Warning: {}", printable(warning))?;
    }
    writeln!(output, "Reloaded the configuration.")?;
    if !reloaded.settings_needing_restart.is_empty() {
        let keys = printable(&reloaded.settings_needing_restart.join(", "));
        writeln!(output, "These settings have changed, and wait for a restart: {keys}.")?;
    }
    Ok(())
}

fn send_hangup(identity: &Identity) -> Result<()> {
    let failed = "the daemon is an older version; send it SIGHUP on its host";
    // The daemon's pid means another process in any other pid namespace.
    let pid = identity.daemon_bare_tgid.filter(|_| identity.bare_tgid == Some(std::process::id()));
    let pid = pid.and_then(|pid| Pid::from_raw(pid.cast_signed())).context(failed)?;
    kill_process(pid, Signal::HUP).context(failed)
}
