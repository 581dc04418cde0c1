//! A remote ring's connection. Any thread can read and write it without blocking.

use std::io::{self, BufRead, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::BytesMut;
use npud_proto::v1 as pb;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::RecvFlags;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest};
use tokio::sync::SetOnce;
use tokio_rustls::{client, rustls, server};

use crate::Wakeup;

/// One read or write moves no more than this, so that it cannot hold a worker for long.
pub const PIECE_BYTES: usize = 64 << 10;

/// A TCP connection, with or without TLS, that can become a ring.
pub trait Connected: AsyncRead + AsyncWrite + Unpin + Send + 'static {
    fn into_parts(self) -> (tokio::net::TcpStream, Option<rustls::Connection>);
}

impl Connected for tokio::net::TcpStream {
    fn into_parts(self) -> (Self, Option<rustls::Connection>) {
        (self, None)
    }
}

impl Connected for client::TlsStream<tokio::net::TcpStream> {
    fn into_parts(self) -> (tokio::net::TcpStream, Option<rustls::Connection>) {
        let (socket, tls) = self.into_inner();
        (socket, Some(tls.into()))
    }
}

impl Connected for server::TlsStream<tokio::net::TcpStream> {
    fn into_parts(self) -> (tokio::net::TcpStream, Option<rustls::Connection>) {
        let (socket, tls) = self.into_inner();
        (socket, Some(tls.into()))
    }
}

/// The async runtime watches this epoll instance, and not the socket. So while a thread polls the
/// socket, a packet wakes no other thread.
pub struct Readiness {
    epoll: AsyncFd<OwnedFd>,
    /// The events that will be reported, once.
    armed: AtomicU32,
    closed: SetOnce<Option<pb::Error>>,
}

impl Readiness {
    pub async fn wait(&self) -> Wakeup {
        let mut ready = tokio::select! {
            biased;
            cause = self.closed.wait() => return Wakeup::Closed(cause.clone()),
            ready = self.epoll.readable() => match ready {
                Ok(ready) => ready,
                Err(_) => return Wakeup::Closed(None),
            },
        };
        ready.clear_ready();
        // The socket's and the timer's events only have to be taken. The next read or write finds out
        // what has happened.
        let mut events = [MaybeUninit::uninit(); 2];
        let _ = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        self.armed.store(0, SeqCst);
        Wakeup::Rang
    }
}

pub struct Socket {
    tcp: TcpStream,
    tls: Option<Box<rustls::Connection>>,
    pub readiness: Arc<Readiness>,
    pub position: u32,
    /// This is made at its first use, so the daemon's end has none.
    timer: Option<OwnedFd>,
}

impl Socket {
    pub fn new(connection: impl Connected) -> io::Result<Self> {
        let (tcp, tls) = connection.into_parts();
        let (tcp, epoll) = (tcp.into_std()?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&epoll, &tcp, EventData::new_u64(0), EventFlags::ONESHOT)?;
        #[allow(unsafe_code)]
        // SAFETY: an `OwnedFd` keeps its descriptor open until it is dropped.
        let epoll = unsafe { AsyncFd::register_with_interest(epoll, Interest::READABLE) }?;
        let readiness = Arc::new(Readiness { epoll, armed: 0.into(), closed: SetOnce::new() });
        Ok(Self { tcp, tls: tls.map(Box::new), readiness, position: 0, timer: None })
    }

    /// Appends up to `most` bytes to `output`, and returns their number.
    pub fn read(&mut self, output: &mut BytesMut, most: usize) -> usize {
        if self.is_closed() {
            return 0;
        }
        let (start, most) = (output.len(), most.min(PIECE_BYTES));
        let outcome = match &mut self.tls {
            Some(tls) => decrypt(tls, &mut self.tcp, output, most),
            None => receive(&self.tcp, output, most),
        };
        let count = output.len() - start;
        if count == 0 && !outcome.is_err_and(|error| is_passing(&error)) {
            self.note_closed(None);
        }
        self.position = self.position.wrapping_add(u32::try_from(count).unwrap_or(0));
        count
    }

    /// Returns how many bytes were taken. A broken connection takes all of them, because the other
    /// end's last entries may still be there to read.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        let outcome = match &mut self.tls {
            Some(tls) => encrypt(tls, &mut self.tcp, piece),
            None if piece.is_empty() => Ok(0),
            None => self.tcp.write(piece),
        };
        outcome.unwrap_or_else(|error| if is_passing(&error) { 0 } else { bytes.len() })
    }

    pub fn is_flushed(&self) -> bool {
        self.tls.as_ref().is_none_or(|tls| !tls.wants_write())
    }

    pub fn is_closed(&self) -> bool {
        self.readiness.closed.initialized()
    }

    pub fn note_closed(&self, cause: Option<pb::Error>) {
        let _ = self.readiness.closed.set(cause);
    }

    pub fn end_writing(&self) {
        // This fails only if the connection has already ended.
        let _ = self.tcp.shutdown(Shutdown::Write);
    }

    pub fn may_sleep(&self, needs_room: bool) -> bool {
        if self.is_closed() {
            return true;
        }
        // epoll does not know of the bytes that TLS has decrypted already.
        if self.tls.as_ref().is_some_and(|tls| !tls.wants_read()) {
            return false;
        }
        self.arm(if needs_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN });
        true
    }

    pub fn stay_awake(&self) {
        self.arm(EventFlags::empty());
    }

    /// The runtime's own timers count whole milliseconds, which is too coarse for this.
    pub fn ring_after(&mut self, delay: Duration) -> io::Result<()> {
        let timer = match &self.timer {
            Some(timer) => timer,
            None => {
                let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
                let events = EventFlags::IN | EventFlags::ET;
                epoll::add(&self.readiness.epoll, &timer, EventData::new_u64(0), events)?;
                self.timer.insert(timer)
            }
        };
        let it_value = Timespec::try_from(delay).map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        Ok(time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once).map(drop)?)
    }

    fn arm(&self, events: EventFlags) {
        let Readiness { epoll, armed, .. } = &*self.readiness;
        let data = EventData::new_u64(0);
        if armed.swap(events.bits(), SeqCst) != events.bits()
            && epoll::modify(epoll, &self.tcp, data, events | EventFlags::ONESHOT).is_err()
        {
            self.note_closed(None);
        }
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

fn receive(tcp: &TcpStream, output: &mut BytesMut, most: usize) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); PIECE_BYTES];
    let ((received, _), _) = rustix::net::recv(tcp, &mut space[..most], RecvFlags::empty())?;
    output.extend_from_slice(received);
    Ok(())
}

/// A record may hold no data, so this reads only a bounded number of times.
fn decrypt(
    tls: &mut rustls::Connection,
    tcp: &mut TcpStream,
    output: &mut BytesMut,
    most: usize,
) -> io::Result<()> {
    const READS: usize = 8;
    for _ in 0..READS {
        if !tls.wants_read() || tls.read_tls(tcp)? == 0 {
            break;
        }
        tls.process_new_packets().map_err(io::Error::other)?;
    }
    let mut reader = tls.reader();
    let data = reader.fill_buf()?;
    let count = data.len().min(most);
    output.extend_from_slice(&data[..count]);
    reader.consume(count);
    Ok(())
}

/// rustls writes with `writev`, which would kill a C program whose daemon has closed the connection.
struct WithoutSigpipe<'a>(&'a TcpStream);

impl Write for WithoutSigpipe<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[io::IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[io::IoSlice<'_>]) -> io::Result<usize> {
        let flags = rustix::net::SendFlags::NOSIGNAL;
        Ok(rustix::net::sendmsg(self.0, pieces, &mut Default::default(), flags)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn encrypt(tls: &mut rustls::Connection, tcp: &mut TcpStream, bytes: &[u8]) -> io::Result<usize> {
    let taken = tls.writer().write(bytes)?;
    while tls.wants_write() {
        match tls.write_tls(&mut WithoutSigpipe(tcp)) {
            Ok(_) => {}
            Err(error) if is_passing(&error) => break,
            Err(_) => _ = tls.write_tls(&mut io::sink())?,
        }
    }
    Ok(taken)
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[tokio::test]
    async fn the_timer_rings_once_for_each_request_and_never_early() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let connection = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await;
        let mut socket = Socket::new(connection.unwrap()).unwrap();
        let (readiness, delay) = (socket.readiness.clone(), Duration::from_millis(5));
        assert!(socket.may_sleep(false));
        for _ in 0..3 {
            let start = Instant::now();
            socket.ring_after(delay).unwrap();
            let rang = tokio::time::timeout(Duration::from_secs(30), readiness.wait()).await;
            assert!(matches!(rang, Ok(Wakeup::Rang)) && start.elapsed() >= delay);
            assert!(tokio::time::timeout(2 * delay, readiness.wait()).await.is_err());
        }
    }
}
