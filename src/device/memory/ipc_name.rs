//! A buffer's IPC name, by which whitelisted processes map the buffer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;
use npud_acl::{Export, IpcName};
use parking_lot::Mutex;

use super::buffer::{Backing, Buffer, Storage};
use crate::device::turns::WorkOwner;
use crate::error::{Because, Error, Reason, Result};

/// A process to whitelist.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Importer {
    pub bare_tgid: u32,
    /// This is set for a process on another server.
    pub sdid: Option<u32>,
}

/// Different owners' tasks run in any order, so each task knows which name it was queued for.
#[derive(Default)]
pub struct Naming {
    /// This counts the requests to destroy the name.
    generation: AtomicU64,
    /// The present name and its generation. Only the side thread locks this.
    pub export: Mutex<Option<(Export, u64)>>,
}

impl Naming {
    fn destroy_if_older_than(&self, generation: u64) -> Result<()> {
        let mut slot = self.export.lock();
        if let Some((export, _)) = slot.as_mut().filter(|(_, its)| *its < generation) {
            export.destroy()?;
            *slot = None;
        }
        Ok(())
    }
}

impl Buffer {
    /// Gives the memory an IPC name if it has none, and whitelists `importer`. The importer is never
    /// put on a name that is made after a later call of [`destroy_name`](Self::destroy_name).
    pub fn whitelist(
        self: &Arc<Self>,
        owner: &Arc<WorkOwner>,
        importer: Importer,
    ) -> impl Future<Output = Result<IpcName>> + use<> {
        let generation = match &self.storage {
            Storage::Kept(kept) => return kept.whitelist(owner, importer).left_future(),
            Storage::Own(backing) => backing.naming.generation.load(Ordering::Relaxed),
        };
        let buffer = self.clone();
        let whitelisting = self.chip().side.run(owner, move || {
            let Backing { naming, memory, .. } = buffer.own_backing()?;
            if naming.generation.load(Ordering::Relaxed) != generation {
                buffer.check_usable()?;
                return Err(revoked_during_attach());
            }
            naming.destroy_if_older_than(generation)?;
            let mut slot = naming.export.lock();
            let (export, _) = match &mut *slot {
                Some(export) => export,
                empty => empty.insert((Export::new(memory)?, generation)),
            };
            match importer.sdid {
                Some(sdid) => export.allow_in_super_pod(sdid, importer.bare_tgid),
                None => export.allow(importer.bare_tgid),
            }?;
            Ok(export.name().clone())
        });
        whitelisting.right_future()
    }

    /// Takes access away from every importer so far. The next importer gets a new name.
    pub fn destroy_name(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        let generation = match &self.storage {
            Storage::Kept(kept) => return kept.destroy_name().left_future(),
            Storage::Own(backing) => backing.naming.generation.fetch_add(1, Ordering::Relaxed) + 1,
        };
        let buffer = self.clone();
        let destroy = move || buffer.own_backing()?.naming.destroy_if_older_than(generation);
        self.chip().side.run_always(self.owner(), destroy).right_future()
    }

    fn own_backing(&self) -> Result<&Backing> {
        match &self.storage {
            Storage::Own(backing) => Ok(backing),
            Storage::Kept(_) => Err(Error::internal("only its keeper can name this buffer")),
        }
    }
}

pub(super) fn revoked_during_attach() -> Error {
    Reason::Revoked.because("the owner revoked access during the attach")
}
