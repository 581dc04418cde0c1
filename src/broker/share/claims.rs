//! Who gave the daemon each IPC name that it has opened.
//!
//! Names can be guessed, and the daemon is never removed from a whitelist. Without this record, one
//! user could make the daemon open another user's memory, even after that user has disconnected.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use npud_acl::IpcName;
use parking_lot::Mutex;

use crate::broker::access::{Identity, ProcessKey};
use crate::device::{Buffer, BufferKind, Chip, OpenChip};
use crate::error::{Because, Reason, Result};

/// The daemon cannot see when a name is destroyed, so above this number it forgets the oldest.
const REMEMBERED: usize = 1 << 17;

#[derive(Clone, PartialEq)]
pub enum Claimant {
    Publisher(ProcessKey),
    Importer(Identity),
}

#[derive(Default)]
pub struct Claims(Mutex<State>);

/// Each name here is an identity, which all the spellings of a name share.
#[derive(Default)]
struct State {
    /// The driver gives a process one mapping of a name.
    in_use: HashSet<IpcName>,
    opened_for: HashMap<IpcName, Claimant>,
    oldest_first: VecDeque<IpcName>,
}

/// Nobody else can claim the name until this is dropped.
pub struct Claim {
    claims: Arc<Claims>,
    name: IpcName,
    identity: IpcName,
    claimant: Claimant,
}

impl Claims {
    pub fn claim(
        self: &Arc<Self>,
        chip: &Chip,
        name: &IpcName,
        claimant: Claimant,
    ) -> Result<Claim> {
        let (identity, mut state) = (chip.identity_of(name), self.0.lock());
        let is_anothers = match state.opened_for.get(&identity) {
            Some(earlier) if *earlier == claimant => false,
            // A name ends with its exporter.
            Some(Claimant::Publisher(process)) => process.is_alive(),
            earlier => earlier.is_some(),
        };
        if is_anothers || !state.in_use.insert(identity.clone()) {
            return Err(
                Reason::IpcNameInUse.because("that IPC name has already been given to the daemon")
            );
        }
        Ok(Claim { claims: self.clone(), name: name.clone(), identity, claimant })
    }
}

impl Claim {
    /// Only a name that opens is remembered, so nobody can reserve a name that does not exist yet.
    pub async fn open(
        self,
        chip: Arc<OpenChip>,
        range: Range<u64>,
        kind: BufferKind,
    ) -> Result<Arc<Buffer>> {
        let (claims, identity, claimant) =
            (self.claims.clone(), self.identity.clone(), self.claimant.clone());
        let buffer = Buffer::import(chip, self.name.clone(), range, kind, Box::new(self)).await?;
        let mut state = claims.0.lock();
        if state.opened_for.insert(identity.clone(), claimant).is_none() {
            state.oldest_first.push_back(identity);
        }
        if state.oldest_first.len() > REMEMBERED
            && let Some(oldest) = state.oldest_first.pop_front()
        {
            state.opened_for.remove(&oldest);
        }
        Ok(buffer)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.0.lock().in_use.remove(&self.identity);
    }
}
