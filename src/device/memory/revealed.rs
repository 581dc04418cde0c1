//! Buffers whose addresses a lease knows. Any of its launches may use them, without naming them.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::buffer::Buffer;
use crate::error::{Because, Reason, Result};

/// The time between two frees. A launch holds the era that it began in, and so every buffer that
/// has been freed since. That costs a launch one reference, however many buffers there are.
#[derive(Default)]
pub struct Era {
    /// The buffer whose free ended this era, and the era that followed.
    end: OnceLock<(Arc<Buffer>, Arc<Era>)>,
}

impl Drop for Era {
    /// This loops, because a recursive drop of a long chain would overflow the stack.
    fn drop(&mut self) {
        let mut end = self.end.take();
        while let Some(mut next) = end.and_then(|(_, next)| Arc::into_inner(next)) {
            end = next.end.take();
        }
    }
}

/// One lease's revealed buffers.
#[derive(Default)]
pub struct Revealed(Mutex<State>);

#[derive(Default)]
struct State {
    era: Arc<Era>,
    has_lease_ended: bool,
}

impl Revealed {
    /// Returns what a new launch must hold. A launch that races with the end of its lease is refused,
    /// because its buffers may already be gone.
    pub fn hold(&self) -> Result<Arc<Era>> {
        match &*self.0.lock() {
            State { era, has_lease_ended: false } => Ok(era.clone()),
            _ => Err(Reason::LeaseEnded.because("the lease has ended")),
        }
    }

    /// Keeps a buffer that has lost its handle, until the launches that began earlier have ended.
    pub fn retire(&self, buffer: Arc<Buffer>, has_lease_ended: bool) {
        let mut state = self.0.lock();
        state.has_lease_ended |= has_lease_ended;
        let ended = std::mem::take(&mut state.era);
        let _ = ended.end.set((buffer, state.era.clone()));
        // The buffer may be released now, which takes other locks.
        drop(state);
    }
}
