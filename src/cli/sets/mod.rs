//! The subcommands for resident sets.

pub mod evict;
pub mod inspect;
pub mod load;
pub mod ls;
pub mod parking;
mod set_name;
pub mod verify;
