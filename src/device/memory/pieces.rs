//! Long synchronous work on a buffer, which the side thread does in short turns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use npud_acl::DeviceMemory;

use super::buffer::Buffer;
use crate::device::turns::WorkOwner;
use crate::error::Result;

pub const PIECE_BYTES: usize = 4 << 20;
/// No further piece starts after this time.
const TURN: Duration = Duration::from_millis(1);

/// Reads some of a buffer's bytes, in ascending order.
pub trait Scan: Send + 'static {
    /// Returns the offset and the length of the next piece, which is at most [`PIECE_BYTES`].
    fn wanted(&mut self) -> Option<(u64, usize)>;
    fn take(&mut self, piece: &[u8]);
}

impl Buffer {
    /// Repeats `step` in `owner`'s turns, for as long as it returns true.
    pub(super) async fn in_turns<S: Send + 'static>(
        self: &Arc<Self>,
        owner: &Arc<WorkOwner>,
        mut state: S,
        step: impl Fn(&mut S, &DeviceMemory) -> Result<bool> + Clone + Send + 'static,
    ) -> Result<S> {
        let mut continues = true;
        while continues {
            let (buffer, step, pin) = (self.clone(), step.clone(), self.map(owner).await?);
            let turn = self.chip().side.run(owner, move || {
                let (start, memory) = (Instant::now(), buffer.memory(&pin)?);
                loop {
                    let continues = step(&mut state, memory)?;
                    if !continues || start.elapsed() >= TURN {
                        return Ok((state, continues));
                    }
                }
            });
            (state, continues) = turn.await?;
        }
        Ok(state)
    }

    /// Gives `scan` the bytes that it wants. This does not wait for commands that are queued.
    pub async fn scan<S: Scan>(self: &Arc<Self>, owner: &Arc<WorkOwner>, mut scan: S) -> Result<S> {
        if scan.wanted().is_none() {
            return Ok(scan);
        }
        let reading = self.in_turns(owner, (scan, Vec::new()), |(scan, piece), memory| {
            let Some((offset, length)) = scan.wanted() else { return Ok(false) };
            piece.resize(length, 0);
            memory.read(offset, piece)?;
            scan.take(piece);
            Ok(scan.wanted().is_some())
        });
        Ok(reading.await?.0)
    }
}
