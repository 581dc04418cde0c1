//! Resident sets that outlive the daemon.

mod clients;
mod faults;
mod format;
mod isolation;
mod operating;
mod restarts;
