//! Trace subscribers. Each has a bounded queue, so that no subscriber can slow down a worker.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use npud_proto::v1 as pb;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::{Kind, Origin, Record};
use crate::error::Result;
use crate::limits;

const QUEUED_RECORDS: usize = 1 << 15;
/// With the longest names, this still fits in a response of 4 MiB.
const RESPONSE_RECORDS: usize = 1024;
/// Records are collected for this long, to avoid one wake-up for each record.
const GATHERING_TIME: Duration = Duration::from_millis(5);

static ANY: AtomicBool = AtomicBool::new(false);
static SUBSCRIBERS: RwLock<Vec<Arc<Subscriber>>> = RwLock::new(Vec::new());

/// An empty list matches everything.
pub struct Filter {
    pub kinds: Vec<Kind>,
    pub devices: Vec<u32>,
    pub leases: Vec<u64>,
    /// This is `None` for an admin.
    pub audience: Option<u64>,
    pub exact_times: bool,
}

impl Filter {
    fn matches(&self, kind: Kind, device: Option<u32>, origin: &Origin) -> bool {
        (origin.audience == 0 || self.audience.is_none_or(|audience| audience == origin.audience))
            && (self.kinds.is_empty() || self.kinds.contains(&kind))
            && (self.devices.is_empty()
                || device.is_some_and(|device| self.devices.contains(&device)))
            && (self.leases.is_empty() || self.leases.contains(&origin.lease))
    }
}

struct Subscriber {
    filter: Filter,
    queue: Mutex<Queue>,
    filled: Notify,
}

#[derive(Default)]
struct Queue {
    records: VecDeque<Record>,
    dropped: u64,
}

#[inline]
pub fn any() -> bool {
    ANY.load(Ordering::Relaxed)
}

/// Returns `None` if no subscriber wants such a record, and else whether any wants exact times.
#[inline]
pub fn interest(kind: Kind, device: Option<u32>, origin: &Origin) -> Option<bool> {
    if !any() {
        return None;
    }
    let subscribers = SUBSCRIBERS.read();
    subscribers
        .iter()
        .filter(|it| it.filter.matches(kind, device, origin))
        .map(|it| it.filter.exact_times)
        .max()
}

pub fn publish(record: &Record) {
    for subscriber in SUBSCRIBERS
        .read()
        .iter()
        .filter(|it| it.filter.matches(record.kind, record.device, &record.origin))
    {
        let mut queue = subscriber.queue.lock();
        match queue.records.len() {
            QUEUED_RECORDS.. => {
                queue.dropped += 1;
                crate::metrics::TRACE_RECORDS_DROPPED.inc();
            }
            queued => {
                queue.records.push_back(record.clone());
                if queued == 0 {
                    subscriber.filled.notify_one();
                }
            }
        }
    }
}

/// Records are queued for a subscription until it is dropped.
pub struct Subscription(Arc<Subscriber>);

impl Subscription {
    pub fn new(filter: Filter) -> Result<Self> {
        let mut subscribers = SUBSCRIBERS.write();
        limits::SUBSCRIBERS.check(subscribers.len() + 1)?;
        let subscriber =
            Arc::new(Subscriber { filter, queue: Mutex::default(), filled: Notify::new() });
        subscribers.push(subscriber.clone());
        ANY.store(true, Ordering::Relaxed);
        Ok(Self(subscriber))
    }

    pub async fn next(&self) -> pb::SubscribeResponse {
        while self.0.queue.lock().records.is_empty() {
            self.0.filled.notified().await;
            tokio::time::sleep(GATHERING_TIME).await;
        }
        let (records, dropped): (Vec<_>, _) = {
            let mut queue = self.0.queue.lock();
            let count = queue.records.len().min(RESPONSE_RECORDS);
            (queue.records.drain(..count).collect(), std::mem::take(&mut queue.dropped))
        };
        pb::SubscribeResponse { records: records.into_iter().map(Into::into).collect(), dropped }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut subscribers = SUBSCRIBERS.write();
        subscribers.retain(|subscriber| !Arc::ptr_eq(subscriber, &self.0));
        ANY.store(!subscribers.is_empty(), Ordering::Relaxed);
    }
}
