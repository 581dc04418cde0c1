//! Does for a container what systemd's socket units do for a host: it listens for each chip, and
//! starts that chip's keeper when a daemon connects.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Context, Result};
use npud_keeper::Files;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::detached::own_program;
use crate::config::{ChipSelection, Options};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

pub fn run(folder: &Path, options: &Options, chips: &ChipSelection) -> Result<()> {
    let acl = super::start_cann(options)?;
    let devices: Vec<_> = chips.find(&acl)?.into_iter().map(|(_, id)| id).collect();
    acl.finalize()?;
    let mut threads = Vec::new();
    for &device in &devices {
        let files = Files { folder: folder.to_owned(), device };
        let listener = files.lock_as_keeper().and_then(|_lock| files.bind());
        let listener = listener
            .with_context(|| format!("--keeper-dir {} cannot be used", folder.display()))?;
        threads.push(thread::Builder::new().spawn(move || supervise(&listener, device))?);
    }
    tracing::info!(?devices, folder = %folder.display(), "listening for daemons");
    // A failure for one chip must not end the keepers of the others.
    let outcomes: Vec<_> = threads.into_iter().filter_map(|thread| thread.join().ok()).collect();
    outcomes.into_iter().collect()
}

fn supervise(listener: &UnixListener, device: u32) -> Result<()> {
    loop {
        retry_on_intr(|| poll(&mut [PollFd::new(listener, PollFlags::IN)], None))?;
        let outcome = listener.try_clone().and_then(|socket| {
            let mut keeper = own_program();
            keeper.args(env::args_os().skip(1)).args(["--device", &device.to_string()]);
            keeper
                .env("NPUD_PARENT_PID", process::id().to_string())
                .stdin(OwnedFd::from(socket))
                .status()
        });
        if !outcome.as_ref().is_ok_and(process::ExitStatus::success) {
            tracing::error!(device, ?outcome, "a keeper has failed");
            // The daemon that waits is refused, or each new keeper would fail for it in the same way.
            listener.set_nonblocking(true)?;
            drop(listener.accept());
            thread::sleep(PAUSE_AFTER_FAILURE);
        }
    }
}
