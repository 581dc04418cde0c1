//! `npud selftest` tests each assumption that the daemon makes about CANN, on this host's library.
//!
//! The main process never loads the library. Each of the `checks` runs in its own `child` process
//! with its own `rig`, so a hang or a crash fails only that check.

mod checks;
mod child;
mod compiler;
#[allow(unsafe_code)]
mod objects;
mod report;
mod rig;
mod second;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use npud_text::table;

use self::checks::{COPY, Check, HANG, MIXED_COPY, Need};
use self::child::Interruption;
use self::objects::Objects;
use self::report::{Outcome, Report, Verdict};
use self::rig::Rig;

#[derive(clap::Args)]
pub struct Args {
    /// Test the simulator, with its built-in kernels
    #[arg(long, conflicts_with = "cann_dir")]
    sim: bool,
    /// CANN's toolkit folder, or its lib64 [default: NPUD_CANN_DIR, or the usual install places;
    /// the config file is not read]
    #[arg(long, value_name = "DIR")]
    cann_dir: Option<PathBuf>,
    /// The chip's physical id [default: the first chip]
    #[arg(long, value_name = "ID")]
    device: Option<u32>,
    /// A second chip to open, for copies between chips
    #[arg(long, value_name = "ID")]
    peer: Option<u32>,
    #[arg(long, value_name = "FILE", help = format!(
        "A kernel object for this chip, in place of those that the selftest builds. Any will do for the loading checks; the others \
         launch {COPY}(out, src, n), {MIXED_COPY} (the same as a mixed kernel) and {HANG}(unused), \
         whose arguments have 8 bytes each. Any launch may fault, even without --disruptive. \
         Can be repeated"
    ))]
    kernel: Vec<PathBuf>,
    /// Do not build the selftest's own kernels with CANN's compiler
    #[arg(long)]
    no_build: bool,
    /// Also run the checks that fault, hang or fill the chip, and so may disturb its other users
    #[arg(long)]
    disruptive: bool,
    /// Also run the check that waits for you to make the chip unavailable, for example by a reset
    #[arg(long)]
    await_loss: bool,
    /// Run only these checks, and fail if one is skipped
    #[arg(long, value_delimiter = ',', value_name = "NAME,...", value_parser = check_names())]
    only: Vec<String>,
    /// How long a check may take before it counts as hung
    #[arg(long, default_value = "2m", value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Also write the versions, the chip and the results to this file, for a bug report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print a JSON object at the end, in place of a line for each check
    #[arg(long)]
    json: bool,
    /// For a child: the name of a check, or [`second::ROLE`]
    #[arg(long, hide = true, env = child::ROLE_VARIABLE, requires = "folder")]
    role: Option<String>,
    #[arg(long, hide = true, env = child::FOLDER_VARIABLE)]
    folder: Option<PathBuf>,
    /// The folder for the kernels that this run builds
    #[arg(long, hide = true, env = child::BUILT_VARIABLE)]
    built: Option<PathBuf>,
}

fn check_names() -> PossibleValuesParser {
    PossibleValuesParser::new(checks::all().map(|it| PossibleValue::new(it.name).help(it.claim)))
}

/// What the checks need from the daemon's crate, which depends on this crate.
pub struct Program {
    /// The names of the variables that configure a daemon.
    pub config_variables: Vec<String>,
    /// The doctor's check of the functions that CANN has.
    pub check_symbols: fn(&npud_acl::Functions) -> npud_client::Finding,
}

pub fn run(mut args: Args, program: &Program) -> Result<()> {
    if args.cann_dir.is_none() && !args.sim {
        let named = std::env::var_os("NPUD_CANN_DIR").filter(|folder| !folder.is_empty());
        args.cann_dir = named.map(PathBuf::from);
    }
    match (&args.role, &args.folder) {
        (Some(role), Some(folder)) => child::run_role(role, &Rig::new(&args, program, folder)),
        _ if args.sim || args.no_build || !args.kernel.is_empty() => supervise(&args),
        _ => {
            let built = npud_process::child::temporary_folder("npud-selftest-")?;
            supervise(&Args { built: Some(built.path().to_owned()), ..args })
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn supervise(args: &Args) -> Result<()> {
    let objects = Objects::read(args)?;
    ensure!(
        args.built.is_some() || !args.only.iter().any(|name| name == checks::BUILD),
        "{} does not run with --sim, --kernel or --no-build",
        checks::BUILD
    );
    // Create the file first, because the checks take minutes.
    let file = args.report.as_ref().map(|path| create_report(path, &args.kernel)).transpose()?;
    let mut report = Report::default();
    let ended = run_checks(args, objects, &mut report).await;
    if let Some(mut file) = file {
        report.write_bug_report(&mut file).context("could not write the report")?;
    }
    table::print(args.json, &report, |output, report| writeln!(output, "{}", report.summary()))?;
    ended?;
    let failed: Vec<_> = report.with(Verdict::Fail).collect();
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    let skipped: Vec<_> = report.with(Verdict::Skipped).collect();
    ensure!(
        args.only.is_empty() || skipped.is_empty(),
        "--only names checks that need more options: {}",
        skipped.join(", ")
    );
    Ok(())
}

fn create_report(path: &Path, kernels: &[PathBuf]) -> Result<File> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let mut inputs = kernels.iter().flat_map(|it| [it.clone(), it.with_extension("json")]);
    // This also refuses a new file that a later run would read as the sidecar.
    let is_report = |input: &PathBuf| {
        input == path || identity(input).is_some_and(|input| Some(input) == identity(path))
    };
    if let Some(input) = inputs.find(is_report) {
        bail!("--report would overwrite {}, which --kernel reads", input.display());
    }
    File::create(path).with_context(|| format!("could not write {}", path.display()))
}

async fn run_checks(args: &Args, mut objects: Objects, report: &mut Report) -> Result<()> {
    let mut interruption = Interruption::catch()?;
    let is_wanted =
        |check: &&Check| args.only.is_empty() || args.only.iter().any(|name| name == check.name);
    let needs_kernel = |need: &Need| matches!(need, Need::Object | Need::Function(_));
    let is_run = |check: &&Check| match check.name {
        checks::START => true,
        checks::BUILD => {
            let mut needs = checks::all().filter(is_wanted).flat_map(|it| it.needs);
            args.built.is_some() && (is_wanted(check) || needs.any(needs_kernel))
        }
        _ => is_wanted(check),
    };
    for check in checks::all().filter(is_run) {
        let outcome = match missing_options(check, args, &objects) {
            Some(options) => Outcome::new(Verdict::Skipped, format!("needs {options}")),
            None if interruption.was_received => Outcome::new(Verdict::NotRun, ""),
            None => child::run(check, args, &mut interruption).await?,
        };
        if check.name == checks::BUILD {
            objects = Objects::read(args)?;
        }
        let cannot_continue = check.name == checks::START && outcome.verdict == Verdict::Fail;
        let entry = report.add(check, outcome);
        if !args.json {
            writeln!(io::stdout(), "{entry}")?;
        }
        if cannot_continue {
            bail!("no other check can run: {}", entry.detail);
        }
    }
    ensure!(!interruption.was_received, "interrupted");
    Ok(())
}

fn missing_options(check: &Check, args: &Args, objects: &Objects) -> Option<String> {
    let lack = |need: &Need| match need {
        Need::Disruptive => (!args.disruptive).then(|| "--disruptive".to_owned()),
        Need::Loss => (!args.await_loss).then(|| "--await-loss".to_owned()),
        Need::Peer => args.peer.is_none().then(|| "--peer ID".to_owned()),
        Need::Object => objects.is_empty().then(|| "--kernel FILE".to_owned()),
        Need::Sidecar => (!objects.iter().any(|object| object.has_stated_magic))
            .then(|| "--kernel FILE, with a .json beside it that has a magic".to_owned()),
        Need::Function(name) => {
            objects.find(name).is_err().then(|| format!("--kernel FILE, with {name} in it"))
        }
    };
    let options: Vec<_> = check.needs.iter().filter_map(lack).collect();
    (!options.is_empty()).then(|| options.join(" and "))
}
