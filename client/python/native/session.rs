//! Closing. Python keeps objects for as long as it likes, so the client crate's handles live in
//! slots that can be emptied: one at a time, or all with their client.

use std::sync::{Arc, Weak};

use npud_client::ErrorKind;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::call::Call;
use crate::error::{Failure, Result};
use crate::output::Outcome;
use crate::process::Uninherited;

/// One connection's slots and calls.
#[derive(Clone, Default)]
pub struct Session {
    closed: CancellationToken,
    slots: Arc<Mutex<Vec<Weak<dyn Empty>>>>,
}

trait Empty: Send + Sync {
    fn empty(&self);
}

impl<T: Send> Empty for Mutex<Option<T>> {
    fn empty(&self) {
        let value = self.lock().take();
        drop(value);
    }
}

impl Session {
    /// `what` names the value in errors.
    pub fn slot<T: Send + 'static>(&self, what: &'static str, value: T) -> Slot<T> {
        let cell = Arc::new(Mutex::new(Some(value)));
        let mut slots = self.slots.lock();
        if slots.len() == slots.capacity() {
            slots.retain(|slot| slot.strong_count() > 0);
            let live = slots.len();
            slots.reserve(live);
        }
        slots.push(Arc::downgrade(&cell) as _);
        if self.closed.is_cancelled() {
            cell.empty();
        }
        let (session, closed) = (self.clone(), self.closed.child_token());
        Slot(Arc::new(Uninherited::new(Contents { session, closed, what, cell })))
    }

    /// A command's result if it has arrived, even after the client is closed.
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

    fn blame(&self, what: &'static str) -> Failure {
        Failure::Closed(if self.closed.is_cancelled() { "client" } else { what })
    }

    /// Ends its calls, and drops what its slots hold.
    pub fn close(&self) {
        self.closed.cancel();
        let slots = std::mem::take(&mut *self.slots.lock());
        slots.iter().filter_map(Weak::upgrade).for_each(|slot| slot.empty());
    }
}

#[derive(Clone)]
pub struct Slot<T>(Arc<Uninherited<Contents<T>>>);

struct Contents<T> {
    session: Session,
    /// Ends its calls, whose clones of the value would put off its release.
    closed: CancellationToken,
    what: &'static str,
    cell: Arc<Mutex<Option<T>>>,
}

impl<T: Clone + Send + 'static> Slot<T> {
    pub fn session(&self) -> Result<Session> {
        Ok(self.0.get()?.session.clone())
    }

    pub fn get(&self) -> Result<T> {
        let Contents { session, what, cell, .. } = self.0.get()?;
        cell.lock().clone().ok_or_else(|| session.blame(what))
    }

    /// Lets its calls go on. Gives nothing in a forked child.
    pub fn take(&self) -> Option<T> {
        self.0.get().ok()?.cell.lock().take()
    }

    /// Ends `work` early if this or its client is closed.
    pub fn while_open<F, R>(
        &self,
        work: F,
    ) -> Result<impl Future<Output = Result<R>> + use<T, F, R>>
    where
        F: Future<Output = Result<R>>,
    {
        let Contents { session, closed, what, .. } = self.0.get()?;
        let (session, closed, what) = (session.clone(), closed.clone(), *what);
        Ok(async move {
            let outcome = closed.run_until_cancelled(work).await;
            // A failure that the closing caused is reported as the closing.
            let outcome = outcome.filter(|outcome| outcome.is_ok() || !closed.is_cancelled());
            outcome.unwrap_or_else(|| Err(session.blame(what)))
        })
    }

    /// Work on the value, for as long as it is open.
    pub fn call<F, R>(&self, work: impl FnOnce(T) -> F) -> Result<Call>
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: Outcome,
    {
        self.make(|value, _| work(value))
    }

    /// The same, for work whose result needs a slot.
    pub fn make<F, R>(&self, work: impl FnOnce(T, Session) -> F) -> Result<Call>
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: Outcome,
    {
        Ok(Call::new(self.while_open(work(self.get()?, self.session()?))?))
    }

    /// Empties it, ends its calls, and waits for `release`. What went with the daemon counts as
    /// released.
    pub fn close<F>(&self, release: impl FnOnce(T) -> F) -> Call
    where
        F: Future<Output = npud_client::Result<()>> + Send + 'static,
    {
        self.0.get().iter().for_each(|contents| contents.closed.cancel());
        let release = self.take().map(release);
        Call::new(async {
            let Some(release) = release else { return Ok(()) };
            match release.await {
                Err(error) if error.kind() != ErrorKind::Unavailable => Err(error.into()),
                _ => Ok(()),
            }
        })
    }

    /// Empties it. The client crate tells the daemon in the background.
    pub fn discard(&self) -> Call {
        self.close(|_| async { Ok(()) })
    }
}
