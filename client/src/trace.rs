//! Trace subscriptions, and CANN's profiler.

use std::sync::Arc;

use futures_util::{Stream, StreamExt};

use crate::connection::calls::rpc;
use crate::connection::handle::{Handle, Kind};
use crate::connection::room::Class;
use crate::{Client, ProfilerOptions, Result, TraceBatch, TraceFilter};

/// A running capture of CANN's profiler. Dropping this stops the capture.
pub struct Profiler {
    handle: Arc<Handle>,
    path: String,
}

impl Client {
    /// Streams the records of everything that happens after this call returns.
    pub async fn subscribe(
        &self,
        filter: TraceFilter,
    ) -> Result<impl Stream<Item = Result<TraceBatch>> + Send + Unpin + use<>> {
        let mut batches =
            self.call(Class::Control, rpc!(self.trace_service(), subscribe(filter))).await?;
        batches.message().await?;
        let lease = self.clone();
        Ok(batches.map(move |batch| {
            let _held_until_the_last_batch = &lease;
            Ok(batch?)
        }))
    }

    /// The profiler records every client's work, so only an admin may start it.
    pub async fn start_profiler(&self, options: ProfilerOptions) -> Result<Profiler> {
        let start = async move |client: Client| {
            let started = client.trace_service().start_profiler(options).await?.into_inner();
            Ok(Profiler {
                handle: Handle::new(client, Kind::Profiler, started.profiler),
                path: started.path,
            })
        };
        self.create(Class::Control, start).await
    }
}

impl Profiler {
    /// Waits until the profile is written, and returns its folder on the daemon's host.
    pub async fn stop(self) -> Result<String> {
        self.handle.release().await.map(|()| self.path)
    }
}
