//! Tests of the real binary, each on a private socket and a simulated host of its own.

mod support;

mod attaching;
mod bad_input;
mod bench;
mod checkpoints;
mod configuration;
mod faults;
mod grants;
mod groups;
mod host_buffers;
mod kernels;
mod launches;
mod leases;
mod lifecycle;
mod memory;
mod publishing;
mod remote;
mod rings;
mod scenarios;
mod seeing;
mod service;
mod serving;
mod sets;
mod signals;
mod streams;
mod teams;
mod tenants;
mod topology;
mod tracing;
mod transports;
