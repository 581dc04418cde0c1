//! An HTTP/2 client that sends exactly the frames that a test names, and opens no window.

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::*;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GO_AWAY: u8 = 7;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const CANCEL: u32 = 8;

pub struct RawHttp2 {
    socket: UnixStream,
    unsent: Vec<u8>,
    /// The encoded headers of the next call.
    headers: Vec<u8>,
    next_stream: u32,
}

impl RawHttp2 {
    /// Each call is to `method`, under `lease`.
    pub async fn connect(daemon: &Daemon, method: &str, lease: u64) -> Self {
        let (path, lease) = (format!("/npud.v1.{method}"), lease.to_string());
        // These are `POST` and `http`, and then two fields that HPACK's table remembers.
        let mut headers = vec![0x83, 0x86];
        for (name, value) in [(":path", &*path), (npud_proto::LEASE_KEY, &*lease)] {
            headers.push(0x40);
            for text in [name, value] {
                headers.push(text.len().try_into().unwrap());
                headers.extend(text.bytes());
            }
        }
        let socket = UnixStream::connect(daemon.socket()).await.unwrap();
        let unsent = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        let mut client = Self { socket, unsent, headers, next_stream: 1 };
        client.frame(SETTINGS, 0, 0, &[]);
        client.ping().await;
        client.frame(SETTINGS, 1, 0, &[]);
        client
    }

    fn frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.unsent.extend(&u32::try_from(payload.len()).unwrap().to_be_bytes()[1..]);
        self.unsent.extend([kind, flags].iter().chain(&stream.to_be_bytes()).chain(payload));
    }

    /// Starts a call, and returns its stream.
    pub fn open(&mut self) -> u32 {
        let headers = std::mem::replace(&mut self.headers, vec![0x83, 0x86, 0x80 | 63, 0x80 | 62]);
        self.frame(HEADERS, END_HEADERS, self.next_stream, &headers);
        self.next_stream += 2;
        self.next_stream - 2
    }

    pub fn data(&mut self, stream: u32, bytes: &[u8]) {
        self.frame(DATA, 0, stream, bytes);
    }

    pub fn call(&mut self, request: &impl Message) -> u32 {
        let (stream, message) = (self.open(), request.encode_to_vec());
        let length = u32::try_from(message.len()).unwrap().to_be_bytes();
        self.frame(DATA, END_STREAM, stream, &[&[0], &length[..], &message].concat());
        stream
    }

    pub fn cancel(&mut self, stream: u32) {
        self.frame(RESET, 0, stream, &CANCEL.to_be_bytes());
    }

    /// Sends the frames, and reads nothing.
    pub async fn send(&mut self) {
        let sent = self.socket.write_all(&self.unsent);
        tokio::time::timeout(TIMEOUT, sent).await.unwrap().unwrap();
        self.unsent.clear();
    }

    /// Sends the frames, and returns when the daemon has read them all. It must keep the connection.
    pub async fn ping(&mut self) {
        self.frame(PING, 0, 0, &[0; 8]);
        let ((mut reader, mut writer), unsent) =
            (self.socket.split(), std::mem::take(&mut self.unsent));
        let read = async {
            loop {
                let mut header = [0; 9];
                reader.read_exact(&mut header).await.unwrap();
                let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
                let mut payload = vec![0; length as usize];
                reader.read_exact(&mut payload).await.unwrap();
                assert_ne!(header[3], GO_AWAY, "{}", String::from_utf8_lossy(&payload));
                if header[3] == PING {
                    return;
                }
            }
        };
        let both = async { tokio::join!(read, writer.write_all(&unsent)).1.unwrap() };
        tokio::time::timeout(3 * TIMEOUT, both).await.unwrap();
    }
}
