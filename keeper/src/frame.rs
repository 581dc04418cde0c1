//! A frame is a length of four little-endian bytes, and then a protobuf message. It may carry a file.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use prost::Message;
use rustix::io::retry_on_intr;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

pub fn send(
    socket: &UnixStream,
    message: &impl Message,
    file: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let length = u32::try_from(message.encoded_len()).map_err(io::Error::other)?;
    let mut frame = Vec::with_capacity(4 + length as usize);
    frame.extend(length.to_le_bytes());
    message.encode(&mut frame)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let mut rest = &frame[..];
    while !rest.is_empty() {
        let send =
            || net::sendmsg(socket, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL);
        rest = &rest[retry_on_intr(send)?..];
        control.clear();
    }
    Ok(())
}

/// A frame that its sender did not finish is an error, so it has no effect.
pub fn receive<M: Message + Default>(mut socket: &UnixStream) -> io::Result<(M, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut length) = (RecvAncillaryBuffer::new(&mut space), [0; 4]);
    let start = retry_on_intr(|| {
        net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut length)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    socket.read_exact(&mut length[start.bytes..])?;
    // The memory grows with the bytes that arrive, and not with the length that was stated.
    let length = u32::from_le_bytes(length);
    let mut body = Vec::with_capacity(length.min(4096) as usize);
    if socket.take(length.into()).read_to_end(&mut body)? < length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((M::decode(&body[..])?, file))
}
