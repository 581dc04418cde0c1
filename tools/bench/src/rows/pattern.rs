//! Test data, with which a row checks its results.

use anyhow::{Result, ensure};
use bytes::Bytes;
use npud_client::{Buffer, Device, Stream};

const SMALL: u8 = 64;

/// The period is a prime, so a misplaced piece does not match. No byte is 0.
pub fn pattern(size: usize) -> Bytes {
    let period: Vec<u8> = (1..=251).collect();
    Bytes::from(period.repeat(size.div_ceil(period.len()))).slice(..size)
}

pub fn check(seen: &[u8], expected: &[u8]) -> Result<()> {
    ensure!(seen == expected, "the bytes that came back are wrong");
    Ok(())
}

/// A buffer of 64 known bytes, whose reads are checked.
pub struct Small {
    buffer: Buffer,
    pub data: Bytes,
}

impl Small {
    pub async fn new(device: &Device) -> Result<Self> {
        let (buffer, data) = (device.allocate(SMALL.into()).await?, pattern(SMALL.into()));
        buffer.write(0, data.clone()).await?;
        Ok(Self { buffer, data })
    }

    pub async fn read_unary(&self) -> Result<()> {
        check(&self.buffer.read(0, SMALL.into()).await?, &self.data)
    }

    pub async fn read_on(&self, stream: &Stream) -> Result<()> {
        check(&stream.read(&self.buffer, SMALL.into()).await?.await?, &self.data)
    }
}
