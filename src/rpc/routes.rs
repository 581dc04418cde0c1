//! Finds each call's handler and its payer, and checks its request before the request is decoded.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Frame;
use npud_proto::LEASE_KEY;
use tonic::codegen::http::{self, HeaderMap};
use tonic::metadata::MetadataValue;
use tonic::{Response, Status};
use tower::ServiceExt;

use super::caller::{Api, Caller, FOR_ANY_CALLER, number_in};
use super::http2::{Body, Incoming, Messages, Shared, Terms, prefix};
use crate::bounds::{Budget, Priority, wire};
use crate::error::{Because, Error, Reason, Result};
use crate::limits;
use crate::metrics::Method;

/// These calls may use more of a budget's reserve than other small calls.
const URGENT: [&str; 24] = [
    "Acknowledge",
    "AnswerWhitelist",
    "CancelStream",
    "DestroyEvent",
    "DestroyRecording",
    "DestroyStream",
    "Detach",
    "DiscardSet",
    "Drain",
    "EndLease",
    "EvictSet",
    "Free",
    "GetMetrics",
    "LeaveTeam",
    "ListHolders",
    "ListUsers",
    "Release",
    "Reload",
    "RenewAttachment",
    "Reset",
    "Revoke",
    "StopProfiler",
    "UnloadModule",
    "Withdraw",
];
/// These calls can wait for other calls. The broker itself refuses a wait for a word or an event.
const MAY_WAIT: [&str; 10] = [
    "AllocateSymmetric",
    "Barrier",
    "CreateSet",
    "Drain",
    "EvictSet",
    "FreeSymmetric",
    "JoinTeam",
    "Lookup",
    "LookupSet",
    "Withdraw",
];
/// These calls have made something by the time they reply, and the size of the request bounds the reply.
const ALWAYS_REPLIES: [&str; 3] = ["CommitSet", "LoadModule", "UploadModule"];
/// The charge of its call covers what a request of up to this size decodes to.
const TINY_REQUEST_BYTES: usize = 64;
/// The buffers of a call that tonic serves, and the few replies that it makes ahead.
const STANDARD_CALL_BYTES: usize = 128 << 10;

/// Takes the message of a unary request, or else the messages of a stream.
pub type Handler =
    for<'a> fn(Caller<'a>, Bytes, Messages, Payer<'a>) -> BoxFuture<'a, Result<Body>>;
/// The budget that pays for a reply, and the priority of its call. With none, it is never refused.
pub type Payer<'a> = (&'a Arc<Budget>, Option<Priority>);

/// One of npud's own RPCs.
pub struct Route {
    /// The name in the API, and the name in metrics and traces.
    names: (String, &'static str),
    /// An RPC has no series until it has been called.
    method: OnceLock<Method>,
    handler: Handler,
    takes_stream: bool,
    /// The client decides how long the call lasts.
    pub stays_open: bool,
    pub may_wait: bool,
    always_replies: bool,
    shape: wire::Shape,
    terms: Terms,
}

impl Route {
    /// `streams` says whether the request and the reply are streams.
    pub fn new(snake_name: &'static str, streams: (bool, bool), handler: Handler) -> Self {
        let capitalized = |word: &str| word[..1].to_uppercase() + &word[1..];
        let name: String = snake_name.split('_').map(capitalized).collect();
        let priority = if URGENT.contains(&&*name) { Priority::Urgent } else { Priority::Small };
        Self {
            method: OnceLock::new(),
            handler,
            takes_stream: streams.0,
            stays_open: streams.0 || streams.1,
            may_wait: MAY_WAIT.contains(&&*name),
            always_replies: ALWAYS_REPLIES.contains(&&*name),
            shape: wire::shape_of(&name),
            terms: Terms { priority, size: limits::MESSAGE_BYTES, may_split: name == "Upload" },
            names: (name, snake_name),
        }
    }

    /// A call with no route is for health or reflection.
    pub fn terms(route: Option<&Self>) -> Terms {
        let (priority, size) = (Priority::Small, limits::STANDARD_MESSAGE_BYTES);
        route.map_or(Terms { priority, size, may_split: false }, |route| route.terms)
    }

    fn method(&self) -> &Method {
        self.method.get_or_init(|| Method::named(self.names.1))
    }

    pub fn count_refusal(&self, error: &Error) {
        self.method().end(self.method().begin(), Some(error));
    }
}

pub struct Routes {
    pub api: Arc<Api>,
    own: HashMap<String, Arc<Route>, foldhash::fast::RandomState>,
    /// Health and reflection. This also answers the calls of unknown RPCs.
    standard: tonic::service::Routes,
}

impl Routes {
    pub fn new(
        api: Arc<Api>,
        services: Vec<(&str, Vec<Route>)>,
        standard: tonic::service::Routes,
    ) -> Self {
        let own = services.into_iter().flat_map(|(service, routes)| {
            routes.into_iter().map(move |it| (format!("/{service}/{}", it.names.0), Arc::new(it)))
        });
        Self { api, own: own.collect(), standard: standard.prepare() }
    }

    pub fn find(&self, path: &str) -> Option<Arc<Route>> {
        self.own.get(path).cloned()
    }

    /// A `Hold` call comes before its lease, so its connection pays.
    pub fn budget_for(
        &self,
        route: Option<&Route>,
        headers: &HeaderMap,
        connection: &Shared,
    ) -> Arc<Budget> {
        let of_lease = match number_in(headers, LEASE_KEY) {
            _ if route.is_none_or(|route| route.names.1 == "hold") => None,
            Ok(Some(lease)) => self.api.0.leases.budget_of(&connection.peer, lease),
            Ok(None) => Some(connection.default_budget.clone()),
            Err(_) => None,
        };
        of_lease.unwrap_or_else(|| connection.budget.clone())
    }

    pub async fn answer(
        &self,
        route: Option<&Route>,
        mut incoming: Incoming,
    ) -> std::result::Result<Response<Body>, Status> {
        let Some(route) = route else { return Box::pin(self.answer_standard(incoming)).await };
        if incoming.head.headers.get("grpc-encoding").is_some_and(|it| it != "identity") {
            let mut refusal = Status::unimplemented("npud takes no compressed messages");
            let identity = MetadataValue::from_static("identity");
            refusal.metadata_mut().insert("grpc-accept-encoding", identity);
            return Err(refusal);
        }
        // A caller whom the daemon refuses gets no memory for a message.
        let is_accepted = incoming.connection.peer.is_accepted();
        let message = match route.takes_stream || !is_accepted {
            true => Bytes::new(),
            false => incoming.messages.only().await.inspect_err(|it| route.count_refusal(it))?,
        };
        let long = wire::is_long(route.shape, &message).then(|| incoming.connection.clone());
        let (budget, priority) = (&incoming.budget.clone(), incoming.priority);
        let answer = self.api.answer(route.method(), incoming, |caller, rest| async move {
            if !is_accepted && route.names.1 != FOR_ANY_CALLER {
                return Err(
                    Reason::MissingRight.because("the caller got its rights after this call began")
                );
            }
            let lists = match message.len() {
                ..=TINY_REQUEST_BYTES => 0,
                _ => wire::check(route.shape, &message)?,
            };
            let _lists = match lists {
                0 => None,
                _ => Some(budget.charge(lists, priority.for_size(lists))?),
            };
            // The message keeps its charge for the whole call, because its text is decoded to copies.
            (route.handler)(
                caller,
                message.clone(),
                rest,
                (budget, (!route.always_replies).then_some(priority)),
            )
            .await
        });
        match long {
            Some(connection) => Box::pin(connection.turns.long_start(answer)).await,
            None => answer.await,
        }
    }

    async fn answer_standard(
        &self,
        Incoming { head, messages, budget, .. }: Incoming,
    ) -> std::result::Result<Response<Body>, Status> {
        let held = budget.charge(STANDARD_CALL_BYTES, Priority::Small)?;
        let frames = messages.map_err(Status::from).map_ok(|message| {
            let (_, message) = message.into_inner();
            Frame::data(Bytes::from([&prefix(message.len())[..], &message].concat()))
        });
        let request = http::Request::from_parts(head, StreamBody::new(frames));
        let Ok(response) = self.standard.clone().oneshot(request).await;
        if let Some(status) = Status::from_header_map(response.headers()) {
            return Err(status);
        }
        let replies = BodyStream::new(response.into_body()).map(move |frame| {
            let _held = &held;
            frame?.into_data().map(|data| data.chain(Bytes::new())).map_err(|frame| {
                let status = frame.trailers_ref().and_then(Status::from_header_map);
                status.unwrap_or_else(|| Error::internal("a reply has no status").into())
            })
        });
        Ok(Response::new(Body::Many(replies.boxed())))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use prost::Message;

    use super::*;

    #[test]
    fn each_rpc_of_the_api_has_a_route() {
        let files = prost_types::FileDescriptorSet::decode(npud_proto::DESCRIPTORS).unwrap().file;
        let (mut stated, mut served) = (BTreeSet::new(), BTreeSet::new());
        for service in files.iter().flat_map(|file| &file.service) {
            for it in &service.method {
                let stays_open = it.client_streaming() || it.server_streaming();
                let service = format!("npud.v1.{}", service.name());
                stated.insert((service, it.name().to_owned(), it.client_streaming(), stays_open));
            }
        }
        for (service, routes) in crate::rpc::services::all() {
            let describe =
                |it: Route| (service.to_owned(), it.names.0, it.takes_stream, it.stays_open);
            served.extend(routes.into_iter().map(describe));
        }
        assert_eq!(served, stated);
        assert!(
            URGENT
                .iter()
                .chain(&MAY_WAIT)
                .chain(&ALWAYS_REPLIES)
                .all(|name| stated.iter().any(|it| it.1 == *name))
        );
    }
}
