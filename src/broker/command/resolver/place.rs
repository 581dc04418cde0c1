//! Turns an address in a request into a place in a buffer that the caller may use.

use std::ops::Deref;
use std::sync::Arc;

use npud_proto::v1::{self as pb, address::Base};

use crate::broker::fields::{check_bounds, required};
use crate::broker::lease::Call;
use crate::broker::memory::BufferEntry;
use crate::broker::teams::Member;
use crate::device::{Chip, Place, Writer};
use crate::error::{Because, Error, Reason, Result};

/// The buffers that a recording holds, by the handles that they had.
pub type HeldBuffers = foldhash::HashMap<u64, Writer>;

/// A call, and the buffers that its command may name even if their handles have been freed.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub call: &'a Call,
    pub held: Option<&'a HeldBuffers>,
}

impl<'a> From<&'a Call> for Scope<'a> {
    fn from(call: &'a Call) -> Self {
        Self { call, held: None }
    }
}

impl Deref for Scope<'_> {
    type Target = Call;

    fn deref(&self) -> &Call {
        self.call
    }
}

/// Checks `size` bytes at `address`, which is the request's `field`.
pub fn place<'a>(
    scope: impl Into<Scope<'a>>,
    address: Option<pb::Address>,
    size: u64,
    field: &str,
) -> Result<Place> {
    let Scope { call, held } = scope.into();
    let pb::Address { base, offset_bytes: offset } = required(address, field)?;
    let buffer = match base.ok_or_else(|| Error::missing(&format!("{field}.buffer")))? {
        Base::Buffer(handle) => match held.and_then(|held| held.get(&handle)) {
            Some(buffer) => Arc::clone(buffer),
            None => BufferEntry::for_command(call, handle)?,
        },
        Base::Heap(heap) => call.get::<Member>(heap.team)?.team().heap(heap.pe)?,
    };
    call.peer.check_use(buffer.chip().id)?;
    buffer.check_usable()?;
    check_bounds(field, offset, size, buffer.size)?;
    Ok(Place { buffer, offset })
}

pub fn check_same_chip(one: &str, its: &Chip, other: &str, others: &Chip) -> Result<()> {
    if its.id == others.id {
        return Ok(());
    }
    let message = format!("{one} is on device {}, but {other} is on device {}", its.id, others.id);
    Err(Reason::WrongDevice.because(message))
}
