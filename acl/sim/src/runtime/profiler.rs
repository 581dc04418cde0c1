//! CANN's profiler. The simulator checks the order of its calls, but measures nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, io, process};

use npud_shim::{Failure, Handle, Handles, Result, code, ensure, failure};
use parking_lot::Mutex;

use crate::engine::Work;
use crate::sim::Sim;

const MAX_TRACE_BYTES: i32 = 18;
const MAX_PATH_BYTES: usize = 4096;
const REPORT: &str = "This profile is simulated, and holds no measurements.\n";

/// `aclprofConfig`
#[derive(PartialEq)]
pub(crate) struct ProfilerConfig {
    chips: BTreeSet<u32>,
    metrics: u32,
    data_types: u64,
}

/// The state from `aclprofInit` to `aclprofFinalize`.
struct Session {
    dir: PathBuf,
    running: Option<Arc<ProfilerConfig>>,
}

pub(crate) struct Profiler {
    pub configs: Handles<ProfilerConfig>,
    session: Mutex<Option<Session>>,
    reports: AtomicUsize,
    traces: AtomicUsize,
}

fn uninitialized() -> Failure {
    failure!(PROF_NOT_RUN, "aclprofInit has not been called")
}

fn unwritable(dir: &Path, error: &io::Error) -> Failure {
    failure!(INVALID_FILE, "cannot write to {}: {error}", dir.display())
}

impl Profiler {
    pub fn new() -> Self {
        Self {
            configs: Handles::new("profiler config"),
            session: Mutex::default(),
            reports: AtomicUsize::new(0),
            traces: AtomicUsize::new(0),
        }
    }

    pub fn is_initialized(&self) -> bool {
        self.session.lock().is_some()
    }

    pub fn count_trace(&self) {
        self.traces.fetch_add(1, SeqCst);
    }

    pub fn traces(&self) -> usize {
        self.traces.load(SeqCst)
    }

    pub fn init(&self, dir: &Path) -> Result {
        let len = dir.as_os_str().len();
        ensure!((1..=MAX_PATH_BYTES).contains(&len), INVALID_PARAM, "a path of {len} bytes");
        let mut session = self.session.lock();
        ensure!(session.is_none(), REPEAT_INITIALIZE, "the profiler is already initialized");
        let made = fs::create_dir_all(dir).and_then(|()| fs::canonicalize(dir));
        let dir = made.map_err(|error| unwritable(dir, &error))?;
        *session = Some(Session { dir, running: None });
        Ok(())
    }

    fn config(&self, handle: Handle) -> Result<Arc<ProfilerConfig>> {
        self.configs.get(handle).map_err(|unknown| unknown.with_code(code::INVALID_PARAM))
    }

    pub fn destroy_config(&self, handle: Handle) -> Result {
        self.config(handle)?;
        self.configs.remove(handle).map(drop)
    }

    pub fn start(&self, config: Handle) -> Result {
        let config = self.config(config)?;
        let mut session = self.session.lock();
        let session = session.as_mut().ok_or_else(uninitialized)?;
        ensure!(session.running.is_none(), PROF_ALREADY_RUN, "the profiler is already running");
        session.running = Some(config);
        Ok(())
    }

    pub fn stop(&self, config: Handle) -> Result {
        let config = self.config(config)?;
        let mut session = self.session.lock();
        let session = session.as_mut().ok_or_else(uninitialized)?;
        ensure!(session.running.is_some(), PROF_NOT_RUN, "the profiler is not running");
        let same = session.running == Some(config);
        ensure!(same, INVALID_PROFILING_CONFIG, "the profiler was started with another config");
        session.running = None;
        let serial = self.reports.fetch_add(1, SeqCst) + 1;
        let dir = session.dir.join(format!("PROF_{}_{serial}", process::id()));
        let written =
            fs::create_dir_all(&dir).and_then(|()| fs::write(dir.join("simulated.txt"), REPORT));
        written.map_err(|error| unwritable(&dir, &error))
    }

    /// A run that was not stopped ends with no report.
    pub fn finalize(&self) -> Result {
        self.session.lock().take().map(drop).ok_or_else(uninitialized)
    }
}

impl Sim {
    pub fn create_profiler_config(
        &self,
        devices: &[u32],
        metrics: u32,
        data_types: u64,
    ) -> Result<Handle> {
        const HOST_MARKERS: u64 = 0x80;
        let has_subject = !devices.is_empty() || data_types & HOST_MARKERS != 0;
        ensure!(has_subject, INVALID_PARAM, "there is no device to profile");
        let chips = devices.iter().map(|&id| self.devices.physical_id(id));
        let chips = chips.collect::<Result<BTreeSet<_>>>()?;
        ensure!(chips.len() == devices.len(), INVALID_PARAM, "a device is listed twice");
        Ok(self.profiler.configs.add(Arc::new(ProfilerConfig { chips, metrics, data_types })))
    }

    pub fn trace(&self, len: i32, stream: Handle) -> Result {
        let fits = (1..=MAX_TRACE_BYTES).contains(&len);
        ensure!(fits, RT_PARAM_INVALID, "a marker has 1 to {MAX_TRACE_BYTES} bytes, not {len}");
        self.submit(&*self.own_stream(stream)?, Work::Trace)
    }
}
