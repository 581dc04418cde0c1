//! Memory in this process, through its own CANN or simulator.

mod mapping;
mod memory;
mod publication;
mod runtime;

pub use mapping::{AttachedSet, Mapping};
pub use memory::LocalMemory;
pub use publication::Publication;
pub(crate) use publication::{Exports, whitelist_importer};
pub(crate) use runtime::physical_ids;
