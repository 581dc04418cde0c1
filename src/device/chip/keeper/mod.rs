//! The daemon's link to a chip's keeper, which is the process that holds the chip's shareable memory.

mod names;
mod session;
mod start;

use std::fs::File;
use std::io;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use npud_acl::Acl;
use npud_keeper::Files;
use npud_proto::v1 as pb;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

pub use names::KeeperNames;
pub use session::{Saved, Session};
pub use start::Starter;

use super::threads;
use crate::error::{Because, Error, Reason, Result};
use crate::records::Stored;

/// A new keeper must load CANN before it answers.
const START_TIME: Duration = Duration::from_secs(30);
/// A keeper may be exiting, or may not have seen the end of the last daemon yet.
const RETRY_PAUSES_MILLIS: [u64; 4] = [10, 40, 160, 640];

#[derive(Clone)]
pub struct KeeperSettings {
    pub folder: PathBuf,
    /// This is `None` where a keeper would die with the daemon's unit or pod.
    pub starter: Option<Starter>,
    pub events: mpsc::UnboundedSender<KeeperEvent>,
}

pub enum KeeperEvent {
    /// The chip's keeper has listed its blocks. There is no session if no keeper runs.
    Answered(u32, Option<(Arc<Session>, Stored)>),
    /// The chip's keeper runs, but this daemon cannot use it.
    Refused(u32, Error),
    Ended(Arc<Session>),
}

pub struct KeeperLink {
    pub files: Files,
    settings: KeeperSettings,
    acl: Arc<Acl>,
    /// The workers and the side thread start tasks on this.
    pub runtime: Handle,
    state: Mutex<State>,
    _daemon_lock: File,
}

#[derive(Default)]
struct State {
    session: Option<Arc<Session>>,
    /// A keeper of an earlier daemon has not answered yet.
    is_resuming: bool,
    error: Option<Error>,
}

impl KeeperLink {
    pub fn new(
        settings: &KeeperSettings,
        acl: &Arc<Acl>,
        device: u32,
    ) -> anyhow::Result<Arc<Self>> {
        let files = Files { folder: settings.folder.clone(), device };
        let unusable = || format!("--keeper-dir {} cannot be used", files.folder.display());
        SocketAddr::from_pathname(files.socket())
            .context("its path is too long for a socket")
            .with_context(unusable)?;
        let _daemon_lock = files.lock_as_daemon().with_context(unusable)?;
        let (settings, acl, runtime) = (settings.clone(), acl.clone(), Handle::current());
        Ok(Arc::new(Self { files, settings, acl, runtime, state: Mutex::default(), _daemon_lock }))
    }

    /// Connects to the keeper that an earlier daemon has left, if there is one. An event follows.
    pub fn resume(self: &Arc<Self>) -> io::Result<()> {
        self.state.lock().is_resuming = true;
        let link = self.clone();
        // A keeper may be stuck in the driver, so this waits on a thread of its own.
        threads::spawn(self.files.device, "resume", move || {
            let connect = || match link
                .files
                .may_have_keeper()
                .then(|| UnixStream::connect(link.files.socket()))
            {
                Some(Err(_)) if link.files.running_keeper()?.is_none() => Ok(None),
                outcome => outcome.transpose(),
            };
            let (device, outcome) = (link.files.device, link.begin_session(connect, None));
            link.state.lock().is_resuming = false;
            if let Err(error) = outcome {
                let _ = link.settings.events.send(KeeperEvent::Refused(device, error));
            }
        })
    }

    /// Returns the session, if the daemon is connected to a live keeper.
    pub fn session(&self) -> Option<Arc<Session>> {
        self.state.lock().session.clone().filter(|session| session.check_alive().is_ok())
    }

    /// Connects to the keeper, and starts one if necessary. Call this only on the side thread.
    pub fn connect(&self) -> Result<Arc<Session>> {
        if let Some(session) = self.session() {
            return Ok(session);
        }
        if self.is_resuming() {
            return Err(self.silence());
        }
        let connect = || start::connect(&self.files, self.settings.starter.as_ref()).map(Some);
        self.begin_session(connect, Some(START_TIME))?.ok_or_else(|| self.silence())
    }

    fn begin_session(
        &self,
        connect: impl Fn() -> io::Result<Option<UnixStream>>,
        timeout: Option<Duration>,
    ) -> Result<Option<Arc<Session>>> {
        let (device, events) = (self.files.device, &self.settings.events);
        let begin = |socket| {
            let events = events.clone();
            let on_end = move |session| drop(events.send(KeeperEvent::Ended(session)));
            Session::begin(socket, device, &self.acl, timeout, on_end)
        };
        let attempt = || connect().and_then(|socket| socket.map(begin).transpose());
        let outcome =
            RETRY_PAUSES_MILLIS.into_iter().fold(attempt(), |outcome, pause| match outcome {
                Err(error) if may_pass(&error) => {
                    std::thread::sleep(Duration::from_millis(pause));
                    attempt()
                }
                outcome => outcome,
            });
        let outcome = outcome.map_err(|error| {
            match may_pass(&error) && error.kind() != io::ErrorKind::ResourceBusy {
                true => self.unavailable(format_args!("{error}{}", start::last_words(&self.files))),
                false => self.unavailable(error),
            }
        });
        let session = outcome.as_ref().ok().and_then(|it| Some(it.as_ref()?.0.clone()));
        let mut state = self.state.lock();
        (state.session, state.error) = (session.clone(), outcome.as_ref().err().cloned());
        let _ = events.send(KeeperEvent::Answered(device, outcome?));
        Ok(session)
    }

    fn unavailable(&self, cause: impl std::fmt::Display) -> Error {
        let (device, socket) = (self.files.device, self.files.socket());
        let message =
            format!("cannot use the keeper of device {device} at {}: {cause}", socket.display());
        Reason::KeeperUnavailable.because(message).with("device", device)
    }

    fn silence(&self) -> Error {
        let (pid, Files { folder, device }) =
            (self.files.running_keeper().ok().flatten().unwrap_or(0), &self.files);
        self.unavailable(format_args!(
            "process {pid} has not answered, and may be stopped or stuck in the driver; `npud keeper --stop \
             --device {device} --keeper-dir {}` ends it, with its sets",
            folder.display()
        ))
    }

    /// Returns an error while the daemon is waiting for an answer from the keeper.
    pub fn check_not_awaited(&self) -> Result<()> {
        let is_awaited = self.session().is_some_and(|it| it.is_awaited()) || self.is_resuming();
        if is_awaited { Err(self.silence()) } else { Ok(()) }
    }

    pub fn holds_memory(&self) -> bool {
        self.session().is_some_and(|session| session.holds_blocks())
    }

    /// Disconnects from a keeper that has held nothing for `idle_time`, so that it closes the chip
    /// and exits. A keeper with parked sets only closes the chip. Returns whether no keeper has the
    /// chip open now. Call this only on the side thread.
    pub fn release_if_idle(&self, idle_time: Duration) -> bool {
        let Some(session) = self.session() else { return !self.is_resuming() };
        session.retry_frees();
        if !session.has_been_empty_for(idle_time) {
            return false;
        }
        if session.parked_sets() > 0 {
            return session.close_chip();
        }
        self.state.lock().session = None;
        if session.disconnect() {
            let _ = self.files.wait_for_exit();
        }
        true
    }

    pub fn is_resuming(&self) -> bool {
        self.state.lock().is_resuming
    }

    pub fn describe(&self, silence: Option<Error>) -> pb::Keeper {
        let (session, error) =
            (self.session(), silence.or_else(|| self.state.lock().error.clone()));
        pb::Keeper {
            bare_tgid: session.as_ref().map(|it| it.welcome.bare_tgid),
            version: session.as_ref().map(|it| it.welcome.release.clone()).unwrap_or_default(),
            held_bytes: session.map_or(0, |it| it.held_bytes()),
            error: error.as_ref().map(Into::into),
        }
    }
}

fn may_pass(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        error.kind(),
        BrokenPipe | ConnectionRefused | ConnectionReset | ResourceBusy | UnexpectedEof
    )
}
