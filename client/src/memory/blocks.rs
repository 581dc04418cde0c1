//! Gathering and scattering many blocks between device memory and host memory, as for a KV cache.
//!
//! With a shared [`HostBuffer`], the chip copies each block straight to its place. With other host
//! memory, the blocks travel in messages.

use std::ops::Range;

use bytes::Bytes;
use futures_util::future::try_join_all;
use npud_proto::MAX_INLINE_BYTES;
use npud_proto::v1::{self as pb, command::Kind};

use crate::command::{Command, into_data};
use crate::{Address, Client, Error, HostBuffer, Pending, Reason, Result, Stream};

/// The daemon starts on one command while the next is on its way.
const BLOCKS_PER_COMMAND: usize = 4096;
const CALLS_AT_ONCE: usize = 16;

/// Any number of blocks of one size. They are copied in any order.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    /// The place that `device_offsets` count from.
    pub device: Address<'a>,
    pub block_bytes: u64,
    pub device_offsets: &'a [u64],
    /// Each block's offset in the host memory. In a [`HostBuffer`] it counts from the selection.
    pub host_offsets: &'a [u64],
}

/// Some of a block: its place on the device, and its range in the host memory.
type Piece<'a> = (Address<'a>, Range<usize>);

impl<'a> Blocks<'a> {
    /// Checks all blocks first, so that none is copied if any would be refused.
    fn check(&self, host_bytes: usize, to_host: bool) -> Result<()> {
        let Self { device, block_bytes, device_offsets, host_offsets } = *self;
        let (count, host_count) = (device_offsets.len(), host_offsets.len());
        if count != host_count {
            let message =
                format!("there are {count} device offsets, but {host_count} host offsets");
            return Err(Error::new(Reason::InvalidField, message));
        }
        for (&device_offset, &host_offset) in device_offsets.iter().zip(host_offsets) {
            device.advanced(device_offset).check_room(block_bytes)?;
            Error::check_bounds(host_offset, block_bytes, host_bytes as u64)?;
        }
        let mut written = if to_host { host_offsets } else { device_offsets }.to_vec();
        written.sort_unstable();
        match written.windows(2).find(|pair| pair[1] - pair[0] < block_bytes) {
            Some([one, other]) => {
                let message =
                    format!("the blocks that are written at offsets {one} and {other} overlap");
                Err(Error::new(Reason::Overlap, message))
            }
            _ => Ok(()),
        }
    }

    /// Returns `None` unless the daemon shares `host`.
    fn commands(&self, host: &HostBuffer, to_host: bool) -> Result<Option<Vec<Command>>> {
        let Some((handle, selected)) = host.shared_with(self.device) else { return Ok(None) };
        self.check(selected.len(), to_host)?;
        // Memory is read fastest in ascending order.
        let mut pairs: Vec<_> = self.device_offsets.iter().zip(self.host_offsets).collect();
        pairs.sort_unstable_by_key(|&(device, host)| if to_host { *device } else { *host });
        let command = |pairs: &[(&u64, &u64)]| {
            let request = pb::CopyBlocksRequest {
                device: self.device.encode(),
                host_buffer: handle.id,
                block_bytes: self.block_bytes,
                device_offsets: pairs.iter().map(|(device, _)| **device).collect(),
                host_offsets: pairs.iter().map(|(_, host)| *host + selected.start as u64).collect(),
                to_host,
                stream: 0,
            };
            Command {
                kind: Kind::CopyBlocks(request),
                uses: vec![handle.clone(), self.device.handle.clone()],
            }
        };
        Ok(Some(pairs.chunks(BLOCKS_PER_COMMAND).map(command).collect()))
    }

    fn pieces(&self, host_bytes: usize, to_host: bool) -> Result<Vec<Piece<'a>>> {
        self.check(host_bytes, to_host)?;
        let (size, mut pieces) = (usize::try_from(self.block_bytes).unwrap_or(0), Vec::new());
        for (&device_offset, &host_offset) in self.device_offsets.iter().zip(self.host_offsets) {
            let start = usize::try_from(host_offset).unwrap_or(host_bytes);
            for done in (0..size).step_by(MAX_INLINE_BYTES) {
                let range = start + done..start + size.min(done + MAX_INLINE_BYTES);
                pieces.push((self.device.advanced(device_offset + done as u64), range));
            }
        }
        Ok(pieces)
    }
}

fn place(host: &mut [u8], range: Range<usize>, data: &[u8]) -> Result<()> {
    let fits = range.len() == data.len();
    fits.then(|| host[range].copy_from_slice(data))
        .ok_or_else(|| Error::unexpected("a block of the wrong size"))
}

impl Client {
    /// Copies the blocks into `host`, and returns `host` on success.
    pub async fn gather(&self, blocks: Blocks<'_>, mut host: HostBuffer) -> Result<HostBuffer> {
        match blocks.commands(&host, true)? {
            Some(commands) => self.call_in_pairs(commands).await?,
            None => self.gather_to_slice(blocks, &mut host).await?,
        }
        Ok(host)
    }

    /// Copies the blocks from `host` to the device.
    pub async fn scatter(&self, blocks: Blocks<'_>, host: &HostBuffer) -> Result<()> {
        match blocks.commands(host, false)? {
            Some(commands) => self.call_in_pairs(commands).await,
            None => self.scatter_from_slice(blocks, host).await,
        }
    }

    /// The second call of a pair keeps the chip busy while the reply to the first travels.
    async fn call_in_pairs(&self, commands: Vec<Command>) -> Result<()> {
        let mut commands = commands.into_iter();
        while commands.len() > 0 {
            let calls: Vec<_> = commands.by_ref().take(2).map(|it| it.call(self)).collect();
            try_join_all(calls).await?;
        }
        Ok(())
    }

    pub async fn gather_to_slice(&self, blocks: Blocks<'_>, host: &mut [u8]) -> Result<()> {
        for pieces in blocks.pieces(host.len(), true)?.chunks(CALLS_AT_ONCE) {
            let mut calls = Vec::new();
            for (src, range) in pieces {
                calls.push(Command::read(*src, range.len() as u64).call(self));
            }
            for ((_, range), output) in pieces.iter().zip(try_join_all(calls).await?) {
                place(host, range.clone(), &into_data(output)?)?;
            }
        }
        Ok(())
    }

    pub async fn scatter_from_slice(&self, blocks: Blocks<'_>, host: &[u8]) -> Result<()> {
        for pieces in blocks.pieces(host.len(), false)?.chunks(CALLS_AT_ONCE) {
            let mut calls = Vec::new();
            for (dst, range) in pieces {
                calls.push(
                    Command::write(*dst, Bytes::copy_from_slice(&host[range.clone()])).call(self),
                );
            }
            try_join_all(calls).await?;
        }
        Ok(())
    }
}

type Reads = Vec<(Range<usize>, Pending<Bytes>)>;

async fn finish_reads(reads: Reads, host: &mut [u8]) -> Result<()> {
    for (range, read) in reads {
        place(host, range, &read.await?)?;
    }
    Ok(())
}

impl Stream {
    /// Queues copies of the blocks into `host`. The second future returns `host` when they complete.
    pub async fn gather(
        &self,
        blocks: Blocks<'_>,
        mut host: HostBuffer,
    ) -> Result<impl Future<Output = Result<HostBuffer>> + Send + use<>> {
        let reads = match blocks.commands(&host, true)? {
            Some(commands) => self.queue_all(commands).await.map(|()| Vec::new()),
            None => self.queue_reads(blocks, host.len()).await,
        }?;
        let done = self.checkpoint().await?;
        Ok(async move {
            done.await?;
            if !reads.is_empty() {
                finish_reads(reads, &mut host).await?;
            }
            Ok(host)
        })
    }

    /// Queues copies of the blocks from `host`. The second future returns `host` when they complete.
    pub async fn scatter(
        &self,
        blocks: Blocks<'_>,
        host: HostBuffer,
    ) -> Result<impl Future<Output = Result<HostBuffer>> + Send + use<>> {
        match blocks.commands(&host, false)? {
            Some(commands) => self.queue_all(commands).await,
            None => self.scatter_from_slice(blocks, &host).await,
        }?;
        let done = self.checkpoint().await?;
        Ok(async { done.await.map(|()| host) })
    }

    /// Unlike other methods of a stream, this returns only when the blocks are in `host`.
    pub async fn gather_to_slice(&self, blocks: Blocks<'_>, host: &mut [u8]) -> Result<()> {
        finish_reads(self.queue_reads(blocks, host.len()).await?, host).await
    }

    /// Queues writes of the blocks. They have been copied out of `host` when this returns.
    pub async fn scatter_from_slice(&self, blocks: Blocks<'_>, host: &[u8]) -> Result<()> {
        for (dst, range) in blocks.pieces(host.len(), false)? {
            self.queue(Command::write(dst, Bytes::copy_from_slice(&host[range]))).await?;
        }
        Ok(())
    }

    async fn queue_all(&self, commands: Vec<Command>) -> Result<()> {
        for command in commands {
            self.queue(command).await?;
        }
        Ok(())
    }

    async fn queue_reads(&self, blocks: Blocks<'_>, host_bytes: usize) -> Result<Reads> {
        let mut reads = Vec::new();
        for (src, range) in blocks.pieces(host_bytes, true)? {
            reads.push((range.clone(), self.read(src, range.len() as u64).await?));
        }
        Ok(reads)
    }
}
