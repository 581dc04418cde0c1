//! Host memory that a client also maps, and that a chip copies to and from.

use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use npud_acl::{KERNEL_CAN_REGISTER, SharedMemory};
use npud_ring::segment;

use crate::device::chip::{DropOnSideThread, OpenChip};
use crate::error::{Error, Result};
use crate::quota::Charge;

pub struct HostBuffer(DropOnSideThread<SharedMemory>);

#[allow(unsafe_code)]
fn create_memory(size: usize) -> io::Result<(SharedMemory, OwnedFd)> {
    let file = segment::create("npud-host-buffer", size)?;
    let mapping = segment::map_committed(&file)?;
    // SAFETY: the mapping is readable and writable, and its file is sealed against resizing.
    Ok((unsafe { SharedMemory::new(mapping) }, file))
}

impl HostBuffer {
    /// Returns the buffer, and the file for the client to map. The buffer is registered with `chip`
    /// if CANN allows that. `charges` last for as long as the memory, even if the future is dropped.
    pub async fn create(
        chip: Arc<OpenChip>,
        size: usize,
        charges: Vec<Arc<Charge>>,
    ) -> Result<(Self, OwnedFd)> {
        let (created, charges) =
            chip.owner.run_blocking(move || (create_memory(size), charges)).await?;
        let (mut memory, file) = created.map_err(Error::no_shared_memory)?;
        let registration = chip.on_side_thread(move |chip| {
            if *KERNEL_CAN_REGISTER && let Err(error) = memory.register(chip.root()) {
                tracing::debug!(device = chip.id, %error, "a host buffer's copies will be staged");
            }
            Ok(Self(DropOnSideThread::new(chip, memory, charges)))
        });
        Ok((registration.await?, file))
    }

    /// The chip that the buffer keeps open.
    pub fn chip(&self) -> &OpenChip {
        &self.0.chip
    }

    /// Whether `chip` can copy to and from the buffer with no staging.
    pub fn is_registered_with(&self, chip: &OpenChip) -> bool {
        self.is_registered() && self.chip().id == chip.id
    }
}

impl Deref for HostBuffer {
    type Target = SharedMemory;

    fn deref(&self) -> &SharedMemory {
        &self.0
    }
}
