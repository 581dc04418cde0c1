//! One gRPC call on the wire: its charge, its deadline, its reply, and its cancellation.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use tonic::codegen::http::header::CONTENT_TYPE;
use tonic::codegen::http::{HeaderMap, HeaderValue, Request, Response, request};
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::{Code, Status};

use super::Shared;
use super::messages::{self, Messages, Receiver};
use crate::bounds::{Budget, Held, Priority};
use crate::limits;
use crate::rpc::routes::{Route, Routes};

/// The memory of an open call, without its messages and its headers.
const CALL_BYTES: usize = 6 << 10;
/// The memory of a header, without its text.
const HEADER_BYTES: usize = 128;
/// The memory of a frame that h2 has queued, without its bytes.
const FRAME_BYTES: usize = 512;
/// A call that waits for other calls keeps a spare place for no longer than this.
const SPARE_TIME: Duration = Duration::from_secs(1);

/// Whole messages. They are in two parts, so that data is not copied to join it to its header.
pub type Data = Chain<Bytes, Bytes>;

pub enum Body {
    One(Data),
    /// Any status ends the stream.
    Many(BoxStream<'static, Result<Data, Status>>),
}

/// A call whose headers have arrived.
pub struct Incoming {
    pub head: request::Parts,
    pub messages: Messages,
    pub connection: Arc<Shared>,
    pub budget: Arc<Budget>,
    pub priority: Priority,
    /// The call has one of the spare places of its connection, and must not keep it for long.
    pub is_spare: bool,
}

/// Returns the call's future, unless the call has been refused or has been cancelled already.
pub fn start(
    request: Request<RecvStream>,
    mut respond: SendResponse<Data>,
    connection: &Arc<Shared>,
    routes: &Arc<Routes>,
) -> Option<impl Future<Output = ()> + use<>> {
    let (head, stream) = request.into_parts();
    let route = routes.find(head.uri.path());
    let budget = routes.budget_for(route.as_deref(), &head.headers, connection);
    let mut terms = Route::terms(route.as_deref());
    if terms.priority == Priority::Urgent && connection.peer.is_admin() {
        terms.priority = Priority::Admin;
    }
    let headers = head.headers.iter().map(|(key, it)| HEADER_BYTES + key.as_str().len() + it.len());
    let held = match budget.charge(CALL_BYTES + headers.sum::<usize>(), terms.priority) {
        Ok(held) => held,
        Err(error) => {
            route.inspect(|route| route.count_refusal(&error));
            let _ = respond.send_response(Status::from(error).into_http(), true);
            return None;
        }
    };
    let (connection, routes) = (connection.clone(), routes.clone());
    let (receiver, messages) = messages::receive(stream, connection.clone(), budget.clone(), terms);
    Some(async move {
        let slot = connection.slots.try_acquire().ok();
        let is_spare = slot.is_none();
        let (timeout, mut late_slot) = (timeout_of(&head.headers), None);
        let answered = {
            let must_wait = is_spare && route.as_ref().is_none_or(|route| route.stays_open);
            let answer = pin!(async {
                if must_wait {
                    late_slot = connection.slots.acquire().await.ok();
                }
                let (connection, budget) = (connection.clone(), budget.clone());
                let incoming = Incoming {
                    head,
                    messages,
                    connection,
                    budget,
                    priority: terms.priority,
                    is_spare,
                };
                routes.answer(route.as_deref(), incoming).await
            });
            let may_wait = route.as_ref().is_some_and(|route| route.may_wait);
            let expiry = async {
                if is_spare && may_wait && timeout.is_none_or(|timeout| timeout > SPARE_TIME) {
                    tokio::time::sleep(SPARE_TIME).await;
                    return Status::from(limits::CONNECTION_CALLS.reached());
                }
                match timeout {
                    Some(timeout) => tokio::time::sleep(timeout).await,
                    None => pending().await,
                }
                Status::cancelled("Timeout expired")
            };
            let (mut answer, mut expiry) = (answer, pin!(expiry));
            poll_fn(|context| {
                // This comes first, so that the work of a cancelled call does not start.
                if respond.poll_reset(context).is_ready() {
                    return Poll::Ready(None);
                }
                receiver.poll(context);
                if let Poll::Ready(answer) = answer.poll_unpin(context) {
                    return Poll::Ready(Some(answer));
                }
                expiry.poll_unpin(context).map(|status| Some(Err(status)))
            })
            .await
        };
        let (metadata, body, _) = match answered {
            Some(Ok(response)) => response.into_parts(),
            Some(Err(status)) => return drop(respond.send_response(status.into_http(), true)),
            None => return,
        };
        let mut response = Response::new(());
        *response.headers_mut() = metadata.into_headers();
        response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        let Ok(mut stream) = respond.send_response(response, false) else { return };
        let status = match body {
            Body::One(data) => stream.send_data(charged(held, data), false).map(|()| None).ok(),
            Body::Many(replies) => {
                let status = send_all(replies, &mut stream, &receiver, &budget).await;
                // The call's own task must see that it has ended, before the client's next call runs.
                connection.turns.end_slice();
                status.map(|status| Some(status).filter(|status| status.code() != Code::Ok))
            }
        };
        if let Some(status) = status {
            let _ = stream.send_trailers(trailers(status));
        }
    })
}

/// The charge lasts until h2 has written the data to the socket.
fn charged(held: Held, data: Data) -> Data {
    let (first, second) = data.into_inner();
    Held::attach(held, first).chain(second)
}

/// Returns the call's status, or `None` if the client has left.
async fn send_all(
    mut replies: BoxStream<'static, Result<Data, Status>>,
    stream: &mut SendStream<Data>,
    receiver: &Receiver,
    budget: &Arc<Budget>,
) -> Option<Status> {
    let mut unsent = None;
    let send = |context: &mut Context<'_>| {
        if stream.poll_reset(context).is_ready() {
            return Poll::Ready(None);
        }
        receiver.poll(context);
        loop {
            if unsent.is_none() {
                let data = match ready!(replies.poll_next_unpin(context)) {
                    Some(Ok(data)) => data,
                    Some(Err(status)) => return Poll::Ready(Some(status)),
                    None => return Poll::Ready(Some(Status::ok(""))),
                };
                // The second part is a chunk, which has its own charge. h2's send buffer bounds the rest.
                unsent = Some(charged(budget.force(FRAME_BYTES + data.first_ref().len()), data));
                stream.reserve_capacity(1);
            }
            while stream.capacity() == 0 {
                let Some(Ok(_)) = ready!(stream.poll_capacity(context)) else {
                    return Poll::Ready(None);
                };
            }
            if unsent.take().is_some_and(|data| stream.send_data(data, false).is_err()) {
                return Poll::Ready(None);
            }
        }
    };
    poll_fn(send).await
}

fn trailers(failure: Option<Status>) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    match failure {
        // This fails only on text that tonic itself encoded. The client then reports a missing status.
        Some(status) => drop(status.add_header(&mut trailers)),
        None => drop(trailers.insert("grpc-status", HeaderValue::from_static("0"))),
    }
    trailers
}

/// A malformed timeout is ignored.
fn timeout_of(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok().filter(|text| text.len() <= 9)?;
    let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(number.parse().ok()?)
}
