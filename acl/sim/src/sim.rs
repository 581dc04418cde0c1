//! The one simulator of a process.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use npud_shim::{Handles, Startup};
use parking_lot::{Mutex, RwLock};

use crate::config::Machine;
use crate::faults::Faults;
use crate::host::Host;
use crate::ipc::{Exports, Imports};
use crate::kernel::{Kernels, TwinLibrary};
use crate::memory::{PinnedMemory, Views, VirtualMemory};
use crate::operator::Operators;
use crate::runtime::context::Context;
use crate::runtime::device::Devices;
use crate::runtime::event::Event;
use crate::runtime::exception::Callback;
use crate::runtime::group::GroupInfo;
use crate::runtime::options::Options;
use crate::runtime::profiler::Profiler;
use crate::runtime::signal::Notify;
use crate::runtime::stream::{Stream, StreamObserver};
use crate::{Cann, Config, ConfigError, Latency};

static SIM: OnceLock<Sim> = OnceLock::new();
static STARTING: Mutex<()> = Mutex::new(());

pub(crate) struct Sim {
    pub machine: Machine,
    pub latency: Latency,
    pub seed: u64,
    pub host: Host,
    pub faults: Faults,
    pub devices: Devices,
    pub contexts: Handles<Context>,
    pub streams: Handles<Stream>,
    pub events: Handles<Event>,
    pub kernels: Kernels,
    pub group_infos: Handles<GroupInfo>,
    pub profiler: Profiler,
    pub pinned: PinnedMemory,
    pub exports: Mutex<Exports>,
    pub imports: RwLock<Imports>,
    pub startup: Mutex<Startup>,
    pub options: Mutex<Options>,
    pub notifies: Handles<Notify>,
    pub operators: Operators,
    pub stream_observers: Mutex<BTreeMap<Vec<u8>, StreamObserver>>,
    pub exception_callback: Mutex<Option<Callback>>,
    pub views: Views,
    pub virtual_memory: VirtualMemory,
}

/// Sets up the simulator and joins its host. Call this before the first C call, which otherwise
/// takes the settings from the environment. Later calls only check that the directory is the same.
pub fn install(config: Config) -> std::result::Result<(), ConfigError> {
    let dir = config.dir.clone();
    let installed = start(|| Ok(config))?.host.dir();
    let canonical = |dir: &Path| {
        let resolved = fs::canonicalize(dir).or_else(|_| std::path::absolute(dir));
        resolved.unwrap_or_else(|_| dir.to_owned())
    };
    if dir.as_deref().map(canonical) != installed.map(canonical) {
        return Err(ConfigError::AlreadyInstalled(installed.map(Into::into)));
    }
    Ok(())
}

/// Installs the simulator as the environment configures it, and gives its functions. It joins the
/// host in `dir`, unless the environment names another.
pub fn join(dir: &Path) -> std::result::Result<npud_acl::Functions, String> {
    let installed = Config::from_env().and_then(|mut config| {
        config.dir.get_or_insert_with(|| dir.to_owned());
        install(config)
    });
    installed.map(|()| crate::functions()).map_err(|error| error.to_string())
}

/// Whether any other live process has joined this process's host.
pub fn has_other_processes() -> bool {
    SIM.get().is_some_and(|sim| sim.host.has_others())
}

fn start(
    config: impl FnOnce() -> std::result::Result<Config, ConfigError>,
) -> std::result::Result<&'static Sim, ConfigError> {
    let _starting = STARTING.lock();
    if let Some(sim) = SIM.get() {
        return Ok(sim);
    }
    let config = config()?;
    config.check()?;
    let twins = config.twins.as_deref().map(TwinLibrary::open).transpose()?;
    let (host, machine) = Host::join(&config)?;
    let faults = config.fault_rules(machine.devices)?;
    let sim = Sim {
        devices: Devices::new(config.visible_chips(machine.devices)),
        machine,
        latency: config.latency.unwrap_or_default(),
        seed: config.seed.unwrap_or_default(),
        host,
        faults: Faults::default(),
        contexts: Handles::new("context"),
        streams: Handles::new("stream"),
        events: Handles::new("event"),
        kernels: Kernels::new(twins),
        group_infos: Handles::new("group info"),
        profiler: Profiler::new(),
        pinned: PinnedMemory::default(),
        exports: Mutex::default(),
        imports: RwLock::default(),
        startup: Mutex::default(),
        options: Mutex::default(),
        notifies: Handles::new("notify"),
        operators: Operators::new(),
        exception_callback: Mutex::default(),
        stream_observers: Mutex::default(),
        views: Views::default(),
        virtual_memory: VirtualMemory::new(),
    };
    sim.arm(faults);
    let sim = SIM.get_or_init(|| sim);
    sim.answer_other_processes().map_err(ConfigError::Start)?;
    Ok(sim)
}

impl Sim {
    pub fn get() -> std::result::Result<&'static Self, ConfigError> {
        SIM.get().map_or_else(|| start(Config::from_env), Ok)
    }

    /// The CANN version. This starts the simulator only if the version must be read from a host.
    pub fn cann() -> Cann {
        if SIM.get().is_none() {
            let config = Config::from_env().unwrap_or_default();
            if config.cann.is_some() || config.dir.is_none() {
                return config.cann.unwrap_or_default();
            }
        }
        Self::get().map(|sim| sim.machine.cann).unwrap_or_default()
    }
}
