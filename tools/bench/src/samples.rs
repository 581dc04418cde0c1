//! Timing, and the statistics of one side of a row.

use std::time::Instant;

use anyhow::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub value: f64,
    pub p50: f64,
    /// The slow tail. For a rate, this is the rate that 99% of the samples reach.
    pub p99: f64,
}

impl From<f64> for Summary {
    fn from(value: f64) -> Self {
        Self { value, p50: value, p99: value }
    }
}

/// The samples of each turn. The first turn is a warm-up, and does not count.
#[derive(Default)]
pub struct Samples {
    turns: Vec<Vec<f64>>,
    are_rates: bool,
}

pub async fn microseconds(work: impl Future<Output = Result<()>>) -> Result<f64> {
    let start = Instant::now();
    work.await?;
    Ok(start.elapsed().as_secs_f64() * 1e6)
}

impl Samples {
    pub fn push(&mut self, turn: impl Into<Vec<f64>>) {
        self.turns.push(turn.into());
    }

    /// Adds a turn of `count` runs, each timed in microseconds.
    pub async fn time(
        &mut self,
        count: usize,
        mut work: impl AsyncFnMut() -> Result<()>,
    ) -> Result<()> {
        let mut times = Vec::with_capacity(count);
        for _ in 0..count {
            times.push(microseconds(work()).await?);
        }
        self.push(times);
        Ok(())
    }

    /// Adds a turn of one run, measured in `units` per second.
    pub async fn rate<T>(
        &mut self,
        units: f64,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        let output = work.await?;
        let rate = units / start.elapsed().as_secs_f64();
        self.push([rate]);
        self.are_rates = true;
        Ok(output)
    }

    /// Subtracts the median of each turn of `other` from the samples of the same turn.
    pub fn less(&self, other: &Self) -> Self {
        let less = |(own, other): (&Vec<f64>, &Vec<f64>)| {
            let median = percentile(other.clone(), 50);
            own.iter().map(|sample| sample - median).collect()
        };
        Self { turns: self.turns.iter().zip(&other.turns).map(less).collect(), are_rates: false }
    }

    pub fn divided_by(&self, divisor: f64) -> Self {
        let divide = |turn: &Vec<f64>| turn.iter().map(|sample| sample / divisor).collect();
        Self { turns: self.turns.iter().map(divide).collect(), ..*self }
    }

    /// A summary whose value is the median of the turns' medians.
    pub fn median(&self) -> Summary {
        let counted = self.turns.get(1..).unwrap_or_default();
        let medians = counted.iter().map(|turn| percentile(turn.clone(), 50));
        Summary {
            value: percentile(medians.collect(), 50),
            p50: percentile(counted.concat(), 50),
            p99: percentile(counted.concat(), if self.are_rates { 1 } else { 99 }),
        }
    }

    /// A summary whose value is the p99.
    pub fn tail(&self) -> Summary {
        let summary = self.median();
        Summary { value: summary.p99, ..summary }
    }
}

/// Uses the nearest-rank method.
fn percentile(mut samples: Vec<f64>, percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    let rank = (samples.len() * percent).div_ceil(100);
    samples.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::{Samples, Summary};

    fn samples(turns: &[&[f64]]) -> Samples {
        Samples { turns: turns.iter().map(|turn| turn.to_vec()).collect(), are_rates: false }
    }

    #[test]
    fn the_first_turn_does_not_count_and_the_tail_is_the_slow_one() {
        let mut seen = samples(&[&[900.0], &[1.0, 2.0, 50.0], &[3.0], &[4.0, 5.0, 6.0]]);
        assert_eq!(seen.median(), Summary { value: 3.0, p50: 4.0, p99: 50.0 });
        assert_eq!(seen.tail().value, 50.0);
        seen.are_rates = true;
        assert_eq!(seen.median().p99, 1.0);
    }

    #[test]
    fn added_time_is_taken_turn_by_turn() {
        let through = samples(&[&[0.0], &[11.0], &[102.0], &[33.0]]);
        let direct = samples(&[&[0.0], &[10.0], &[100.0], &[30.0]]);
        assert_eq!(through.less(&direct).median(), Summary { value: 2.0, p50: 2.0, p99: 3.0 });
    }
}
