//! Resident sets that outlive the daemon.

mod restarts;
