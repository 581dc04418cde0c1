//! Stop signals, child processes and private daemons, for npud's subcommands.

pub mod child;
mod daemon;
mod stop;

pub use daemon::Daemon;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use stop::StopSignals;

/// Raises the soft limit on open files to the hard limit.
pub fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
