//! Timing, and the table.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

/// The machine's speed drifts, so a row and its floors take turns this many times.
pub const ROUNDS: usize = 7;

/// One side of a row: a figure from each round.
#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, figure: f64) {
        self.0.push(figure);
    }

    /// Adds the median time of `count` runs, in microseconds.
    pub async fn time(
        &mut self,
        count: usize,
        mut work: impl AsyncFnMut() -> Result<()>,
    ) -> Result<()> {
        let mut times = Self::default();
        for _ in 0..count {
            let start = Instant::now();
            work().await?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
        self.push(times.median());
        Ok(())
    }

    /// Adds how many `units` a second one run does.
    pub async fn rate(&mut self, units: f64, work: impl Future<Output = Result<()>>) -> Result<()> {
        let start = Instant::now();
        work.await?;
        self.push(units / start.elapsed().as_secs_f64());
        Ok(())
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() / 2]
    }
}

pub fn print_header() {
    println!("\n{:<36} {:>14} {:>14} {:>8}  floor is", "row", "npud", "floor", "ratio");
}

pub fn print_row(name: &str, unit: &str, value: &Samples, floor: &Samples, floor_name: &str) {
    let (value, floor) = (value.median(), floor.median());
    println!(
        "{name:<36} {value:>9.2} {unit:<4} {floor:>9.2} {unit:<4} {:>8.2}  {floor_name}",
        value / floor
    );
}

/// For a figure that has no floor.
pub fn print_figure(name: &str, unit: &str, value: f64) {
    println!("{name:<36} {value:>9.2} {unit}");
}

pub fn own_cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

pub fn cpu_time_of(pid: u32) -> Result<Duration> {
    let mut nanoseconds = 0;
    for thread in std::fs::read_dir(format!("/proc/{pid}/task"))? {
        // A thread may end meanwhile.
        let counters =
            std::fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
        nanoseconds +=
            counters.split(' ').next().and_then(|running| running.parse().ok()).unwrap_or(0);
    }
    Ok(Duration::from_nanos(nanoseconds))
}
