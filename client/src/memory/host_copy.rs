//! Copies between device memory and a [`HostBuffer`].
//!
//! A copy that continues after its call takes the buffer, and returns the buffer on completion.
//! After an error the device may still be using the buffer, so the buffer is not returned.

use futures_util::TryStreamExt;
use npud_proto::MAX_INLINE_BYTES;

use crate::command::{Command, into_data};
use crate::connection::room::Class;
use crate::connection::transfer_room::TransferRoom;
use crate::{Address, Buffer, Error, HostBuffer, Result, Stream};

impl Buffer {
    /// Writes `host`'s bytes at `offset`.
    pub async fn write_from(&self, offset: u64, host: &HostBuffer) -> Result<()> {
        match host.copy_command(self.at(offset), false) {
            Some(copy) => copy.call(self.client()).await.map(drop),
            None => self.write(offset, host.to_bytes()).await,
        }
    }

    /// Fills `host` with the bytes at `offset`, and returns `host` on success.
    pub async fn read_into(&self, offset: u64, mut host: HostBuffer) -> Result<HostBuffer> {
        match host.copy_command(self.at(offset), true) {
            Some(copy) => drop(copy.call(self.client()).await?),
            None => self.read_to_slice(offset, &mut host).await?,
        }
        Ok(host)
    }

    /// Fills `output` with the bytes at `offset`.
    pub async fn read_to_slice(&self, offset: u64, mut output: &mut [u8]) -> Result<()> {
        let size = output.len() as u64;
        if output.len() <= MAX_INLINE_BYTES {
            let data = into_data(Command::read(self.at(offset), size).call(self.client()).await?)?;
            return fill_front(&mut output, &data);
        }
        let room = TransferRoom::take(self.client(), Class::Download).await;
        room.progress.clone().watch(self.download_to(room, offset, output)).await
    }

    async fn download_to(
        &self,
        room: TransferRoom,
        offset: u64,
        mut output: &mut [u8],
    ) -> Result<()> {
        let size = output.len() as u64;
        if let Some(staging) = self.staging(offset, size).await {
            return staging.download(size, |piece| fill_front(&mut output, piece)).await;
        }
        if let Some(outcome) = Box::pin(self.download_directly(offset, output)).await {
            return outcome;
        }
        let mut chunks = self.download_in(room, offset, size).await?;
        while let Some(chunk) = chunks.try_next().await? {
            fill_front(&mut output, &chunk)?;
        }
        output.is_empty().then_some(()).ok_or_else(|| Error::unexpected("too few bytes"))
    }
}

fn fill_front(output: &mut &mut [u8], piece: &[u8]) -> Result<()> {
    let front = output.split_off_mut(..piece.len());
    front.ok_or_else(|| Error::unexpected("too many bytes"))?.copy_from_slice(piece);
    Ok(())
}

impl Stream {
    /// Queues a copy of `host`'s bytes. The second future returns `host` when the copy completes.
    pub async fn write_from<'a, A: Into<Address<'a>>>(
        &self,
        dst: A,
        host: HostBuffer,
    ) -> Result<impl Future<Output = Result<HostBuffer>> + Send + use<A>> {
        let dst = dst.into();
        match host.copy_command(dst, false) {
            Some(copy) => self.queue(copy).await?,
            None => self.write(dst, host.to_bytes()).await?,
        }
        let done = self.checkpoint().await?;
        Ok(async { done.await.map(|()| host) })
    }

    /// Queues a copy that fills `host`. The second future returns `host` when the copy completes.
    pub async fn read_into<'a, A: Into<Address<'a>>>(
        &self,
        src: A,
        mut host: HostBuffer,
    ) -> Result<impl Future<Output = Result<HostBuffer>> + Send + use<A>> {
        let (src, mut reads) = (src.into(), Vec::new());
        if let Some(copy) = host.copy_command(src, true) {
            self.queue(copy).await?;
        } else {
            for start in (0..host.len()).step_by(MAX_INLINE_BYTES) {
                let size = (host.len() - start).min(MAX_INLINE_BYTES);
                reads.push(self.read(src.advanced(start as u64), size as u64).await?);
            }
        }
        let done = self.checkpoint().await?;
        Ok(async move {
            done.await?;
            let mut unfilled = &mut host[..];
            for read in reads {
                fill_front(&mut unfilled, &read.await?)?;
            }
            Ok(host)
        })
    }
}
