//! Host twins: what runs in place of a kernel's AI Core code.

use std::time::Duration;

use crate::engine::{STEP_BYTES, Step};
use crate::error::{Result, ensure, failure};
use crate::mapping::Bytes;
use crate::memory::{Home, Region};
use crate::sim::Sim;

/// Runs one step of a launch. Any failure is a device fault.
pub(super) type Twin = fn(&Launch<'_>) -> Result<Step>;

pub(super) const BUILT_IN: [(&str, Twin); 5] =
    [("add_f32", add_f32), ("nop", nop), ("sleep_us", sleep_us), ("fault", fault), ("hang", hang)];

pub(super) fn find(symbol: &str) -> Option<Twin> {
    let mut twins = BUILT_IN.into_iter();
    twins.find_map(|(name, twin)| (name == symbol).then_some(twin))
}

/// A twin's only way to its arguments and to memory.
pub(super) struct Launch<'a> {
    pub sim: &'a Sim,
    pub chip: u32,
    pub args: &'a [u8],
    /// What the previous step passed to [`Step::Resume`], or 0.
    pub position: usize,
}

impl Launch<'_> {
    fn words<const N: usize>(&self) -> Result<[usize; N]> {
        let (got, needed) = (self.args.len(), N * 8);
        ensure!(got >= needed, AICORE_EXCEPTION, "needs {needed} bytes of arguments, got {got}");
        let words = self.args.as_chunks().0;
        Ok(std::array::from_fn(|i| usize::from_le_bytes(words[i])))
    }

    fn memory(&self, address: usize, len: usize) -> Result<Region<'static>> {
        let region = self.sim.reach(self.chip, address, len)?;
        let on_device = region.home() != Home::Host;
        ensure!(on_device, AICORE_EXCEPTION, "{address:#x} is host memory");
        Ok(region)
    }

    fn read(&self, address: usize, len: usize) -> Result<Vec<u8>> {
        let source = self.memory(address, len)?;
        let mut bytes = vec![0; len];
        Region::pageable(Bytes::of(&mut bytes)).copy_from(&source);
        Ok(bytes)
    }

    fn write(&self, address: usize, mut bytes: Vec<u8>) -> Result {
        let target = self.memory(address, bytes.len())?;
        target.copy_from(&Region::pageable(Bytes::of(&mut bytes)));
        Ok(())
    }
}

fn add_f32(launch: &Launch<'_>) -> Result<Step> {
    let [out, a, b, count] = launch.words()?;
    let (done, total) = (launch.position, count.saturating_mul(4));
    let len = (total - done).min(STEP_BYTES / 16);
    if len == 0 {
        return Ok(Step::Done);
    }
    if done == 0 {
        // Piece by piece, an overrun could walk from one allocation into the next unnoticed.
        for address in [out, a, b] {
            launch.memory(address, total)?;
        }
    }
    let (mut sums, addends) = (launch.read(a + done, len)?, launch.read(b + done, len)?);
    for (sum, addend) in sums.as_chunks_mut().0.iter_mut().zip(addends.as_chunks().0) {
        *sum = (f32::from_le_bytes(*sum) + f32::from_le_bytes(*addend)).to_le_bytes();
    }
    launch.write(out + done, sums)?;
    Ok(if done + len < total { Step::Resume(done + len) } else { Step::Done })
}

fn nop(launch: &Launch<'_>) -> Result<Step> {
    launch.words().map(|[_]| Step::Done)
}

fn sleep_us(launch: &Launch<'_>) -> Result<Step> {
    let [micros] = launch.words()?;
    Ok(Step::Occupy(Duration::from_micros(micros as u64)))
}

fn fault(launch: &Launch<'_>) -> Result<Step> {
    let [tag] = launch.words()?;
    Err(failure!(AICORE_EXCEPTION, "faulted on purpose ({tag})"))
}

fn hang(launch: &Launch<'_>) -> Result<Step> {
    launch.words().map(|[_]| Step::Occupy(Duration::MAX))
}
