//! How a client gets a memfd. gRPC cannot carry descriptors, so the client opens a second
//! connection to the daemon's socket. Its first byte is one that never starts HTTP/2.
//!
//! A remote ring's connection begins in the same way. Over TLS, it also chooses [`PROTOCOL`].

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use npud_proto::v1 as pb;
use prost::Message;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixStream};

use crate::{Channel, Connected};

/// The version of the ring's layout and entries. If the two ends differ, they use `Submit`.
pub const VERSION: u32 = 1;
/// A ring's name in ALPN.
pub const PROTOCOL: &[u8] = b"npud-ring";
const FIRST_BYTE: u8 = 0;

#[derive(Message)]
pub struct Request {
    #[prost(uint32, tag = 1)]
    pub version: u32,
    #[prost(uint64, tag = 2)]
    pub lease: u64,
    #[prost(oneof = "Resource", tags = "3, 4, 5, 6, 7")]
    pub resource: Option<Resource>,
}

#[derive(prost::Oneof)]
pub enum Resource {
    /// A ring for this stream. The stream is bound to the ring only at the client's first doorbell,
    /// so a client that cannot map the ring can still use `Submit`.
    #[prost(uint64, tag = 3)]
    Ring(u64),
    #[prost(message, tag = 4)]
    HostBuffer(pb::AllocateRequest),
    /// A ring for the lease's [calls](crate::calls) on this chip. It ends the lease's earlier one there.
    #[prost(uint32, tag = 5)]
    Calls(u32),
    /// The connection carries this one [transfer](crate::transfer). The request has no data.
    #[prost(message, tag = 6)]
    Upload(pb::UploadRequest),
    #[prost(message, tag = 7)]
    Download(pb::DownloadRequest),
}

#[derive(Message)]
pub struct Response {
    #[prost(message, optional, tag = 1)]
    pub error: Option<pb::Error>,
    #[prost(uint64, tag = 2)]
    pub host_buffer: u64,
    /// This is set if a remote ring or a transfer follows. An HTTP/2 server's first frame could look
    /// like an empty response.
    #[prost(bool, tag = 3)]
    pub is_accepted: bool,
}

impl Response {
    pub fn refusal(error: pb::Error) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}

/// There is no file if the daemon refuses, if a proxy is in between, or if descriptors run out.
pub async fn send_request(
    path: &Path,
    request: &Request,
) -> io::Result<(UnixStream, Response, Option<OwnedFd>)> {
    send_request_on(UnixStream::connect(path).await?, request).await
}

/// Like [`send_request`], on a new connection that the caller has made.
pub async fn send_request_on(
    mut socket: UnixStream,
    request: &Request,
) -> io::Result<(UnixStream, Response, Option<OwnedFd>)> {
    socket.write_all(&framed(request)?).await?;
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut first) = (RecvAncillaryBuffer::new(&mut space), [!FIRST_BYTE]);
        let parts = &mut [IoSliceMut::new(&mut first)];
        net::recvmsg(&socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        (first == [FIRST_BYTE]).then_some(file).ok_or_else(|| io::ErrorKind::Unsupported.into())
    };
    let file = socket.async_io(Interest::READABLE, receive).await?;
    let response = read_message(&mut socket).await?;
    Ok((socket, response, file))
}

/// Waits for the connection's first byte, and leaves it unread.
pub async fn is_handshake(socket: &UnixStream) -> io::Result<bool> {
    let mut first = [!FIRST_BYTE];
    let peek = || Ok(net::recv(socket, &mut first, RecvFlags::PEEK)?);
    socket.async_io(Interest::READABLE, peek).await?;
    Ok(first == [FIRST_BYTE])
}

/// Like [`is_handshake`], for plain TCP.
pub async fn is_remote_handshake(socket: &TcpStream) -> io::Result<bool> {
    let mut first = [!FIRST_BYTE];
    socket.peek(&mut first).await.map(|_| first == [FIRST_BYTE])
}

/// Asks for a remote ring. The inner error is the daemon's refusal.
pub async fn open_remote(
    mut connection: impl Connected,
    request: &Request,
) -> io::Result<Result<Channel, pb::Error>> {
    match ask_remote(&mut connection, request).await? {
        Ok(()) => Channel::over(connection).map(Ok),
        Err(refusal) => Ok(Err(refusal)),
    }
}

/// The inner error is the daemon's refusal. The daemon begins nothing unless this succeeds.
pub async fn ask_remote(
    connection: &mut (impl AsyncRead + AsyncWrite + Unpin),
    request: &Request,
) -> io::Result<Result<(), pb::Error>> {
    write_message(connection, request).await?;
    match read_response(connection).await? {
        Response { error: Some(refusal), .. } => Ok(Err(refusal)),
        Response { is_accepted: false, .. } => Err(io::ErrorKind::Unsupported.into()),
        Response { .. } => {
            // This byte takes the place of the first doorbell.
            connection.write_u8(FIRST_BYTE).await?;
            connection.flush().await.map(Ok)
        }
    }
}

/// Grants a remote request, and waits until the client takes what it asked for.
pub async fn accept_remote(connection: &mut impl Connected) -> io::Result<()> {
    write_message(connection, &Response { is_accepted: true, ..Response::default() }).await?;
    connection.read_u8().await.map(drop)
}

pub(crate) async fn read_response(
    connection: &mut (impl AsyncRead + Unpin),
) -> io::Result<Response> {
    match connection.read_u8().await? {
        FIRST_BYTE => read_message(connection).await,
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

pub async fn refuse_remote(mut connection: impl Connected, error: pb::Error) -> io::Result<()> {
    write_message(&mut connection, &Response::refusal(error)).await
}

pub(crate) async fn write_message(
    connection: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> io::Result<()> {
    connection.write_all(&framed(message)?).await?;
    connection.flush().await
}

pub async fn read_request(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<Request> {
    socket.read_u8().await?;
    read_message(socket).await
}

/// The response is the daemon's first write, so it fits in the socket's buffer.
pub(crate) fn answer(
    socket: &UnixStream,
    response: &Response,
    file: Option<&OwnedFd>,
) -> io::Result<()> {
    let files: Vec<_> = file.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(&framed(response)?)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn framed(message: &impl Message) -> io::Result<Vec<u8>> {
    let length = u16::try_from(message.encoded_len()).map_err(io::Error::other)?;
    Ok([&[FIRST_BYTE][..], &length.to_be_bytes(), &message.encode_to_vec()].concat())
}

async fn read_message<M: Message + Default>(
    socket: &mut (impl AsyncRead + Unpin),
) -> io::Result<M> {
    let mut body = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut body).await?;
    M::decode(&body[..]).map_err(io::Error::other)
}
