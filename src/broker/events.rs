//! Events' handles.

use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1 as pb;

use super::Call;
use super::handles::Object;
use crate::device::Event;
use crate::error::Result;

fn as_event(object: &Object) -> Option<Arc<Event>> {
    match object {
        Object::Event(event) => Some(event.clone()),
        _ => None,
    }
}

impl Call {
    pub(super) fn event(&self, handle: u64) -> Result<Arc<Event>> {
        let event = self.owned("event", handle, as_event)?;
        self.peer.check_use(event.chip().id).map(|()| event)
    }

    pub async fn create_event(&self, request: pb::CreateEventRequest) -> Result<u64> {
        self.add(Object::Event(Event::new(self.chip(request.device)?.open().await?)))
    }

    pub fn destroy_event(&self, handle: u64) -> Result<()> {
        self.take("event", handle, as_event).map(|event| event.destroy())
    }

    pub async fn elapsed_time(&self, request: pb::ElapsedTimeRequest) -> Result<Duration> {
        let (start, end) = (self.event(request.start)?, self.event(request.end)?);
        end.since(&start).await
    }
}
