//! One word of shared memory for each open import. The exporter uses the word to unmap the
//! importer, and to see that the importer has closed. The other process need not be running.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::memory::{Arena, PERMITS};

const FREE: u64 = 0;
const REVOKED: u64 = 1 << 63;
/// The importer has a host view, which a revocation alone does not end.
const VIEWED: u64 = 1 << 62;
const NUMBER: u64 = !(REVOKED | VIEWED);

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

    fn update(&self, change: impl Fn(u64) -> u64) {
        let ours = |word| (word & NUMBER == self.number as u64).then(|| change(word));
        let _ = self.arena.permit(self.number).fetch_update(SeqCst, SeqCst, ours);
    }

    pub fn is_valid(&self) -> bool {
        self.word() & !VIEWED == self.number as u64
    }

    pub fn is_held(&self) -> bool {
        self.word() & NUMBER == self.number as u64
    }

    pub fn is_viewed(&self) -> bool {
        self.word() & !REVOKED == self.number as u64 | VIEWED
    }

    pub fn set_viewed(&self, is_viewed: bool) {
        self.update(|word| if is_viewed { word | VIEWED } else { word & !VIEWED });
    }

    pub fn revoke(&self) {
        self.update(|word| word | REVOKED);
    }

    pub fn release(&self) {
        self.update(|_| FREE);
    }
}
