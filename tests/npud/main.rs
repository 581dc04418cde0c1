//! Tests of the real binary, each on a private socket and a simulated host of its own.

mod exec;
mod keepers;
mod limits;
mod load;
mod model;
mod sets;
mod soak;
mod support;
mod sweep;

/// Who may do what, and how much each user may hold.
mod access {
    mod leases;
    mod quotas;
    mod remote;
    mod tenants;
}

/// Chips and their memory.
mod devices {
    mod bad_input;
    mod blocks;
    mod groups;
    mod host_buffers;
    mod memory;
    mod reuse;
    mod topology;
}

/// Commands, and the streams and transports that carry them.
mod execution {
    mod array_files;
    mod call_rings;
    mod faults;
    mod kernels;
    mod launches;
    mod recordings;
    mod remote_rings;
    mod rings;
    mod signals;
    mod streams;
    mod submitting;
    mod transfers;
    mod transports;
}

/// Starting, configuring, observing and stopping the daemon.
mod operating {
    mod configuration;
    mod instances;
    mod lifecycle;
    mod monitoring;
    mod old_kernels;
    mod refusals;
    mod reloading;
    mod seeing;
    mod service;
    mod serving;
    mod tracing;
}

/// Memory that several processes use.
mod sharing {
    mod attaching;
    mod grants;
    mod publishing;
    mod sets;
    mod super_pods;
    mod teams;
}

/// The subcommands that measure, check and load.
mod tools {
    mod bench;
    mod cann_folder;
    mod checkpoints;
    mod selftest;
}
