//! Points in a stream that can be waited for and timed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use npud_proto::v1::{self as pb, command::Kind};

use crate::command::{Command, encode_duration};
use crate::connection::calls::rpc;
use crate::connection::handle::{self, Handle};
use crate::connection::room::Class;
use crate::{Client, Device, Error, Result};

/// An event, for [`Stream::record`](crate::Stream::record).
#[derive(Clone)]
pub struct Event {
    pub(crate) handle: Arc<Handle>,
    pub(crate) device: u32,
    /// A wait names its recording by this count, because the wait may reach the daemon first.
    pub(crate) recordings: Arc<AtomicU64>,
}

impl Device {
    pub async fn create_event(&self) -> Result<Event> {
        let device = self.id();
        let create = async move |client: Client| {
            let request = pb::CreateEventRequest { device: Some(device) };
            let created = client.event_service().create_event(request).await?;
            let handle = Handle::new(client, handle::Kind::Event, created.into_inner().event);
            Ok(Event { handle, device, recordings: Arc::default() })
        };
        self.client.create(Class::Control, create).await
    }
}

impl Event {
    pub(crate) fn belongs_to(&self, client: &Client) -> bool {
        Arc::ptr_eq(&self.handle.client.0, &client.0)
    }

    pub(crate) fn record_command(&self) -> Command {
        let request = pb::RecordEventRequest { event: self.handle.id, stream: 0 };
        Command { kind: Kind::RecordEvent(request), uses: vec![self.handle.clone()] }
    }

    pub(crate) fn wait_command(&self, timeout: Option<Duration>) -> Command {
        let recording = self.recordings.load(Ordering::Relaxed).max(1);
        let request = pb::WaitEventRequest {
            event: self.handle.id,
            recording,
            timeout: encode_duration(timeout),
            stream: 0,
        };
        Command { kind: Kind::WaitEvent(request), uses: vec![self.handle.clone()] }
    }

    /// Waits for the latest recording, or for the first recording if there is none yet.
    pub async fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.wait_command(timeout).call(&self.handle.client).await.map(drop)
    }

    /// Waits for both events, and returns the device's time from `start` to this event.
    pub async fn since(&self, start: &Event) -> Result<Duration> {
        for event in [start, self] {
            if event.recordings.load(Ordering::Relaxed) > 0 {
                event.wait(None).await?;
            }
        }
        let request = pb::ElapsedTimeRequest { start: start.handle.id, end: self.handle.id };
        let elapsed = self
            .handle
            .client
            .call(Class::Control, rpc!(self.handle.client.event_service(), elapsed_time(request)))
            .await?
            .elapsed;
        elapsed
            .and_then(|elapsed| elapsed.try_into().ok())
            .ok_or_else(|| Error::unexpected("no elapsed time"))
    }
}
