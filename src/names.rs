//! The names of the host's users and groups.
//!
//! A look-up may ask a server that never answers. So one thread makes all the look-ups, and the
//! other threads read only what it has found.

use std::collections::HashMap;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// An older answer is still used, but is asked for again.
const FRESH_TIME: Duration = Duration::from_secs(10);
/// The most ids that are remembered, and the most look-ups that wait.
const MOST_IDS: usize = 16_384;
/// A listing has room for names of this length.
const NAME_BYTES: usize = 255;
/// How long a reply waits for a name that it only shows.
pub const DISPLAY_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Id {
    User(u32),
    Group(u32),
}

struct Entry {
    name: Option<Arc<str>>,
    asked: Instant,
    is_answered: bool,
}

type LookUp = fn(Id) -> Option<String>;

#[derive(Default)]
struct Answers {
    entries: Mutex<HashMap<Id, Entry>>,
    added: Notify,
}

pub struct Names {
    answers: Arc<Answers>,
    questions: SyncSender<Id>,
}

pub static NAMES: LazyLock<Names> = LazyLock::new(|| Names::start(look_up));

/// Asks the host's name service, and so may block.
pub fn look_up(id: Id) -> Option<String> {
    let name = match id {
        Id::User(uid) => uzers::get_user_by_uid(uid)?.name().to_owned(),
        Id::Group(gid) => uzers::get_group_by_gid(gid)?.name().to_owned(),
    };
    Some(name.to_string_lossy().into_owned()).filter(|name| name.len() <= NAME_BYTES)
}

/// The groups that the user would have after a login. This may block.
pub fn groups_of(account: &uzers::User) -> Vec<u32> {
    let groups = account.groups().unwrap_or_default().into_iter().map(|group| group.gid());
    // A primary group that has no name is not in that list.
    groups.chain([account.primary_group_id()]).collect()
}

/// Shows the number, and the name if it is known now, as in `1001 (alice)`.
impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::User(number) | Self::Group(number)) = self;
        match NAMES.get(*self) {
            Some(name) => write!(formatter, "{number} ({name})"),
            None => write!(formatter, "{number}"),
        }
    }
}

impl Names {
    fn start(look_up: LookUp) -> Self {
        let (answers, (questions, asked)) = (Arc::<Answers>::default(), sync_channel(MOST_IDS));
        let found = answers.clone();
        let answer = move |id| {
            let name = look_up(id).map(Into::into);
            if let Some(entry) = found.entries.lock().get_mut(&id) {
                (entry.name, entry.is_answered) = (name, true);
            }
            found.added.notify_waiters();
        };
        let run = move || asked.into_iter().for_each(answer);
        if let Err(error) = thread::Builder::new().name("names".to_owned()).spawn(run) {
            tracing::warn!(%error, "users are shown by number, because a thread could not start");
        }
        Self { answers, questions }
    }

    /// Returns the name that is known now, and starts a look-up if one is due. This never waits.
    pub fn get(&self, id: Id) -> Option<Arc<str>> {
        let mut entries = self.answers.entries.lock();
        let is_due = |entry: &Entry| entry.is_answered && entry.asked.elapsed() >= FRESH_TIME;
        if entries.len() >= MOST_IDS && !entries.contains_key(&id) {
            entries.retain(|_, entry| !is_due(entry));
        }
        let has_room = entries.len() < MOST_IDS;
        let name = entries.get(&id).and_then(|entry| entry.name.clone());
        if entries.get(&id).map_or(has_room, is_due) && self.questions.try_send(id).is_ok() {
            let entry = Entry { name: name.clone(), asked: Instant::now(), is_answered: false };
            entries.insert(id, entry);
        }
        name
    }

    /// As [`Self::get`], but it starts no look-up.
    pub fn known(&self, id: Id) -> Option<Arc<str>> {
        self.answers.entries.lock().get(&id)?.name.clone()
    }

    /// Whether nobody has asked for this id yet.
    pub fn is_new(&self, id: Id) -> bool {
        !self.answers.entries.lock().contains_key(&id)
    }

    /// Waits until [`Self::get`] has fresh answers for these ids. No look-up is awaited for longer
    /// than `patience` after its start, so a silent name service delays only the first callers.
    pub async fn refresh(&self, ids: &[Id], patience: Duration) {
        ids.iter().for_each(|&id| drop(self.get(id)));
        for id in ids {
            loop {
                let added = self.answers.added.notified();
                let pending = |entry: &Entry| (!entry.is_answered).then_some(entry.asked);
                let Some(asked) = self.answers.entries.lock().get(id).and_then(pending) else {
                    break;
                };
                if tokio::time::timeout_at((asked + patience).into(), added).await.is_err() {
                    break;
                }
            }
        }
    }
}

#[tokio::test]
async fn a_silent_name_service_blocks_no_reader_and_is_awaited_only_once() {
    let names = Names::start(|id| {
        while id == Id::User(2) {
            thread::park();
        }
        Some("alice".to_owned())
    });
    names.refresh(&[Id::User(1)], Duration::from_secs(20)).await;
    let patience = Duration::from_millis(200);
    names.refresh(&[Id::User(2)], patience).await;
    assert_eq!((names.get(Id::User(1)), names.get(Id::User(2))), (Some("alice".into()), None));
    let again = tokio::time::timeout(patience / 2, names.refresh(&[Id::User(2)], patience));
    assert!(again.await.is_ok());
}
