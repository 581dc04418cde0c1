//! Puts threads on two fixed cores for one job. Left alone, the scheduler tends to put a thread on
//! the core of the one that woke it, where they take turns although another core is free.

use std::fs;

use anyhow::Result;
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

/// Which threads get the second core. All others share the first.
#[derive(Clone, Copy)]
pub enum Apart {
    /// The daemon's workers, and the simulated chip of the direct calls. So on both sides the
    /// thread that calls CANN has a core to itself.
    Workers,
    /// The simulated chips, whose copies would take no core on an NPU, and the [`COPIER`].
    Copiers,
}

/// The name of a thread that stands for another client.
pub const COPIER: &str = "copier";

/// Dropping it lets the threads go anywhere again.
pub struct Pinned {
    allowed: CpuSet,
    processes: Vec<u32>,
}

impl Pinned {
    /// Pins this process and `others`. It does nothing on a single core.
    pub fn new(apart: Apart, others: &[u32]) -> Result<Option<Self>> {
        let (allowed, own) = (sched_getaffinity(None)?, std::process::id());
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let Some((first, second)) = cores.next().zip(cores.next()) else { return Ok(None) };
        let pinned = Self { allowed, processes: [&[own], others].concat() };
        pinned.place(|process, name| {
            let is_chip = name.starts_with("sim-chip");
            let is_apart = match apart {
                Apart::Workers if process == own => is_chip,
                Apart::Workers => name.starts_with("npu") && name.ends_with("-worker"),
                Apart::Copiers => is_chip || name == COPIER,
            };
            let mut core = CpuSet::new();
            core.set(if is_apart { second } else { first });
            core
        })?;
        Ok(Some(pinned))
    }

    fn place(&self, cores_of: impl Fn(u32, &str) -> CpuSet) -> Result<()> {
        for &process in &self.processes {
            for thread in fs::read_dir(format!("/proc/{process}/task"))? {
                let thread = thread?;
                let id = Pid::from_raw(thread.file_name().to_string_lossy().parse()?);
                // A thread may end meanwhile.
                if let Ok(name) = fs::read_to_string(thread.path().join("comm")) {
                    match sched_setaffinity(id, &cores_of(process, name.trim_end())) {
                        Err(rustix::io::Errno::SRCH) => {}
                        outcome => outcome?,
                    }
                }
            }
        }
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // It fails only if a process has gone, which the next job reports.
        let _ = self.place(|_, _| self.allowed);
    }
}
