//! `aclInit` with its configuration file, and `aclFinalize`.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::error::{Result, ensure, failure};
use crate::sim::Sim;

#[derive(Default, PartialEq)]
enum Phase {
    #[default]
    New,
    Initialized,
    Finalized,
}

#[derive(Default)]
pub(crate) struct Startup {
    phase: Phase,
    /// The visible id of the device that a thread with no context gets.
    pub default_device: Option<i32>,
    /// Whether any `aclInit` has asked for a default device. Such a program leaves opening and
    /// closing devices to the runtime, so what it still holds at the end is not a leak.
    pub leaves_cleanup_to_runtime: bool,
}

fn default_device_in(file: &Path) -> Result<Option<i32>> {
    let name = file.display();
    ensure!(file.is_file(), INVALID_FILE, "no file {name}");
    let text = fs::read(file).map_err(|error| failure!(INVALID_FILE, "{name}: {error}"))?;
    if text.is_empty() {
        return Ok(None);
    }
    let config: Value = serde_json::from_slice(&text)
        .map_err(|error| failure!(PARSE_FILE, "{name} is not JSON: {error}"))?;
    let Some(value) = config.pointer("/defaultDevice/default_device") else {
        return Ok(None);
    };
    let id = value
        .as_str()
        .and_then(|text| text.parse().ok().filter(|id: &i32| *id >= 0 && id.to_string() == text));
    ensure!(id.is_some(), FAILURE, "default_device in {name} is {value}, not a string like \"0\"");
    Ok(id)
}

impl Sim {
    pub fn init(&self, config_file: Option<&Path>) -> Result {
        let default_device = config_file.map_or(Ok(None), default_device_in);
        let mut startup = self.startup.lock();
        if startup.phase == Phase::Initialized {
            startup.leaves_cleanup_to_runtime |= matches!(default_device, Ok(Some(_)));
            return Err(failure!(REPEAT_INITIALIZE, "already initialized"));
        }
        if let Some(id) = default_device? {
            self.devices.physical_id(id)?;
            startup.default_device = Some(id);
            startup.leaves_cleanup_to_runtime = true;
        }
        startup.phase = Phase::Initialized;
        Ok(())
    }

    /// Like the real call, it leaves open devices usable.
    pub fn finalize(&self) -> Result {
        let mut startup = self.startup.lock();
        ensure!(startup.phase != Phase::Finalized, REPEAT_FINALIZE, "already finalized");
        startup.phase = Phase::Finalized;
        startup.default_device = None;
        drop(startup);
        self.report_leaks(None, "at aclFinalize");
        Ok(())
    }
}
