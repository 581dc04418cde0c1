//! The simulator's settings, and the `NPUD_SIM_*` variables that set them.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::product::NO_SERVER;
use crate::runtime::group::MAX_GROUPS;
use crate::{Cann, MAX_DEVICES, Soc, faults};

const DIR: &str = "NPUD_SIM_DIR";
const DEVICES: &str = "NPUD_SIM_DEVICES";
const MEMORY: &str = "NPUD_SIM_MEMORY";
const SOC: &str = "NPUD_SIM_SOC";
const CANN: &str = "NPUD_SIM_CANN";
const SERVER_ID: &str = "NPUD_SIM_SERVER_ID";
const POD_DIR: &str = "NPUD_SIM_POD_DIR";
const LATENCY: &str = "NPUD_SIM_LATENCY";
const SEED: &str = "NPUD_SIM_SEED";
const FAULTS: &str = "NPUD_SIM_FAULTS";
const GROUPS: &str = "NPUD_SIM_GROUPS";
pub(crate) const TWINS: &str = "NPUD_SIM_TWINS";
const VARIABLES: [&str; 12] =
    [DIR, DEVICES, MEMORY, SOC, CANN, SERVER_ID, POD_DIR, LATENCY, SEED, FAULTS, GROUPS, TWINS];

/// The simulator's settings. A property of the host that is `None` is inherited from the live host
/// in `dir`, if there is one. Any other `None` means the default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// Processes with the same directory share a host. With none, the host is private.
    pub dir: Option<PathBuf>,
    pub devices: Option<u32>,
    /// Bytes per chip.
    pub memory: Option<u64>,
    pub soc: Option<Soc>,
    pub cann: Option<Cann>,
    /// Compute groups per chip, on a 310P.
    pub groups: Option<u32>,
    pub server_id: Option<u32>,
    /// Hosts with the same directory are the servers of one super pod.
    pub pod_dir: Option<PathBuf>,
    pub latency: Option<Latency>,
    pub seed: Option<u64>,
    /// In the syntax of `NPUD_SIM_FAULTS`.
    pub faults: Option<String>,
    /// In the syntax of `ASCEND_RT_VISIBLE_DEVICES`.
    pub visible_devices: Option<String>,
    /// A shared library of host twins, written to `npud_twin.h`.
    pub twins: Option<PathBuf>,
}

/// The range from which each task's extra delay is drawn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    pub min: Duration,
    pub max: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("{variable}: {reason}")]
    Invalid { variable: String, reason: String },
    #[error("cannot use {} for a simulated host: {cause}", dir.display())]
    Dir { dir: PathBuf, cause: io::Error },
    #[error("cannot start the simulator: {0}")]
    Start(io::Error),
    #[error("this process already simulates {}", describe_host(.0))]
    AlreadyInstalled(Option<PathBuf>),
}

fn describe_host(dir: &Option<PathBuf>) -> String {
    match dir {
        Some(dir) => format!("the host in {}", dir.display()),
        None => "a private host".to_owned(),
    }
}

pub(crate) fn invalid(variable: &str, reason: impl Into<String>) -> ConfigError {
    ConfigError::Invalid { variable: variable.to_owned(), reason: reason.into() }
}

impl Config {
    /// Reads the `NPUD_SIM_*` variables and `ASCEND_RT_VISIBLE_DEVICES`.
    pub fn from_env() -> Result<Self, ConfigError> {
        let mut config = Self::default();
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy();
            if name == "ASCEND_RT_VISIBLE_DEVICES" {
                config.visible_devices = Some(value.to_string_lossy().into_owned());
            } else if name.starts_with("NPUD_SIM_") && !value.is_empty() {
                config.set(&name, &value)?;
            }
        }
        config.check()?;
        Ok(config)
    }

    fn set(&mut self, variable: &str, value: &OsStr) -> Result<(), ConfigError> {
        let text = &*value.to_string_lossy();
        let not = |expected: &str| invalid(variable, format!("{text:?} is not {expected}"));
        match variable {
            DIR => self.dir = Some(value.into()),
            POD_DIR => self.pod_dir = Some(value.into()),
            DEVICES => self.devices = Some(text.parse().map_err(|_| not("a number"))?),
            SERVER_ID => self.server_id = Some(text.parse().map_err(|_| not("a number"))?),
            TWINS => self.twins = Some(value.into()),
            GROUPS => self.groups = Some(text.parse().map_err(|_| not("a number"))?),
            SEED => self.seed = Some(text.parse().map_err(|_| not("a number"))?),
            MEMORY => self.memory = Some(parse_size(text).ok_or_else(|| not("a size like 8GiB"))?),
            SOC => {
                let soc = Soc::ALL.into_iter().find(|soc| soc.label() == text);
                self.soc = Some(soc.ok_or_else(|| not("910B, 910_93, 950 or 310P"))?);
            }
            CANN => {
                let cann = Cann::ALL.into_iter().find(|cann| cann.label() == text);
                self.cann = Some(cann.ok_or_else(|| not("9.1, 8.5 or 8.1"))?);
            }
            LATENCY => {
                let latency = parse_latency(text);
                self.latency = Some(latency.ok_or_else(|| not("like 200us or 0us..2ms"))?);
            }
            FAULTS => self.faults = Some(text.to_owned()),
            _ => {
                let known = VARIABLES.join(", ");
                let reason = format!("no such variable; the simulator knows {known}");
                return Err(invalid(variable, reason));
            }
        }
        Ok(())
    }

    /// Checks each given value separately.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if let Some(count) = self.devices.filter(|n| !(1..=MAX_DEVICES).contains(n)) {
            let reason = format!("{count} is not between 1 and {MAX_DEVICES}");
            return Err(invalid(DEVICES, reason));
        }
        if let Some(bytes) = self.memory.filter(|n| !(1 << 20..=512 << 30).contains(n)) {
            let reason = format!("{bytes} bytes is not between 1MiB and 512GiB");
            return Err(invalid(MEMORY, reason));
        }
        if let Some(count) = self.groups.filter(|&count| count > MAX_GROUPS) {
            return Err(invalid(GROUPS, format!("{count} is more than {MAX_GROUPS}")));
        }
        if let Some(id) = self.server_id.filter(|&id| id >= NO_SERVER) {
            return Err(invalid(SERVER_ID, format!("{id} is not below {NO_SERVER}")));
        }
        if let Some(Latency { min, max }) = self.latency
            && (min > max || max > Duration::from_secs(3600))
        {
            return Err(invalid(LATENCY, "must ascend, and be an hour at most"));
        }
        self.fault_rules(MAX_DEVICES).map(drop)
    }

    pub(crate) fn fault_rules(&self, devices: u32) -> Result<faults::Plan, ConfigError> {
        let spec = self.faults.as_deref().unwrap_or_default();
        faults::Plan::parse(spec, devices).map_err(|reason| invalid(FAULTS, reason))
    }

    /// The physical id of each visible device id.
    pub(crate) fn visible_chips(&self, devices: u32) -> Vec<u32> {
        let Some(list) = &self.visible_devices else {
            return (0..devices).collect();
        };
        let before_space = list.split(' ').next().unwrap_or_default();
        let chips: Vec<u32> = before_space
            .split(',')
            .map_while(|item| item.parse().ok().filter(|&chip| chip < devices))
            .collect();
        let ascends = chips.is_sorted_by(|a, b| a < b);
        if ascends { chips } else { Vec::new() }
    }
}

/// The properties of a host, with all defaults filled in.
#[derive(Debug)]
pub(crate) struct Machine {
    pub devices: u32,
    pub memory: usize,
    pub soc: Soc,
    pub cann: Cann,
    /// `None` on a product that has no compute groups.
    pub groups: Option<u32>,
    pub server_id: Option<u32>,
    pub pod_dir: Option<PathBuf>,
}

impl Machine {
    /// `inherited` is the result of [`Self::encode`] in the host's first process, or is empty.
    pub fn resolve(stated: &Config, inherited: &[u8]) -> Result<Self, ConfigError> {
        let mut host = Config::default();
        let mut fields = inherited.split(|&byte| byte == 0).map(OsStr::from_bytes);
        while let (Some(variable), Some(value)) = (fields.next(), fields.next()) {
            host.set(&variable.to_string_lossy(), value)?;
        }
        host.check()?;
        let memory = stated.memory.or(host.memory).unwrap_or(64 << 30);
        let pod_dir = stated.pod_dir.clone().or(host.pod_dir);
        let pod_dir = pod_dir.map(std::path::absolute).transpose();
        let soc = stated.soc.or(host.soc).unwrap_or_default();
        let has_groups = soc == Soc::Ascend310P;
        if !has_groups && stated.groups.is_some_and(|count| count > 0) {
            return Err(invalid(GROUPS, format!("compute groups need {SOC}=310P")));
        }
        let machine = Self {
            devices: stated.devices.or(host.devices).unwrap_or(2),
            memory: usize::try_from(memory).map_err(|_| invalid(MEMORY, "too large"))?,
            soc,
            groups: has_groups.then(|| stated.groups.or(host.groups).unwrap_or(MAX_GROUPS)),
            cann: stated.cann.or(host.cann).unwrap_or_default(),
            server_id: stated.server_id.or(host.server_id),
            pod_dir: pod_dir.map_err(|error| invalid(POD_DIR, error.to_string()))?,
        };
        let fits_a_pod =
            machine.soc == Soc::Ascend910_93 && machine.server_id.is_some() && stated.dir.is_some();
        if machine.pod_dir.is_some() && !fits_a_pod {
            let reason = format!("a super pod needs {SOC}=910_93, {SERVER_ID} and {DIR}");
            return Err(invalid(POD_DIR, reason));
        }
        Ok(machine)
    }

    /// Variables and their values, each ended by a zero byte.
    pub fn encode(&self) -> Vec<u8> {
        let fields: [(&str, Option<OsString>); 7] = [
            (DEVICES, Some(self.devices.to_string().into())),
            (MEMORY, Some(self.memory.to_string().into())),
            (SOC, Some(self.soc.label().into())),
            (CANN, Some(self.cann.label().into())),
            (GROUPS, self.groups.map(|count| count.to_string().into())),
            (SERVER_ID, self.server_id.map(|id| id.to_string().into())),
            (POD_DIR, self.pod_dir.clone().map(Into::into)),
        ];
        let encode = |(variable, value): (&str, Option<OsString>)| {
            Some([variable.as_bytes(), b"\0", value?.as_bytes(), b"\0"].concat())
        };
        fields.into_iter().filter_map(encode).flatten().collect()
    }

    /// The server field of this host's SDIDs.
    pub fn server(&self) -> u32 {
        let in_pod = self.pod_dir.is_some();
        self.server_id.filter(|_| in_pod).unwrap_or(NO_SERVER)
    }

    pub fn sdid(&self, chip: u32) -> u32 {
        self.soc.sdid(self.server(), chip)
    }
}

fn parse_size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift = match &text[digits.len()..] {
        "" | "B" => 0,
        "K" | "KiB" => 10,
        "M" | "MiB" => 20,
        "G" | "GiB" => 30,
        _ => return None,
    };
    digits.trim_end().parse::<u64>().ok()?.checked_mul(1 << shift)
}

fn parse_latency(text: &str) -> Option<Latency> {
    let (min, max) = text.split_once("..").unwrap_or((text, text));
    Some(Latency {
        min: humantime::parse_duration(min).ok()?,
        max: humantime::parse_duration(max).ok()?,
    })
}
