//! One word of shared memory for each open import. The exporter uses the word to unmap the
//! importer, and to see that the importer has closed. The other process need not be running.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::memory::{Arena, PERMITS};

const FREE: u64 = 0;
const REVOKED: u64 = 1 << 63;

#[derive(Clone)]
pub(crate) struct Permit {
    pub arena: Arc<Arena>,
    /// Never 0 and never reused. It selects the word, and is the word's value while the permit is
    /// valid.
    pub number: usize,
}

impl Permit {
    pub fn issue(arena: &Arc<Arena>, last_number: &mut usize) -> Option<Self> {
        (0..PERMITS).find_map(|_| {
            *last_number += 1;
            let (arena, number) = (arena.clone(), *last_number);
            let word = arena.permit(number);
            word.compare_exchange(FREE, number as u64, SeqCst, SeqCst).ok()?;
            Some(Self { arena, number })
        })
    }

    fn word(&self) -> u64 {
        self.arena.permit(self.number).load(SeqCst)
    }

    fn replace(&self, value: u64) {
        let ours = |word| (word & !REVOKED == self.number as u64).then_some(value);
        let _ = self.arena.permit(self.number).fetch_update(SeqCst, SeqCst, ours);
    }

    pub fn is_valid(&self) -> bool {
        self.word() == self.number as u64
    }

    pub fn is_held(&self) -> bool {
        self.word() & !REVOKED == self.number as u64
    }

    pub fn revoke(&self) {
        self.replace(self.number as u64 | REVOKED);
    }

    pub fn release(&self) {
        self.replace(FREE);
    }
}
