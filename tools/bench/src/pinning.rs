//! Pins threads to two cores during one job. Otherwise the scheduler often runs a thread on the
//! core of the thread that woke it, and the two share that core while another core is idle.

use anyhow::Result;
use procfs::process::Process;
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

/// Which threads get the second core. All others share the first.
#[derive(Clone, Copy)]
pub enum Apart {
    /// The daemon's workers, and the simulated chip of the direct calls. Then the thread that calls
    /// CANN has its own core, both in the row and in its floor.
    Workers,
    /// The [`COPIER`] and the simulated chips. On an NPU, a chip's copies would not use a core.
    Copiers,
}

/// The name of the thread that acts as another client.
pub const COPIER: &str = "copier";

/// Dropping this unpins the threads.
pub struct Pinned {
    allowed: CpuSet,
    processes: Vec<u32>,
}

impl Pinned {
    /// Pins this process and `others`. Does nothing on a single core.
    pub fn new(apart: Apart, others: &[u32]) -> Result<Option<Self>> {
        let (allowed, own) = (sched_getaffinity(None)?, std::process::id());
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let Some((first, second)) = cores.next().zip(cores.next()) else { return Ok(None) };
        let pinned = Self { allowed, processes: [&[own], others].concat() };
        pinned.set_affinity(|process, name| {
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

    fn set_affinity(&self, cores_of: impl Fn(u32, &str) -> CpuSet) -> Result<()> {
        for &process in &self.processes {
            // A thread may end during the listing.
            for thread in Process::new(process.cast_signed())?.tasks()?.flat_map(|it| it?.stat()) {
                match sched_setaffinity(Pid::from_raw(thread.pid), &cores_of(process, &thread.comm))
                {
                    Err(rustix::io::Errno::SRCH) => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // This fails only if a process has ended, and the next job reports that.
        let _ = self.set_affinity(|_, _| self.allowed);
    }
}
