//! A chip's CANN streams and events, of which the hardware has a fixed number.

mod cann_stream;
mod clock;
mod pool;

use std::sync::Arc;
use std::time::Duration;

use npud_acl::Capacity;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use cann_stream::CannStream;
pub use clock::DeviceClock;
pub use pool::{PooledStream, Slot};

use crate::error::Result;
use crate::limits::{self, Limit};

const MOST_IDLE_STREAMS: usize = 32;
/// The root and the default context, and a probe, each take one hardware stream.
const OWN_HARDWARE_STREAMS: usize = 4;
/// Named streams always leave this many for launches with no stream. That is more than one lease may use.
const RESERVED_FOR_LAUNCHES: usize = limits::LEASE_POOLED_LAUNCHES.most + 4;
/// One stream runs the reduces, and one more may be closing.
const RESERVED_FOR_COPIES: usize = limits::CHIP_POOLED_COPIES.most + 2;
const MOST_EVENTS_PER_STREAM: usize = 64;
/// A stream that was just destroyed returns its slot within this time, even if it had to be aborted.
const SLOT_RETURN_TIME: Duration = Duration::from_millis(250);

/// Divides a chip's streams and events, so that no kind of use can take what another kind needs.
pub struct StreamBudget {
    named_limit: Limit,
    named: Arc<Semaphore>,
    pub launches: Arc<Semaphore>,
    /// Named streams and launches both take one of these. Only a small chip can run out of them.
    pub named_or_launches: Arc<Semaphore>,
    pub copies: Arc<Semaphore>,
    /// Each CANN stream may hold this many events, whatever the other streams do.
    pub events_per_stream: usize,
}

impl StreamBudget {
    pub fn new(Capacity { streams, events }: Capacity) -> Self {
        // A stream and its context take two hardware streams.
        let fit = (streams - OWN_HARDWARE_STREAMS) / 2;
        let (named, launches) = (limits::CHIP_STREAMS.most, limits::CHIP_POOLED_LAUNCHES.most);
        let shared = (fit - RESERVED_FOR_COPIES).min(named + launches);
        let named_limit =
            Limit { most: named.min(shared - RESERVED_FOR_LAUNCHES), ..limits::CHIP_STREAMS };
        let most_streams = fit.min(shared + RESERVED_FOR_COPIES + MOST_IDLE_STREAMS);
        let slots = |count| Arc::new(Semaphore::new(count));
        Self {
            named_limit,
            named: slots(named_limit.most),
            launches: slots(launches),
            named_or_launches: slots(shared),
            copies: slots(limits::CHIP_POOLED_COPIES.most),
            // The chip's clock keeps one event.
            events_per_stream: ((events - 1) / most_streams).min(MOST_EVENTS_PER_STREAM),
        }
    }

    pub async fn take_named(&self) -> Result<(OwnedSemaphorePermit, OwnedSemaphorePermit)> {
        let both = async {
            Some((
                self.named.clone().acquire_owned().await.ok()?,
                self.named_or_launches.clone().acquire_owned().await.ok()?,
            ))
        };
        let taken = tokio::time::timeout(SLOT_RETURN_TIME, both).await;
        taken.ok().flatten().ok_or_else(|| self.named_limit.reached())
    }
}

#[test]
fn the_budget_fits_each_chip_and_lets_each_stream_time_a_kernel() {
    for (soc, named, events) in
        [("Ascend910B1", 512, 64), ("Ascend310P3", 472, 2), ("Ascend310B1", 216, 4)]
    {
        let budget = StreamBudget::new(Capacity::of(soc));
        assert_eq!((budget.named_limit.most, budget.events_per_stream), (named, events), "{soc}");
    }
}
