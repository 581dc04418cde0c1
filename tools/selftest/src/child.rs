//! The child processes. Each runs this same command again, with a role.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use npud_process::StopSignals;
use npud_text::printable;
use tokio::time::timeout;

use crate::checks::{self, Check, Need};
use crate::report::{Outcome, Verdict};
use crate::rig::{Rig, Unsupported};
use crate::second;

pub const ROLE_VARIABLE: &str = "NPUD_SELFTEST_ROLE";
pub const FOLDER_VARIABLE: &str = "NPUD_SELFTEST_FOLDER";
pub const BUILT_VARIABLE: &str = "NPUD_SELFTEST_BUILT";
const OUTCOME: &str = "outcome.json";
/// A process that is stuck in the driver does not end, even when it is killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// An interrupted check gets this long to end by itself, so that it leaves no kernel running.
const GRACE_TIME: Duration = Duration::from_secs(5);

pub struct Interruption {
    signals: StopSignals,
    pub was_received: bool,
}

impl Interruption {
    pub fn catch() -> Result<Self> {
        Ok(Self { signals: StopSignals::catch()?, was_received: false })
    }

    /// Completes at the end of the grace time after the first signal, or at the second signal.
    async fn grace_time_over(&mut self, check: &Check) {
        self.signals.received().await;
        self.was_received = true;
        let time = humantime::format_duration(GRACE_TIME);
        eprintln!("Giving {} up to {time} to finish. Interrupt again to kill it.", check.name);
        let _ = timeout(GRACE_TIME, self.signals.received()).await;
    }
}

/// The role and the folder are passed as variables, so that a child can reuse this command line.
pub fn command(role: &str, folder: &Path) -> Result<Command> {
    let mut command = npud_process::child::command()?;
    command.args(std::env::args_os().skip(1)).env(ROLE_VARIABLE, role).env(FOLDER_VARIABLE, folder);
    Ok(command)
}

/// Runs a check in its own process. An error means a problem with the host, never with CANN.
pub async fn run(
    check: &Check,
    args: &crate::Args,
    interruption: &mut Interruption,
) -> Result<Outcome> {
    let folder = npud_process::child::temporary_folder("npud-selftest-")?;
    let (log, simulator) = (folder.path().join("log"), folder.path().join("sim"));
    let output = File::create(&log)?;
    let is_interactive = check.needs.contains(&Need::Loss);
    let mut command = tokio::process::Command::from(command(check.name, folder.path())?);
    command
        .env("NPUD_SIM_DIR", &simulator)
        // The client crate must load the same library.
        .env_remove("NPUD_CANN_DIR")
        .envs(args.cann_dir.as_ref().map(|dir| ("NPUD_CANN_DIR", dir)))
        .envs(args.built.as_ref().map(|folder| (BUILT_VARIABLE, folder)))
        .stdin(Stdio::null())
        .stderr(if is_interactive { Stdio::inherit() } else { output.try_clone()?.into() })
        .stdout(output)
        // Only the parent gets Ctrl-C. It would otherwise report the child's exit as a crash.
        .process_group(0)
        .kill_on_drop(true);
    let mut child = command.spawn().context("could not start a process")?;
    // The user gets as much time again as the check itself.
    let time_limit = args.timeout.saturating_mul(if is_interactive { 2 } else { 1 });
    let ended = tokio::select! {
        ended = timeout(time_limit, child.wait()) => Some(ended),
        () = interruption.grace_time_over(check) => None,
    };
    if !matches!(ended, Some(Ok(_))) {
        let _ = timeout(KILL_TIMEOUT, child.kill()).await;
        if check.needs.iter().any(|need| matches!(need, Need::Function(_))) {
            eprintln!(
                "{} was killed, perhaps with a kernel running. The chip may need a reset.",
                check.name
            );
        }
    }
    let bad_exit = match ended {
        Some(Ok(status)) => Some(status?)
            .filter(|status| !status.success())
            .map(|status| format!("its process crashed, with {status}")),
        Some(Err(_)) => {
            Some(format!("it hung: no end after {}", humantime::format_duration(time_limit)))
        }
        None => return Ok(Outcome::new(Verdict::Interrupted, "it was killed before its end")),
    };
    let saved = fs::read(folder.path().join(OUTCOME)).ok();
    let mut outcome = match (saved.and_then(|saved| serde_json::from_slice(&saved).ok()), bad_exit)
    {
        (Some(outcome), None) => outcome,
        (Some(saved @ Outcome { verdict: Verdict::Fail, .. }), Some(bad_exit)) => {
            Outcome::new(Verdict::Fail, format!("{}; then {bad_exit}", saved.detail))
        }
        (Some(_), Some(bad_exit)) => Outcome::new(Verdict::Fail, format!("at exit, {bad_exit}")),
        (None, bad_exit) => {
            Outcome::new(Verdict::Fail, bad_exit.as_deref().unwrap_or("its process exited early"))
        }
    };
    let violations = npud_sim::inspect::violations(&simulator).unwrap_or_default();
    // Where the vendor's sources disagree, the simulator follows the stricter one.
    if outcome.verdict != Verdict::Fail && !check.is_disputed && !violations.is_empty() {
        outcome = Outcome::new(Verdict::Fail, format!("the simulator saw {}", violations[0]));
    }
    // The library's output may contain IPC names, so it is not put in the report.
    if outcome.verdict == Verdict::Fail {
        let log = fs::read(&log)?;
        for line in String::from_utf8_lossy(&log).lines() {
            eprintln!("{}: {}", check.name, printable(line));
        }
    }
    Ok(outcome)
}

/// The child's side. It runs a check and writes the outcome to a file, or is a second process.
pub fn run_role(role: &str, rig: &Rig) -> Result<()> {
    if role == second::ROLE {
        return second::serve(rig).and_then(|()| rig.finish());
    }
    let check = checks::all().find(|check| check.name == role).context("no such check")?;
    let save =
        |outcome: &Outcome| fs::write(rig.folder.join(OUTCOME), serde_json::to_vec(outcome)?);
    let outcome = judge((check.run)(rig));
    let outcome = Outcome { facts: rig.facts.take(), ..outcome };
    // Save the outcome first, because stopping CANN may also hang or crash.
    save(&outcome)?;
    match rig.finish() {
        Err(error) if outcome.verdict != Verdict::Fail => {
            Ok(save(&Outcome::new(Verdict::Fail, format!("afterwards: {error:#}")))?)
        }
        _ => Ok(()),
    }
}

fn judge(result: Result<String>) -> Outcome {
    match result {
        Ok(seen) => Outcome::new(Verdict::Pass, seen),
        Err(error) if error.is::<Unsupported>() => Outcome::new(Verdict::Unsupported, error),
        Err(error) => Outcome::new(Verdict::Fail, format!("{error:#}")),
    }
}
