//! How each call begins and ends: it waits for room and for earlier releases, and if its caller
//! leaves, the client cleans up after it.

use std::sync::Arc;

use npud_proto::v1::{self as pb, lease_service_client::LeaseServiceClient};
use tokio::task::JoinHandle;
use tonic::{Response, Status};

use crate::connection::releases::Releases;
use crate::connection::room::{Class, Permit};
use crate::{Client, Error, Result};

/// A call that has been sent. If it is dropped before its reply, it counts as a release, and keeps
/// `held` until the daemon has seen the cancellation.
pub(crate) struct Sent<T: Send + 'static> {
    client: Client,
    held: Option<T>,
    /// A word that the call waits for.
    pub word: Option<pb::Address>,
}

impl<T: Send> Sent<T> {
    pub fn held(&self) -> Option<&T> {
        self.held.as_ref()
    }

    /// Call this when the daemon has ended the call.
    pub fn end(&mut self) {
        self.held = None;
    }
}

impl<T: Send> Drop for Sent<T> {
    fn drop(&mut self) {
        let Some(held) = self.held.take() else { return };
        let mut leases = LeaseServiceClient::new(self.client.0.transport.clone());
        let (mut signals, word) = (self.client.signal_service(), self.word);
        self.client.0.dropped.spawn(async move {
            // Nothing confirms a cancellation, and another task sends it. The first of these calls
            // may overtake it, but the second follows it.
            for _ in 0..2 {
                let _ = leases.who_am_i(pb::WhoAmIRequest {}).await;
            }
            // The word's worker ends the wait, so a fetch from that worker follows its end.
            if word.is_some() {
                let _ = signals.fetch(pb::FetchRequest { word, stream: 0 }).await;
            }
            drop(held);
        });
    }
}

/// A task whose caller may leave. The task then counts as one of `releases`.
struct Detachable<'a, T: Send + 'static> {
    task: Option<JoinHandle<T>>,
    releases: Option<&'a Arc<Releases>>,
}

impl<T: Send> Drop for Detachable<'_, T> {
    fn drop(&mut self) {
        if let Some((task, releases)) = self.task.take().zip(self.releases) {
            releases.spawn(task);
        }
    }
}

impl Client {
    /// Waits until a call may be sent. Keep the result until the call has ended.
    pub(crate) async fn turn(&self, class: Class) -> Permit {
        let permit = self.0.room.take(class).await;
        self.0.dropped.finished().await;
        permit
    }

    /// Sends a call in its turn.
    pub(crate) async fn call<T>(
        &self,
        class: Class,
        call: impl Future<Output = std::result::Result<Response<T>, Status>>,
    ) -> Result<T> {
        let permit = self.turn(class).await;
        Ok(self.cancellable(permit, call).await?.into_inner())
    }

    /// Runs a call whose turn has come, and keeps `held` for as long as the daemon knows the call.
    pub(crate) async fn cancellable<T>(
        &self,
        held: impl Send + 'static,
        call: impl Future<Output = T>,
    ) -> T {
        let mut sent = self.sent(held);
        let outcome = call.await;
        sent.end();
        outcome
    }

    pub(crate) fn sent<T: Send>(&self, held: T) -> Sent<T> {
        Sent { client: self.clone(), held: Some(held), word: None }
    }

    /// Creates an object in its turn. Once `work` has started, it runs to its end even if the
    /// caller stops waiting. The object then still gets a handle, which releases the object.
    pub(crate) async fn create<T, F>(&self, class: Class, work: impl FnOnce(Self) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.create_for(Owner::Caller, class, work).await
    }

    pub(crate) async fn create_for<T, F>(
        &self,
        owner: Owner,
        class: Class,
        work: impl FnOnce(Self) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let permit = self.0.room.take(class).await;
        if owner == Owner::Caller {
            self.0.leftovers.finished().await;
        }
        self.0.dropped.finished().await;
        let work = work(self.clone());
        let work = async move {
            let _permit = permit;
            work.await
        };
        // A call that waits may do so for much longer than a later call should.
        let releases = (!matches!(class, Class::Wait)).then_some(&self.0.leftovers);
        self.uncancellable(releases, work).await
    }

    /// Runs `work` to its end. If the caller stops waiting, the rest counts as one of `releases`.
    pub(crate) async fn uncancellable<T: Send + 'static>(
        &self,
        releases: Option<&Arc<Releases>>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let mut detachable = Detachable { task: None, releases };
        let outcome = detachable.task.insert(self.0.runtime.spawn(work)).await;
        detachable.task = None;
        outcome.map_err(|_| Error::disconnected("its tokio runtime has stopped"))?
    }
}

/// Whom an object is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    Caller,
    /// A staged transfer. Its objects neither wait for leftovers, nor delay commands when they go.
    Staging,
}
