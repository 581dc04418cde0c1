//! A buffer's memory is reached through a pin, because a keeper's memory is not always mapped.

use std::sync::Arc;

use npud_acl::DeviceMemory;

use super::buffer::{Buffer, Storage};
use super::kept::Mapping;
use crate::device::chip::OpenChip;
use crate::device::turns::WorkOwner;
use crate::error::{Error, Result};

/// This keeps one buffer mapped. It is empty for a buffer that is always mapped.
#[derive(Clone, Default)]
pub struct Pin(Option<Arc<Mapping>>);

impl Pin {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn mapping(&self) -> Result<&Mapping> {
        self.0.as_deref().ok_or_else(|| Error::internal("a keeper's buffer was used without a pin"))
    }
}

impl Buffer {
    /// Returns `None` if the buffer must first be mapped.
    #[inline]
    pub(in crate::device) fn pin(&self) -> Option<Pin> {
        self.kept().map_or(Some(Pin(None)), |kept| kept.pin().map(|it| Pin(Some(it))))
    }

    /// This is [`pin`](Self::pin), but it also starts to map the buffer.
    pub(in crate::device) fn pin_soon(&self) -> Result<Option<Pin>> {
        let Some(kept) = self.kept() else { return Ok(Some(Pin(None))) };
        self.check_usable()?;
        Ok(kept.pin_soon()?.map(|it| Pin(Some(it))))
    }

    pub(in crate::device) async fn map(&self, owner: &Arc<WorkOwner>) -> Result<Pin> {
        match (self.pin(), self.kept()) {
            (None, Some(kept)) => Ok(Pin(Some(kept.map(owner).await?))),
            (pin, _) => Ok(pin.unwrap_or_default()),
        }
    }

    #[inline]
    pub(in crate::device) fn memory<'a>(&'a self, pin: &'a Pin) -> Result<&'a DeviceMemory> {
        self.check_usable()?;
        match &self.storage {
            Storage::Own(backing) => Ok(&backing.memory),
            Storage::Kept(_) => pin.mapping().map(Mapping::memory),
        }
    }

    /// Returns the chip in whose root context the memory is mapped.
    pub(in crate::device) fn open_chip<'a>(&'a self, pin: &'a Pin) -> Result<&'a Arc<OpenChip>> {
        self.own_chip().map_or_else(|| pin.mapping().map(Mapping::chip), Ok)
    }

    /// Returns `None` for a keeper's buffer, which does not hold the chip open.
    pub(in crate::device) fn own_chip(&self) -> Option<&Arc<OpenChip>> {
        if let Storage::Own(backing) = &self.storage { Some(&backing.chip) } else { None }
    }
}
