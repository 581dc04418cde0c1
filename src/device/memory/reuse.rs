//! Keeps a lease's freed buffer for its next allocation of the same size.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::buffer::{Backing, Buffer, BufferKind, Storage, taken_for};
use crate::device::chip::{DropOnSideThread, OpenChip};
use crate::error::Result;
use crate::limits;
use crate::quota::{Payer, Resource};

/// Up to this size, one synchronous copy on the worker zeroes a block sooner than the side thread can.
const SMALL_BLOCK_BYTES: u64 = 16 << 10;

/// The fields are dropped in order, so the side thread has the last reference to the memory.
struct Spare {
    contents: Contents,
    block: DropOnSideThread<Backing>,
}

enum Contents {
    Zeros,
    Stale,
    /// The side thread has been asked to zero the block.
    Zeroing(BoxFuture<'static, Result<()>>),
}

pub struct Reused {
    pub buffer: Arc<Buffer>,
    /// The buffer is small, and the caller must zero it.
    pub is_stale: bool,
}

impl Buffer {
    /// Makes a buffer from a block of this size that the chip's owner has freed, if there is one.
    pub async fn reuse(chip: &OpenChip, payer: &dyn Payer, size: u64) -> Result<Option<Reused>> {
        let spare = chip.spare_blocks.take(chip.owner.id, size);
        let Some(Ok(mut spare)) = spare.map(|it| it.downcast::<Spare>()) else { return Ok(None) };
        if let Contents::Zeroing(zeroing) = &mut spare.contents {
            chip.unless_cleared(zeroing).await?;
        }
        let Spare { contents, mut block } = *spare;
        // The block has counted as being released until now, so the user needs no more room for it.
        let mut charges = vec![Arc::new(payer.charge(Resource::DeviceMemory, size)?)];
        if let padding @ 1.. = taken_for(size) - size {
            let padding = payer.charge(Resource::DeviceMemory, padding);
            charges.push(padding.map_err(|it| it.during("the buffer takes whole pages"))?.into());
        }
        block.replace_charges(charges);
        let buffer = Self::with_storage(Storage::Own(block), size, BufferKind::Private);
        Ok(Some(Reused { buffer, is_stale: matches!(contents, Contents::Stale) }))
    }

    /// Moves the memory of a buffer that is being dropped to its chip's spare blocks, if it suits.
    pub(super) fn keep_for_reuse(&mut self) {
        let (size, is_written) = (self.size, self.is_written());
        let suits = self.kind == BufferKind::Private
            && size <= limits::SPARE_BLOCK_BYTES.most as u64
            && self.check_not_lost().is_ok()
            && self.owner().check_alive().is_ok()
            && self.chip().health.check_accepts_work().is_ok();
        let (Storage::Own(block), true) = (&mut self.storage, suits) else { return };
        let block = block.take_released();
        let chip = block.chip.clone();
        block.charges().iter().for_each(|charge| charge.delay_release(&chip.spare_blocks));
        let contents = match (is_written, size) {
            (false, _) => Contents::Zeros,
            (true, ..=SMALL_BLOCK_BYTES) => Contents::Stale,
            (true, _) => {
                let memory = block.memory.clone();
                let zero = move || Ok(memory.fill(0, size, 0)?);
                Contents::Zeroing(chip.side.run(&chip.owner, zero).boxed())
            }
        };
        let spare = Box::new(Spare { contents, block });
        chip.spare_blocks.keep(chip.owner.id, size, taken_for(size), spare);
    }
}
