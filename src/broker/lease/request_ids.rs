//! Request ids, which ensure that a retried signal is applied only once.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use npud_proto::v1 as pb;

use crate::bounds::{Budget, Held, Priority};
use crate::broker::fields::quoted;
use crate::device::DedupSlot;
use crate::error::{Because, Reason, Result};

const REMEMBERED: usize = 16_384;
/// The memory of one id of the largest size.
const ID_BYTES: usize = 512;

/// A lease's latest ids.
pub struct RequestIds {
    by_id: HashMap<String, (u64, DedupSlot)>,
    oldest_first: VecDeque<String>,
    memory: Held,
}

/// The fingerprint distinguishes a retry from a different request with the same id.
pub fn fingerprint(transfers: &[pb::Transfer], update: Option<&pb::SignalUpdate>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (transfers, update).hash(&mut hasher);
    hasher.finish()
}

impl RequestIds {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { by_id: HashMap::new(), oldest_first: VecDeque::new(), memory: budget.nothing() }
    }

    /// Returns the request's outcome, if an attempt has reached its word.
    pub fn outcome(&self, id: &str, fingerprint: u64) -> Option<Result<()>> {
        let (_, slot) = self.by_id.get(id).filter(|(first, _)| *first == fingerprint)?;
        slot.try_lock().ok()?.clone()
    }

    pub fn slot(&mut self, id: String, fingerprint: u64) -> Result<DedupSlot> {
        if let Some((first, slot)) = self.by_id.get(&id) {
            if *first != fingerprint {
                let message =
                    format!("the request id {} was used for a different request", quoted(&id));
                return Err(Reason::RequestIdReused.because(message));
            }
            return Ok(slot.clone());
        }
        if self.oldest_first.len() < REMEMBERED {
            self.memory.grow(ID_BYTES, Priority::Small)?;
        } else if let Some(oldest) = self.oldest_first.pop_front() {
            self.by_id.remove(&oldest);
        }
        let slot = DedupSlot::default();
        self.oldest_first.push_back(id.clone());
        self.by_id.insert(id, (fingerprint, slot.clone()));
        Ok(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_remembered_until_that_many_newer_ones_have_come() {
        let mut ids = RequestIds::new(&Budget::of_daemon());
        let first = ids.slot("0".to_owned(), 1).unwrap();
        for id in 1..REMEMBERED {
            ids.slot(id.to_string(), 1).unwrap();
        }
        assert!(Arc::ptr_eq(&first, &ids.slot("0".to_owned(), 1).unwrap()));
        ids.slot("one more".to_owned(), 1).unwrap();
        assert_eq!(ids.by_id.len(), REMEMBERED);
        assert!(!ids.by_id.contains_key("0"));
    }
}
