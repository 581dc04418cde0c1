//! IPC names of freed buffers that the driver has refused to destroy.
//!
//! Importers would see the next allocation at that address, so the memory is not freed until its
//! name has been destroyed. Such memory also keeps the chip open.

use npud_acl::Export;
use npud_acl::code::RT_LOST_HEARTBEAT;
use parking_lot::Mutex;

#[derive(Default)]
pub struct UndestroyedNames(Mutex<Vec<Export>>);

/// A lost chip has no memory left to protect.
fn destroy(export: &mut Export) -> npud_acl::Result<()> {
    export
        .destroy()
        .or_else(|it| if it.code() == Some(RT_LOST_HEARTBEAT) { Ok(()) } else { Err(it) })
}

impl UndestroyedNames {
    /// Call this only on the side thread.
    pub fn destroy_or_keep(&self, mut export: Export) {
        if let Err(error) = destroy(&mut export) {
            tracing::warn!(%error, "could not destroy an IPC name; its memory stays until a retry does");
            self.0.lock().push(export);
        }
    }

    /// Returns whether all the names are now destroyed. Call this only on the side thread.
    pub fn retry(&self) -> bool {
        let mut exports = self.0.lock();
        exports.retain_mut(|export| destroy(export).is_err());
        exports.is_empty()
    }
}
