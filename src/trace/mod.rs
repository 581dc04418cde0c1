//! Activity records. With no subscriber, making a record costs one atomic load.

mod subscribers;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Instant, SystemTime};

use npud_proto::v1 as pb;
pub use npud_proto::v1::RecordKind as Kind;

pub use subscribers::{Filter, Subscription};

use crate::error::{Code, Error, Reason};

static ENABLED: AtomicBool = AtomicBool::new(true);

pub fn disable() {
    ENABLED.store(false, Ordering::Relaxed);
}

pub fn is_enabled() -> bool {
    ENABLED.load(Ordering::Relaxed)
}

/// Returns 0 when tracing is off.
pub fn next_correlation_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if is_enabled() { NEXT.fetch_add(1, Ordering::Relaxed) } else { 0 }
}

/// Who caused something, and by which call. The default is the daemon itself.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub correlation_id: u64,
    pub external_id: u64,
    pub lease: u64,
    pub uid: Option<u32>,
    /// Callers with the same audience see each other's records. Everyone sees audience 0.
    pub audience: u64,
}

#[derive(Clone)]
pub enum Name {
    Fixed(&'static str),
    Shared(Arc<str>),
}

/// Times are in nanoseconds since 1970.
#[derive(Clone)]
pub struct Record {
    kind: Kind,
    name: Name,
    origin: Origin,
    device: Option<u32>,
    pub stream: u64,
    pub command_number: u64,
    pub size_bytes: u64,
    pub allocated_bytes: u64,
    pub words: Vec<u64>,
    pub mark: Option<(pb::MarkKind, u64)>,
    /// A subscriber wants the exact end time, so the command is not batched with later ones.
    pub wants_exact_end: bool,
    failure: Option<(Code, Reason)>,
    queued: u64,
    submitted: u64,
    completed: u64,
}

/// Something in progress. Dropping it publishes its record, as cancelled unless `end` was called.
pub struct Activity(Box<Record>);

impl Activity {
    /// Returns `None` unless a subscriber wants the record.
    #[inline]
    pub fn begin(
        kind: Kind,
        device: Option<u32>,
        origin: &Origin,
        name: impl FnOnce() -> Name,
    ) -> Option<Self> {
        let wants_exact_end = subscribers::interest(kind, device, origin)?;
        Some(Self(Box::new(Record {
            kind,
            name: name(),
            origin: *origin,
            device,
            stream: 0,
            command_number: 0,
            size_bytes: 0,
            allocated_bytes: 0,
            words: Vec::new(),
            mark: None,
            wants_exact_end,
            failure: Some((Code::Cancelled, Reason::Cancelled)),
            queued: now(),
            submitted: 0,
            completed: 0,
        })))
    }

    pub fn record(&mut self) -> &mut Record {
        &mut self.0
    }

    /// Records the time of submission. Only the first call counts, and it returns true.
    pub fn submit(&mut self) -> bool {
        let is_first = self.0.submitted == 0;
        if is_first {
            self.0.submitted = now();
        }
        is_first
    }

    pub fn unsubmit(&mut self) {
        self.0.submitted = 0;
    }

    pub fn end(mut self, error: Option<&Error>) {
        self.0.failure = error.map(|error| (error.code(), error.reason()));
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.0.completed = now();
        subscribers::publish(&self.0);
    }
}

#[inline]
pub fn is_watched() -> bool {
    subscribers::any()
}

/// Records something that has just happened.
pub fn note(
    kind: Kind,
    name: &'static str,
    device: Option<u32>,
    origin: &Origin,
    describe: impl FnOnce(&mut Record),
) {
    if let Some(mut activity) = Activity::begin(kind, device, origin, || Name::Fixed(name)) {
        describe(activity.record());
        activity.submit();
        activity.end(None);
    }
}

/// The wall clock is read only once, so that this time never goes backwards.
fn now() -> u64 {
    static ANCHOR: LazyLock<(Instant, std::time::Duration)> =
        LazyLock::new(|| (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()));
    u64::try_from((ANCHOR.1 + ANCHOR.0.elapsed()).as_nanos()).unwrap_or(u64::MAX)
}

impl From<Record> for pb::TraceRecord {
    fn from(record: Record) -> Self {
        let Origin { correlation_id, external_id, lease, uid, .. } = record.origin;
        let (code, reason) =
            record.failure.map_or((0, ""), |(code, reason)| (code as i32, reason.as_str()));
        let (mark, mark_id) = record.mark.unwrap_or_default();
        Self {
            kind: record.kind.into(),
            name: match &record.name {
                Name::Fixed(name) => *name,
                Name::Shared(name) => &**name,
            }
            .to_owned(),
            correlation_id,
            command_number: record.command_number,
            external_id,
            lease,
            uid,
            device: record.device,
            stream: record.stream,
            code,
            reason: reason.to_owned(),
            queued_ns: record.queued,
            submitted_ns: record.submitted,
            completed_ns: record.completed,
            size_bytes: record.size_bytes,
            allocated_bytes: record.allocated_bytes,
            words: record.words,
            mark: mark.into(),
            mark_id,
        }
    }
}
