//! Calls that carry large transfers. They use a second connection to a remote daemon. On the first
//! connection, a small command would wait behind megabytes in the sockets' buffers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use npud_proto::framing::Messages;
use npud_proto::v1::{self as pb, lease_service_client::LeaseServiceClient};
use prost::Message;
use tokio::sync::Mutex;
use tonic::body::Body;
use tonic::codegen::http::header::{CONTENT_TYPE, HeaderValue, TE};
use tonic::codegen::http::{Method, Request, StatusCode, Uri};
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::Client;
use crate::connection::remote::Remote;
use crate::connection::{LeaseMetadata, Transport};

/// A smaller transfer delays other calls no longer than one inline command does.
const MIN_BYTES: u64 = npud_proto::MAX_INLINE_BYTES as u64 + 1;
/// A chunk that crosses the end of the window arrives in two frames, and must be copied.
const WINDOW: u32 = 16 << 20;
const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct BulkConnection {
    remote: Arc<Remote>,
    lease: LeaseMetadata,
    state: Mutex<State>,
}

enum State {
    Open(Transport),
    Closed { retry: Instant },
}

impl State {
    fn fail(&mut self) {
        *self = Self::Closed { retry: Instant::now() + RETRY_PAUSE };
    }
}

impl BulkConnection {
    pub fn beside(remote: &Remote, lease: LeaseMetadata) -> Self {
        let state = Mutex::new(State::Closed { retry: Instant::now() });
        Self { remote: remote.without_grace(), lease, state }
    }

    pub async fn if_open(&self) -> Option<Transport> {
        let State::Open(transport) = &*self.state.lock().await else { return None };
        Some(transport.clone())
    }

    /// Returns `None` if the daemon refuses another connection, or cannot be reached now.
    async fn transport(&self) -> Option<Transport> {
        let transport = {
            let mut state = self.state.lock().await;
            match &*state {
                State::Open(transport) => transport.clone(),
                State::Closed { retry } if Instant::now() < *retry => return None,
                State::Closed { .. } => {
                    let channel =
                        self.remote.channel(WINDOW).await.inspect_err(|_| state.fail()).ok()?;
                    let transport = InterceptedService::new(channel, self.lease.clone());
                    *state = State::Open(transport.clone());
                    transport
                }
            }
        };
        // A transfer cannot be sent twice, so test the connection before the transfer starts.
        let mut leases = LeaseServiceClient::new(transport.clone());
        if leases.who_am_i(pb::WhoAmIRequest {}).await.is_err() {
            self.state.lock().await.fail();
            return None;
        }
        Some(transport)
    }
}

impl Client {
    /// Starts an upload or a download of `size` bytes.
    pub(crate) async fn bulk_call<M: Message + Default>(
        &self,
        path: &'static str,
        size: u64,
        requests: Body,
    ) -> Result<Messages<M>, Status> {
        let transport = match &self.0.bulk {
            Some(bulk) if size >= MIN_BYTES => bulk.transport().await,
            _ => None,
        };
        let mut request = Request::new(requests);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = Uri::from_static(path);
        request.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        let response = transport.unwrap_or_else(|| self.0.transport.clone()).oneshot(request).await;
        let response = response.map_err(|error| Status::from_error(error.into()))?;
        match Status::from_header_map(response.headers()) {
            None if !response.status().is_success() => Err(refused_by_a_proxy(response.status())),
            None => Ok(Messages::of_response(Body::new(response.into_body()))),
            // A response with no messages may have its status among its headers.
            Some(status) if status.code() == Code::Ok => Ok(Messages::of_request(Body::empty())),
            Some(status) => Err(status),
        }
    }
}

fn refused_by_a_proxy(status: StatusCode) -> Status {
    let code = match status.as_u16() {
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    };
    Status::new(code, format!("the answer was not gRPC, but HTTP's {status}"))
}
