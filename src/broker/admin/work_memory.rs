//! Finds the memory that only unfinished work holds, and whose work that is.

use std::collections::HashMap;
use std::sync::Arc;

use crate::device::{Borrowed, Buffer, Host, WorkOwner};

/// The allocated memory that a report has not yet counted for a handle or an attachment.
pub struct WorkMemory {
    /// The key is the chip, and the id of the owner that allocated the memory.
    before: HashMap<(u32, u64), u64>,
    bytes: HashMap<(u32, u64), u64>,
    /// The buffers that one owner allocated and another owner's jobs hold, by chip and address.
    borrowed: HashMap<(u32, u64), Borrowed>,
}

impl WorkMemory {
    pub fn new(host: &Host, borrowed: Vec<Borrowed>) -> Self {
        let before: HashMap<_, _> =
            allocations(host).map(|(device, owner, bytes)| ((device, owner.id), bytes)).collect();
        let borrowed =
            borrowed.into_iter().map(|it| ((it.0.chip().id, it.0.position()), it)).collect();
        Self { bytes: before.clone(), before, borrowed }
    }

    pub fn exclude(&mut self, buffer: &Buffer) {
        let chip = buffer.chip();
        self.borrowed.remove(&(chip.id, buffer.position()));
        self.bytes
            .entry((chip.id, buffer.owner().id))
            .and_modify(|it| *it = it.saturating_sub(buffer.allocated_bytes()));
    }

    /// Returns the chip, the owner of the work, and the bytes that the work holds.
    pub fn by_owner(mut self, host: &Host) -> Vec<(u32, Arc<WorkOwner>, u64)> {
        let mut held = Vec::new();
        for (buffer, owner) in std::mem::take(&mut self.borrowed).into_values() {
            self.exclude(&buffer);
            held.push((buffer.chip().id, owner, buffer.allocated_bytes()));
        }
        for (device, owner, now) in allocations(host) {
            // Memory that was allocated or freed during the report is not counted for anyone.
            let key = (device, owner.id);
            let freed = self.before.get(&key).map_or(0, |before| before.saturating_sub(now));
            held.push((
                device,
                owner,
                self.bytes.get(&key).map_or(0, |rest| rest.saturating_sub(freed)),
            ));
        }
        held.retain(|(_, _, bytes)| *bytes > 0);
        held
    }
}

fn allocations(host: &Host) -> impl Iterator<Item = (u32, Arc<WorkOwner>, u64)> {
    host.chips.iter().flat_map(|chip| {
        let by_owner = chip.bytes_by_owner.lock();
        by_owner.values().map(|(owner, bytes)| (chip.id, owner.clone(), *bytes)).collect::<Vec<_>>()
    })
}
