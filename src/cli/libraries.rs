//! Finds the shared libraries that are installed with this program.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// Where a library is, from this program's folder. In a checkout it is the first. The packages
/// and the wheel use the second.
const FOLDERS: [&str; 3] = ["deps", "../lib/npud", "."];

pub fn find(library: &str) -> Result<PathBuf> {
    let program = std::env::current_exe().context("could not find this program's folder")?;
    let places = FOLDERS.map(|folder| program.with_file_name(folder).join(library));
    places.iter().find(|place| place.exists()).cloned().with_context(|| {
        let installed = places[1].display();
        format!("there is no {installed}; copy it there from `target/release/deps` of npud's build")
    })
}
