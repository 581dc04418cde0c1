//! Closing. Python may keep an object indefinitely, so the client crate's handles live in slots. A
//! slot can be emptied by itself, or together with all other slots of its client.

use std::sync::{Arc, Weak};
use std::time::Duration;

use npud_client::ErrorKind;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::convert::output::Outcome;
use crate::error::{Failure, Result};
use crate::runtime::call::Call;
use crate::runtime::process::ProcessLocal;

/// A close waits this long for the calls that it has ended. Their event loop may not be running.
const CALLS_TIMEOUT: Duration = Duration::from_secs(1);

/// One connection's slots and calls.
#[derive(Clone, Default)]
pub struct Session {
    closed: CancellationToken,
    slots: Arc<Mutex<Vec<Weak<dyn Empty>>>>,
}

trait Empty: Send + Sync {
    fn empty(&self);
}

struct Cell<T> {
    value: Mutex<Option<T>>,
    /// These hold clones of the value, and so must be emptied with it.
    dependents: Mutex<Vec<Weak<dyn Empty>>>,
}

impl<T> Cell<T> {
    fn take(&self) -> Option<T> {
        empty_all(&self.dependents);
        self.value.lock().take()
    }
}

impl<T: Send> Empty for Cell<T> {
    fn empty(&self) {
        drop(self.take());
    }
}

fn empty_all(list: &Mutex<Vec<Weak<dyn Empty>>>) {
    let cells = std::mem::take(&mut *list.lock());
    cells.iter().filter_map(Weak::upgrade).for_each(|cell| cell.empty());
}

/// Adds a cell to a list. Before the list grows, this removes the cells that have been dropped.
fn add_to(list: &Mutex<Vec<Weak<dyn Empty>>>, cell: Weak<dyn Empty>) {
    let mut cells = list.lock();
    if cells.len() == cells.capacity() {
        cells.retain(|cell| cell.strong_count() > 0);
        let live = cells.len();
        cells.reserve(live);
    }
    cells.push(cell);
}

impl Session {
    /// `what` names the value in errors.
    pub fn slot<T: Send + 'static>(&self, what: &'static str, value: T) -> Slot<T> {
        let cell = Arc::new(Cell { value: Mutex::new(Some(value)), dependents: Mutex::default() });
        add_to(&self.slots, Arc::downgrade(&cell) as _);
        if self.closed.is_cancelled() {
            cell.empty();
        }
        let (session, closed) = (self.clone(), self.closed.child_token());
        let calls = watch::Sender::new(());
        Slot(Arc::new(ProcessLocal::new(Contents { session, closed, calls, what, cell })))
    }

    /// Returns a command's result if the result has arrived, even after the client is closed.
    pub async fn result<T>(
        &self,
        command: impl Future<Output = npud_client::Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            result = command => result.map_err(|error| match error.kind() {
                ErrorKind::Cancelled | ErrorKind::Unavailable if self.closed.is_cancelled() => {
                    Failure::Closed("client")
                }
                _ => error.into(),
            }),
            () = self.closed.cancelled() => Err(Failure::Closed("client")),
        }
    }

    fn closed_error(&self, what: &'static str) -> Failure {
        Failure::Closed(if self.closed.is_cancelled() { "client" } else { what })
    }

    /// Ends the session's calls, and drops the values in its slots.
    pub fn close(&self) {
        self.closed.cancel();
        empty_all(&self.slots);
    }
}

#[derive(Clone)]
pub struct Slot<T>(Arc<ProcessLocal<Contents<T>>>);

struct Contents<T> {
    session: Session,
    /// Ends the slot's calls. Their clones of the value would delay its release.
    closed: CancellationToken,
    /// Each call has a receiver, for as long as it has its clone.
    calls: watch::Sender<()>,
    what: &'static str,
    cell: Arc<Cell<T>>,
}

impl<T: Clone + Send + 'static> Slot<T> {
    pub fn session(&self) -> Result<Session> {
        Ok(self.0.get()?.session.clone())
    }

    pub fn get(&self) -> Result<T> {
        let Contents { session, what, cell, .. } = self.0.get()?;
        cell.value.lock().clone().ok_or_else(|| session.closed_error(what))
    }

    /// Empties the slot, but lets its calls continue. Returns `None` in a forked child.
    pub fn take(&self) -> Option<T> {
        self.0.get().ok()?.cell.take()
    }

    /// Empties `dependent` whenever this slot is emptied.
    pub fn add_dependent<D: Send + 'static>(&self, dependent: &Slot<D>) -> Result<()> {
        add_to(&self.0.get()?.cell.dependents, Arc::downgrade(&dependent.0.get()?.cell) as _);
        Ok(())
    }

    /// Ends `work` early if this slot or its client is closed.
    pub fn while_open<F, R>(
        &self,
        work: F,
    ) -> Result<impl Future<Output = Result<R>> + use<T, F, R>>
    where
        F: Future<Output = Result<R>>,
    {
        let Contents { session, closed, calls, what, .. } = self.0.get()?;
        let running = calls.subscribe();
        let (session, closed, what) = (session.clone(), closed.clone(), *what);
        Ok(async move {
            let outcome = closed.run_until_cancelled(work).await;
            drop(running);
            // If closing caused the failure, report that the object was closed.
            let outcome = outcome.filter(|outcome| outcome.is_ok() || !closed.is_cancelled());
            outcome.unwrap_or_else(|| Err(session.closed_error(what)))
        })
    }

    /// Runs `work` on the value, for as long as the slot is open.
    pub fn call<F, R>(&self, work: impl FnOnce(T) -> F) -> Result<Call>
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: Outcome,
    {
        self.make(|value, _| work(value))
    }

    /// Like `call`, for work whose result needs a new slot.
    pub fn make<F, R>(&self, work: impl FnOnce(T, Session) -> F) -> Result<Call>
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: Outcome,
    {
        Ok(Call::new(self.while_open(work(self.get()?, self.session()?))?))
    }

    /// Empties the slot, ends its calls, and waits for `release`. If the daemon has exited, the
    /// object counts as released.
    pub fn close<F>(&self, release: impl FnOnce(T) -> F) -> Call
    where
        F: Future<Output = npud_client::Result<()>> + Send + 'static,
    {
        self.0.get().iter().for_each(|contents| contents.closed.cancel());
        let calls = self.0.get().ok().map(|contents| contents.calls.clone());
        let release = self.take().map(release);
        Call::new(async {
            let Some((release, calls)) = release.zip(calls) else { return Ok(()) };
            if !calls.is_closed() {
                let _ = tokio::time::timeout(CALLS_TIMEOUT, calls.closed()).await;
            }
            match release.await {
                Err(error) if error.kind() != ErrorKind::Unavailable => Err(error.into()),
                _ => Ok(()),
            }
        })
    }

    /// Empties the slot. The client crate releases the object before the next call.
    pub fn discard(&self) -> Call {
        self.close(|_| async { Ok(()) })
    }
}
