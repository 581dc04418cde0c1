//! How a client gets a memfd. Descriptors cannot travel in gRPC, so it makes a second connection to
//! the daemon's socket, which begins with a byte that no HTTP/2 connection does.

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
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

/// Of the ring's layout and entries. Ends that differ use `Submit`.
pub const VERSION: u32 = 1;
const GREETING: u8 = 0;

#[derive(Message)]
pub struct Request {
    #[prost(uint32, tag = 1)]
    pub version: u32,
    #[prost(uint64, tag = 2)]
    pub lease: u64,
    #[prost(oneof = "Wish", tags = "3, 4")]
    pub wish: Option<Wish>,
}

#[derive(prost::Oneof)]
pub enum Wish {
    /// For this stream. The ring is bound to it when the client first rings, so a client that
    /// cannot map it is still free to use `Submit`.
    #[prost(uint64, tag = 3)]
    Ring(u64),
    #[prost(message, tag = 4)]
    HostBuffer(pb::AllocateRequest),
}

#[derive(Message)]
pub struct Response {
    #[prost(message, optional, tag = 1)]
    pub error: Option<pb::Error>,
    #[prost(uint64, tag = 2)]
    pub host_buffer: u64,
}

/// The file is absent after a refusal, through a proxy, and when descriptors have run out.
pub async fn ask(
    path: &Path,
    request: &Request,
) -> io::Result<(UnixStream, Response, Option<OwnedFd>)> {
    let mut socket = UnixStream::connect(path).await?;
    socket.write_all(&framed(request)?).await?;
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut first) = (RecvAncillaryBuffer::new(&mut space), [!GREETING]);
        let parts = &mut [IoSliceMut::new(&mut first)];
        net::recvmsg(&socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        (first == [GREETING]).then_some(file).ok_or_else(|| io::ErrorKind::Unsupported.into())
    };
    let file = socket.async_io(Interest::READABLE, receive).await?;
    let response = read_message(&mut socket).await?;
    Ok((socket, response, file))
}

/// Waits for the connection's first byte, and leaves it unread.
pub async fn is_asking(socket: &UnixStream) -> io::Result<bool> {
    let mut first = [!GREETING];
    let peek = || Ok(net::recv(socket, &mut first, RecvFlags::PEEK)?);
    socket.async_io(Interest::READABLE, peek).await?;
    Ok(first == [GREETING])
}

pub async fn read_request(socket: &mut UnixStream) -> io::Result<Request> {
    socket.read_u8().await?;
    read_message(socket).await
}

/// It is the first that the daemon sends, so it fits in the socket.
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
    Ok([&[GREETING][..], &length.to_be_bytes(), &message.encode_to_vec()].concat())
}

async fn read_message<M: Message + Default>(socket: &mut UnixStream) -> io::Result<M> {
    let mut body = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut body).await?;
    M::decode(&body[..]).map_err(io::Error::other)
}
