//! The counters and histograms that grow as the daemon works. Gauges are read when they are asked
//! for, in `broker/admin/gauges.rs`. No label here holds a name that a client chose.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry,
};

use crate::busy::BusyTime;
use crate::error::Error;

/// These bounds are in seconds.
const BUCKETS: [f64; 12] =
    [1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1.0, 10.0, 60.0];
/// Launches come too fast to read the clock for each.
const LAUNCHES_PER_TIMING: u64 = 16;

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::new);

fn register<T: Collector + Clone + 'static>(metric: prometheus::Result<T>) -> T {
    let metric = metric.expect("its name and labels are valid");
    REGISTRY.register(Box::new(metric.clone())).expect("its name is its own");
    metric
}

macro_rules! metrics {
    ($($constant:ident: $kind:ident $name:literal [$($label:literal),*] $help:literal;)*) => {
        $(pub static $constant: LazyLock<$kind> =
            LazyLock::new(|| register($kind::new(metrics!(@$kind $name $help), &[$($label),*])));)*
    };
    (@IntCounterVec $name:literal $help:literal) => { Opts::new($name, $help) };
    (@HistogramVec $name:literal $help:literal) => {
        HistogramOpts::new($name, $help).buckets(BUCKETS.into())
    };
}

metrics! {
    CALLS: IntCounterVec "npud_calls_total" ["method"] "Calls begun";
    CALL_ERRORS: IntCounterVec "npud_call_errors_total" ["method", "reason"] "Calls that failed";
    CALL_DURATION: HistogramVec "npud_call_duration_seconds" ["method"]
        "Time to a call's reply, or to the start of its stream of replies";
    COMMANDS_COMPLETED: IntCounterVec "npud_commands_completed_total" ["device"]
        "Commands completed";
    COMMANDS_DROPPED: IntCounterVec "npud_commands_dropped_total" ["device"]
        "Commands that failed, were cancelled, or were dropped behind a failure";
    COMMAND_DURATION: HistogramVec "npud_command_duration_seconds" ["device"]
        "Time from a worker's taking a command to its completion, sampled";
    STREAM_FAILURES: IntCounterVec "npud_stream_failures_total" ["device", "reason"]
        "Failures of streams with work on them, and of commands with no stream";
    DEVICE_FAILURES: IntCounterVec "npud_device_failures_total" ["device", "state"]
        "Times that a chip was marked failed, lost or stuck";
}

pub static TRACE_RECORDS_DROPPED: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Trace records that a slow subscriber missed";
    register(IntCounter::new("npud_trace_records_dropped_total", help))
});

pub static ACCEPT_ERRORS: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Failed attempts to accept a connection";
    register(IntCounter::new("npud_accept_errors_total", help))
});

pub static LOG_LINES_DROPPED: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Log lines that stderr did not take";
    register(IntCounter::new("npud_log_lines_dropped_total", help))
});

pub fn gather() -> Vec<MetricFamily> {
    LazyLock::force(&LOG_LINES_DROPPED);
    LazyLock::force(&TRACE_RECORDS_DROPPED);
    LazyLock::force(&ACCEPT_ERRORS);
    REGISTRY.gather()
}

/// One chip's series, which are looked up only once.
pub struct ChipMeter {
    pub queued: AtomicU64,
    pub busy: BusyTime,
    pub completed: IntCounter,
    pub dropped: IntCounter,
    pub duration: Histogram,
}

impl ChipMeter {
    pub fn new(device: u32) -> Self {
        let labels = [device.to_string()];
        Self {
            queued: AtomicU64::new(0),
            busy: BusyTime::default(),
            completed: COMMANDS_COMPLETED.with_label_values(&labels),
            dropped: COMMANDS_DROPPED.with_label_values(&labels),
            duration: COMMAND_DURATION.with_label_values(&labels),
        }
    }
}

/// One RPC's series, which are looked up only once.
pub struct Method {
    pub name: &'static str,
    calls: IntCounter,
    duration: Histogram,
    calls_per_timing: u64,
}

impl Method {
    pub fn named(name: &'static str) -> Self {
        Self {
            name,
            calls: CALLS.with_label_values(&[name]),
            duration: CALL_DURATION.with_label_values(&[name]),
            calls_per_timing: if name == "launch" { LAUNCHES_PER_TIMING } else { 1 },
        }
    }

    /// Returns the start time, if this call is one of those that are timed.
    pub fn begin(&self) -> Option<Instant> {
        let is_timed = self.calls.get().is_multiple_of(self.calls_per_timing);
        self.calls.inc();
        is_timed.then(Instant::now)
    }

    pub fn end(&self, began: Option<Instant>, error: Option<&Error>) {
        if let Some(began) = began {
            self.duration.observe(began.elapsed().as_secs_f64());
        }
        if let Some(error) = error {
            CALL_ERRORS.with_label_values(&[self.name, error.reason().as_str()]).inc();
        }
    }
}
