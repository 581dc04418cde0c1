//! The memory and the CPU time that a process uses.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs::process::Process;

pub fn anonymous_bytes(pid: u32) -> Result<f64> {
    let kib = Process::new(pid.cast_signed())?.status()?.rssanon;
    Ok(kib.context("this kernel reports no RssAnon")? as f64 * 1024.0)
}

/// The percentage of a core that the process uses during the next `period`.
pub async fn cpu_percent(pid: u32, period: Duration) -> Result<f64> {
    let (before, start) = (cpu_time(pid)?, Instant::now());
    tokio::time::sleep(period).await;
    Ok(cpu_time(pid)?.saturating_sub(before).div_duration_f64(start.elapsed()) * 100.0)
}

/// The CPU time of the live threads. It comes from `schedstat`, since `stat` counts whole ticks.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    // This brings the calling thread's own count up to date.
    std::thread::yield_now();
    // A thread may end during the listing.
    let threads = Process::new(pid.cast_signed())?.tasks()?.flatten();
    let nanoseconds = threads.flat_map(|it| it.schedstat()).map(|it| it.sum_exec_runtime).sum();
    ensure!(nanoseconds > 0, "this kernel keeps no schedstat");
    Ok(Duration::from_nanos(nanoseconds))
}
