//! Resident sets that outlive the daemon.

mod faults;
mod format;
mod isolation;
mod operating;
mod restarts;
