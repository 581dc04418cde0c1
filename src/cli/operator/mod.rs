//! The subcommands that show and manage a running daemon.

pub mod devices;
pub mod doctor;
pub mod kill;
pub mod lifecycle;
pub mod metrics;
pub mod ps;
pub mod quotas;
pub mod reload;
mod screen;
mod timeline;
pub mod top;
pub mod trace;
pub mod whoami;
