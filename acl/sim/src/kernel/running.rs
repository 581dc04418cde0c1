//! A twin's only access to its arguments and to memory.

use npud_shim::{Result, ensure, failure};

use super::Attribute;
use crate::memory::{Home, Region, Reserved};
use crate::sim::Sim;
use crate::sys::mapping::Bytes;

pub(super) struct Running<'a> {
    pub sim: &'a Sim,
    pub chip: u32,
    pub blocks: u32,
    pub args: &'a [u8],
    pub attributes: &'a [Attribute],
    /// What the previous step passed to `Step::Resume`, or 0.
    pub position: usize,
}

impl Running<'_> {
    pub fn first_args(&self, len: usize) -> Result<&[u8]> {
        let got = self.args.len();
        let short = || failure!(RT_AICORE_EXCEPTION, "needs {len} bytes of arguments, got {got}");
        self.args.get(..len).ok_or_else(short)
    }

    pub fn words<const N: usize>(&self) -> Result<[usize; N]> {
        let words = self.first_args(N * 8)?.as_chunks().0;
        Ok(std::array::from_fn(|i| usize::from_le_bytes(words[i])))
    }

    pub fn memory(&self, address: usize, len: usize) -> Result<Region<'static>> {
        let region = self.sim.reach(self.chip, address, len)?;
        let on_device = region.home() != Home::Host;
        ensure!(on_device, RT_AICORE_EXCEPTION, "{address:#x} is host memory");
        Ok(region)
    }

    /// The part of the arguments that a placeholder's address points to.
    fn inline_data(&self, address: usize, len: usize) -> Option<&[u8]> {
        let offset = address.checked_sub(Reserved::Arguments.on(self.chip))?;
        self.args.get(offset..)?.get(..len)
    }

    pub fn check_readable(&self, address: usize, len: usize) -> Result {
        match self.inline_data(address, len) {
            Some(_) => Ok(()),
            None => self.memory(address, len).map(drop),
        }
    }

    pub fn read(&self, address: usize, len: usize) -> Result<Vec<u8>> {
        match self.inline_data(address, len) {
            Some(data) => Ok(data.to_vec()),
            None => Ok(self.memory(address, len)?.to_vec()),
        }
    }

    pub fn write(&self, address: usize, mut bytes: Vec<u8>) -> Result {
        let target = self.memory(address, bytes.len())?;
        target.copy_from(&Region::pageable(Bytes::of(&mut bytes)));
        Ok(())
    }
}
