//! Inspects a simulated host from outside, without joining it.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use crate::host::{self, Request};

/// Every violation and leak that any process of the host has recorded, oldest first.
pub fn violations(dir: &Path) -> io::Result<Vec<String>> {
    match fs::read_to_string(dir.join(host::VIOLATIONS_FILE)) {
        Ok(text) => Ok(text.lines().map(str::to_owned).collect()),
        Err(error) if error.kind() == io::ErrorKind::NotFound && dir.is_dir() => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Counts the objects of a live process by kind, such as `memory` or `stream`. Zeros are left out.
/// `docs/simulator.md` lists the kinds.
pub fn live_objects(dir: &Path, tgid: u32) -> io::Result<BTreeMap<String, u64>> {
    ask_for_counts(dir, tgid, &Request::Objects)
}

fn ask_for_counts(dir: &Path, tgid: u32, request: &Request) -> io::Result<BTreeMap<String, u64>> {
    let parse = |item: &str| {
        let (kind, count) = item.split_once('=')?;
        Some((kind.to_owned(), count.parse().ok()?))
    };
    let reply = host::ask_process(dir, tgid, request)?;
    let counts: Option<_> = reply.split_whitespace().map(parse).collect();
    counts.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, reply))
}

/// Adds faults to a live process, in the syntax of `NPUD_SIM_FAULTS`. Calls count from now.
pub fn inject(dir: &Path, tgid: u32, spec: &str) -> io::Result<()> {
    host::ask_process(dir, tgid, &Request::Inject(spec.to_owned())).map(drop)
}

/// Removes a live process's faults. A lost or failed chip stays so. Returns how often the process
/// has called each function since counting began. Any [`inject`], even an empty one, starts the count.
pub fn disarm(dir: &Path, tgid: u32) -> io::Result<BTreeMap<String, u64>> {
    ask_for_counts(dir, tgid, &Request::Disarm)
}
