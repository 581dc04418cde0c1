//! The place in a keeper where the records of one resident set are.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use prost::Message;

use super::Kept;
use crate::device::chip::{Chip, Saved, Session};
use crate::device::turns::WorkOwner;
use crate::error::{Reason, Result};
use crate::records::{self, Anchor, Key};

pub struct Home {
    pub chip: Arc<Chip>,
    session: Arc<Session>,
    anchor: Anchor,
    /// A write after the erasure would leave a record that nothing removes.
    is_erased: Mutex<bool>,
}

impl Kept {
    /// Returns the home of a set whose first buffer is this block.
    pub fn as_home(&self) -> Arc<Home> {
        Home::new(&self.chip, &self.session, Anchor::Block(self.id))
    }
}

impl Home {
    pub fn new(chip: &Arc<Chip>, session: &Arc<Session>, anchor: Anchor) -> Arc<Self> {
        let (chip, session) = (chip.clone(), session.clone());
        Arc::new(Self { chip, session, anchor, is_erased: false.into() })
    }

    /// Returns a home in the same keeper for a parked set. The keeper stays until that is erased.
    pub fn for_parking(&self, step: u64) -> Arc<Self> {
        self.session.count_parked_sets(1);
        Self::new(&self.chip, &self.session, Anchor::Parked(step))
    }

    /// This does not block. See [`Kept::write`].
    pub fn write(&self, key: &Key, value: &impl Message) {
        let (change, is_erased) =
            (key.change(self.anchor, Some(records::encode(value))), self.is_erased.lock());
        if !*is_erased {
            self.session.note(change);
        }
    }

    /// Gives the keeper the file with a parked set's bytes.
    pub async fn store_memory(
        self: &Arc<Self>,
        owner: &Arc<WorkOwner>,
        file: OwnedFd,
    ) -> Result<()> {
        let (home, record) =
            (self.clone(), Key::Memory.change(self.anchor, Some(records::encode(&()))));
        // An erasure after this check is sent after the file, by the same thread.
        let store = move || match home.is_erased() {
            true => Ok(()),
            false => home.session.store_file(record, file.as_fd()),
        };
        self.chip.side.run(owner, store).await
    }

    fn is_erased(&self) -> bool {
        *self.is_erased.lock()
    }

    /// Removes the set's records, even if the future is dropped. They also end with their keeper.
    pub fn erase(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let mut is_erased = self.is_erased.lock();
        if !std::mem::replace(&mut *is_erased, true) {
            Key::OF_A_SET.iter().for_each(|key| self.session.note(key.change(self.anchor, None)));
            if let Anchor::Parked(_) = self.anchor {
                self.session.count_parked_sets(-1);
            }
        }
        self.save_if_alive()
    }

    /// Sends the changes so far to the keeper, even if the future is dropped.
    pub fn save(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.chip.health.unless_stuck(self.session.save(&self.chip.side, Saved::Confirmed))
    }

    /// Like [`save`](Self::save), for a change that does not matter if the keeper has ended.
    pub fn save_if_alive(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.save().map(|outcome| match outcome {
            Err(error) if error.reason() == Reason::KeeperGone => Ok(()),
            outcome => outcome,
        })
    }

    /// Waits until the keeper has confirmed the changes so far or has ended, however long that takes.
    pub async fn settle(&self) {
        drop(self.session.save(&self.chip.side, Saved::Confirmed).await);
    }

    pub fn check_alive(&self) -> Result<()> {
        self.session.check_alive()
    }
}
