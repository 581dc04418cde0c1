//! IPC names of freed buffers that the driver has refused to destroy.
//!
//! Importers would see whatever was allocated there next, so the memory stays for as long as its
//! name does. That keeps the chip open too.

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
    /// For the side thread.
    pub fn destroy_or_keep(&self, mut export: Export) {
        if let Err(error) = destroy(&mut export) {
            tracing::warn!(%error, "could not destroy an IPC name; its memory stays until a retry does");
            self.0.lock().push(export);
        }
    }

    /// For the side thread. Returns whether none is left.
    pub fn retry(&self) -> bool {
        let mut exports = self.0.lock();
        exports.retain_mut(|export| destroy(export).is_err());
        exports.is_empty()
    }
}
