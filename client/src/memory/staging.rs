//! Large local transfers of ordinary memory. They pass through a small shared host buffer: this
//! process fills one slot while the chip drains another.

use std::collections::VecDeque;
use std::pin::pin;

use bytes::Bytes;
use futures_util::StreamExt;

use crate::connection::calls::Owner;
use crate::{Address, Buffer, Error, HostBuffer, Pending, Reason, Result, Stream, StreamOptions};

/// For a smaller transfer, the setup costs more than staging saves.
const MIN_BYTES: u64 = 16 << 20;
const SLOT_BYTES: usize = 2 << 20;
const SLOTS: usize = 3;

pub(crate) struct Staging<'a> {
    stream: Stream,
    host: HostBuffer,
    /// The device address of the next copy.
    device: Address<'a>,
    next_slot: usize,
    /// The slot and the size of each copy in progress, oldest first.
    copies: VecDeque<(usize, usize, Pending<()>)>,
}

impl Buffer {
    /// Returns `None` if messages are better for this transfer, or if it would be refused.
    pub(crate) async fn staging(&self, offset: u64, size: u64) -> Option<Staging<'_>> {
        let (device, chip) = (self.at(offset), self.client().physical_device(self.device()));
        device.check_room(size).ok().filter(|()| size >= MIN_BYTES)?;
        let host =
            chip.allocate_shared_host(Owner::Staging, (SLOTS * SLOT_BYTES) as u64).await.ok()??;
        let stream = chip.create_stream_for(Owner::Staging, StreamOptions::default()).await.ok()?;
        Some(Staging { stream, host, device, next_slot: 0, copies: VecDeque::new() })
    }
}

impl Staging<'_> {
    pub async fn upload(
        mut self,
        size: u64,
        pieces: impl futures_util::Stream<Item = Bytes>,
    ) -> Result<()> {
        let (mut pieces, mut sent, mut filled) = (pin!(pieces), 0, 0);
        while let Some(piece) = pieces.next().await {
            sent += piece.len() as u64;
            if sent > size {
                break;
            }
            let mut rest = &piece[..];
            while let Some(part) = rest.split_off(..rest.len().min(SLOT_BYTES - filled))
                && !part.is_empty()
            {
                if self.copies.len() == SLOTS {
                    self.finish_oldest().await?;
                }
                self.host.select(self.next_slot + filled, part.len())?;
                self.host.copy_from_slice(part);
                filled += part.len();
                if filled == SLOT_BYTES {
                    self.start_copy(std::mem::take(&mut filled), false).await?;
                }
            }
        }
        if filled > 0 {
            self.start_copy(filled, false).await?;
        }
        while self.finish_oldest().await? {}
        if sent == size {
            return Ok(());
        }
        let message = format!("`size_bytes` is {size}, but the chunks held {sent} bytes");
        Err(Error::new(Reason::InvalidField, message))
    }

    pub async fn download(
        mut self,
        mut left: u64,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        loop {
            while left > 0 && self.copies.len() < SLOTS {
                let size = usize::try_from(left).unwrap_or(usize::MAX).min(SLOT_BYTES);
                self.start_copy(size, true).await?;
                left -= size as u64;
            }
            if !self.finish_oldest().await? {
                return Ok(());
            }
            take(&self.host)?;
        }
    }

    async fn start_copy(&mut self, size: usize, to_host: bool) -> Result<()> {
        let slot = self.next_slot;
        self.host.select(slot, size)?;
        let copy = self.host.copy_command(self.device, to_host);
        let copy = copy.ok_or_else(|| Error::unexpected("a host buffer that is not shared"))?;
        let done =
            self.stream.queue_for(copy, |_| Ok(())).await.map_err(Error::without_commands)?;
        self.copies.push_back((slot, size, done));
        self.device = self.device.advanced(size as u64);
        self.next_slot = (slot + SLOT_BYTES) % (SLOTS * SLOT_BYTES);
        Ok(())
    }

    /// Waits for the oldest copy and selects its slot. Returns false if no copy was in progress.
    async fn finish_oldest(&mut self) -> Result<bool> {
        let Some((slot, size, done)) = self.copies.pop_front() else { return Ok(false) };
        // If the chip is faster than this task, only this yield lets the caller run or cancel.
        tokio::task::yield_now().await;
        done.await.map_err(Error::without_commands)?;
        self.host.select(slot, size).map(|()| true)
    }
}
