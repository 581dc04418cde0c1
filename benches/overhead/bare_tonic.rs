//! The transport's floor: a tonic server that does nothing, in a process of its own, with the
//! daemon's HTTP/2 settings.

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::stream;
use npud_proto::http2;
use tokio::process::{Child, Command};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::codegen::http::{self, uri::PathAndQuery};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

pub const SOCKET_VARIABLE: &str = "BARE_TONIC_SOCKET";
const ECHO: &str = "/bare.Bare/Echo";
const COUNT: &str = "/bare.Bare/Count";

pub async fn serve(socket: &Path) -> Result<()> {
    let service = service_fn(async |request: http::Request<tonic::body::Body>| {
        let echo = service_fn(async |request: Request<Bytes>| {
            Ok::<_, Status>(Response::new(request.into_inner()))
        });
        let count = service_fn(async |mut request: Request<Streaming<Bytes>>| {
            let mut count = 0_u64;
            while request.get_mut().message().await?.is_some() {
                count += 1;
            }
            Ok::<_, Status>(Response::new(count))
        });
        Ok::<_, Infallible>(match request.uri().path() {
            ECHO => tonic::server::Grpc::new(ProstCodec::default()).unary(echo, request).await,
            _ => {
                tonic::server::Grpc::new(ProstCodec::default())
                    .client_streaming(count, request)
                    .await
            }
        })
    });
    let incoming = UnixListenerStream::new(tokio::net::UnixListener::bind(socket)?);
    let server = Server::builder()
        .initial_stream_window_size(http2::STREAM_WINDOW)
        .initial_connection_window_size(http2::CONNECTION_WINDOW)
        .max_frame_size(http2::FRAME_BYTES);
    Ok(server.serve_with_incoming(service, incoming).await?)
}

pub struct Bare {
    client: tonic::client::Grpc<Channel>,
    _server: Child,
}

impl Bare {
    pub async fn start(socket: &Path) -> Result<Self> {
        let server = Command::new(std::env::current_exe()?)
            .env(SOCKET_VARIABLE, socket)
            .kill_on_drop(true)
            .spawn()?;
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?
            .initial_stream_window_size(http2::STREAM_WINDOW)
            .initial_connection_window_size(http2::CONNECTION_WINDOW)
            .max_frame_size(http2::FRAME_BYTES);
        let channel = crate::once_listening(async || endpoint.connect().await).await?;
        Ok(Self { client: tonic::client::Grpc::new(channel), _server: server })
    }

    pub async fn echo(&mut self, data: Bytes) -> Result<()> {
        self.client.ready().await?;
        let call = self.client.unary(
            Request::new(data.clone()),
            PathAndQuery::from_static(ECHO),
            ProstCodec::<_, Bytes>::default(),
        );
        ensure!(call.await?.into_inner() == data);
        Ok(())
    }

    /// Sends `count` messages of `data` on one stream.
    pub async fn send(&mut self, data: Bytes, count: usize) -> Result<()> {
        self.client.ready().await?;
        let messages = Request::new(stream::iter(std::iter::repeat_n(data, count)));
        let call = self.client.client_streaming(
            messages,
            PathAndQuery::from_static(COUNT),
            ProstCodec::<_, u64>::default(),
        );
        ensure!(call.await?.into_inner() == count as u64);
        Ok(())
    }
}
