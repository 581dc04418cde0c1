//! A handle that releases its object when it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use npud_proto::v1 as pb;
use npud_ring::calls::Action;

use crate::connection::calls::Owner;
use crate::connection::releases::Releases;
use crate::connection::room::Class;
use crate::rings::calls::{Sent, reply_to};
use crate::{Client, Reason, Result};

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Buffer,
    Module,
    Stream,
    Event,
    Attachment,
    Draft,
    Team,
    Profiler,
    Recording,
}

pub(crate) struct Handle {
    pub client: Client,
    pub id: u64,
    /// The chip whose ring of calls can carry commands on the object.
    pub device: Option<u32>,
    kind: Kind,
    owner: Owner,
    owned: AtomicBool,
    /// The objects that this one uses.
    _held: Box<[Arc<Handle>]>,
}

impl Handle {
    pub fn new(client: Client, kind: Kind, id: u64) -> Arc<Self> {
        Self::of(Owner::Caller, client, kind, id)
    }

    pub fn of(owner: Owner, client: Client, kind: Kind, id: u64) -> Arc<Self> {
        let (owned, _held) = (AtomicBool::new(true), Box::default());
        Arc::new(Self { client, id, device: None, kind, owner, owned, _held })
    }

    pub fn on_chip(client: Client, kind: Kind, id: u64, device: u32) -> Arc<Self> {
        Self::holding(client, kind, id, device, Box::default())
    }

    pub fn holding(
        client: Client,
        kind: Kind,
        id: u64,
        device: u32,
        held: Box<[Arc<Self>]>,
    ) -> Arc<Self> {
        let (device, owned) = (Some(device), AtomicBool::new(true));
        Arc::new(Self { client, id, device, kind, owner: Owner::Caller, owned, _held: held })
    }

    /// The list that this handle's release belongs to.
    pub fn releases(&self) -> &Arc<Releases> {
        match self.owner {
            Owner::Caller => &self.client.0.dropped,
            Owner::Staging => &self.client.0.leftovers,
        }
    }

    /// Stops this handle from releasing the object. Returns whether it owned the object until now.
    pub fn disown(&self) -> bool {
        self.owned.swap(false, Ordering::Relaxed)
    }

    /// Releases the object and waits for the daemon, unless something else still holds the handle.
    pub async fn release(self: Arc<Self>) -> Result<()> {
        // A cancelled call or a dropped stream may still hold the handle.
        self.releases().finished().await;
        match Arc::into_inner(self) {
            Some(handle) if handle.disown() => {
                let (client, kind, id) = (&handle.client, handle.kind, handle.id);
                let Some(sent) = free_on_ring(client, kind, id, handle.device) else {
                    let work = Box::pin(release(client.clone(), kind, id));
                    return client.uncancellable(Some(handle.releases()), work).await;
                };
                let leave = |sent| handle.releases().spawn(finish_free(client.clone(), id, sent));
                match reply_to(sent, leave).await {
                    Ok(reply) => reply.error.map_or(Ok(()), |error| Err(error.into())),
                    Err(_) => {
                        let work = Box::pin(free_again(client.clone(), id));
                        client.uncancellable(Some(handle.releases()), work).await
                    }
                }
            }
            _ => Ok(()),
        }
    }
}

fn free_on_ring(client: &Client, kind: Kind, id: u64, device: Option<u32>) -> Option<Sent> {
    client.send_on_ring(device.filter(|_| matches!(kind, Kind::Buffer))?, || Action::Free(id))
}

async fn finish_free(client: Client, id: u64, mut sent: Sent) {
    if sent.reply().await.is_err() {
        let _ = free_again(client, id).await;
    }
}

/// The ring has ended, perhaps after the daemon freed the buffer.
async fn free_again(client: Client, id: u64) -> Result<()> {
    let outcome = release(client, Kind::Buffer, id).await;
    outcome.or_else(|error| if error.is(Reason::UnknownHandle) { Ok(()) } else { Err(error) })
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.disown() {
            return;
        }
        let (client, kind, id, device) = (self.client.clone(), self.kind, self.id, self.device);
        // If this fails, the daemon releases the object when the lease ends.
        self.releases().spawn(async move {
            match free_on_ring(&client, kind, id, device) {
                Some(sent) => finish_free(client, id, sent).await,
                None => drop(release(client, kind, id).await),
            }
        });
    }
}

/// The daemon never reuses a handle, so releasing a handle twice is harmless.
async fn release(client: Client, kind: Kind, id: u64) -> Result<()> {
    if matches!(kind, Kind::Attachment) && client.0.kept.contains(id) {
        return client.0.kept.detach(&client, id).await;
    }
    let _permit = client.0.room.take(Class::Release).await;
    let mut outcome = release_once(&client, kind, id).await;
    while outcome.as_ref().is_err_and(|error| client.may_survive(error)) {
        tokio::time::sleep(crate::connection::remote::RETRY_PAUSE).await;
        outcome = match release_once(&client, kind, id).await {
            Err(error) if error.is(Reason::UnknownHandle) => Ok(()),
            outcome => outcome,
        };
    }
    // The object ended with the daemon that had it.
    outcome.or_else(|error| if error.is(Reason::DaemonRestarted) { Ok(()) } else { Err(error) })
}

async fn release_once(client: &Client, kind: Kind, id: u64) -> Result<()> {
    match kind {
        Kind::Buffer => {
            client.memory_service().free(pb::FreeRequest { buffer: id }).await.map(drop)
        }
        Kind::Module => {
            let request = pb::UnloadModuleRequest { module: id };
            client.kernel_service().unload_module(request).await.map(drop)
        }
        Kind::Stream => {
            let request = pb::DestroyStreamRequest { stream: id };
            client.stream_service().destroy_stream(request).await.map(drop)
        }
        Kind::Event => {
            let request = pb::DestroyEventRequest { event: id };
            client.event_service().destroy_event(request).await.map(drop)
        }
        Kind::Draft => {
            client.set_service().discard_set(pb::DiscardSetRequest { set: id }).await.map(drop)
        }
        Kind::Team => {
            client.team_service().leave_team(pb::LeaveTeamRequest { team: id }).await.map(drop)
        }
        Kind::Profiler => {
            let request = pb::StopProfilerRequest { profiler: id };
            client.trace_service().stop_profiler(request).await.map(drop)
        }
        Kind::Recording => {
            let request = pb::DestroyRecordingRequest { recording: id };
            client.recording_service().destroy_recording(request).await.map(drop)
        }
        Kind::Attachment => {
            let outcome =
                client.share_service().detach(pb::DetachRequest { attachment: id }).await.map(drop);
            client.0.notices.forget(id);
            outcome
        }
    }
    .map_err(Into::into)
}
