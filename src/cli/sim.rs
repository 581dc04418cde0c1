//! `npud sim`

use std::fs;
use std::path::PathBuf;

use anyhow::Context;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a kernel object that names the simulator's built-in kernels
    Kernels {
        /// Where to write it
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
}

pub fn run(Command::Kernels { output }: Command) -> anyhow::Result<()> {
    fs::write(&output, npud_sim::kernel_object())
        .with_context(|| format!("could not write {}", output.display()))
}
