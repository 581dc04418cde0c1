//! A handle that releases its object when it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use npud_proto::v1 as pb;

use crate::{Client, Result};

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
    owned: AtomicBool,
}

impl Handle {
    pub fn new(client: Client, kind: Kind, id: u64) -> Arc<Self> {
        Arc::new(Self { client, id, kind, owned: AtomicBool::new(true) })
    }

    /// Leaves the object to someone else. Returns whether it was this handle's until now.
    pub fn disown(&self) -> bool {
        self.owned.swap(false, Ordering::Relaxed)
    }

    /// Releases the object and waits for the daemon, unless something else still holds the handle.
    pub async fn release(self: Arc<Self>) -> Result<()> {
        match Arc::into_inner(self) {
            Some(handle) if handle.disown() => {
                handle.client.uncancellable(|client| release(client, handle.kind, handle.id)).await
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.disown() {
            // If this fails, the lease's end releases the object.
            self.client.0.runtime.spawn(release(self.client.clone(), self.kind, self.id));
        }
    }
}

/// A handle is never used again, so releasing it twice does no harm.
async fn release(client: Client, kind: Kind, id: u64) -> Result<()> {
    let mut outcome = release_once(&client, kind, id).await;
    while outcome.as_ref().is_err_and(|error| client.may_outlast(error)) {
        tokio::time::sleep(crate::remote::RETRY_PAUSE).await;
        outcome = match release_once(&client, kind, id).await {
            Err(error) if error.reason() == "UNKNOWN_HANDLE" => Ok(()),
            outcome => outcome,
        };
    }
    outcome
}

async fn release_once(client: &Client, kind: Kind, id: u64) -> Result<()> {
    match kind {
        Kind::Buffer => {
            client.memory_service().free(pb::FreeRequest { buffer: id }).await.map(drop)
        }
        Kind::Module => client
            .kernel_service()
            .unload_module(pb::UnloadModuleRequest { module: id })
            .await
            .map(drop),
        Kind::Stream => client
            .stream_service()
            .destroy_stream(pb::DestroyStreamRequest { stream: id })
            .await
            .map(drop),
        Kind::Event => client
            .event_service()
            .destroy_event(pb::DestroyEventRequest { event: id })
            .await
            .map(drop),
        Kind::Draft => {
            client.set_service().discard_set(pb::DiscardSetRequest { set: id }).await.map(drop)
        }
        Kind::Team => {
            client.team_service().leave_team(pb::LeaveTeamRequest { team: id }).await.map(drop)
        }
        Kind::Profiler => client
            .trace_service()
            .stop_profiler(pb::StopProfilerRequest { profiler: id })
            .await
            .map(drop),
        Kind::Attachment => {
            let outcome =
                client.share_service().detach(pb::DetachRequest { attachment: id }).await.map(drop);
            client.0.notices.forget(id);
            outcome
        }
    }
    .map_err(Into::into)
}
