//! Serves one daemon at a time.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::protocol::{Action, Hello, Reply, Request, VERSION, Welcome};
use crate::{Store, check_own_user, receive, send};

/// Returns when a daemon has left and the store is empty. The chip is then closed.
pub fn serve(listener: &UnixListener, mut store: Store, welcome: &Welcome) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    loop {
        retry_on_intr(|| poll(&mut [PollFd::new(listener, PollFlags::IN)], None))?;
        let Some(daemon) = accept(listener) else { continue };
        let Err(end) = converse(&daemon, listener, &mut store, welcome);
        let cause = (end.kind() != io::ErrorKind::UnexpectedEof).then(|| end.to_string());
        tracing::info!(cause, "the daemon has left");
        if store.is_empty() {
            // The daemon may wait for the end of its connection, to learn that the chip is closed.
            drop((store, daemon));
            return Ok(());
        }
    }
}

/// No error of a connection may end a keeper.
fn accept(listener: &UnixListener) -> Option<UnixStream> {
    let accepted = listener.accept().and_then(|(it, _)| check_own_user(&it, &[]).map(|()| it));
    let report = |error: &io::Error| {
        tracing::warn!(%error, "refused a connection");
        // A lack of descriptors would otherwise keep this thread busy.
        if error.raw_os_error().is_some() {
            std::thread::sleep(Duration::from_millis(100));
        }
    };
    accepted.inspect_err(report).ok()
}

fn converse(
    daemon: &UnixStream,
    listener: &UnixListener,
    store: &mut Store,
    welcome: &Welcome,
) -> io::Result<std::convert::Infallible> {
    let (Hello { version }, _) = receive(daemon)?;
    if version != VERSION {
        let refusal = format!("it speaks protocol version {VERSION}, and not version {version}");
        send(daemon, &Welcome { refusal: refusal.clone(), ..welcome.clone() }, None)?;
        return Err(io::Error::other(refusal));
    }
    send(daemon, welcome, None)?;
    tracing::info!("a daemon has connected");
    loop {
        let mut ready = [PollFd::new(daemon, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        retry_on_intr(|| poll(&mut ready, None))?;
        // The daemon comes first, so that its successor is not refused after it has died.
        if !ready[0].revents().is_empty() {
            answer(daemon, store)?;
        } else if let Some(other) = accept(listener) {
            let refusal = "it already serves another daemon".to_owned();
            let _ = send(&other, &Welcome { refusal, ..welcome.clone() }, None);
        }
    }
}

fn answer(daemon: &UnixStream, store: &mut Store) -> io::Result<()> {
    let (Request { changes, action }, file) = receive(daemon)?;
    let refuse = |failure: String| {
        send(daemon, &Reply { failure: Some(failure.into()), ..Reply::default() }, None)
    };
    let Some(action) = action else {
        return refuse(format!("protocol version {VERSION} has no such action"));
    };
    // The kernel drops a file in silence if this process may open no more.
    if file.is_none() && changes.iter().any(|it| it.has_file && it.value.is_some()) {
        return refuse("the keeper got no file; raise its limit on open files".to_owned());
    }
    store.apply(changes, file);
    if let Action::List(()) = action {
        store.list().try_for_each(|(reply, file)| send(daemon, &reply, file))?;
    }
    let reply = match store.act(action) {
        Ok(block) => Reply { block, ..Reply::default() },
        Err(failure) => Reply { failure: Some(failure), ..Reply::default() },
    };
    send(daemon, &reply, None)
}
