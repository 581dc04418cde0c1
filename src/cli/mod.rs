//! The command line. Each subcommand has a file, and this module dispatches to them.

mod cann;
mod deadline;
mod demo;
mod exec;
mod failure;
mod keeper;
pub mod kernels;
mod libraries;
mod manual;
mod operator;
mod options;
mod preload;
mod serve;
pub mod sets;
mod users;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
use kernels::{list, run, sim};
use npud_selftest::Program;
use operator::{devices, doctor, kill, lifecycle, metrics, ps, quotas, reload, top, trace, whoami};
use sets::{evict, inspect, load, ls, parking, verify};

use crate::checkup::symbols as check_symbols;
use crate::{config, logging};

/// A per-node daemon that allocates, copies, launches, signals and shares Ascend NPU memory.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(serve::Args),
    /// Hold a chip's resident sets, so that they outlive the daemon
    Keeper(keeper::Args),
    /// Show the main job on simulated chips, and check every value
    Demo(demo::Args),
    /// List the chips, with their state and memory
    Devices(devices::Args),
    /// Show who holds device memory
    Ps(ps::Args),
    /// Watch the chips and their clients
    Top(top::Args),
    /// Show each user's quotas beside their use
    Quotas(quotas::Args),
    /// End a lease: abort its work, and free its memory
    Kill(kill::Args),
    /// Stop a chip from accepting new work, and close it once it is empty
    Drain(lifecycle::DrainArgs),
    /// Put a drained chip back in service
    Undrain(lifecycle::Chip),
    /// Close the daemon's contexts on a chip, and open it again
    Reset(lifecycle::ResetArgs),
    /// Make the daemon read its configuration again, and wait for the outcome
    Reload(options::Target),
    /// Check libraries, device files, namespaces and limits, and say how to fix them
    Doctor(doctor::Args),
    /// Test each assumption that the daemon makes about CANN, on this host's library and chips
    Selftest(npud_selftest::Args),
    /// Print the daemon's metrics, in Prometheus's text format
    Metrics(options::Target),
    /// Load a safetensors checkpoint into a resident set
    Load(load::Args),
    /// List resident sets
    Ls(ls::Args),
    /// Show a resident set's buffers, metadata and tensors
    Inspect(inspect::Args),
    /// Find the tensors of a resident set that have changed since it was loaded
    Verify(verify::Args),
    /// Move a resident set that no process has attached into host memory
    Park(parking::ParkArgs),
    /// Move a parked set back to its chip, or to another
    Restore(parking::RestoreArgs),
    /// Remove a resident set, once no process has it attached
    Evict(evict::Args),
    /// List the functions of a compiled kernel object; needs no daemon
    Kernels(list::Args),
    /// Run a kernel on .npy or raw files, check its outputs, and time it
    Run(run::Args),
    /// Run an unchanged ACL program, with the daemon in the place of its CANN
    Exec(exec::Args),
    /// Write a timeline of what the daemon does, for Perfetto
    Trace(trace::Args),
    /// Measure the daemon's overhead, each row beside a baseline (its floor) from the same run
    Bench(npud_bench::Args),
    /// Show your rights on each chip, and your quotas
    Whoami(whoami::Args),
    /// Tools for the simulator
    #[command(subcommand)]
    Sim(sim::Command),
    /// Print a script that completes these commands in a shell
    Completions(manual::CompletionsArgs),
    /// Write a man page for each command
    Man(manual::ManArgs),
}

/// An empty variable counts as unset, as it does for the daemon's settings. clap would refuse it.
fn parse() -> Cli {
    let skip_if_empty = |arg: Arg| match arg.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => arg.env(None),
        _ => arg,
    };
    let parser = Cli::command().mut_subcommands(|command| command.mut_args(skip_if_empty));
    let cli = parser.try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches));
    cli.unwrap_or_else(|error| failure::exit_with_usage(&error))
}

pub fn run() -> ExitCode {
    npud_client::use_simulator(npud_sim::join);
    let command = npud_process::child::die_with_parent().map(|()| parse().command);
    let is_daemon = matches!(command, Ok(Command::Serve(_) | Command::Keeper(_)));
    scopeguard::defer!(logging::flush());
    let waiting = is_daemon.then(crate::systemd::WaitingCallers::of_inherited_socket).flatten();
    command.and_then(run_subcommand).unwrap_or_else(|error| {
        if let Some(waiting) = waiting {
            waiting.disconnect();
        }
        failure::report(&error, is_daemon)
    })
}

fn run_subcommand(command: Command) -> anyhow::Result<ExitCode> {
    let outcome = match command {
        Command::Exec(args) => {
            return as_client(exec::prepare(args)).map(exec::replace_this_process);
        }
        Command::Serve(args) => serve::run(args),
        Command::Keeper(args) => keeper::run(args),
        Command::Demo(args) => as_client(demo::run(args)),
        Command::Devices(args) => as_client(devices::run(args)),
        Command::Ps(args) => as_client(ps::run(args)),
        Command::Top(args) => as_client(top::run(args)),
        Command::Quotas(args) => as_client(quotas::run(args)),
        Command::Kill(args) => as_client(kill::run(args)),
        Command::Drain(args) => as_client(lifecycle::drain(args)),
        Command::Undrain(args) => as_client(lifecycle::undrain(args)),
        Command::Reset(args) => as_client(lifecycle::reset(args)),
        Command::Reload(daemon) => as_client(reload::run(daemon)),
        Command::Doctor(args) => as_client(doctor::run(args)),
        Command::Selftest(args) => {
            let program = Program { config_variables: config::variables(), check_symbols };
            npud_selftest::run(args, &program)
        }
        Command::Metrics(daemon) => as_client(metrics::run(daemon)),
        Command::Load(args) => as_client(load::run(args)),
        Command::Ls(args) => as_client(ls::run(args)),
        Command::Inspect(args) => as_client(inspect::run(args)),
        Command::Verify(args) => as_client(verify::run(args)),
        Command::Park(args) => as_client(parking::park(args)),
        Command::Restore(args) => as_client(parking::restore(args)),
        Command::Evict(args) => as_client(evict::run(args)),
        Command::Kernels(args) => list::run(&args),
        Command::Run(args) => as_client(run::run(args)),
        Command::Trace(args) => as_client(trace::run(args)),
        Command::Bench(args) => as_client(npud_bench::run(args, config::variables())),
        Command::Whoami(args) => as_client(whoami::run(args)),
        Command::Sim(command) => sim::run(command),
        Command::Completions(args) => manual::completions(&args, Cli::command()),
        Command::Man(args) => manual::man(&args, Cli::command()),
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

fn as_client<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A background task releases a remote lease. If the process exited first, the lease would stay
    // until its grace time ended.
    let deadline = Instant::now() + Duration::from_millis(500);
    while runtime.metrics().num_alive_tasks() > 0 && Instant::now() < deadline {
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(1)).await });
    }
    outcome
}
