//! Host memory that a client maps too, and that a chip copies to and from.

use std::ops::Deref;
use std::sync::Arc;

use memmap2::MmapRaw;
use npud_acl::{KERNEL_CAN_REGISTER, SharedMemory};

use super::OpenChip;
use super::side::Resident;
use crate::error::Result;

pub struct HostBuffer(Resident<(SharedMemory, Box<dyn Send + Sync>)>);

impl HostBuffer {
    /// Registers it with `chip` if CANN can. `reservation` is dropped once it has been unmapped.
    pub async fn new(
        chip: Arc<OpenChip>,
        mapping: MmapRaw,
        reservation: Box<dyn Send + Sync>,
    ) -> Result<Arc<Self>> {
        let open = chip.clone();
        let registration = chip.side.run(move || {
            let mut memory = unsafe { SharedMemory::new(mapping) };
            if *KERNEL_CAN_REGISTER && let Err(error) = memory.register(&open.root) {
                tracing::debug!(device = open.id, %error, "a host buffer's copies will be staged");
            }
            Ok(Arc::new(Self(Resident::new(open, (memory, reservation)))))
        });
        registration.await
    }

    /// The one that it keeps open.
    pub fn chip(&self) -> &OpenChip {
        self.0.chip()
    }

    /// Whether `chip` copies it with no staging.
    pub(super) fn is_registered_with(&self, chip: &OpenChip) -> bool {
        self.is_registered() && self.0.chip().id == chip.id
    }
}

impl Deref for HostBuffer {
    type Target = SharedMemory;

    fn deref(&self) -> &SharedMemory {
        &self.0.0
    }
}
