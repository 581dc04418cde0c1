//! The subcommands for resident sets.

pub mod checkpoint;
pub mod evict;
pub mod inspect;
pub mod load;
pub mod ls;
mod set_name;
