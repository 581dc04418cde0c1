//! The IPC names that keepers have made, each by its `Chip::identity_of`.
//!
//! The daemon is on the whitelist of such a name, and names can be guessed. Without this record, a
//! tenant could make the daemon open another user's set, as a publication or an import.

use std::collections::{HashSet, VecDeque};

use npud_acl::IpcName;
use parking_lot::Mutex;

use crate::error::{Because, Reason, Result};

/// The driver does not open a destroyed name, so only an import that was racing needs these.
const DESTROYED_NAMES_KEPT: usize = 1 << 16;

#[derive(Default)]
pub struct KeeperNames(Mutex<(HashSet<IpcName>, VecDeque<IpcName>)>);

impl KeeperNames {
    /// Call this before the daemon is put on the name's whitelist.
    pub fn add(&self, name: &IpcName) {
        self.0.lock().0.insert(name.clone());
    }

    pub fn note_destroyed(&self, name: IpcName) {
        let (names, destroyed) = &mut *self.0.lock();
        destroyed.push_back(name);
        if destroyed.len() > DESTROYED_NAMES_KEPT {
            destroyed.pop_front().inspect(|oldest| _ = names.remove(oldest));
        }
    }

    pub fn check_is_none(&self, name: &IpcName) -> Result<()> {
        let refusal =
            || Reason::IpcNameInUse.because("that IPC name is of the daemon's own memory");
        if self.0.lock().0.contains(name) { Err(refusal()) } else { Ok(()) }
    }
}
