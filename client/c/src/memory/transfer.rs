//! Copies between the caller's host memory and a buffer.

use std::ffi::c_void;
use std::slice;

use npud_client::Buffer;

use crate::boundary::arguments::{check_array, check_range};
use crate::boundary::error::Result;

/// The transport may keep a write's bytes after an error, so it gets copies of at most this size.
const PIECE_BYTES: usize = 32 << 20;

/// Host memory of a caller that is waiting for its call.
pub(crate) struct CallersMemory {
    start: *mut u8,
    pub size: usize,
}

// SAFETY: the memory is plain bytes, and the caller does not use it during the call.
unsafe impl Send for CallersMemory {}

impl CallersMemory {
    /// # Safety
    ///
    /// `start` must be null, or have `size` bytes for as long as the result is used. They must be
    /// writable if [`fill_from`](Self::fill_from) is called.
    pub unsafe fn new(start: *const c_void, size: usize) -> Result<Self> {
        let start = start.cast::<u8>().cast_mut();
        check_array(start, size, "data").map(|size| Self { start, size })
    }

    pub async fn write_to(self, buffer: &Buffer, offset: u64) -> Result<()> {
        // Otherwise the first pieces would be written before the last one is refused.
        check_range(offset, self.size, buffer.size(), "buffer")?;
        for done in (0..self.size).step_by(PIECE_BYTES) {
            let size = PIECE_BYTES.min(self.size - done);
            // SAFETY: the piece is within the memory that the constructor was promised.
            let piece = unsafe { slice::from_raw_parts(self.start.add(done), size) }.to_vec();
            buffer.write(offset + done as u64, piece).await?;
        }
        Ok(())
    }

    pub async fn fill_from(self, buffer: &Buffer, offset: u64) -> Result<()> {
        check_range(offset, self.size, buffer.size(), "buffer")?;
        if self.size == 0 {
            return Ok(());
        }
        // SAFETY: the constructor's promise. The client only writes to the slice.
        let output = unsafe { slice::from_raw_parts_mut(self.start, self.size) };
        Ok(buffer.read_to_slice(offset, output).await?)
    }
}
