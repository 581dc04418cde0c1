//! Host memory that a client maps too, and that a chip copies to and from.

use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use memmap2::MmapRaw;
use npud_acl::SharedMemory;

use super::OpenChip;
use super::side::Resident;
use crate::error::Result;

/// CANN's manual forbids `aclrtHostRegister` on Linux 5.10 and older.
pub static KERNEL_CAN_REGISTER: LazyLock<bool> =
    LazyLock::new(|| is_after_5_10(&rustix::system::uname().release().to_string_lossy()));

fn is_after_5_10(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
    (numbers.next().flatten(), numbers.next().flatten()) > (Some(5_u32), Some(10))
}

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
            let mut memory = SharedMemory::new(mapping);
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

#[test]
fn kernel_releases_compare_by_number() {
    for release in ["5.11.0", "5.15.0-91-generic", "6.1", "10.0-rc1"] {
        assert!(is_after_5_10(release), "{release}");
    }
    for release in ["5.10.0-136.oe2203.aarch64", "5.4.0", "4.19.90", ""] {
        assert!(!is_after_5_10(release), "{release}");
    }
}
