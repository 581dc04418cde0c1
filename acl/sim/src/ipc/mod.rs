//! Device memory shared between processes by name.
//!
//! An importer asks the exporter's service thread once, and gets the exporter's arena and a permit.
//! After that, the importer needs only that the exporter stays alive.

mod export;
mod import;
mod name;
mod permit;

pub(crate) use export::{Approval, Exports, Importer};
pub(crate) use import::{Import, Imports};
pub(crate) use name::{NAME_BUFFER, Name};
pub(crate) use permit::Permit;

use crate::error::{Failure, Result, failure};
use crate::sim::Sim;

fn unknown_name() -> Failure {
    failure!(RT_DRV_INTERNAL_ERROR, "the IPC name is unknown or destroyed")
}

impl Sim {
    fn parse_name(&self, bytes: &[u8]) -> Result<Name> {
        Name::decode(bytes, &self.machine).ok_or_else(unknown_name)
    }
}
