//! The daemon's end of a ring and of its handshake, with a client that writes anything.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::Duration;

use npud_proto::MAX_MESSAGE_BYTES;
use npud_proto::v1::{self as pb, command::Kind};
use npud_ring::handshake::{self, Request, Resource};
use npud_ring::segment::{self, RING_BYTES, WORD_STRIDE, WORDS_BYTES};
use npud_ring::{Channel, ClientMessage, Corrupt, Doorbell, Wakeup, calls};
use prost::Message;

use crate::RUNTIME;
use crate::draw::Draw;

const CAPACITY: usize = RING_BYTES / 2 - WORDS_BYTES;
const COMMAND: u8 = 1;
const CLOSING: u8 = 0xFF;

/// The daemon's end, and the client's.
fn socket_pair() -> (tokio::net::UnixStream, UnixStream) {
    let (_entered, (daemons, clients)) = (RUNTIME.enter(), UnixStream::pair().unwrap());
    daemons.set_nonblocking(true).unwrap();
    (tokio::net::UnixStream::from_std(daemons).unwrap(), clients)
}

struct Ring {
    daemon: Channel,
    file: File,
    written: u32,
    /// The bytes that the client has written, and that the daemon has not yet returned as entries.
    pending: Vec<u8>,
}

impl Ring {
    fn new() -> Self {
        let file: OwnedFd = segment::create("fuzz", RING_BYTES).unwrap();
        let daemon = Channel::for_daemon(&file, Doorbell::new(socket_pair().0)).unwrap();
        Self { daemon, file: file.into(), written: 0, pending: Vec::new() }
    }

    fn place(&self) -> u64 {
        (WORDS_BYTES + self.written as usize % CAPACITY) as u64
    }

    fn room_before_end(&self) -> usize {
        CAPACITY - self.written as usize % CAPACITY
    }

    /// This and the methods below return `None` once the daemon has ended the ring.
    fn send(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let part = bytes.split_off(..bytes.len().min(self.room_before_end())).unwrap();
            self.file.write_all_at(part, self.place()).unwrap();
            self.claim(u32::try_from(part.len()).unwrap())?;
        }
        Some(())
    }

    /// Claims that `count` more bytes were written, whether or not they were.
    fn claim(&mut self, count: u32) -> Option<()> {
        let end = self.written.wrapping_add(count);
        self.file.write_all_at(&end.to_ne_bytes(), 0).unwrap();
        if count as usize > CAPACITY {
            assert_eq!(
                self.daemon.receive::<ClientMessage>().err(),
                Some(Corrupt::Position(count))
            );
            return None;
        }
        while self.written != end {
            let mut part = vec![0; self.room_before_end().min((end - self.written) as usize)];
            self.file.read_exact_at(&mut part, self.place()).unwrap();
            self.written += u32::try_from(part.len()).unwrap();
            self.pending.append(&mut part);
        }
        receive_all(&mut self.daemon, &mut self.pending, self.written)
    }

    /// The daemon reports more than fits, to a client that says it has read up to `position`.
    fn report(&mut self, position: u32) -> Option<()> {
        let read_word = RING_BYTES / 2 + WORD_STRIDE;
        self.file.write_all_at(&position.to_ne_bytes(), read_word as u64).unwrap();
        let value = Some(pb::command_result::Value::Data(vec![7; CAPACITY].into()));
        let results = vec![pb::CommandResult { number: 1, value }];
        self.daemon.send(&pb::SubmitResponse { results, ..Default::default() }).ok()?;
        assert!(!self.daemon.is_flushed());
        Some(())
    }
}

/// The daemon must return exactly the entries that a simple parser finds in the bytes.
fn receive_all(daemon: &mut Channel, pending: &mut Vec<u8>, written: u32) -> Option<()> {
    let (mut rest, is_remote) = (&pending[..], daemon.is_remote());
    while let Some((&[low, middle, high, tag], after)) = rest.split_first_chunk() {
        let length = u32::from_le_bytes([low, middle, high, 0]) as usize;
        if length > MAX_MESSAGE_BYTES {
            assert_eq!(daemon.receive::<ClientMessage>().err(), Some(Corrupt::Length(length)));
            return None;
        }
        let Some((body, after)) = after.split_at_checked(length) else { break };
        rest = after;
        match (tag, daemon.receive()) {
            (COMMAND, Ok(Some(ClientMessage::Command(command)))) => {
                // Compare the encoded bytes, because a NaN is not equal to itself.
                let expected = pb::Command::decode(body).unwrap().encode_to_vec();
                assert!(command.encode_to_vec() == expected);
            }
            (2, Ok(Some(ClientMessage::Acknowledge))) => {}
            (3, Ok(Some(ClientMessage::Cancel))) | (4, Ok(Some(ClientMessage::Close))) => {}
            (COMMAND, Err(Corrupt::Entry(_))) if pb::Command::decode(body).is_err() => {
                return None;
            }
            (CLOSING, Ok(None)) if is_remote => return None,
            (0 | 5.., Err(Corrupt::Tag(_))) => return None,
            (_, outcome) => panic!("tag {tag} gave {:?}", outcome.map(|it| it.is_some())),
        }
    }
    assert!(matches!(daemon.receive::<ClientMessage>(), Ok(None)));
    assert_eq!(daemon.unparsed_bytes(), rest.len());
    assert!(daemon.position() == written);
    pending.drain(..pending.len() - rest.len());
    Some(())
}

fn entry(tag: u8, body: &[u8]) -> Vec<u8> {
    [&body.len().to_le_bytes()[..3], &[tag], body].concat()
}

fn write_of(size: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).collect();
    let data = bytes::Bytes::from(period.repeat(size / period.len() + 1)).slice(..size);
    let kind = Some(Kind::Write(pb::WriteRequest { data, ..Default::default() }));
    pb::Command { kind, external_id: 1 }.encode_to_vec()
}

pub fn check_entries(input: &[u8]) -> bool {
    let (mut draw, mut ring) = (Draw(input), Ring::new());
    let mut step = || {
        let (choice, count) = (draw.byte(), usize::from(draw.byte()));
        match choice {
            0..100 => ring.send(draw.bytes(count)),
            100..200 => ring.send(&entry(COMMAND, draw.bytes(count))),
            200..220 => ring.send(&entry(COMMAND, &write_of(count * count * 5))),
            220..250 => ring.claim(draw.u32()),
            250.. => ring.report(draw.u32()),
        }
    };
    (0..16).all(|_| step().is_some())
}

/// The same entries over a loopback connection, which has no positions to forge.
pub fn check_remote_entries(input: &[u8]) -> bool {
    static LISTENER: LazyLock<TcpListener> =
        LazyLock::new(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let mut client = TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap();
    let (accepted, _) = LISTENER.accept().unwrap();
    // A reset leaves no port in TIME_WAIT.
    for socket in [&client, &accepted] {
        rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO)).unwrap();
        socket.set_nodelay(true).unwrap();
    }
    accepted.set_nonblocking(true).unwrap();
    let (_entered, arrived) = (RUNTIME.enter(), accepted.try_clone().unwrap());
    let mut daemon = Channel::over(tokio::net::TcpStream::from_std(accepted).unwrap()).unwrap();
    let (mut draw, mut pending, mut written) = (Draw(input), Vec::new(), 0);
    let mut step = || {
        let (choice, count) = (draw.byte(), usize::from(draw.byte()));
        let bytes = match choice {
            0..100 => draw.bytes(count).to_vec(),
            100..200 => entry(COMMAND, draw.bytes(count)),
            200..220 => entry(COMMAND, &write_of(count * count * 5)),
            220.. => entry(choice, draw.bytes(count)),
        };
        bytes.chunks(16 << 10).try_for_each(|part| {
            client.write_all(part).unwrap();
            while rustix::io::ioctl_fionread(&arrived).unwrap() < part.len() as u64 {}
            pending.extend(part);
            written += u32::try_from(part.len()).unwrap();
            receive_all(&mut daemon, &mut pending, written)
        })
    };
    (0..16).all(|_| step().is_some())
}

pub fn entry_seeds() -> Vec<Vec<u8>> {
    let step = |choice, bytes: &[u8]| [&[choice, bytes.len().try_into().unwrap()], bytes].concat();
    let plain = [entry(2, &[]), entry(COMMAND, &write_of(9)), entry(3, &[]), entry(4, &[])];
    let arguments = vec![pb::Argument { value: Some(pb::argument::Value::F32(1.0)) }; 2];
    let kind = Some(Kind::Launch(pb::LaunchRequest { arguments, ..Default::default() }));
    vec![
        step(0, &plain.concat()),
        step(100, &pb::Command { kind, external_id: 2 }.encode_to_vec()),
        vec![200, 57, 200, 58, 200, 255, 200, 1],
        vec![250, 0, 0, 0, 220, 0, 14, 1],
    ]
}

/// The request must be read to its end and no further. Doorbells or a closing error follow it.
pub fn check_handshake(input: &[u8]) -> bool {
    let (mut socket, mut client) = socket_pair();
    let input = &input[..input.len().min(8 << 10)];
    client.write_all(input).unwrap();
    drop(client);
    RUNTIME.block_on(async {
        assert_eq!(handshake::is_handshake(&socket).await.unwrap(), input.first() == Some(&0));
        let expected = input.split_first_chunk().and_then(|(&[_, high, low], rest)| {
            let (body, rest) = rest.split_at_checked(u16::from_be_bytes([high, low]).into())?;
            Some((Request::decode(body).ok()?.encode_to_vec(), rest))
        });
        let request = handshake::read_request(&mut socket).await.ok().map(|it| it.encode_to_vec());
        assert_eq!(request.as_ref(), expected.as_ref().map(|(request, _)| request));
        let Some((_, rest)) = expected else { return false };
        let bell = Doorbell::new(socket);
        loop {
            if let Wakeup::Closed(cause) = bell.wait().await {
                let farewell = rest.splitn(2, |&byte| byte == 1).nth(1);
                assert_eq!(cause, farewell.and_then(|it| pb::Error::decode(it).ok()));
                return true;
            }
        }
    })
}

pub fn handshake_seeds() -> Vec<Vec<u8>> {
    let cause = pb::Error { code: 10, reason: "GONE".to_owned(), ..Default::default() };
    let greet = |resource| {
        let body = Request { version: handshake::VERSION, lease: 7, resource }.encode_to_vec();
        [&[0, 0, body.len().try_into().unwrap()], &body[..], &[0, 0, 1], &cause.encode_to_vec()]
            .concat()
    };
    let host_buffer = pb::AllocateRequest { device: Some(0), size_bytes: 64, shareable: false };
    let http2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    let (address, size_bytes) = (Some(pb::Address::new(5, 3)), 1 << 30);
    let resources = [
        Resource::Ring(9),
        Resource::HostBuffer(host_buffer),
        Resource::Calls(1),
        Resource::Upload(pb::UploadRequest { dst: address, size_bytes, ..Default::default() }),
        Resource::Download(pb::DownloadRequest { src: address, size_bytes }),
    ];
    resources.map(Some).map(greet).into_iter().chain([http2]).collect()
}

/// One entry on a ring of calls. A command that suits the ring is small, and never waits.
pub fn check_call(input: &[u8]) -> bool {
    let (mut ring, body) = (Ring::new(), &input[..input.len().min(CAPACITY / 2)]);
    let sent = entry(COMMAND, body);
    ring.file.write_all_at(&sent, ring.place()).unwrap();
    ring.file.write_all_at(&u32::try_from(sent.len()).unwrap().to_ne_bytes(), 0).unwrap();
    let received = ring.daemon.receive::<calls::Request>().ok().map(Option::unwrap);
    let expected = calls::Request::decode(body).ok();
    assert_eq!(
        received.as_ref().map(Message::encode_to_vec),
        expected.map(|it| it.encode_to_vec())
    );
    let Some(calls::Action::Run(pb::Command { kind: Some(kind), .. })) =
        received.and_then(|it| it.action)
    else {
        return false;
    };
    let suits = calls::method_of(&kind).is_some();
    let waits = matches!(kind, Kind::Wait(_) | Kind::WaitMany(_) | Kind::Barrier(_));
    assert!(!suits || (kind.encoded_len() <= calls::MOST_BYTES && !waits));
    suits
}

pub fn call_seeds() -> Vec<Vec<u8>> {
    let write = |size| {
        let action = Some(calls::Action::Run(Message::decode(&*write_of(size)).unwrap()));
        calls::Request { id: 1, action }.encode_to_vec()
    };
    vec![write(9), write(calls::MOST_BYTES)]
}
