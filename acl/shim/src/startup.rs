//! `aclInit` with its configuration file, and `aclFinalize`.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::{Result, ensure, failure};

#[derive(Default, PartialEq)]
enum Phase {
    #[default]
    New,
    Initialized,
    Finalized,
}

#[derive(Default)]
pub struct Startup {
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

impl Startup {
    /// An empty path counts as none. `check_device` checks the id of the default device.
    pub fn init(
        &mut self,
        file: Option<&Path>,
        check_device: impl FnOnce(i32) -> Result,
    ) -> Result {
        let file = file.filter(|path| !path.as_os_str().is_empty());
        let default_device = file.map_or(Ok(None), default_device_in);
        if self.phase == Phase::Initialized {
            self.leaves_cleanup_to_runtime |= matches!(default_device, Ok(Some(_)));
            return Err(failure!(REPEAT_INITIALIZE, "already initialized"));
        }
        if let Some(id) = default_device? {
            check_device(id)?;
            self.default_device = Some(id);
            self.leaves_cleanup_to_runtime = true;
        }
        self.phase = Phase::Initialized;
        Ok(())
    }

    /// Like the real call, it leaves open devices usable.
    pub fn finalize(&mut self) -> Result {
        ensure!(self.phase != Phase::Finalized, REPEAT_FINALIZE, "already finalized");
        self.phase = Phase::Finalized;
        self.default_device = None;
        Ok(())
    }
}
