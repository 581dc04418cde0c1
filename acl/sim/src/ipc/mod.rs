//! Device memory shared between processes by name, or by a shareable handle.
//!
//! An importer of a name asks the exporter's service thread for the exporter's arena, a permit,
//! and any physical handles under the name. After that, it needs only that the exporter stays alive.

mod export;
mod extent;
mod import;
mod name;
mod opening;
mod permit;
mod shareable;

pub(crate) use export::{Approval, Exports, Importer};
pub(crate) use import::{Import, Imports};
pub(crate) use name::{NAME_BUFFER, Name};
pub(crate) use permit::Permit;
pub(crate) use shareable::Shareable;

use npud_shim::{Failure, Result, failure};

use crate::sim::Sim;

fn unknown_name() -> Failure {
    failure!(RT_DRV_INTERNAL_ERROR, "the IPC name is unknown or destroyed")
}

impl Sim {
    fn parse_name(&self, bytes: &[u8]) -> Result<Name> {
        Name::decode(bytes, &self.machine).ok_or_else(unknown_name)
    }
}
