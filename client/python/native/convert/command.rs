//! Converts Python values to addresses, transfers, signals and conditions.

use npud_client::{Blocks, Client, Comparison, Quorum, Reason, Satisfied};
use pyo3::intern;
use pyo3::prelude::*;

use crate::convert::names::{Seconds, fields, wrong_type};
use crate::convert::span::Array;
use crate::error::{Failure, Result};
use crate::objects::buffer::Buffer;
use crate::objects::team::Team;

const WORD_BYTES: u64 = 4;

enum Base {
    Buffer(npud_client::Buffer),
    Heap(Box<npud_client::Team>, u32),
}

/// An `Address`, a `Buffer` (meaning its start), or any other object with a `_place`.
pub struct Place {
    base: Base,
    offset: u64,
    parameter: Option<u32>,
}

impl FromPyObject<'_, '_> for Place {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let Some(place) = value.getattr_opt(intern!(value.py(), "_place"))? else {
            return Err(wrong_type(value, "a Buffer or an Address"));
        };
        let (base, pe, offset, parameter): (Bound<'_, PyAny>, _, _, _) = place.extract()?;
        let base = match pe {
            Some(pe) => Base::Heap(Box::new(base.cast::<Team>()?.get().get()?), pe),
            None => Base::Buffer(base.cast::<Buffer>()?.get().slot.get()?),
        };
        Ok(Self { base, offset, parameter })
    }
}

impl Place {
    pub fn address(&self) -> npud_client::Address<'_> {
        self.parameter.into_iter().fold(self.after(0), npud_client::Address::marked)
    }

    /// The bytes from here to the end of its buffer or heap.
    pub fn room(&self) -> u64 {
        let size = match &self.base {
            Base::Buffer(buffer) => buffer.size(),
            Base::Heap(team, _) => team.heap().size(),
        };
        size.saturating_sub(self.offset)
    }

    /// The same for all places in one buffer or heap. A PE's own heap is also a buffer.
    fn memory(&self) -> (u64, Option<u32>) {
        match &self.base {
            Base::Buffer(buffer) => (buffer.handle(), None),
            Base::Heap(team, pe) => (team.heap().handle(), (*pe != team.pe()).then_some(*pe)),
        }
    }

    pub fn after(&self, bytes: u64) -> npud_client::Address<'_> {
        let offset = self.offset.saturating_add(bytes);
        match &self.base {
            Base::Buffer(buffer) => buffer.at(offset),
            Base::Heap(team, pe) => team.address(*pe, offset),
        }
    }
}

/// Device memory and its size in bytes, or else host memory.
pub enum Source {
    Device(Place, u64),
    Host(Array),
}

impl FromPyObject<'_, '_> for Source {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<pyo3::types::PyTuple>() {
            return value.extract().map(|(place, size)| Self::Device(place, size));
        }
        value.extract().map(Self::Host)
    }
}

pub type Transfer = (Place, Source);

pub fn transfers(transfers: &[Transfer]) -> Vec<npud_client::Transfer<'_>> {
    let transfers = transfers.iter().map(|(dst, src)| match src {
        Source::Device(src, size) => {
            npud_client::Transfer::new(dst.address(), src.address(), *size)
        }
        Source::Host(data) => npud_client::Transfer::from_host(dst.address(), data.copy()),
    });
    transfers.collect()
}

pub struct Signal {
    word: Place,
    adds: bool,
    value: i32,
    request_id: String,
}

impl FromPyObject<'_, '_> for Signal {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (word, op, value, request_id): (_, String, _, _) = fields(value, "a Signal")?;
        let adds = match &*op {
            "add" => true,
            "set" => false,
            _ => return Err(Failure::invalid(format_args!("{op:?} is not set or add")).into()),
        };
        Ok(Self { word, adds, value, request_id })
    }
}

impl Signal {
    pub fn get(&self) -> npud_client::Signal<'_> {
        let update = if self.adds { npud_client::Signal::add } else { npud_client::Signal::set };
        update(self.word.address(), self.value).request_id(&self.request_id)
    }

    /// The signal is a command of its own after the blocks, so this finds its faults before them.
    /// `device` is the place that the blocks count from.
    pub async fn check_before(
        &self,
        blocks: Blocks<'_>,
        device: &Place,
        client: &Client,
        has_stream: bool,
    ) -> Result<()> {
        let word = &self.word;
        if !self.request_id.is_empty() {
            let message = "a request id covers one command, and a gather or a scatter has several";
            return Err(Failure::invalid(message));
        }
        if !has_stream && matches!(word.base, Base::Heap(..)) {
            let message = "a signal word in a team's heap needs a stream, such as the team's own";
            return Err(Failure::invalid(message));
        }
        let covers_word = |offset: &&u64| {
            let start = device.offset.saturating_add(**offset);
            let end = start.saturating_add(blocks.block_bytes);
            start.max(word.offset) < end.min(word.offset.saturating_add(WORD_BYTES))
        };
        if word.memory() == device.memory()
            && let Some(offset) = blocks.device_offsets.iter().find(covers_word)
        {
            let message = format!("the signal word overlaps the block at offset {offset}");
            return Err(Failure::Overlap(message));
        }
        // The daemon checks a fetch's word as it does an ADD's. A SET may also be on another server.
        match client.fetch(word.address()).await {
            Err(error) if self.adds || error.known_reason() != Some(Reason::RemoteWord) => {
                Err(error.into())
            }
            _ => Ok(()),
        }
    }
}

pub struct Condition {
    word: Place,
    comparison: Comparison,
    value: i32,
}

impl FromPyObject<'_, '_> for Condition {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (word, symbol, value): (_, String, _) = fields(value, "(word, comparison, value)")?;
        let comparison = match &*symbol {
            "==" => Comparison::Eq,
            "!=" => Comparison::Ne,
            ">" => Comparison::Gt,
            ">=" => Comparison::Ge,
            "<" => Comparison::Lt,
            "<=" => Comparison::Le,
            _ => {
                let message = format!("{symbol:?} is not one of ==, !=, >, >=, < and <=");
                return Err(Failure::Invalid(message).into());
            }
        };
        Ok(Self { word, comparison, value })
    }
}

impl Condition {
    pub fn get(&self, timeout: Option<Seconds>) -> npud_client::Wait<'_> {
        let wait = npud_client::Wait::until(self.word.address(), self.comparison, self.value);
        timeout.map_or(wait, |timeout| wait.timeout(timeout.0))
    }
}

pub fn waits(conditions: &[Condition], timeout: Option<Seconds>) -> Vec<npud_client::Wait<'_>> {
    conditions.iter().map(|condition| condition.get(timeout)).collect()
}

pub fn quorum(all: bool) -> Quorum {
    if all { Quorum::All } else { Quorum::Any }
}

/// Maps each condition's index to the value that satisfied the condition.
pub fn by_index(satisfied: Vec<Satisfied>) -> std::collections::BTreeMap<u32, i32> {
    satisfied.into_iter().map(|word| (word.index, word.value)).collect()
}
