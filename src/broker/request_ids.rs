//! Request ids, which make a retried signal count once.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use npud_proto::v1 as pb;

use super::fields::quoted;
use crate::device::Ticket;
use crate::error::{Code, Result};

const REMEMBERED: usize = 16_384;

/// A lease's latest ids.
#[derive(Default)]
pub struct RequestIds {
    by_id: HashMap<String, (u64, Ticket)>,
    oldest_first: VecDeque<String>,
}

/// Tells a retry from another request that reuses its id.
pub fn fingerprint(transfers: &[pb::Transfer], update: Option<&pb::SignalUpdate>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (transfers, update).hash(&mut hasher);
    hasher.finish()
}

impl RequestIds {
    /// Of this request, if an attempt has reached its word.
    pub fn outcome(&self, id: &str, fingerprint: u64) -> Option<Result<()>> {
        let (_, ticket) = self.by_id.get(id).filter(|(first, _)| *first == fingerprint)?;
        ticket.try_lock().ok()?.clone()
    }

    pub fn ticket(&mut self, id: String, fingerprint: u64) -> Result<Ticket> {
        if let Some((first, ticket)) = self.by_id.get(&id) {
            if *first != fingerprint {
                let message =
                    format!("the request id {} was used for a different request", quoted(&id));
                return Err(Code::InvalidArgument.because("REQUEST_ID_REUSED", message));
            }
            return Ok(ticket.clone());
        }
        if self.oldest_first.len() == REMEMBERED
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_id.remove(&oldest);
        }
        let ticket = Ticket::default();
        self.oldest_first.push_back(id.clone());
        self.by_id.insert(id, (fingerprint, ticket.clone()));
        Ok(ticket)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn an_id_is_remembered_until_that_many_newer_ones_have_come() {
        let mut ids = RequestIds::default();
        let first = ids.ticket("0".to_owned(), 1).unwrap();
        for id in 1..REMEMBERED {
            ids.ticket(id.to_string(), 1).unwrap();
        }
        assert!(Arc::ptr_eq(&first, &ids.ticket("0".to_owned(), 1).unwrap()));
        ids.ticket("one more".to_owned(), 1).unwrap();
        assert_eq!(ids.by_id.len(), REMEMBERED);
        assert!(!ids.by_id.contains_key("0"));
    }
}
