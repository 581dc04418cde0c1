//! The subcommands for kernel objects.

pub mod list;
pub mod npy;
pub mod run;
pub mod sim;
