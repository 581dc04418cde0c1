//! The selftest's other processes: this same command again, with a part to play.

use std::fs::{self, File};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::time::timeout;

use super::checks::{self, Check, Need};
use super::report::{Outcome, Verdict};
use super::rig::{Rig, Unsupported};
use super::second;
use crate::cli::stop::StopSignals;
use crate::text::printable;

const OUTCOME: &str = "outcome.json";
/// A process that is stuck in the driver does not end, even when it is killed.
const DYING_TIME: Duration = Duration::from_secs(5);
/// What an interrupted check gets to end by itself, so that it leaves no kernel running.
const FINISHING_TIME: Duration = Duration::from_secs(5);

pub struct Interruption {
    signals: StopSignals,
    pub has_come: bool,
}

impl Interruption {
    pub fn catch() -> Result<Self> {
        Ok(Self { signals: StopSignals::catch()?, has_come: false })
    }

    /// Ends a while after the first signal, or at the second.
    async fn ends(&mut self, check: &Check) {
        self.signals.received().await;
        self.has_come = true;
        let time = humantime::format_duration(FINISHING_TIME);
        eprintln!("Giving {} up to {time} to finish. Interrupt again to kill it.", check.name);
        let _ = timeout(FINISHING_TIME, self.signals.received()).await;
    }
}

/// They are variables, so that a child's command line can be its parent's.
#[derive(clap::Args)]
#[group(id = "child")]
pub struct Args {
    /// A check's name, or [`second::ROLE`].
    #[arg(long, hide = true, env = "NPUD_SELFTEST_ROLE", requires = "parent", requires = "folder")]
    role: Option<String>,
    #[arg(long, hide = true, env = "NPUD_SELFTEST_PARENT")]
    parent: Option<u32>,
    #[arg(long, hide = true, env = "NPUD_SELFTEST_FOLDER")]
    folder: Option<PathBuf>,
}

/// Spawn it from the main thread: the child dies with the thread that did.
pub fn command(role: &str, folder: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(std::env::args_os().skip(1))
        .env("NPUD_SELFTEST_ROLE", role)
        .env("NPUD_SELFTEST_PARENT", process::id().to_string())
        .env("NPUD_SELFTEST_FOLDER", folder);
    Ok(command)
}

/// Runs a check in a process of its own. An error is the host's, never the library's.
pub async fn run(
    check: &Check,
    args: &super::Args,
    interruption: &mut Interruption,
) -> Result<Outcome> {
    let folder = tempfile::Builder::new().prefix("npud-selftest-").tempdir();
    let folder = folder.context("could not make a temporary folder")?;
    let (log, simulator) = (folder.path().join("log"), folder.path().join("sim"));
    let output = File::create(&log)?;
    let talks_to_the_user = check.needs.contains(&Need::Loss);
    let mut command = tokio::process::Command::from(command(check.name, folder.path())?);
    command
        .env("NPUD_SIM_DIR", &simulator)
        // The client crate must load the same library.
        .env_remove("NPUD_CANN_DIR")
        .envs(args.cann_dir.as_ref().map(|dir| ("NPUD_CANN_DIR", dir)))
        .stdin(Stdio::null())
        .stderr(if talks_to_the_user { Stdio::inherit() } else { output.try_clone()?.into() })
        .stdout(output)
        // Ctrl-C is for this process, which would otherwise take the child's end for a crash.
        .process_group(0)
        .kill_on_drop(true);
    let mut child = command.spawn().context("could not start a process")?;
    // The user's time comes on top of the check's own.
    let patience = args.timeout.saturating_mul(if talks_to_the_user { 2 } else { 1 });
    let ended = tokio::select! {
        ended = timeout(patience, child.wait()) => Some(ended),
        () = interruption.ends(check) => None,
    };
    if !matches!(ended, Some(Ok(_))) {
        let _ = timeout(DYING_TIME, child.kill()).await;
        if check.needs.iter().any(|need| matches!(need, Need::Function(_))) {
            eprintln!(
                "{} was killed, perhaps with a kernel running. The chip may need a reset.",
                check.name
            );
        }
    }
    let accident = match ended {
        Some(Ok(status)) => Some(status?)
            .filter(|status| !status.success())
            .map(|status| format!("its process crashed, with {status}")),
        Some(Err(_)) => {
            Some(format!("it hung: no end after {}", humantime::format_duration(patience)))
        }
        None => return Ok(Outcome::new(Verdict::Interrupted, "it was killed before its end")),
    };
    let told = fs::read(folder.path().join(OUTCOME)).ok();
    let mut outcome = match (told.and_then(|told| serde_json::from_slice(&told).ok()), accident) {
        (Some(outcome), None) => outcome,
        (Some(told @ Outcome { verdict: Verdict::Fail, .. }), Some(accident)) => {
            Outcome::new(Verdict::Fail, format!("{}; then {accident}", told.detail))
        }
        (Some(_), Some(accident)) => Outcome::new(Verdict::Fail, format!("at exit, {accident}")),
        (None, accident) => {
            Outcome::new(Verdict::Fail, accident.as_deref().unwrap_or("its process exited early"))
        }
    };
    let violations = npud_sim::inspect::violations(&simulator).unwrap_or_default();
    // The simulator takes the stricter reading of a disputed point.
    if outcome.verdict != Verdict::Fail && !check.is_disputed && !violations.is_empty() {
        outcome = Outcome::new(Verdict::Fail, format!("the simulator saw {}", violations[0]));
    }
    // What the library prints may hold IPC names, so it stays out of the report.
    if outcome.verdict == Verdict::Fail {
        let log = fs::read(&log)?;
        for line in String::from_utf8_lossy(&log).lines() {
            eprintln!("{}: {}", check.name, printable(line));
        }
    }
    Ok(outcome)
}

/// Plays this process's part, if it was given one.
pub fn play(args: &super::Args) -> Option<Result<()>> {
    let (role, folder) = args.child.role.as_ref().zip(args.child.folder.as_ref())?;
    let play = || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        ensure!(args.child.parent == Some(parent_id()), "the selftest has already ended");
        let rig = Rig::new(args, folder);
        if role == second::ROLE {
            return second::serve(&rig).and_then(|()| rig.finish());
        }
        let check = checks::all().find(|check| check.name == role).context("no such check")?;
        let tell =
            |outcome: &Outcome| fs::write(folder.join(OUTCOME), serde_json::to_vec(outcome)?);
        let outcome = judge((check.run)(&rig));
        let outcome = Outcome { facts: rig.facts.take(), ..outcome };
        // Stopping CANN may hang or crash too.
        tell(&outcome)?;
        match rig.finish() {
            Err(error) if outcome.verdict != Verdict::Fail => {
                Ok(tell(&Outcome::new(Verdict::Fail, format!("afterwards: {error:#}")))?)
            }
            _ => Ok(()),
        }
    };
    Some(play())
}

fn judge(result: Result<String>) -> Outcome {
    match result {
        Ok(seen) => Outcome::new(Verdict::Pass, seen),
        Err(error) if error.is::<Unsupported>() => Outcome::new(Verdict::Unsupported, error),
        Err(error) => Outcome::new(Verdict::Fail, format!("{error:#}")),
    }
}
