//! A reader that checks its mapping without a pause.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use npud_client::{Mapping, Result};
use tokio::task::JoinHandle;

use crate::support::pattern;

pub struct Watch {
    is_over: Arc<AtomicBool>,
    reads: JoinHandle<Result<Option<u64>>>,
}

impl Watch {
    /// Each read is an `aclrtMemcpy` of the whole mapping, which must hold `pattern(seed)`.
    pub fn start(mapping: Mapping, seed: u64) -> Self {
        let (is_over, expected) = (Arc::new(AtomicBool::new(false)), pattern(seed, mapping.size()));
        let should_stop = is_over.clone();
        let read_all = async move {
            let mut reads = 0;
            while !should_stop.load(Ordering::Relaxed) {
                if mapping.read(0, mapping.size()).await? != expected {
                    return Ok(None);
                }
                reads += 1;
            }
            mapping.detach().await.map(|()| Some(reads))
        };
        Self { is_over, reads: tokio::spawn(read_all) }
    }

    /// Detaches, and returns the number of reads. It is `None` if a read gave wrong bytes.
    pub async fn end(self) -> Result<Option<u64>> {
        self.is_over.store(true, Ordering::Relaxed);
        self.reads.await.unwrap()
    }
}
