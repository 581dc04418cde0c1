//! One short text message each way over a Unix socket, with at most one descriptor.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const MAX_MESSAGE: usize = 16 << 10;
/// How long a sender waits for the reply of a stopped process.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a receiver waits for the request of a stopped process.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

fn socket() -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// A path that is too long for a socket address is reached through its directory's descriptor.
fn with_address(
    path: &Path,
    action: impl Fn(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<()> {
    if let Ok(address) = SocketAddrUnix::new(path) {
        return Ok(retry_on_intr(|| action(&address))?);
    }
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let dir = File::options().read(true).custom_flags(libc::O_PATH).open(dir)?;
    let short = Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name);
    let address = SocketAddrUnix::new(short)?;
    Ok(retry_on_intr(|| action(&address))?)
}

pub(super) fn listen(path: &Path) -> io::Result<OwnedFd> {
    let listener = socket()?;
    let _ = fs::remove_file(path);
    with_address(path, |address| net::bind(&listener, address))?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    net::listen(&listener, 1024)?;
    Ok(listener)
}

pub(super) struct Connection(pub OwnedFd);

impl Connection {
    fn new(socket: OwnedFd, timeout: Duration) -> io::Result<Self> {
        set_socket_timeout(&socket, Timeout::Recv, Some(timeout))?;
        set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
        Ok(Self(socket))
    }

    pub fn accept(listener: &OwnedFd) -> io::Result<Self> {
        let socket = retry_on_intr(|| net::accept_with(listener, SocketFlags::CLOEXEC))?;
        Self::new(socket, REQUEST_TIMEOUT)
    }

    pub fn connect(path: &Path, timeout: Duration) -> io::Result<Self> {
        let connection = Self::new(socket()?, timeout)?;
        with_address(path, |address| net::connect(&connection.0, address))?;
        Ok(connection)
    }

    pub fn send(&self, text: &str, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        if text.len() > MAX_MESSAGE {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the message is too long"));
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        let data = [IoSlice::new(text.as_bytes())];
        retry_on_intr(|| net::sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub fn receive(&self) -> io::Result<(String, Option<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut buffer = vec![0; MAX_MESSAGE];
        let received = retry_on_intr(|| {
            let mut data = [IoSliceMut::new(&mut buffer)];
            net::recvmsg(&self.0, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC)
        });
        let len = match received {
            Err(rustix::io::Errno::AGAIN) => return Err(io::ErrorKind::TimedOut.into()),
            received => received?.bytes,
        };
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        Ok((String::from_utf8_lossy(&buffer[..len]).into_owned(), fd))
    }
}
