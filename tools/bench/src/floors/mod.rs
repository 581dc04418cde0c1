//! The floors: CANN with no daemon, and servers that do nothing. The servers run in a separate
//! process, so that a row and its floor both cross a process boundary.

mod bare_tonic;
#[allow(unsafe_code)]
mod direct;
mod raw;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

pub use self::bare_tonic::BareTonic;
pub use self::direct::{Direct, Launcher, staging};
pub use self::raw::Raw;
use crate::rig::Transport;

const RAW_SOCKET: &str = "raw.sock";
const TONIC_SOCKET: &str = "tonic.sock";

/// Runs the servers in the child. Prints their TCP addresses when they are listening.
pub async fn serve(folder: &Path) -> Result<()> {
    let loopback = (Ipv4Addr::LOCALHOST, 0);
    let raw_unix = UnixListener::bind(folder.join(RAW_SOCKET))?;
    let raw_tcp = TcpListener::bind(loopback)?;
    let tonic_unix = tokio::net::UnixListener::bind(folder.join(TONIC_SOCKET))?;
    let tonic_tcp = tokio::net::TcpListener::bind(loopback).await?;
    let addresses = serde_json::to_string(&[raw_tcp.local_addr()?, tonic_tcp.local_addr()?])?;
    writeln!(io::stdout(), "{addresses}")?;
    thread::spawn(move || raw::serve(raw_unix.incoming()));
    thread::spawn(move || raw::serve(raw_tcp.incoming().map(without_delay)));
    bare_tonic::serve(tonic_unix, tonic_tcp).await
}

fn without_delay(socket: io::Result<TcpStream>) -> io::Result<TcpStream> {
    socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket))
}

pub struct Servers {
    folder: PathBuf,
    raw_address: SocketAddr,
    tonic_address: SocketAddr,
    pub pid: u32,
    _process: Child,
}

impl Servers {
    pub async fn start(folder: &Path) -> Result<Self> {
        let mut process = Command::from(npud_process::child::command()?)
            .args(["bench".as_ref(), "--serve-floors".as_ref(), folder])
            .stdout(Stdio::piped())
            // Only the parent gets Ctrl-C. It would otherwise report the child's exit as a failure.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let output = BufReader::new(process.stdout.take().context("the child has no output")?);
        let line =
            output.lines().next_line().await?.context("the floors' servers did not start")?;
        let [raw_address, tonic_address] = serde_json::from_str(&line)?;
        let pid = process.id().context("the floors' servers have gone")?;
        Ok(Self { folder: folder.to_owned(), raw_address, tonic_address, pid, _process: process })
    }

    pub fn raw(&self, transport: Transport) -> Result<Raw> {
        Ok(match transport {
            Transport::Unix => Raw::new(UnixStream::connect(self.folder.join(RAW_SOCKET))?),
            Transport::Tcp => Raw::new(without_delay(TcpStream::connect(self.raw_address))?),
        })
    }

    pub async fn tonic(&self, transport: Transport) -> Result<BareTonic> {
        let target = match transport {
            Transport::Unix => format!("unix://{}", self.folder.join(TONIC_SOCKET).display()),
            Transport::Tcp => format!("http://{}", self.tonic_address),
        };
        BareTonic::connect(target).await
    }
}
