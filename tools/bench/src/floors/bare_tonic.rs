//! A tonic server that does nothing, on one thread.

use std::convert::Infallible;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::stream;
use tokio::net::{TcpListener, UnixListener};
use tonic::codegen::http::{self, uri::PathAndQuery};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

const ECHO: &str = "/bare.Bare/Echo";
const COUNT: &str = "/bare.Bare/Count";

// These are large, and separate from the daemon's, so that tuning the daemon cannot change its
// floor.
const STREAM_WINDOW: u32 = 16 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
const FRAME_BYTES: u32 = 1 << 20;

pub async fn serve(unix: UnixListener, tcp: TcpListener) -> Result<()> {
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
    let server = || {
        Server::builder()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
    };
    let unix = stream::poll_fn(move |context| {
        unix.poll_accept(context).map_ok(|(socket, _)| socket).map(Some)
    });
    let tcp = TcpIncoming::from(tcp).with_nodelay(Some(true));
    tokio::try_join!(
        server().serve_with_incoming(service, unix),
        server().serve_with_incoming(service, tcp),
    )?;
    Ok(())
}

pub struct BareTonic(tonic::client::Grpc<Channel>);

impl BareTonic {
    pub async fn connect(target: String) -> Result<Self> {
        let endpoint = Endpoint::from_shared(target)?
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES);
        Ok(Self(tonic::client::Grpc::new(endpoint.connect().await?)))
    }

    pub async fn echo(&mut self, data: Bytes) -> Result<()> {
        self.0.ready().await?;
        let call = self.0.unary(
            Request::new(data.clone()),
            PathAndQuery::from_static(ECHO),
            ProstCodec::<_, Bytes>::default(),
        );
        ensure!(call.await?.into_inner() == data, "bare tonic's echo differs");
        Ok(())
    }

    /// Sends `count` messages of `data` on one stream.
    pub async fn send(&mut self, data: Bytes, count: usize) -> Result<()> {
        self.0.ready().await?;
        let messages = Request::new(stream::iter(std::iter::repeat_n(data, count)));
        let call = self.0.client_streaming(
            messages,
            PathAndQuery::from_static(COUNT),
            ProstCodec::<_, u64>::default(),
        );
        ensure!(call.await?.into_inner() == count as u64, "bare tonic lost messages");
        Ok(())
    }
}
