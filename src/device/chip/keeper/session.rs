//! One connection to a keeper: its requests, and the changes of records that wait for the next one.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use npud_acl::Acl;
use npud_keeper::protocol::*;
use npud_keeper::{check_own_user, receive, send};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::watch;

use crate::device::chip::threads::{self, SideThread};
use crate::error::{Because, Error, Reason, Result};
use crate::records::{self, Stored};

pub struct Session {
    pub welcome: Welcome,
    socket: UnixStream,
    acl: Arc<Acl>,
    /// This is held from a request to its reply.
    conversation: Mutex<()>,
    unsent: Mutex<Unsent>,
    /// How many of the noted changes have reached each [`Saved`] stage.
    saved: [watch::Sender<u64>; 2],
    ended: OnceLock<Error>,
    /// The number of blocks that this daemon must still free, and when that number last changed.
    blocks: Mutex<(usize, Instant)>,
    held_bytes: AtomicU64,
    /// The number of parked sets whose records the keeper holds.
    parked_sets: AtomicU64,
    has_closed_chip: AtomicBool,
    /// The blocks that the driver has refused to free.
    unfreed: Mutex<Vec<u64>>,
    /// The daemon is stopping, and some blocks stay for the next daemon.
    has_left_blocks: AtomicBool,
}

/// How far a change has come.
#[derive(Clone, Copy)]
pub enum Saved {
    /// It is in the keeper's socket. The keeper applies it even if the daemon dies now.
    Sent,
    Confirmed,
}

/// The next request carries all these changes, so none of them overtakes an earlier one.
#[derive(Default)]
struct Unsent {
    /// Only the last change of each record counts, so these cannot pile up behind a silent keeper.
    changes: HashMap<(u64, String), Record>,
    noted: u64,
    is_save_queued: bool,
}

impl Session {
    /// Greets the keeper and reads all that it holds. This changes nothing there.
    pub fn begin(
        socket: UnixStream,
        device: u32,
        acl: &Arc<Acl>,
        timeout: Option<Duration>,
        on_end: impl FnOnce(Arc<Self>) + Send + 'static,
    ) -> io::Result<(Arc<Self>, Stored)> {
        // The peer of a socket that systemd has made is root.
        check_own_user(&socket, &[0])?;
        socket.set_read_timeout(timeout)?;
        let (welcome, stored) =
            greet(&socket, device, acl).map_err(|error| match error.kind() {
                ErrorKind::WouldBlock => io::Error::other("it did not answer in time"),
                _ => error,
            })?;
        socket.set_read_timeout(None)?;
        let (pid, version) = (welcome.bare_tgid, &welcome.release);
        let blocks = stored.blocks.len();
        tracing::info!(device, pid, version, blocks, "connected to a keeper");
        let session = Arc::new(Self {
            welcome,
            socket,
            acl: acl.clone(),
            conversation: Mutex::default(),
            unsent: Mutex::default(),
            saved: Default::default(),
            ended: OnceLock::new(),
            blocks: Mutex::new((blocks, Instant::now())),
            held_bytes: 0.into(),
            parked_sets: (stored.parked.len() as u64).into(),
            has_closed_chip: false.into(),
            unfreed: Mutex::default(),
            has_left_blocks: false.into(),
        });
        let watched = session.clone();
        threads::spawn(device, "keeper", move || {
            let mut hangup = [PollFd::new(&watched.socket, PollFlags::RDHUP)];
            while poll(&mut hangup, None).is_err() {}
            watched.end();
            on_end(watched);
        })?;
        Ok((session, stored))
    }

    fn end(&self) -> Error {
        let Welcome { device, bare_tgid, .. } = self.welcome;
        let message = format!("the keeper of device {device}, process {bare_tgid}, has ended");
        let _ = self.socket.shutdown(Shutdown::Both);
        let cause =
            self.ended.get_or_init(|| Reason::KeeperGone.because(message).with("device", device));
        self.saved.iter().for_each(|saved| saved.send_modify(|_| ()));
        cause.clone()
    }

    pub fn check_alive(&self) -> Result<()> {
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    /// The next request carries the change. This does not block.
    pub fn note(&self, change: Record) {
        let mut unsent = self.unsent.lock();
        unsent.noted += 1;
        unsent.changes.insert((change.block, change.key.clone()), change);
    }

    /// Sends the changes so far, even if the future is dropped. Callers share one request.
    pub fn save(
        self: &Arc<Self>,
        side: &SideThread,
        stage: Saved,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (mut unsent, mut saved) = (self.unsent.lock(), self.saved[stage as usize].subscribe());
        let (noted, session) = (unsent.noted, self.clone());
        if !unsent.changes.is_empty() && !std::mem::replace(&mut unsent.is_save_queued, true) {
            let session = self.clone();
            side.post(&side.daemon, move || session.save_now());
        }
        async move {
            let is_over = |&saved: &u64| saved >= noted || session.check_alive().is_err();
            let is_saved = saved.wait_for(is_over).await.is_ok_and(|saved| *saved >= noted);
            if is_saved { Ok(()) } else { session.check_alive() }
        }
    }

    fn save_now(&self) {
        let mut unsent = self.unsent.lock();
        unsent.is_save_queued = false;
        if !unsent.changes.is_empty() {
            drop(unsent);
            // The only possible failure is the keeper's end, which wakes those who wait.
            let _ = self.request(Action::Write(()));
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.conversation.is_locked()
    }

    /// This blocks, as do all the methods below that reach the keeper. Call them on the side thread.
    pub fn request(&self, action: Action) -> Result<Block> {
        let _turn = self.conversation.lock();
        let mut unsent = self.unsent.lock();
        let (changes, noted) = (std::mem::take(&mut unsent.changes), unsent.noted);
        drop(unsent);
        self.check_alive()?;
        let request = Request { changes: changes.into_values().collect(), action: Some(action) };
        send(&self.socket, &request, None).map_err(|_| self.end())?;
        let reach = |stage: Saved| {
            self.saved[stage as usize].send_if_modified(|it| std::mem::replace(it, noted) != noted)
        };
        reach(Saved::Sent);
        let (Reply { failure, block, .. }, _) = receive(&self.socket).map_err(|_| self.end())?;
        reach(Saved::Confirmed);
        failure.map_or(Ok(block.unwrap_or_default()), |failure| Err(self.explain(failure)))
    }

    /// The keeper may refuse a file, so this request carries no other change.
    pub fn store_file(&self, record: Record, file: BorrowedFd<'_>) -> Result<()> {
        let _turn = self.conversation.lock();
        let request = Request { changes: vec![record], action: Some(Action::Write(())) };
        send(&self.socket, &request, Some(file)).map_err(|_| self.end())?;
        let (Reply { failure, .. }, _) = receive(&self.socket).map_err(|_| self.end())?;
        failure.map_or(Ok(()), |it| Err(Reason::KeeperUnavailable.because(it.message)))
    }

    /// Makes a keeper that holds only parked sets close its chip.
    pub fn close_chip(&self) -> bool {
        self.save_now();
        let is_closed =
            self.has_closed_chip.load(Ordering::Relaxed) || self.request(Action::Close(())).is_ok();
        self.has_closed_chip.store(is_closed, Ordering::Relaxed);
        is_closed
    }

    fn explain(&self, Failure { message, cann_function, cann_code: code }: Failure) -> Error {
        match self.acl.functions().presence().find(|(name, _)| *name == cann_function) {
            Some((function, _)) => npud_acl::Error::Call { function, code, message }.into(),
            None => Reason::CannError.because(message),
        }
    }

    pub fn allocate(&self, size: u64, label: &records::Label) -> Result<Block> {
        let label = records::encode(label);
        self.has_closed_chip.store(false, Ordering::Relaxed);
        let block = self.request(Action::Allocate(Block { size, label, ..Block::default() }))?;
        self.count_blocks(1);
        Ok(block)
    }

    /// Returns false if the block stays until [`retry_frees`](Self::retry_frees) succeeds.
    pub fn free(&self, id: u64) -> bool {
        match self.request(Action::Free(id)) {
            Err(error) if self.check_alive().is_ok() => {
                tracing::warn!(%error, "could not destroy an IPC name; its memory stays until a retry does");
                self.unfreed.lock().push(id);
                return false;
            }
            _ => self.count_blocks(-1),
        }
        true
    }

    pub fn retry_frees(&self) {
        let is_freed = |id: &mut u64| self.request(Action::Free(*id)).is_ok();
        self.unfreed.lock().extract_if(.., is_freed).for_each(|_| self.count_blocks(-1));
    }

    /// Leaves one block in the keeper, for the next daemon.
    pub fn leave_block(&self) {
        self.has_left_blocks.store(true, Ordering::Relaxed);
        self.count_blocks(-1);
    }

    fn count_blocks(&self, change: isize) {
        let mut blocks = self.blocks.lock();
        *blocks = (blocks.0.saturating_add_signed(change), Instant::now());
    }

    pub fn holds_blocks(&self) -> bool {
        self.blocks.lock().0 > 0
    }

    pub fn has_been_empty_for(&self, time: Duration) -> bool {
        matches!(*self.blocks.lock(), (0, since) if since.elapsed() >= time)
    }

    /// `change` wraps around, so it can also subtract.
    pub fn count_bytes(&self, change: u64) {
        self.held_bytes.fetch_add(change, Ordering::Relaxed);
    }

    pub fn count_parked_sets(&self, change: i64) {
        self.parked_sets.fetch_add(change.cast_unsigned(), Ordering::Relaxed);
    }

    pub fn parked_sets(&self) -> u64 {
        self.parked_sets.load(Ordering::Relaxed)
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes.load(Ordering::Relaxed)
    }

    /// Returns after the keeper has closed its end. The result says whether the keeper now exits.
    pub fn disconnect(&self) -> bool {
        self.save_now();
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = receive::<Reply>(&self.socket);
        !self.has_left_blocks.load(Ordering::Relaxed)
    }
}

fn greet(socket: &UnixStream, device: u32, acl: &Acl) -> io::Result<(Welcome, Stored)> {
    // A keeper that refuses may close before the greeting arrives. Its answer can still be read.
    let greeting = send(socket, &Hello { version: VERSION }, None);
    let (welcome, _) = receive::<Welcome>(socket)?;
    let kind = |simulated| if simulated { "simulated" } else { "real" };
    let problem = match &welcome {
        Welcome { version, release, .. } if *version != VERSION => format!(
            "it is of npud {release} and speaks protocol version {version}, but this npud knows only \
             version {VERSION}"
        ),
        Welcome { refusal, .. } if !refusal.is_empty() => {
            return Err(io::Error::new(ErrorKind::ResourceBusy, refusal.clone()));
        }
        it if (it.device, it.simulated) != (device, acl.is_simulated()) => {
            format!(
                "it keeps the {} device {}, and the daemon's chips are {}",
                kind(it.simulated),
                it.device,
                kind(acl.is_simulated())
            )
        }
        _ => return greeting.and_then(|()| list(socket)).map(|stored| (welcome, stored)),
    };
    Err(io::Error::other(problem))
}

fn list(socket: &UnixStream) -> io::Result<Stored> {
    send(socket, &Request { changes: vec![], action: Some(Action::List(())) }, None)?;
    let (mut blocks, mut records) = (Vec::new(), Vec::new());
    loop {
        let (reply, file) = receive(socket)?;
        match reply {
            Reply { failure: Some(failure), .. } => return Err(io::Error::other(failure.message)),
            Reply { block: Some(block), .. } => blocks.push(block),
            Reply { record: Some(record), .. } => records.push((record, file)),
            _ => return records::read(blocks, records).map_err(io::Error::other),
        }
    }
}
