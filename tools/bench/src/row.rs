//! The definition of a row, and the results of measuring it.

use std::fmt;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::pinning::Pinned;
use crate::rig::Rig;
use crate::samples::{Samples, Summary};

pub struct Row {
    pub name: &'static str,
    pub unit: &'static str,
    pub what: &'static str,
    pub floor: &'static str,
    pub target: Option<Target>,
}

pub const fn row(name: &'static str, unit: &'static str, floor: &'static str) -> Row {
    Row { name, unit, floor, what: "", target: None }
}

impl Row {
    pub const fn what(self, what: &'static str) -> Self {
        Self { what, ..self }
    }

    pub const fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    RatioAtMost(f64),
    RatioAtLeast(f64),
    ValueUnder(f64),
}

impl Target {
    pub fn is_met_by(self, figures: &Figures) -> bool {
        !figures.floor_is_too_slow
            && match self {
                Self::RatioAtMost(most) => figures.ratio() <= most,
                Self::RatioAtLeast(least) => figures.ratio() >= least,
                Self::ValueUnder(limit) => figures.value.value < limit,
            }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RatioAtMost(most) => write!(formatter, "ratio <= {most}"),
            Self::RatioAtLeast(least) => write!(formatter, "ratio >= {least}"),
            Self::ValueUnder(limit) => write!(formatter, "value < {limit}"),
        }
    }
}

/// Returns the figures of each of a job's rows, in order. Without a kernel, a job may leave out
/// its last rows, which are then reported as skipped.
type Measure = fn(&Rig) -> LocalBoxFuture<'_, Result<Vec<Figures>>>;

/// Rows that are measured together.
pub struct Job {
    pub rows: &'static [Row],
    pub measure: Measure,
    /// Set for a job that leaves the simulator's launches slowed down.
    pub runs_last: bool,
}

pub const fn job(rows: &'static [Row], measure: Measure) -> Job {
    Job { rows, measure, runs_last: false }
}

pub const fn last_job(rows: &'static [Row], measure: Measure) -> Job {
    Job { rows, measure, runs_last: true }
}

#[derive(Clone)]
pub struct Figures {
    pub value: Summary,
    pub floor: Summary,
    pub note: Option<String>,
    /// A slow floor makes the ratio look too good, so the target then counts as missed.
    pub floor_is_too_slow: bool,
    pub is_pinned: bool,
}

impl Figures {
    pub fn new(value: impl Into<Summary>, floor: impl Into<Summary>) -> Self {
        Self {
            value: value.into(),
            floor: floor.into(),
            note: None,
            floor_is_too_slow: false,
            is_pinned: false,
        }
    }

    pub fn medians(value: &Samples, floor: &Samples) -> Self {
        Self::new(value.median(), floor.median())
    }

    pub fn noting(self, note: String) -> Self {
        Self { note: Some(note), ..self }
    }

    pub fn pinned_by(self, pinned: &Option<Pinned>) -> Self {
        Self { is_pinned: pinned.is_some(), ..self }
    }

    pub fn ratio(&self) -> f64 {
        self.value.value / self.floor.value
    }
}

#[derive(Clone)]
pub enum Outcome {
    Measured(Figures),
    Skipped(&'static str),
    Failed(String),
}

/// A job returns this error, with the reason, if it cannot run on this host.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skipped(pub &'static str);

#[cfg(test)]
mod tests {
    use super::{Figures, Target};

    #[test]
    fn a_target_is_judged_in_its_own_direction_and_never_against_a_slow_floor() {
        let half = Figures::new(5.0, 10.0);
        let met = [Target::RatioAtMost(0.5), Target::RatioAtLeast(0.5), Target::ValueUnder(6.0)];
        let missed = [Target::RatioAtMost(0.4), Target::RatioAtLeast(0.6), Target::ValueUnder(5.0)];
        assert_eq!(met.map(|target| target.is_met_by(&half)), [true; 3]);
        assert_eq!(missed.map(|target| target.is_met_by(&half)), [false; 3]);
        assert!(!met[0].is_met_by(&Figures { floor_is_too_slow: true, ..half }));
    }
}
