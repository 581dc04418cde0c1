//! `npud sim`

use std::fs;
use std::path::PathBuf;

use anyhow::Context;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a kernel object that names the simulator's built-in kernels
    Kernels {
        /// Where to write the object
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// Name these functions instead, for your own host twins
        names: Vec<String>,
    },
}

pub fn run(Command::Kernels { output, names }: Command) -> anyhow::Result<()> {
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let object = if names.is_empty() {
        npud_sim::kernel_object()
    } else {
        npud_sim::kernel_object_naming(&names)
    };
    fs::write(&output, object).with_context(|| format!("could not write {}", output.display()))
}
