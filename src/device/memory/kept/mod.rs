//! Memory that a chip's keeper holds. The daemon is only one of its importers.

mod block;
mod home;
mod mapping;

use std::sync::Arc;

use npud_keeper::protocol::Action;
use prost::Message;

pub use home::Home;
pub use mapping::{Kept, Mapping};

use self::block::Block;
use super::buffer::{Buffer, BufferKind, Storage, allocation_failure};
use crate::device::chip::{Chip, OpenChip, Saved, Session};
use crate::device::turns::WorkOwner;
use crate::error::{Error, Result};
use crate::quota::{Charge, Payer, Resource};
use crate::records::{self, Anchor, BlockId, Key, Label, StoredBlock};

impl Buffer {
    /// This is [`allocate`](Self::allocate) for a shareable buffer in the chip's keeper.
    pub async fn allocate_kept(
        chip: Arc<OpenChip>,
        payer: Arc<dyn Payer>,
        user: String,
        size: u64,
    ) -> Result<Arc<Self>> {
        let charge = payer.charge(Resource::DeviceMemory, size)?.until_covered().await?;
        let allocation = chip.acquire(move |chip| {
            let keeper =
                chip.keeper.as_ref().ok_or_else(|| Error::internal("there is no keeper"))?;
            let session = keeper.connect()?;
            let new = session.allocate(size, &Label { user });
            let new = new.map_err(|error| allocation_failure(&chip, size, error))?;
            let mut block = Block::new(chip.chip(), &chip.owner, session, &new, charge);
            let padding = payer.charge(Resource::DeviceMemory, new.mapped_size - size);
            block
                .charges
                .push(padding.map_err(|it| it.during("the buffer takes whole pages"))?.into());
            Ok((Kept::new(block, 0)?, new.unzeroed_bytes))
        });
        let (kept, mut unzeroed) = allocation.await?;
        while unzeroed > 0 {
            let kept = kept.clone();
            let zero =
                chip.side.run(&chip.owner, move || kept.session.request(Action::Zero(kept.id)));
            unzeroed = chip.unless_cleared(zero).await?.unzeroed_bytes;
        }
        Ok(Self::with_storage(Storage::Kept(kept), size, BufferKind::Shareable))
    }

    /// Takes over a block from an earlier daemon. It stays in the keeper until it is released.
    pub fn adopt(
        chip: &Arc<Chip>,
        owner: &Arc<WorkOwner>,
        session: Arc<Session>,
        stored: &StoredBlock,
        charge: Charge,
    ) -> Result<Arc<Self>> {
        let block = Block::new(chip, owner, session, &stored.block, charge.into());
        block.set_resident(true);
        let kept = Kept::new(block, stored.revocation.max(stored.block.name_generation))?;
        Ok(Self::with_storage(Storage::Kept(kept), stored.block.size, BufferKind::Shareable))
    }

    /// Returns `None` unless a keeper holds the buffer.
    pub fn kept(&self) -> Option<&Arc<Kept>> {
        if let Storage::Kept(kept) = &self.storage { Some(kept) } else { None }
    }
}

impl Kept {
    pub fn block_id(&self) -> BlockId {
        BlockId { device: self.chip.id, block: self.id }
    }

    /// Changes one of the block's records. This does not block: the change reaches the keeper before
    /// any later request does, or when it is saved.
    pub fn write(&self, key: &Key, value: &impl Message) {
        self.session.note(key.change(Anchor::Block(self.id), Some(records::encode(value))));
    }

    pub fn erase(&self, key: &Key) {
        self.session.note(key.change(Anchor::Block(self.id), None));
    }

    /// Sends the changes so far to the keeper, even if the future is dropped.
    pub fn save(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.chip.health.unless_stuck(self.session.save(&self.chip.side, Saved::Confirmed))
    }

    /// Like [`save`](Self::save), but does not wait for the keeper's reply, which is faster.
    pub fn send_changes(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.chip.health.unless_stuck(self.session.save(&self.chip.side, Saved::Sent))
    }
}
