//! Buffers' handles.

use std::sync::Arc;

use npud_proto::v1 as pb;

use super::Call;
use super::grants::in_a_set;
use super::handles::{Entry, HeldBuffer, Object, Owner};
use super::share::Share;
use crate::device::{Buffer, BufferKind};
use crate::error::{Code, Error, Result};

impl HeldBuffer {
    pub fn info(&self, handle: u64) -> pb::BufferInfo {
        let Self { buffer, share, .. } = self;
        pb::BufferInfo {
            buffer: handle,
            device: buffer.chip().id,
            size_bytes: buffer.size,
            shareable: share.is_some(),
        }
    }
}

pub fn check_not_empty(size_bytes: u64) -> Result<()> {
    if size_bytes == 0 {
        Err(Error::invalid("size_bytes", "is 0; a buffer has at least one byte"))
    } else {
        Ok(())
    }
}

impl Call {
    pub async fn allocate(&self, request: pb::AllocateRequest) -> Result<u64> {
        let chip = self.chip(request.device)?;
        check_not_empty(request.size_bytes)?;
        let buffer = Buffer::allocate_for(
            &*self.peer,
            chip.open().await?,
            request.size_bytes,
            request.shareable,
        )
        .await?;
        buffer.trace_as(&self.origin);
        let handle = self.broker.handles.mint();
        let share = request.shareable.then(|| Share::new(handle, &buffer, None));
        self.add_as(handle, Object::Buffer(HeldBuffer { buffer, grants: Arc::default(), share }))
    }

    pub fn free(&self, handle: u64) -> Result<()> {
        let is_host_buffer = |entry: &Entry| Some(matches!(entry.object, Object::HostBuffer(_)));
        if self.broker.handles.peek(handle, is_host_buffer) == Some(true) {
            return self.take("buffer", handle, |_| Some(()));
        }
        self.reachable_buffer(handle, |held, owner| match owner {
            _ if !self.owns(owner) => Err(self.not_the_owner("free a buffer")),
            Owner::User(_) => Err(in_a_set("evict the set")),
            Owner::Lease(_) if held.buffer.kind == BufferKind::Published => Err(Code::FailedPrecondition
                .because("PUBLISHED", "the buffer is a publication; withdraw it, to learn when its importers have left")),
            Owner::Lease(_) => Ok(()),
        })??;
        self.take("buffer", handle, |_| Some(()))
    }

    pub fn describe_buffer(&self, handle: u64) -> Result<pb::BufferInfo> {
        self.reachable_buffer(handle, |held, _| held.info(handle))
    }
}
