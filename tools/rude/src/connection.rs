//! gRPC calls on a bare HTTP/2 connection, which sends whatever it is given.

use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytes::{BufMut, Bytes};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use npud_proto::http2;
use prost::Message;
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::codegen::http::{HeaderMap, Request};
use tonic::{Code, Status};

/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;
/// Unread replies never fill this window, so they do not block the connection's other replies.
const CONNECTION_WINDOW: u32 = 1 << 30;

#[derive(Clone)]
pub enum Address {
    Unix(PathBuf),
    PlainTcp(SocketAddr),
    Tls(SocketAddr, Arc<ClientConfig>),
}

/// Dropping this closes the socket with no goodbye, as the end of a process does.
pub struct Connection {
    requests: SendRequest<Bytes>,
    reading: CancellationToken,
    _reader: AbortOnDropHandle<()>,
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    /// The daemon may send `window` bytes of each reply before the client reads that reply.
    pub async fn open(address: &Address, window: u32) -> Result<Self> {
        let tcp = async |address| {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true).map(|()| socket)
        };
        match address {
            Address::Unix(path) => Self::over(UnixStream::connect(path).await?, window).await,
            Address::PlainTcp(address) => Self::over(tcp(*address).await?, window).await,
            Address::Tls(address, config) => {
                let (tls, socket) = (TlsConnector::from(config.clone()), tcp(*address).await?);
                Self::over(tls.connect(address.ip().into(), socket).await?, window).await
            }
        }
    }

    async fn over(
        socket: impl AsyncRead + AsyncWrite + Send + 'static,
        window: u32,
    ) -> Result<Self> {
        // A separate task reads the socket, so that the reading can stop while the writing goes on.
        let ((mut input, output), (received, mut pipe)) = (io::split(socket), io::duplex(1 << 16));
        let reading = CancellationToken::new();
        let token = reading.clone();
        let _reader = AbortOnDropHandle::new(tokio::spawn(async move {
            if token.run_until_cancelled(io::copy(&mut input, &mut pipe)).await.is_none() {
                // The pipe must stay open, or HTTP/2 would take the connection as closed.
                pending::<()>().await;
            }
        }));
        let (requests, driver) = h2::client::Builder::new()
            .initial_window_size(window)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(http2::FRAME_BYTES)
            // Replies to cancelled calls must not make this end close the connection.
            .max_local_error_reset_streams(None)
            .handshake(io::join(received, output))
            .await?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(async { drop(driver.await) }));
        Ok(Self { requests, reading, _reader, _driver })
    }

    pub fn stop_reading(&self) {
        self.reading.cancel();
    }

    /// Sends the headers of a call to a method such as `MemoryService/Read`.
    pub fn start(&self, method: &str, metadata: &[(&str, &str)]) -> Result<Call> {
        let mut request = Request::post(format!("http://localhost/npud.v1.{method}"));
        for (key, value) in [("content-type", "application/grpc"), ("te", "trailers")] {
            request = request.header(key, value);
        }
        for (key, value) in metadata {
            request = request.header(*key, *value);
        }
        let (response, body) = self.requests.clone().send_request(request.body(())?, false)?;
        Ok(Call { body, response })
    }
}

/// Puts gRPC's prefix before an encoded message.
pub fn prefixed(message: &[u8]) -> Bytes {
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + message.len());
    bytes.put_u8(0);
    bytes.put_u32(u32::try_from(message.len()).unwrap_or(u32::MAX));
    bytes.put_slice(message);
    bytes.into()
}

pub fn encode(message: &impl Message) -> Bytes {
    prefixed(&message.encode_to_vec())
}

/// The status code of a call that the daemon failed. A broken connection has none.
pub fn code_of(error: &anyhow::Error) -> Option<Code> {
    error.downcast_ref().map(Status::code)
}

/// Turns the refusal of a call that is over a limit into `None`.
pub fn unless_over_limit<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if code_of(&error) == Some(Code::ResourceExhausted) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Dropping an unfinished call cancels it.
pub struct Call {
    body: SendStream<Bytes>,
    response: ResponseFuture,
}

impl Call {
    /// Queues a part of the request, and leaves the request open.
    pub fn send(&mut self, bytes: Bytes) {
        // This fails only if the call has ended, and the reply then says why.
        let _ = self.body.send_data(bytes, false);
    }

    /// Queues the last part of the request.
    pub fn finish(mut self, bytes: Bytes) -> Self {
        let _ = self.body.send_data(bytes, true);
        self
    }

    /// Waits until nearly all that was queued has been sent, or the call has ended.
    pub async fn until_sent(&mut self) {
        self.body.reserve_capacity(1);
        while self.body.capacity() == 0
            && let Some(Ok(_)) = poll_fn(|context| self.body.poll_capacity(context)).await
        {}
    }

    pub fn cancel(mut self) {
        self.body.send_reset(h2::Reason::CANCEL);
    }

    /// Waits for the reply's headers, and leaves its messages unread.
    pub async fn headers(&mut self) -> Result<Reply> {
        let (head, body) = (&mut self.response).await?.into_parts();
        check_status(&head.headers)?;
        Ok(Reply(body))
    }

    /// Reads the only message of the reply.
    pub async fn reply<M: Message + Default>(mut self) -> Result<M> {
        let mut reply = self.headers().await?;
        let message = reply.first_message().await?;
        reply.end().await.map(|()| message)
    }
}

pub struct Reply(RecvStream);

impl Reply {
    pub async fn first_message<M: Message + Default>(&mut self) -> Result<M> {
        let mut bytes = Vec::new();
        loop {
            if let Some(([_, length @ ..], rest)) = bytes.split_first_chunk::<PREFIX_BYTES>()
                && let Some(message) = rest.get(..u32::from_be_bytes(*length) as usize)
            {
                return Ok(M::decode(message)?);
            }
            let Some(data) = self.0.data().await.transpose()? else {
                self.end().await?;
                bail!("the reply has no message");
            };
            self.0.flow_control().release_capacity(data.len())?;
            bytes.put(data);
        }
    }

    async fn end(&mut self) -> Result<()> {
        while self.0.data().await.transpose()?.is_some() {}
        check_status(&self.0.trailers().await?.context("the reply has no status")?)
    }
}

fn check_status(headers: &HeaderMap) -> Result<()> {
    match Status::from_header_map(headers) {
        Some(status) if status.code() != Code::Ok => Err(status.into()),
        _ => Ok(()),
    }
}
