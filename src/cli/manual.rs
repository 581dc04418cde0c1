//! `npud completions` and `npud man`

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "For this bash alone: source <(npud completions bash)")]
pub struct CompletionsArgs {
    /// The shell to complete for
    shell: Shell,
}

#[derive(clap::Args)]
#[command(after_help = "To read one: man -l DIR/npud-serve.1")]
pub struct ManArgs {
    /// The folder to write them to
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

pub fn completions(args: &CompletionsArgs, mut command: Command) -> Result<()> {
    // The generator panics on a write error, so it writes to memory first.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "npud", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn man(args: &ManArgs, command: Command) -> Result<()> {
    fs::create_dir_all(&args.output)
        .and_then(|()| clap_mangen::generate_to(command, &args.output))
        .with_context(|| format!("could not write to {}", args.output.display()))
}
