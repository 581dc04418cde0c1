//! Trace subscriptions, and CANN's profiler.

use std::sync::Arc;

use futures_util::{Stream, StreamExt};

use crate::handle::{Handle, Kind};
use crate::{Client, ProfilerOptions, Result, TraceBatch, TraceFilter};

/// A running capture of CANN's profiler. Dropping it stops it.
pub struct Profiler {
    handle: Arc<Handle>,
    path: String,
}

impl Client {
    /// The records of all that happens once this has returned.
    pub async fn subscribe(
        &self,
        filter: TraceFilter,
    ) -> Result<impl Stream<Item = Result<TraceBatch>> + Send + Unpin + use<>> {
        let mut batches = self.trace_service().subscribe(filter).await?.into_inner();
        batches.message().await?;
        let lease = self.clone();
        Ok(batches.map(move |batch| {
            let _held_until_the_last_batch = &lease;
            Ok(batch?)
        }))
    }

    /// It records every client's work, so it is an admin's call.
    pub async fn start_profiler(&self, options: ProfilerOptions) -> Result<Profiler> {
        let start = async move |client: Client| {
            let started = client.trace_service().start_profiler(options).await?.into_inner();
            Ok(Profiler {
                handle: Handle::new(client, Kind::Profiler, started.profiler),
                path: started.path,
            })
        };
        self.uncancellable(start).await
    }
}

impl Profiler {
    /// Returns when its files are written, and gives their folder on the daemon's host.
    pub async fn stop(self) -> Result<String> {
        self.handle.release().await.map(|()| self.path)
    }
}
