//! A handle that releases its object when it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use npud_proto::v1 as pb;

use crate::connection::calls::Owner;
use crate::connection::releases::Releases;
use crate::connection::room::Class;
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
}

pub(crate) struct Handle {
    pub client: Client,
    pub id: u64,
    kind: Kind,
    owner: Owner,
    owned: AtomicBool,
}

impl Handle {
    pub fn new(client: Client, kind: Kind, id: u64) -> Arc<Self> {
        Self::of(Owner::Caller, client, kind, id)
    }

    pub fn of(owner: Owner, client: Client, kind: Kind, id: u64) -> Arc<Self> {
        Arc::new(Self { client, id, kind, owner, owned: AtomicBool::new(true) })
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
                let work = release(handle.client.clone(), handle.kind, handle.id);
                handle.client.uncancellable(Some(handle.releases()), work).await
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.disown() {
            // If this fails, the daemon releases the object when the lease ends.
            self.releases().spawn(release(self.client.clone(), self.kind, self.id));
        }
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
        Kind::Attachment => {
            let outcome =
                client.share_service().detach(pb::DetachRequest { attachment: id }).await.map(drop);
            client.0.notices.forget(id);
            outcome
        }
    }
    .map_err(Into::into)
}
