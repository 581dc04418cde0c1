//! Tests the simulator through its C ABI. A process has one simulator, so each test gets a process.

#![allow(unsafe_code)]

mod ascend310p;
mod codes;
mod config;
mod faults;
mod ipc;
mod memory;
mod profiler;
mod recovery;
mod support;
mod violations;

/// Kernels, and the streams that they run on.
mod execution {
    mod bulk_copies;
    mod copy_operator;
    mod kernels;
    mod launches;
    mod streams;
    mod user_twins;
    mod waits;
}

/// What a program sets up and asks about before it queues work.
mod runtime {
    mod properties;
    mod releases;
    mod startup;
}

/// Memory that is reached through a second address or from a second process.
mod sharing {
    mod named_mappings;
    mod shareable_handles;
    mod views;
    mod virtual_memory;
}
