//! Reaches a chip's keeper, and starts one if nobody listens on its socket.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;

use npud_keeper::Files;

/// Makes the command for a detached keeper of a chip.
pub type Starter = Arc<dyn Fn(u32) -> Command + Send + Sync>;

pub fn connect(files: &Files, starter: Option<&Starter>) -> io::Result<UnixStream> {
    let error = match UnixStream::connect(files.socket()) {
        Err(it) if matches!(it.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => it,
        outcome => return outcome,
    };
    let Some(starter) = starter else {
        return Err(io::Error::other(format!(
            "{error}. A keeper that this daemon started would end with its unit or pod; start \
             npud-keeper.target, or the keepers' DaemonSet"
        )));
    };
    if !files.wait_for_exit()? {
        return Err(io::Error::other(format!("it runs, but its socket does not work: {error}")));
    }
    // The connection exists before the keeper does, so the keeper exits even if the daemon dies now.
    let (listener, log) = (files.bind()?, files.open_log()?);
    let socket = UnixStream::connect(files.socket())?;
    let mut keeper = starter(files.device)
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()?;
    tracing::info!(device = files.device, pid = keeper.id(), "started a keeper");
    thread::Builder::new().name("keeper-reaper".into()).spawn(move || keeper.wait())?;
    Ok(socket)
}

/// Returns why a keeper has failed, or where to look, as the end of a message.
pub fn last_words(files: &Files) -> String {
    let log = std::fs::read_to_string(files.log()).unwrap_or_default();
    match log.lines().last().and_then(|line| line.strip_prefix("npud: ")) {
        Some(cause) => format!("; its log says: {cause}"),
        None => format!("; its log may say why (`journalctl -u npud-keeper@{}`)", files.device),
    }
}
