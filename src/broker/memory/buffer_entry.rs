//! A buffer in the handle table, and who may use it.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use npud_proto::v1::{self as pb, Access};

use crate::broker::access::Grants;
use crate::broker::lease::{Call, Ending, Holding, Object, Owner};
use crate::device::{Buffer, BufferKind, Writer};
use crate::error::{Because, Error, Reason, Result};

pub struct BufferEntry {
    pub handle: u64,
    pub buffer: Writer,
    pub grants: Arc<Grants>,
    /// The group `share` sets this when it first needs it.
    pub sharing: OnceLock<Arc<dyn Sharing>>,
}

/// What the group `share` keeps for a buffer that other processes can attach.
pub trait Sharing: Any + Send + Sync {
    fn on_handle_end(&self, ending: Ending<'_>);
}

impl BufferEntry {
    pub fn new(handle: u64, buffer: Arc<Buffer>, grants: Arc<Grants>) -> Self {
        Self { handle, buffer: Writer::new(buffer), grants, sharing: OnceLock::new() }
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
            let may_use =
                call.owns(entry.owner) || buffer.grants.allow(call.grantee(), Access::Use);
            may_use.then(|| pick(buffer, entry.owner))
        })
    }

    /// This is [`find`](Self::find), with an error and an audit line for a miss.
    #[inline]
    pub fn reach<T>(call: &Call, handle: u64, pick: impl FnOnce(&Self, Owner) -> T) -> Result<T> {
        Self::find(call, handle, pick).ok_or_else(|| call.handle_error(Self::kind(), handle))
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
        }
        // When the daemon stops, a resident set's buffers stay in their keepers.
        if !matches!(ending, Ending::Abandoned) {
            self.buffer.kept().inspect(|kept| kept.set_resident(false));
        }
        self.sharing.get().inspect(|sharing| sharing.on_handle_end(ending));
        self.buffer.end();
    }
}

pub fn in_a_set(instead: &str) -> Error {
    Reason::InASet.because(format!("the buffer belongs to a resident set; {instead}"))
}
