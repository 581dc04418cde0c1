//! Loads the CANN that the operator has chosen, or the simulator.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use npud_acl::{Functions, LoadError};
use npud_sim::ConfigError;
use rustix::fs::{Mode, OFlags};

use crate::config::{Misconfigured, Options};

#[allow(unsafe_code)]
pub fn load(folder: Option<&Path>) -> Result<(Functions, PathBuf), LoadError> {
    // SAFETY: the operator installed or named this folder, and trusts it as much as this program.
    // No other thread calls C code that reads the environment.
    unsafe { npud_acl::load_with_packages(folder) }
}

pub fn load_or_advise(folder: Option<&Path>) -> anyhow::Result<(Functions, PathBuf)> {
    let (functions, folder) = load(folder).map_err(|error| {
        anyhow!("{error}. Name CANN's folder with --cann-dir, or run on simulated chips with --sim")
    })?;
    tracing::info!(folder = %folder.display(), "loaded CANN");
    Ok((functions, folder))
}

fn simulator_config(options: &Options) -> Result<npud_sim::Config, Misconfigured> {
    let mut config = npud_sim::Config::from_env().map_err(|error| Misconfigured(error.into()))?;
    config.devices = options.sim_devices.or(config.devices);
    config.twins = options.sim_twins.clone().or(config.twins);
    Ok(config)
}

/// Simulates the configured chips on a host that no other process shares, and that leaves no file.
pub fn start_private_simulator(options: &Options) -> anyhow::Result<Functions> {
    npud_sim::install(npud_sim::Config { dir: None, pod_dir: None, ..simulator_config(options)? })?;
    Ok(npud_sim::functions())
}

/// The folder through which other processes share the simulated chips.
pub struct SimulatedHost {
    pub dir: PathBuf,
    /// The user did not name the folder, so the daemon removes it if no other process is left.
    temporary: bool,
}

impl SimulatedHost {
    pub fn start(options: &Options) -> anyhow::Result<(Functions, Self)> {
        let mut config = simulator_config(options)?;
        let is_own_choice = config.dir.is_none();
        // A keeper may be about to join the host.
        let temporary = is_own_choice && options.keeper_dir.is_none();
        let beside_keepers = options.keeper_dir.as_ref().map(|folder| folder.join("sim"));
        let dir = config.dir.take().or(beside_keepers);
        let dir =
            std::path::absolute(dir.unwrap_or_else(|| options.socket.with_added_extension("sim")))?;
        config.dir = Some(dir.clone());
        npud_sim::install(config).map_err(|error| match error {
            ConfigError::Invalid { .. } => Misconfigured(error.into()).into(),
            _ => anyhow::Error::from(error),
        })?;
        if is_own_choice {
            // An earlier version made the folder with the umask's mode, which shuts out other users.
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let folder = rustix::fs::open(&dir, flags, Mode::empty());
            let _ =
                folder.and_then(|folder| rustix::fs::fchmod(folder, Mode::from_raw_mode(0o755)));
        }
        Ok((npud_sim::functions(), Self { dir, temporary }))
    }
}

impl Drop for SimulatedHost {
    fn drop(&mut self) {
        // A process can never leave its host, so the next daemon must join the same one.
        if self.temporary
            && !npud_sim::has_other_processes()
            && npud_sim::inspect::violations(&self.dir).is_ok_and(|found| found.is_empty())
        {
            let _ = fs::remove_dir_all(&self.dir);
        }
    }
}
