//! The command line: a file for each subcommand.

mod bench;
mod checkpoint;
mod demo;
mod evict;
mod inspect;
mod kernels;
mod load;
mod ls;
mod npy;
mod options;
mod run;
mod serve;
mod sim;
mod table;
mod timeline;
mod trace;
mod whoami;

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, Subcommand};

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
    /// Show the main job on simulated chips, and check every value
    Demo(demo::Args),
    /// Load a safetensors checkpoint into a resident set
    Load(load::Args),
    /// List resident sets
    Ls(ls::Args),
    /// Show a resident set's buffers, metadata and tensors
    Inspect(inspect::Args),
    /// Remove a resident set, once no process has it attached
    Evict(evict::Args),
    /// List the functions of a compiled kernel object; needs no daemon
    Kernels(kernels::Args),
    /// Run a kernel on .npy files, and time it
    Run(run::Args),
    /// Write a timeline of what the daemon does, for Perfetto
    Trace(trace::Args),
    /// Measure what the daemon adds, each row beside a floor from the same run
    Bench(bench::Args),
    /// Show your rights on each chip, and your quotas
    Whoami(whoami::Args),
    /// Tools for the simulator
    #[command(subcommand)]
    Sim(sim::Command),
}

pub fn run() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => serve::run(args),
        Command::Demo(args) => as_client(demo::run(args)),
        Command::Load(args) => as_client(load::run(args)),
        Command::Ls(args) => as_client(ls::run(args)),
        Command::Inspect(args) => as_client(inspect::run(args)),
        Command::Evict(args) => as_client(evict::run(args)),
        Command::Kernels(args) => kernels::run(&args),
        Command::Run(args) => as_client(run::run(args)),
        Command::Trace(args) => as_client(trace::run(args)),
        Command::Bench(args) => as_client(bench::run(args)),
        Command::Whoami(args) => as_client(whoami::run(args)),
        Command::Sim(command) => sim::run(command),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // As in `npud inspect NAME | head`.
            if error
                .downcast_ref::<io::Error>()
                .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
            {
                eprintln!("npud: {}", table::printable(&format!("{error:#}")));
            }
            ExitCode::FAILURE
        }
    }
}

fn as_client(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A remote lease is released by a task, and would otherwise stay for its grace time.
    let deadline = Instant::now() + Duration::from_millis(500);
    while runtime.metrics().num_alive_tasks() > 0 && Instant::now() < deadline {
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(1)).await });
    }
    outcome
}
