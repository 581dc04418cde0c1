//! How each call begins and ends: it waits for room and for earlier releases, and if its caller
//! leaves, the client cleans up after it.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use npud_proto::v1::{self as pb, lease_service_client::LeaseServiceClient};
use tokio::task::JoinHandle;
use tonic::{Response, Status};

use crate::connection::bulk::BulkConnection;
use crate::connection::releases::Releases;
use crate::connection::room::{Class, Permit};
use crate::{Client, Error, Result};

/// Makes the future of an RPC. It owns its service, so a task can run it.
macro_rules! rpc {
    ($service:expr, $method:ident($request:expr)) => {{
        let (mut service, request) = ($service, $request);
        async move { service.$method(request).await }
    }};
}
pub(crate) use rpc;

/// A call that has been sent. If it is dropped before its reply, it counts as a release, and keeps
/// `held` until the daemon has seen the cancellation.
pub(crate) struct Sent<T: Send + 'static> {
    client: Client,
    held: Option<T>,
    /// A word that the call waits for.
    pub word: Option<pb::Address>,
    /// The call may be on the connection for bulk data.
    pub is_transfer: bool,
}

impl<T: Send> Sent<T> {
    /// Call this when the daemon has ended the call.
    pub fn end(&mut self) {
        self.held = None;
    }
}

impl<T: Send> Drop for Sent<T> {
    fn drop(&mut self) {
        let Some(held) = self.held.take() else { return };
        let (client, is_transfer) = (self.client.clone(), self.is_transfer);
        let (mut signals, word) = (self.client.signal_service(), self.word);
        self.client.0.dropped.spawn(async move {
            // Nothing confirms a cancellation, and another task sends it. The first of these calls
            // may overtake it, but the second follows it.
            let bulk = client.0.bulk.as_ref().filter(|_| is_transfer);
            let bulk = OptionFuture::from(bulk.map(BulkConnection::if_open)).await.flatten();
            for transport in bulk.into_iter().chain([client.0.transport.clone()]) {
                for _ in 0..2 {
                    let _ = LeaseServiceClient::new(transport.clone())
                        .who_am_i(pb::WhoAmIRequest {})
                        .await;
                }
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
    ends_with_caller: bool,
}

impl<T: Send> Detachable<'_, Result<T>> {
    async fn outcome(mut self) -> Result<T> {
        let outcome = OptionFuture::from(self.task.as_mut()).await.and_then(|joined| joined.ok());
        self.task = None;
        outcome.ok_or_else(|| Error::disconnected("its tokio runtime has stopped"))?
    }
}

impl<T: Send> Drop for Detachable<'_, T> {
    fn drop(&mut self) {
        if let Some((task, releases)) = self.task.take().zip(self.releases) {
            if self.ends_with_caller {
                task.abort();
            }
            releases.spawn(task);
        }
    }
}

impl Client {
    /// Runs `work` when its class has room. The permit must last until the call has ended.
    ///
    /// A caller may stop polling a future, as `buffered` does during the body of a loop. So callers
    /// hold at most half of the room, and a task runs each further call.
    pub(crate) async fn in_turn<T, F>(
        &self,
        class: Class,
        work: impl FnOnce(Self, Permit) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (client, permit) = (self.clone(), self.0.room.take_from_first_half(class));
        let has_room = permit.is_some();
        let call = async move {
            let permit = match permit {
                Some(permit) => permit,
                None => client.0.room.take(class).await,
            };
            client.0.dropped.finished().await;
            work(client, permit).await
        };
        if has_room {
            return call.await;
        }
        let task = Some(self.0.runtime.spawn(call));
        Detachable { task, releases: Some(&self.0.dropped), ends_with_caller: true }.outcome().await
    }

    /// Sends a call in its turn.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        class: Class,
        call: impl Future<Output = std::result::Result<Response<T>, Status>> + Send + 'static,
    ) -> Result<T> {
        let call = Box::pin(call);
        let send =
            async |client: Self, permit| Ok(client.cancellable(permit, call).await?.into_inner());
        self.in_turn(class, send).await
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
        Sent { client: self.clone(), held: Some(held), word: None, is_transfer: false }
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
        // Each layer below would hold a copy of this future, and so multiply its size.
        let work = Box::pin(work(self.clone()));
        let create = async move |client: Self, permit| {
            if owner == Owner::Caller {
                client.0.leftovers.finished().await;
                client.0.dropped.finished().await;
            }
            let work = async move {
                let _permit = permit;
                work.await
            };
            // A call that waits may do so for much longer than a later call should.
            let releases = (!matches!(class, Class::Wait)).then_some(&client.0.leftovers);
            client.uncancellable(releases, work).await
        };
        self.in_turn(class, create).await
    }

    /// Runs `work` to its end. If the caller stops waiting, the rest counts as one of `releases`.
    pub(crate) async fn uncancellable<T: Send + 'static>(
        &self,
        releases: Option<&Arc<Releases>>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let task = Some(self.0.runtime.spawn(work));
        Detachable { task, releases, ends_with_caller: false }.outcome().await
    }
}

/// Whom an object is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    Caller,
    /// A staged transfer. Its objects neither wait for leftovers, nor delay commands when they go.
    Staging,
}
