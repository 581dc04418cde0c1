//! A buffer in the handle table, and who may use it.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use npud_proto::v1::{self as pb, Access};

use crate::broker::access::Grants;
use crate::broker::lease::{Call, Ending, Holding, Object, Owner};
use crate::device::{Buffer, BufferKind, Revealed, Writer};
use crate::error::{Because, Error, Reason, Result};

pub struct BufferEntry {
    pub handle: u64,
    pub buffer: Writer,
    pub grants: Arc<Grants>,
    /// The group `share` sets this when it first needs it.
    pub sharing: OnceLock<Arc<dyn Sharing>>,
    /// This is set once the owner knows the buffer's address.
    pub revealed: OnceLock<Arc<Revealed>>,
}

/// What the group `share` keeps for a buffer that other processes can attach.
pub trait Sharing: Any + Send + Sync {
    fn on_handle_end(&self, ending: Ending<'_>);
    /// A command has named the buffer, which is in a resident set.
    fn on_command(&self);
}

impl BufferEntry {
    pub fn new(handle: u64, buffer: Arc<Buffer>, grants: Arc<Grants>) -> Self {
        let (sharing, revealed) = Default::default();
        Self { handle, buffer: Writer::new(buffer), grants, sharing, revealed }
    }

    /// Returns an entry for the same buffer and the same importers, to take this entry's place.
    pub fn successor(&self, grants: &Arc<Grants>) -> Self {
        let new = Self::new(self.handle, self.buffer.clone(), grants.clone());
        Self { sharing: self.sharing.clone(), ..new }
    }

    pub fn info(&self) -> pb::BufferInfo {
        let (device, size_bytes) = (self.buffer.chip().id, self.buffer.size);
        let shareable = matches!(self.buffer.kind, BufferKind::Shareable | BufferKind::Published);
        pb::BufferInfo { buffer: self.handle, device, size_bytes, shareable }
    }

    /// Calls `pick`, under the table's lock, if the caller owns the buffer or has a grant for it.
    #[inline]
    pub fn find<T>(call: &Call, handle: u64, pick: impl FnOnce(&Self, Owner) -> T) -> Option<T> {
        call.lease.handles.peek(handle, |entry| {
            let buffer = entry.as_kind::<Self>()?;
            buffer.is_usable_by(call, entry.owner).then(|| pick(buffer, entry.owner))
        })
    }

    #[inline]
    fn is_usable_by(&self, call: &Call, owner: Owner) -> bool {
        call.owns(owner) || self.grants.allow(call.grantee(), Access::Use)
    }

    /// This is [`find`](Self::find), with an error and an audit line for a miss.
    #[inline]
    pub fn reach<T>(call: &Call, handle: u64, pick: impl FnOnce(&Self, Owner) -> T) -> Result<T> {
        Self::find(call, handle, pick).ok_or_else(|| Self::miss(call, handle))
    }

    /// Returns the buffer that a command names.
    #[inline]
    pub fn for_command(call: &Call, handle: u64) -> Result<Arc<Buffer>> {
        Self::reach(call, handle, |entry, owner| {
            if let (Owner::User(_), Some(sharing)) = (owner, entry.sharing.get()) {
                sharing.on_command();
            }
            entry.buffer.clone()
        })
    }

    #[cold]
    fn miss(call: &Call, handle: u64) -> Error {
        let is_withheld = call.lease.handles.peek(handle, |entry| {
            Some(entry.as_kind::<Withheld>()?.0.is_usable_by(call, entry.owner))
        });
        match is_withheld {
            Some(true) => {
                Reason::Evicting.because("the buffer's set is being parked; look it up again")
            }
            _ => call.handle_error(Self::kind(), handle),
        }
    }
}

impl Object for BufferEntry {
    fn kind() -> &'static str {
        "buffer"
    }

    fn is_on(&self, device: u32) -> bool {
        self.buffer.chip().id == device
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Buffer(&self.buffer)
    }

    fn end(&self, ending: Ending<'_>) {
        if let Ending::Reset(cause) = ending {
            self.buffer.mark_lost(cause.clone());
        } else if let Some(revealed) = self.revealed.get() {
            revealed.retire(self.buffer.clone(), matches!(ending, Ending::Abandoned));
        }
        // When the daemon stops, a resident set's buffers stay in their keepers.
        if !matches!(ending, Ending::Abandoned) {
            self.buffer.kept().inspect(|kept| kept.set_resident(false));
        }
        self.sharing.get().inspect(|sharing| sharing.on_handle_end(ending));
        self.buffer.end();
    }
}

/// Stands in for a buffer's entry while its set is being parked, so that no new command can write it.
pub struct Withheld(pub BufferEntry);

impl Object for Withheld {
    fn kind() -> &'static str {
        BufferEntry::kind()
    }

    fn is_on(&self, device: u32) -> bool {
        self.0.is_on(device)
    }

    fn holding(&self) -> Holding<'_> {
        self.0.holding()
    }

    fn end(&self, ending: Ending<'_>) {
        self.0.end(ending);
    }
}

pub fn in_a_set(instead: &str) -> Error {
    Reason::InASet.because(format!("the buffer belongs to a resident set; {instead}"))
}
