//! Blocking sockets with a minimal protocol. The server echoes each 64-byte message. If the message
//! announces bulk data, that data is transferred first.

use std::io::{self, Read, Write};
use std::thread;

use anyhow::{Result, ensure};

type Message = [u8; 64];

const PING: u8 = 0;
const UPLOAD: u8 = 1;
const DOWNLOAD: u8 = 2;
const MOST_BYTES: usize = 256 << 20;

pub trait Socket: Read + Write + Send + 'static {}

impl<T: Read + Write + Send + 'static> Socket for T {}

pub fn serve(connections: impl Iterator<Item = io::Result<impl Socket>>) {
    for socket in connections.map_while(Result::ok) {
        thread::spawn(move || answer(socket));
    }
}

/// Like the daemon, this stores a whole upload in memory. A download reads from that memory.
fn answer(mut socket: impl Socket) -> Result<()> {
    let (mut message, mut stored): (Message, _) = ([0; _], Vec::new());
    loop {
        socket.read_exact(&mut message)?;
        match message {
            [UPLOAD, .., a, b, c, d] => {
                stored.resize((u32::from_le_bytes([a, b, c, d]) as usize).min(MOST_BYTES), 0);
                socket.read_exact(&mut stored)?;
            }
            [DOWNLOAD, ..] => socket.write_all(&stored)?,
            _ => {}
        }
        socket.write_all(&message)?;
    }
}

pub struct Raw(Box<dyn Socket>);

impl Raw {
    pub fn new(socket: impl Socket) -> Self {
        Self(Box::new(socket))
    }

    pub fn ping(&mut self) -> Result<()> {
        self.exchange(PING, &[], &mut [])
    }

    pub fn upload(&mut self, data: &[u8]) -> Result<()> {
        ensure!(data.len() <= MOST_BYTES, "the raw server takes {MOST_BYTES} bytes at most");
        self.exchange(UPLOAD, data, &mut [])
    }

    /// `data` has the size of the last upload.
    pub fn download(&mut self, data: &mut [u8]) -> Result<()> {
        self.exchange(DOWNLOAD, &[], data)
    }

    fn exchange(&mut self, kind: u8, sent: &[u8], received: &mut [u8]) -> Result<()> {
        let (mut message, mut echo): (Message, Message) = ([kind; _], [!kind; _]);
        message[60..].copy_from_slice(&u32::try_from(sent.len())?.to_le_bytes());
        self.0.write_all(&message)?;
        self.0.write_all(sent)?;
        self.0.read_exact(received)?;
        self.0.read_exact(&mut echo)?;
        ensure!(echo == message, "the raw server's echo differs");
        Ok(())
    }
}
