//! The subcommands for kernel objects.

mod array_file;
mod element;
mod golden;
pub mod list;
pub mod npy;
mod reorder;
pub mod run;
pub mod sim;
