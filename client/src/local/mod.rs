//! Memory in this process, through its own CANN or simulator.

mod framework;
mod mapping;
mod memory;
mod publication;
mod runtime;
mod set;

pub use framework::Framework;
pub use mapping::Mapping;
pub use memory::LocalMemory;
pub use publication::Publication;
pub(crate) use publication::{Exports, whitelist_importer};
pub(crate) use runtime::physical_ids;
pub use runtime::{local_releases_finished, use_simulator};
pub use set::{AttachOptions, AttachedSet};
