//! `npud doctor`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use console::{Term, style};
use npud_acl::{Acl, LoadError};
use npud_client::{Client, DeviceInfo, DeviceState, Finding, Verdict};
use npud_text::table;
use serde_json::json;

use super::devices;
use crate::checkup::{self, Check, Runtime};
use crate::cli::options::Target;
use crate::cli::users::stated;
use crate::config::{ChipSelection, Config, Flags};

const DAEMON_TIMEOUT: Duration = Duration::from_secs(10);
const CANN_TIMEOUT: Duration = Duration::from_secs(60);
/// The column where a finding's text starts.
const INDENT: usize = 23;

#[derive(clap::Args)]
#[command(after_help = "\
A running daemon checks itself, if you are its admin: a service's user, limits and libraries are not \
your shell's. Otherwise this process is checked. The exit status is 1 if a check fails.")]
pub struct Args {
    /// Check this process and its environment, and ask no daemon
    #[arg(long)]
    local: bool,
    /// Where this process finds CANN [default: the usual install places]
    #[arg(long, env = "NPUD_CANN_DIR", value_name = "DIR")]
    cann_dir: Option<PathBuf>,
    /// The daemon's TOML file, whose `devices` and `cann-dir` this process then checks
    #[arg(long, env = "NPUD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut findings = Vec::new();
    let diagnosed = !args.local && ask_daemon(&args.daemon, &mut findings).await;
    if !diagnosed {
        findings.extend(check_here(args.config.as_deref(), args.cann_dir));
    }
    let describe = |it: &Finding| {
        let remedy = Some(&it.remedy).filter(|remedy| !remedy.is_empty());
        json!({"check": it.check, "verdict": word(it.verdict()), "detail": it.detail, "remedy": remedy})
    };
    let subject = if diagnosed { "the daemon" } else { "this process" };
    let report =
        json!({"checked": subject, "findings": findings.iter().map(describe).collect::<Vec<_>>()});
    table::print(args.json, report, |output, _| {
        writeln!(output, "Checking {subject}.")?;
        findings.iter().try_for_each(|finding| write_finding(output, finding))
    })?;
    let failures = findings.iter().filter(|it| it.verdict() == Verdict::Failure).count();
    ensure!(failures == 0, "{failures} of {} checks failed", findings.len());
    Ok(())
}

/// Returns whether the daemon has checked itself.
async fn ask_daemon(daemon: &Target, findings: &mut Vec<Finding>) -> bool {
    let check = Check("daemon");
    let ask = async {
        let client = daemon.connect().await?;
        let diagnosis = match client.identity().admin {
            true => Some(client.diagnose().await?),
            false => None,
        };
        anyhow::Ok((client.devices().await?, diagnosis, client))
    };
    let (devices, diagnosis, client) = match tokio::time::timeout(DAEMON_TIMEOUT, ask).await {
        Ok(Ok(answers)) => answers,
        Ok(Err(error)) => {
            findings.push(check.warning(
                format!("{error:#}"),
                "If no daemon runs, start it with `systemctl start npud`, or name its socket with \
                 --socket. If one runs, its clients must be in the socket's group, which is \
                 npud-clients for the service.",
            ));
            return false;
        }
        Err(_) => {
            let detail = format!("no answer within {DAEMON_TIMEOUT:?}");
            findings.push(check.failure(detail, "See `journalctl -u npud` for why."));
            return false;
        }
    };
    findings.push(describe_daemon(&client));
    findings.extend(check_chips(&devices));
    diagnosis.map(|diagnosis| findings.extend(diagnosis)).is_some()
}

fn describe_daemon(client: &Client) -> Finding {
    let (check, identity) = (Check("daemon"), client.identity());
    let age = table::time_and_age(identity.daemon_start_time).map(|(_, age)| table::age(age));
    let (version, uid) = (&identity.daemon_version, identity.daemon_uid);
    let name = stated(&identity.daemon_user_name).map(|it| format!(" ({it})")).unwrap_or_default();
    let detail = format!("version {version}, as uid {uid}{name}, up for {}", table::or_dash(age));
    if !identity.admin {
        let remedy = "Run this as root on its host. What follows is about your own process.";
        return check.warning(detail + "; only its admin can have it check itself", remedy);
    }
    match env!("CARGO_PKG_VERSION") {
        own if own == version => check.ok(detail),
        own => check.warning(
            format!("{detail}; this command is version {own}"),
            "Restart the daemon. Without keepers, that drops its resident sets.",
        ),
    }
}

fn check_chips(devices: &[DeviceInfo]) -> Vec<Finding> {
    let serving = devices.iter().filter(|device| device.is_in_service());
    let product = devices.first().map(devices::product).unwrap_or_default();
    let mut findings = Vec::new();
    if serving.clone().next().is_some() {
        let ids = table::list(serving.map(|device| device.id));
        findings.push(Check("chips").ok(format!("{ids} in service: {product}")));
    }
    for device in devices.iter().filter(|device| !device.is_in_service()) {
        let (id, name) = (device.id, format!("device {}", device.id));
        let Some(error) = &device.error else {
            let remedy = format!("`npud undrain {id}` puts it back in service.");
            findings.push(Check(&name).warning(device.condition(), remedy));
            continue;
        };
        let remedy = match device.state() {
            DeviceState::Stuck if device.keeper.as_ref().is_some_and(|it| it.error.is_some()) => {
                "The chip serves again when its keeper answers, or ends.".to_owned()
            }
            DeviceState::Stuck => "If the driver's call does not return, restart the daemon. \
                                   Without keepers, that drops every chip's resident sets."
                .to_owned(),
            DeviceState::Lost if device.open => format!(
                "It is retried once nothing is on it: see `npud ps --device {id}`, or run \
                 `npud reset {id} --force`."
            ),
            _ => format!(
                "See `npu-smi info`, dmesg and CANN's logs. It is retried by itself, or now with \
                 `npud reset {id}`."
            ),
        };
        findings.push(Check(&name).failure(&error.message, remedy));
    }
    findings
}

fn check_here(file: Option<&Path>, cann_dir: Option<PathBuf>) -> Vec<Finding> {
    let read = || {
        let config = Config::load_settings(file, &Flags::parse(&[])?)?;
        anyhow::Ok((ChipSelection::of(&config)?, config.options.cann_dir))
    };
    let (chips, cann_dir, mistake) = match read() {
        Ok((chips, configured)) => (chips, cann_dir.or(configured), None),
        Err(error) => (ChipSelection::default(), cann_dir, Some(format!("{error:#}"))),
    };
    let (report, outcome) = std::sync::mpsc::channel();
    // A faulty driver may never return.
    std::thread::spawn(move || report.send(check_cann(cann_dir.as_deref(), &chips)));
    let (mut findings, runtime) = outcome.recv_timeout(CANN_TIMEOUT).unwrap_or_else(|_| {
        let detail = format!("CANN did not start within {CANN_TIMEOUT:?}");
        let finding = Check("runtime").failure(detail, "See `npu-smi info` and dmesg.");
        (vec![finding], Runtime::default())
    });
    let remedy = "Fix that setting. A daemon does not start with it.";
    findings.extend(mistake.map(|mistake| Check("configuration").failure(mistake, remedy)));
    findings.extend(checkup::environment(runtime));
    findings
}

/// Starts CANN, but opens no chip.
fn check_cann(folder: Option<&Path>, chips: &ChipSelection) -> (Vec<Finding>, Runtime) {
    let (functions, folder) = match crate::cli::cann::load(folder) {
        Ok(loaded) => loaded,
        Err(error) => {
            let remedy = match error {
                LoadError::Library { .. } => {
                    "Source the toolkit's set_env.sh. For the service, set LD_LIBRARY_PATH in \
                     /etc/npud/npud.env."
                }
                _ => {
                    "Install CANN's toolkit, or name its folder with --cann-dir (cann-dir in \
                     npud.toml). `npud serve --sim` needs none."
                }
            };
            let finding = Check("libraries").failure(error.to_string(), remedy);
            return (vec![finding], Runtime::default());
        }
    };
    let mut findings = vec![checkup::libraries(Some(&folder)), checkup::symbols(&functions)];
    let acl = Acl::init(functions);
    let mut runtime = acl.as_ref().map_or(Runtime::default(), |acl| Runtime {
        simulated: acl.is_simulated(),
        bare_tgid: acl.bare_tgid().ok(),
        chips: Vec::new(),
    });
    let (check, remedy) = (
        Check("runtime"),
        "See the device files below, `npu-smi info`, `devices` and ASCEND_RT_VISIBLE_DEVICES.",
    );
    let found = acl.clone().map_err(Into::into).and_then(|acl| chips.find(&acl));
    findings.push(match found {
        Ok(found) => {
            runtime.chips = found.into_iter().map(|(_, id)| id).collect();
            let kind = if runtime.simulated { "simulated chips" } else { "chips" };
            let (count, ids) = (runtime.chips.len(), table::list(runtime.chips.iter().copied()));
            check.ok(format!("CANN starts, and sees {count} {kind} to serve: {ids}"))
        }
        Err(error) => check.failure(format!("{error:#}"), remedy),
    });
    let _ = acl.and_then(|acl| acl.finalize());
    (findings, runtime)
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Ok => "ok",
        Verdict::Failure => "fail",
        Verdict::Warning | Verdict::Unspecified => "warn",
    }
}

fn write_finding(output: &mut impl Write, finding: &Finding) -> io::Result<()> {
    let verdict = match finding.verdict() {
        Verdict::Ok => style(word(Verdict::Ok)).green(),
        Verdict::Failure => style(word(Verdict::Failure)).red().bold(),
        other => style(word(other)).yellow(),
    };
    let check = table::printable(&finding.check);
    writeln!(output, "{verdict:4}  {check:15}  {}", wrapped(&finding.detail))?;
    if !finding.remedy.is_empty() {
        writeln!(output, "{:>21}  {}", "to fix:", wrapped(&finding.remedy))?;
    }
    Ok(())
}

/// Wraps the text to the terminal's width, if the output is a terminal.
fn wrapped(text: &str) -> String {
    let text = table::printable(text);
    let Some((_, columns)) = Term::stdout().size_checked() else { return text };
    let room = usize::from(columns).saturating_sub(INDENT).max(20);
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + 1 + word.len() <= room => *line += &format!(" {word}"),
            _ => lines.push(word.to_owned()),
        }
    }
    lines.join(&format!("\n{:INDENT$}", ""))
}
