//! A stream's order, and its faults.
//!
//! Most steps go straight into the daemon's stream, on the caller's thread. A step that needs this
//! process at its turn starts a *backlog*. A background task then runs it and the steps behind it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use npud_client::Event;
use npud_shim::{Failure, Result, code, failure};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;

use super::step::Step;
use crate::codes::{OrCode, from_daemon, is_lasting};
use crate::session::{call, wait, wait_until};

/// CANN's streams also block their callers at about this many tasks.
const BACKLOG_STEPS: usize = 2048;

/// Ends when the stream has reached a point, or with the reason why it never will. The value says
/// whether the daemon's stream has continued after a kernel's fault.
pub type Marker = BoxFuture<'static, Result<bool>>;

/// What the streams of a context share. After one of them was set to stop on a failure, a fault
/// fails them all for good.
#[derive(Default)]
pub struct Health(Mutex<(bool, Option<Failure>)>);

impl Health {
    pub fn stop_on_failure(&self) {
        self.0.lock().0 = true;
    }

    pub fn note(&self, fault: &Failure) {
        if let (true, poison @ None) = &mut *self.0.lock() {
            *poison = Some(fault.clone());
        }
    }

    pub fn check(&self) -> Result {
        self.0.lock().1.clone().map_or(Ok(()), Err)
    }

    /// The context's events outlive it, and work again.
    pub fn forget(&self) {
        *self.0.lock() = Default::default();
    }
}

pub struct Queue {
    pub(super) remote: npud_client::Stream,
    pub health: Arc<Health>,
    state: Mutex<State>,
    has_room: Notify,
    /// Only one thread at a time clears a failure.
    recovering: Mutex<()>,
}

#[derive(Default)]
struct State {
    backlog: VecDeque<Step>,
    runner: Option<JoinHandle<()>>,
    aborts: u64,
    /// The task is in a step other than a marker. Such a step may not have reached the daemon yet.
    is_in_step: bool,
    /// A kernel's fault from before the stream's mode changed.
    passed_fault: Option<Failure>,
    /// Later work is dropped until a synchronization has reported this.
    fault: Option<Failure>,
}

fn aborted<Cause>(_: Cause) -> Failure {
    failure!(RT_STREAM_ABORT, "the stream was aborted")
}

impl Queue {
    pub(super) fn new(remote: npud_client::Stream, health: Arc<Health>) -> Arc<Self> {
        let (state, has_room, recovering) = Default::default();
        Arc::new(Self { remote, health, state, has_room, recovering })
    }

    /// As in CANN, only a synchronization reports a fault, unless the fault cannot be cleared.
    fn check_usable(&self) -> Result {
        self.health.check()?;
        self.state.lock().fault.as_ref().filter(|it| is_lasting(it)).cloned().map_or(Ok(()), Err)
    }

    pub async fn submit(self: &Arc<Self>, step: Step) -> Result {
        self.check_usable()?;
        loop {
            let has_room = {
                let mut state = self.state.lock();
                if state.runner.is_none() && !step.needs_this_process(self) {
                    break;
                }
                if state.backlog.len() < BACKLOG_STEPS {
                    state.backlog.push_back(step);
                    let aborts = state.aborts;
                    state
                        .runner
                        .get_or_insert_with(|| tokio::spawn(self.clone().run_backlog(aborts)));
                    return Ok(());
                }
                self.has_room.notified()
            };
            has_room.await;
        }
        self.run(step).await.or_else(|_| self.check_usable())
    }

    async fn run_backlog(self: Arc<Self>, aborts: u64) {
        let next = || {
            let mut state = self.state.lock();
            // After an abort, the backlog belongs to another task.
            let step = (state.aborts == aborts).then(|| state.backlog.pop_front())?;
            // A marker's waiter may ask whether the stream is idle before this task comes back.
            state.is_in_step = !matches!(step, None | Some(Step::Mark(..) | Step::Keep(_)));
            if step.is_none() {
                state.runner = None;
            }
            step
        };
        while let Some(step) = next() {
            self.has_room.notify_waiters();
            let _ = self.run(step).await;
        }
    }

    async fn run(&self, step: Step) -> Result {
        if !step.outlives_a_fault() && self.state.lock().fault.is_some() {
            return Ok(());
        }
        step.run(self).await.inspect_err(|fault| self.note(fault))
    }

    fn note(&self, fault: &Failure) {
        if fault.code != code::RT_STREAM_ABORT {
            self.health.note(fault);
            self.state.lock().fault.get_or_insert_with(|| fault.clone());
        }
    }

    /// Marks the end of what the daemon has been sent, and records `event` there.
    pub(super) async fn mark_now(&self, event: Option<&Event>) -> Marker {
        let fault = self.state.lock().fault.clone();
        if let Some(event) = event {
            // This is ready at once if nothing was recorded, so that no stream waits for the event.
            let recorded = match fault {
                None => self.remote.record_and_watch(event).await.or_code(),
                Some(fault) => Err(fault),
            };
            return Box::pin(async { recorded?.await.or_code().map(|()| false) });
        }
        let pending = self.remote.queue_fault_check().await;
        Box::pin(async move {
            let has_passed_a_fault = pending.or_code()?.await.or_code()?;
            fault.map_or(Ok(has_passed_a_fault), Err)
        })
    }

    /// Queues a marker. The result ends when the marker has left the backlog.
    pub async fn mark(
        self: &Arc<Self>,
        event: Option<Event>,
    ) -> Result<impl Future<Output = Result<Marker>> + use<>> {
        let (reply, marker) = oneshot::channel();
        self.submit(Step::Mark(event, reply)).await?;
        Ok(marker.map(|marker| marker.map_err(aborted)))
    }

    /// Waits for everything that has been submitted.
    pub async fn reach_end(self: &Arc<Self>) -> Result<bool> {
        self.mark(None).await?.await?.await
    }

    /// Keeps `value` until everything that has been submitted has ended. This never waits, and it
    /// works in a context that has failed.
    pub fn keep_until_done(&self, value: Arc<dyn Send + Sync>) {
        match &mut *self.state.lock() {
            State { runner: Some(_), backlog, .. } => backlog.push_back(Step::Keep(value)),
            _ => self.remote.keep_until_done(value),
        }
    }

    /// Reports the stream's fault, and then lets it take work again.
    pub fn synchronize(self: &Arc<Self>, deadline: Option<Instant>) -> Result {
        match wait_until(deadline, self.reach_end()) {
            Ok(Some(has_passed_a_fault)) => {
                if has_passed_a_fault {
                    call(self.set_fault_mode(None))?;
                }
                let passed = self.state.lock().passed_fault.take();
                passed
                    .inspect(|fault| self.health.note(fault))
                    .map_or_else(|| self.health.check(), Err)
            }
            Ok(None) => {
                Err(failure!(RT_STREAM_SYNC_TIMEOUT, "the stream is still busy after the timeout"))
            }
            Err(fault) => {
                self.note(&fault);
                if fault.code != code::RT_STREAM_ABORT && !is_lasting(&fault) {
                    let _recovering = self.recovering.lock();
                    self.clear_fault();
                }
                Err(fault)
            }
        }
    }

    /// Also fetches the fault that the daemon's stream has passed, for the next synchronization.
    pub(super) async fn set_fault_mode(&self, continues: Option<bool>) -> Result {
        let passed = self.remote.set_fault_mode(continues).await.or_code()?;
        passed
            .into_iter()
            .for_each(|fault| self.state.lock().passed_fault = Some(from_daemon(fault)));
        Ok(())
    }

    /// `aclrtStreamAbort`, which also forgets a fault that the stream has passed.
    pub fn abort_and_forget(&self) -> Result {
        self.abort();
        call(self.set_fault_mode(None)).map(|()| self.state.lock().passed_fault = None)
    }

    fn clear_fault(&self) {
        let mut state = self.state.lock();
        self.remote.acknowledge();
        state.fault = None;
    }

    /// Waits until the stream has no work that could still run.
    pub fn finish(self: &Arc<Self>) {
        // Any error that ends the wait early has also ended the work.
        let _ = wait(self.reach_end());
    }

    pub fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.backlog.iter().all(|step| matches!(step, Step::Keep(_)))
            && !state.is_in_step
            && self.remote.is_idle()
    }

    /// `aclrtStreamQuery`
    pub fn query(&self) -> Result<bool> {
        let is_idle = self.is_idle();
        self.remote.failure().now_or_never().map(from_daemon).inspect(|fault| self.note(fault));
        self.check_usable().map(|()| is_idle)
    }

    /// Stops the running work, and drops the rest.
    pub fn abort(&self) {
        let _recovering = self.recovering.lock();
        let mut state = self.state.lock();
        (state.aborts, state.is_in_step) = (state.aborts + 1, false);
        let (backlog, runner) = (std::mem::take(&mut state.backlog), state.runner.take());
        drop(state);
        self.has_room.notify_waiters();
        let _ = wait(async {
            if let Some(runner) = runner {
                runner.abort();
                // The task may be writing to the program's memory.
                let _ = runner.await;
            }
            if !self.remote.is_idle() {
                self.remote.cancel().await;
            }
            Ok(())
        });
        self.clear_fault();
        // It may hold memory that the stopped work has used.
        drop(backlog);
    }
}
