//! The table of handles. It knows its objects only through the trait [`Object`].

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use dashmap::DashMap;

use crate::broker::access::User;
use crate::device::Buffer;
use crate::error::{Because, Error, Reason, Result};
use crate::quota::Charge;

/// Handles count up from the time in nanoseconds, so a lower number has never been a handle.
const OLDEST_HANDLE: u64 = 1 << 60;

/// What a handle refers to. No method has a default, so that a new kind cannot forget one.
pub trait Object: Any + Send + Sync {
    /// The word for this kind in errors.
    fn kind() -> &'static str
    where
        Self: Sized;
    /// Whether a forced reset of the chip destroys the object.
    fn is_on(&self, device: u32) -> bool;
    /// What `npud ps` and the metrics count for the object.
    fn holding(&self) -> Holding<'_>;
    /// The table calls this once, with none of its own locks held, when the object loses its handle. Calls that
    /// are still running may keep the object for longer.
    fn end(&self, ending: Ending<'_>);
}

pub enum Holding<'a> {
    Nothing,
    /// The object only keeps this chip open.
    Chip(u32),
    Stream(u32),
    Buffer(&'a Buffer),
}

#[derive(Clone, Copy)]
pub enum Ending<'a> {
    /// The owner has released the object.
    Released,
    /// The lease has ended or could not take the object, or the daemon is stopping.
    Abandoned,
    Reset(&'a Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Lease(u64),
    /// A user owns a resident set and its buffers.
    User(User),
}

pub struct Entry {
    pub owner: Owner,
    pub object: Arc<dyn Object>,
    pub(super) _charge: Charge,
}

impl Entry {
    #[inline]
    pub fn as_kind<T: Object>(&self) -> Option<&T> {
        (&*self.object as &dyn Any).downcast_ref()
    }

    pub fn to_kind<T: Object>(&self) -> Option<Arc<T>> {
        (self.object.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }
}

/// The closures that these methods take run under a lock of the table, and must not use the table.
pub struct Handles {
    pub(super) entries: DashMap<u64, Entry, foldhash::fast::RandomState>,
    /// The first handle also identifies this run of the daemon.
    pub first: u64,
    next: AtomicU64,
    pub started: SystemTime,
}

impl Handles {
    pub(super) fn new() -> Self {
        // Making a handle takes over a nanosecond, so a restarted daemon starts above all old handles.
        let started = SystemTime::now();
        let now = started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        let first = u64::try_from(now).unwrap_or(0).max(1);
        Self { entries: DashMap::default(), first, next: AtomicU64::new(first), started }
    }

    pub fn next_handle(&self) -> u64 {
        self.next.fetch_add(1, Ordering::Relaxed)
    }

    /// Keeps later handles above one of an earlier run, even if the clock has been set back.
    pub fn skip_past(&self, handle: u64) {
        self.next.fetch_max(handle.saturating_add(1), Ordering::Relaxed);
    }

    /// Adds an object that a user has had since an earlier run.
    pub fn restore(&self, handle: u64, user: User, object: Arc<dyn Object>, _charge: Charge) {
        self.entries.insert(handle, Entry { owner: Owner::User(user), object, _charge });
    }

    /// Looks at an entry, whoever owns it.
    #[inline]
    pub fn peek<T>(&self, handle: u64, look: impl FnOnce(&Entry) -> Option<T>) -> Option<T> {
        look(&*self.entries.get(&handle)?)
    }

    pub fn for_each(&self, mut look: impl FnMut(u64, &Entry)) {
        self.entries.iter().for_each(|entry| look(*entry.key(), entry.value()));
    }

    /// Gives a handle to its object's successor. The old object does not end.
    pub fn replace(&self, handle: u64, owner: Owner, object: Arc<dyn Object>) {
        if let Some(mut entry) = self.entries.get_mut(&handle) {
            (entry.owner, entry.object) = (owner, object);
        }
    }

    /// Use this directly only for a handle that is in no lease.
    pub fn remove(&self, handle: u64, ending: Ending<'_>) {
        self.entries.remove(&handle).inspect(|(_, entry)| entry.object.end(ending));
    }

    pub fn clear(&self) {
        let handles: Vec<_> = self.entries.iter().map(|entry| *entry.key()).collect();
        handles.into_iter().for_each(|handle| self.remove(handle, Ending::Abandoned));
    }

    /// Explains that a handle is from an earlier run of the daemon, if that is so.
    pub(super) fn explain(&self, handle: u64, error: Error) -> Error {
        if !(OLDEST_HANDLE..self.first).contains(&handle) {
            return error;
        }
        let started = humantime::format_rfc3339_seconds(self.started);
        error
            .during(format_args!("the handle is older than the daemon, which started at {started}"))
            .with("daemon_start_time", started)
    }

    /// Refuses a call that was meant for another run of the daemon.
    pub fn check_run(&self, run: u64, has_keepers: bool) -> Result<()> {
        if run == self.first {
            return Ok(());
        }
        let started = humantime::format_rfc3339_seconds(self.started);
        let (what, next) = match has_keepers {
            true => ("lease and handle", ", and look up your resident sets again"),
            false => ("lease, handle and resident set", ""),
        };
        let message = format!(
            "the daemon restarted at {started}, and every earlier {what} has gone; connect again{next}"
        );
        Err(Reason::DaemonRestarted.because(message).with("daemon_start_time", started))
    }
}

/// Another owner's handle gives the same error as a handle that does not exist.
pub fn unknown_handle(kind: &'static str, handle: u64) -> Error {
    if handle == 0 {
        return Error::missing(kind);
    }
    let message = format!("there is no {kind} {handle}: it has been released, or is not yours");
    Reason::UnknownHandle.because(message).with(kind, handle)
}
