//! What is wrong with a chip, and whether it takes new work.
//!
//! | State | Begins | Refuses | Ends |
//! | --- | --- | --- | --- |
//! | Failed | An open fails | Opens, after the first retry | An open and a probe succeed |
//! | Lost | A probe of the open chip fails | Everything | It is emptied and closed, and then retried as a failed chip |
//! | Stuck | One of its threads stays in a driver call | Everything | That call returns |

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use npud_proto::v1::DeviceState;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::error::{Because, Error, Reason, Result};
use crate::metrics;

/// The first retry is immediate. The pause then doubles each time, between these two bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Health {
    device: u32,
    /// With keepers a reset costs no set, so the chip is probed after any error from CANN.
    suspects_any_code: bool,
    /// Whether the chip is lost or stuck. A command takes the lock only if this is set.
    unusable: AtomicBool,
    record: Mutex<Record>,
    became_stuck: Notify,
    /// Wakes the chip's monitor.
    pub(super) needs_check: Notify,
}

struct Record {
    failure: Option<Trouble>,
    stuck: Option<Trouble>,
    /// An error that may mean that this chip is lost. In a copy, it may also concern the other chip.
    suspicion: Option<Error>,
    retry_time: Instant,
    pause: Duration,
    drained: bool,
    resetting: bool,
}

#[derive(Clone)]
pub struct Trouble {
    pub state: DeviceState,
    /// The first error.
    pub error: Error,
    pub since: SystemTime,
}

impl Health {
    pub(super) fn new(device: u32, suspects_any_code: bool) -> Arc<Self> {
        Arc::new(Self {
            device,
            suspects_any_code,
            unusable: AtomicBool::new(false),
            record: Mutex::new(Record {
                failure: None,
                stuck: None,
                suspicion: None,
                retry_time: Instant::now(),
                pause: Duration::ZERO,
                drained: false,
                resetting: false,
            }),
            became_stuck: Notify::new(),
            needs_check: Notify::new(),
        })
    }

    pub fn trouble(&self) -> Option<Trouble> {
        let record = self.record.lock();
        record.stuck.as_ref().or(record.failure.as_ref()).cloned()
    }

    pub fn is_drained(&self) -> bool {
        self.record.lock().drained
    }

    pub fn set_drained(&self, drained: bool) {
        self.record.lock().drained = drained;
        self.needs_check.notify_one();
    }

    /// Fails if the objects on the chip cannot be used.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if !self.unusable.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.trouble().map_or(Ok(()), |trouble| Err(trouble.error))
    }

    pub fn check_not_stuck(&self) -> Result<()> {
        if !self.unusable.load(Ordering::Acquire) {
            return Ok(());
        }
        self.record.lock().stuck.as_ref().map_or(Ok(()), |stuck| Err(stuck.error.clone()))
    }

    /// Fails if nothing new may be put on the chip.
    pub fn check_accepts_work(&self) -> Result<()> {
        self.check()?;
        let record = self.record.lock();
        let (reason, state) = match &record.failure {
            _ if record.resetting => (Reason::DeviceUnavailable, "is being reset"),
            _ if record.drained => {
                (Reason::DeviceDrained, "has been drained, and takes nothing new")
            }
            // A caller makes only the first retry, or waits for it. The monitor makes the later ones.
            Some(failure) if record.pause > SHORTEST_PAUSE => return Err(failure.error.clone()),
            _ => return Ok(()),
        };
        let message = format!("device {} {state}", self.device);
        Err(reason.because(message).with("device", self.device))
    }

    /// Fails if only the monitor may try to open the chip now.
    pub(super) fn check_may_open(&self) -> Result<()> {
        self.check()?;
        let record = self.record.lock();
        let failure = record.failure.as_ref().filter(|_| record.pause > SHORTEST_PAUSE);
        failure.map_or(Ok(()), |failure| Err(failure.error.clone()))
    }

    /// Waits for an answer from one of the chip's threads, and fails if the chip gets stuck first.
    pub fn unless_stuck<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        answer: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let health = self.clone();
        async move {
            tokio::select! {
                biased;
                answer = answer => answer,
                error = health.stuck() => Err(error),
            }
        }
    }

    /// Waits until the chip is stuck, and returns the error for the work that it has accepted.
    pub async fn stuck(&self) -> Error {
        loop {
            let became_stuck = self.became_stuck.notified();
            if let Err(error) = self.check_not_stuck() {
                return error.with("still_running", true);
            }
            became_stuck.await;
        }
    }

    /// Asks the monitor to probe the chip, if `error` is one that a lost chip gives.
    pub fn suspect(&self, error: &Error) {
        let is_suspicious = error.reason() == Reason::DeviceUnavailable
            || (self.suspects_any_code && error.is_from_cann());
        if is_suspicious && !self.unusable.load(Ordering::Relaxed) {
            self.record.lock().suspicion.get_or_insert_with(|| error.clone());
            self.needs_check.notify_one();
        }
    }

    pub(super) fn take_suspicion(&self) -> Option<Error> {
        self.record.lock().suspicion.take()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.record.lock().failure.is_some()
    }

    pub(super) fn is_lost(&self) -> bool {
        self.record.lock().is_lost()
    }

    /// A drained chip is retried only if it still `has_memory`.
    pub(super) fn retry_is_due(&self, has_memory: bool) -> bool {
        let record = self.record.lock();
        record.failure.is_some()
            && (has_memory || !record.drained)
            && !record.resetting
            && record.retry_time <= Instant::now()
    }

    pub(super) fn note_lost(&self, error: Error) {
        self.change(|record| record.failure = Some(self.begin(DeviceState::Lost, error)));
    }

    pub(super) fn note_failed_open(&self, error: &Error) {
        self.change(|record| {
            record.failure.get_or_insert_with(|| self.begin(DeviceState::Failed, error.clone()));
            record.retry_time = Instant::now() + record.pause;
            record.pause = (2 * record.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        });
    }

    pub(super) fn note_opened(&self) {
        self.change(|record| {
            (record.suspicion, record.pause) = (None, Duration::ZERO);
            if record.failure.take().is_some() {
                tracing::info!(device = self.device, "recovered");
            }
        });
    }

    /// `cause` is present while a thread is stuck.
    pub(super) fn note_stuck(&self, cause: Option<&str>) {
        self.change(|record| match (cause, &record.stuck) {
            (Some(cause), None) => {
                let message = format!("device {} is stuck: {cause}", self.device);
                let error = Reason::DeviceStuck.because(message);
                record.stuck = Some(self.begin(DeviceState::Stuck, error));
            }
            (None, Some(_)) => {
                record.stuck = None;
                tracing::info!(device = self.device, "is no longer stuck");
            }
            _ => {}
        });
        if cause.is_some() {
            self.became_stuck.notify_waiters();
        }
    }

    /// The chip accepts no new work until the guard is dropped.
    pub fn begin_reset(self: &Arc<Self>) -> Result<Resetting> {
        self.check_not_stuck()
            .map_err(|error| error.during("only a restart of the daemon can reset this chip"))?;
        if std::mem::replace(&mut self.record.lock().resetting, true) {
            let message = format!("device {} is being reset already", self.device);
            return Err(Reason::Resetting.because(message));
        }
        Ok(Resetting(self.clone()))
    }

    fn change(&self, change: impl FnOnce(&mut Record)) {
        let mut record = self.record.lock();
        change(&mut record);
        self.unusable.store(record.stuck.is_some() || record.is_lost(), Ordering::SeqCst);
    }

    fn begin(&self, state: DeviceState, error: Error) -> Trouble {
        tracing::error!(device = self.device, state = state.word(), %error, "out of service");
        let labels = [&self.device.to_string(), state.word()];
        metrics::DEVICE_FAILURES.with_label_values(&labels).inc();
        Trouble { state, error: error.with("device", self.device), since: SystemTime::now() }
    }
}

impl Record {
    fn is_lost(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.state == DeviceState::Lost)
    }
}

pub struct Resetting(Arc<Health>);

impl Drop for Resetting {
    fn drop(&mut self) {
        self.0.record.lock().resetting = false;
    }
}
