//! The handles of events.

use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1 as pb;

use super::Commands;
use crate::broker::lease::{Call, Ending, Holding, Object};
use crate::device::Event;
use crate::error::Result;

pub fn usable_event(call: &Call, handle: u64) -> Result<Arc<Event>> {
    let event = call.get::<Event>(handle)?;
    call.peer.check_use(event.chip.id).map(|()| event)
}

impl Commands {
    pub async fn create_event(&self, call: &Call, request: pb::CreateEventRequest) -> Result<u64> {
        let chip = call.peer.chip(&self.host, request.device)?.open(call.owner()).await?;
        call.add(|_| Event::new(chip))
    }
}

pub fn destroy_event(call: &Call, handle: u64) -> Result<()> {
    call.release::<Event>(handle).map(drop)
}

pub fn elapsed_time(call: &Call, request: pb::ElapsedTimeRequest) -> Result<Duration> {
    let (start, end) = (usable_event(call, request.start)?, usable_event(call, request.end)?);
    end.since(&start)
}

impl Object for Event {
    fn kind() -> &'static str {
        "event"
    }

    fn is_on(&self, device: u32) -> bool {
        self.chip.id == device
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Chip(self.chip.id)
    }

    fn end(&self, ending: Ending<'_>) {
        // Only the event's own lease can wait for it, and the lease's end gives those waits its cause.
        if !matches!(ending, Ending::Abandoned) {
            self.destroy();
        }
    }
}
