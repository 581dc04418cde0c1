//! Host memory that holds the buffers of a parked set, and the copies to and from it.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use memmap2::{Advice, Mmap, MmapMut};
use npud_ring::segment;

use super::buffer::Buffer;
use super::pieces::{PIECE_BYTES, Scan};
use crate::device::turns::WorkOwner;
use crate::error::{Because, Error, Reason, Result};

/// Pages are faulted in on another thread, this many bytes ahead of the copy.
const STRETCH_BYTES: usize = 64 << 20;

/// The buffers lie one after the other. Nothing writes the memory after it has been made.
pub struct ParkedMemory(Option<Mmap>);

fn failure(error: io::Error) -> Error {
    Reason::OutOfMemory.because(format!("could not map host memory for a parked set: {error}"))
}

fn length_of(buffer: &Buffer) -> Result<usize> {
    usize::try_from(buffer.size).map_err(Error::internal)
}

fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

#[allow(unsafe_code)]
impl ParkedMemory {
    /// Returns a copy of the buffers, and its file for a keeper to hold.
    pub async fn copy_of(
        buffers: &[Arc<Buffer>],
        owner: &Arc<WorkOwner>,
    ) -> Result<(Self, OwnedFd)> {
        let size = buffers.iter().map(|it| length_of(it)).sum::<Result<_>>()?;
        let file = segment::create("npud-parked-set", size).map_err(failure)?;
        // SAFETY: the file is sealed against resizing, and no other mapping of it exists.
        let (mut memory, mut start) = (unsafe { MmapMut::map_mut(&file) }.map_err(failure)?, 0);
        for buffer in buffers {
            for stretch in pieces(start..start + length_of(buffer)?, STRETCH_BYTES) {
                let (from, length) = (stretch.start, stretch.len());
                let prepare = move || {
                    // Linux has this advice from 5.14 on. Without it, the copy takes the faults.
                    let _ = memory.advise_range(Advice::PopulateWrite, from, length);
                    memory
                };
                let state = (owner.run_blocking(prepare).await?, pieces(stretch, PIECE_BYTES));
                let copy = buffer.in_turns(owner, state, move |(memory, pieces), device| {
                    let Some(piece) = pieces.next() else { return Ok(false) };
                    device.read((piece.start - start) as u64, &mut memory[piece])?;
                    Ok(true)
                });
                memory = copy.await?.0;
            }
            start += length_of(buffer)?;
        }
        Ok((Self(Some(memory.make_read_only().map_err(failure)?)), file))
    }

    /// Maps the file that an earlier daemon has left in a keeper.
    pub fn adopt(file: &OwnedFd, size: u64) -> Result<Self> {
        // SAFETY: a daemon has sealed the file against resizing, and a keeper never writes it.
        let memory = unsafe { Mmap::map(file) }.map_err(failure)?;
        let wrong_size = || Error::internal("a parked set's file has the wrong size");
        (memory.len() as u64 == size).then(|| Self(Some(memory))).ok_or_else(wrong_size)
    }

    fn bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    /// Fills all of `buffer` with the bytes from `start` on.
    pub async fn copy_to(
        self: &Arc<Self>,
        start: usize,
        buffer: &Arc<Buffer>,
        owner: &Arc<WorkOwner>,
    ) -> Result<()> {
        let state = (self.clone(), pieces(start..start + length_of(buffer)?, PIECE_BYTES));
        let copy = buffer.in_turns(owner, state, move |(memory, pieces), device| {
            let Some(piece) = pieces.next() else { return Ok(false) };
            device.write((piece.start - start) as u64, &memory.bytes()[piece])?;
            Ok(true)
        });
        copy.await.map(drop)
    }

    /// This is [`Buffer::scan`] for the buffer that lies at `start`.
    pub async fn scan<S: Scan>(
        self: &Arc<Self>,
        start: usize,
        owner: &WorkOwner,
        mut scan: S,
    ) -> Result<S> {
        while scan.wanted().is_some() {
            let memory = self.clone();
            let stretch = move || {
                for _ in 0..STRETCH_BYTES / PIECE_BYTES {
                    let Some((offset, length)) = scan.wanted() else { break };
                    let from = start + usize::try_from(offset).map_err(Error::internal)?;
                    scan.take(&memory.bytes()[from..from + length]);
                }
                Ok::<_, Error>(scan)
            };
            scan = owner.run_blocking(stretch).await??;
        }
        Ok(scan)
    }
}

/// Unmapping many gigabytes takes too long for a thread of the async runtime.
impl Drop for ParkedMemory {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let memory = self.0.take();
            runtime.spawn_blocking(move || drop(memory));
        }
    }
}
