//! `MemoryService`, with `Upload` and `Download` framed by npud, which avoids tonic's copies.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use npud_proto::framing::{self, Messages};
use npud_proto::v1::UploadResponse;
use npud_proto::v1::memory_service_server::{MemoryServiceServer, SERVICE_NAME};
use tonic::body::Body;
use tonic::codegen::http::{self, header::CONTENT_TYPE};
use tonic::metadata::{GRPC_CONTENT_TYPE, MetadataValue};
use tonic::server::NamedService;
use tonic::{Request, Status};
use tower::Service;

use super::caller::{Api, Caller};
use super::status::broken_stream;
use crate::broker::command;
use crate::error::{Error, Result};
use crate::metrics::Method;

static UPLOAD: LazyLock<Method> = LazyLock::new(|| Method::named("upload"));
static DOWNLOAD: LazyLock<Method> = LazyLock::new(|| Method::named("download"));

#[derive(Clone)]
pub struct MemoryService(pub Arc<Api>);

impl NamedService for MemoryService {
    const NAME: &str = SERVICE_NAME;
}

impl Service<http::Request<Body>> for MemoryService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, std::result::Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<std::result::Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let api = self.0.clone();
        let is_upload = match request.uri().path() {
            framing::UPLOAD_PATH => true,
            framing::DOWNLOAD_PATH => false,
            _ => return MemoryServiceServer::from_arc(api).call(request),
        };
        if request.headers().get("grpc-encoding").is_some_and(|encoding| encoding != "identity") {
            let mut refusal = Status::unimplemented("npud takes no compressed messages");
            let identity = MetadataValue::from_static("identity");
            refusal.metadata_mut().insert("grpc-accept-encoding", identity);
            return std::future::ready(Ok(refusal.into_http())).boxed();
        }
        let request = Request::from_http(request);
        async move {
            let answer = match is_upload {
                true => api.answer(&UPLOAD, request, upload).await,
                false => api.answer(&DOWNLOAD, request, download).await,
            };
            Ok(answer.map_or_else(Status::into_http, |answer| {
                let (metadata, body, _) = answer.into_parts();
                let mut response = http::Response::new(body);
                *response.headers_mut() = metadata.into_headers();
                response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
                response
            }))
        }
        .boxed()
    }
}

async fn upload(caller: Caller<'_>, request: Body) -> Result<Body> {
    command::upload(&caller.call()?, Messages::of_request(request).map_err(broken_stream)).await?;
    let frames = [framing::message(&UploadResponse {}), framing::trailers(&Status::ok(""))];
    Ok(framing::body(stream::iter(frames)))
}

async fn download(caller: Caller<'_>, request: Body) -> Result<Body> {
    let request = Messages::of_request(request).try_next().await.map_err(broken_stream)?;
    let request = request.ok_or_else(|| Error::missing("src"))?;
    let chunks = command::download(caller.call()?, request).await?;
    let frames = stream::unfold(Some((chunks, request.size_bytes)), |state| async move {
        let (mut chunks, left) = state?;
        let status = match chunks.recv().await {
            Some(Ok(data)) => {
                let left = left.saturating_sub(data.len() as u64);
                let frames = framing::chunk(framing::DOWNLOAD_DATA, data);
                return Some((frames.left_stream(), Some((chunks, left))));
            }
            Some(Err(error)) => error.into(),
            None if left == 0 => Status::ok(""),
            None => Error::internal("the download ended early").into(),
        };
        Some((stream::iter([framing::trailers(&status)]).right_stream(), None))
    });
    Ok(framing::body(frames.flatten()))
}
