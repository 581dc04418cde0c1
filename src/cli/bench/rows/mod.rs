//! Every row: what it is, its floor, its target, and the function that measures it.

mod bulk;
mod contention;
mod launches;
mod pattern;
mod reads;
mod scaling;
mod sharing;
mod signals;
mod tracing;

use super::rig::Transport::{Tcp, Unix};
use super::row::Target::{RatioAtLeast, RatioAtMost, ValueUnder};
use super::row::{Job, Row};

pub const STANDARD: &[Job] = &[
    Job {
        rows: &[Row {
            name: "local_read",
            unit: "µs",
            what: "Read 64 bytes on a stream",
            floor: "raw Unix-socket ping-pong",
            target: Some(RatioAtMost(0.25)),
        }],
        measure: |rig| Box::pin(reads::on_a_stream(rig, Unix)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "local_launch_wait",
            unit: "µs",
            what: "What a launch and its wait take beyond the direct calls",
            floor: "raw Unix-socket ping-pong",
            target: Some(RatioAtMost(0.5)),
        }],
        measure: |rig| Box::pin(launches::added_time(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "local_step",
            unit: "µs",
            what: "1,000 launches and one wait; the simulator charges 5 µs a launch",
            floor: "the direct calls",
            target: Some(RatioAtMost(1.05)),
        }],
        measure: |rig| Box::pin(launches::step(rig, Unix)),
        runs_last: true,
    },
    Job {
        rows: &[Row {
            name: "tcp_step",
            unit: "µs",
            what: "The same step over TCP loopback",
            floor: "the direct calls",
            target: Some(RatioAtMost(1.15)),
        }],
        measure: |rig| Box::pin(launches::step(rig, Tcp)),
        runs_last: true,
    },
    Job {
        rows: &[Row {
            name: "tcp_launch_rate",
            unit: "M/s",
            what: "Pipelined launches over TCP loopback",
            floor: "bare tonic's 48-byte messages",
            target: Some(RatioAtLeast(0.3)),
        }],
        measure: |rig| Box::pin(launches::pipelined(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "unary_read",
            unit: "µs",
            what: "Read 64 bytes with one call on the Unix socket",
            floor: "bare tonic echo",
            target: Some(RatioAtMost(1.4)),
        }],
        measure: |rig| Box::pin(reads::unary(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "local_upload",
            unit: "GB/s",
            what: "Upload 256 MiB through a shared host buffer",
            floor: "the direct call",
            target: Some(RatioAtLeast(0.9)),
        }],
        measure: |rig| Box::pin(bulk::local_upload(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "local_download",
            unit: "GB/s",
            what: "Download 256 MiB through a shared host buffer",
            floor: "the direct call",
            target: Some(RatioAtLeast(0.9)),
        }],
        measure: |rig| Box::pin(bulk::local_download(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "tcp_upload",
            unit: "GB/s",
            what: "Upload 256 MiB over TCP loopback",
            floor: "raw TCP",
            target: Some(RatioAtLeast(0.75)),
        }],
        measure: |rig| Box::pin(bulk::tcp_upload(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "tcp_download",
            unit: "GB/s",
            what: "Download 256 MiB over TCP loopback",
            floor: "raw TCP",
            target: Some(RatioAtLeast(0.75)),
        }],
        measure: |rig| Box::pin(bulk::tcp_download(rig)),
        runs_last: false,
    },
    Job {
        rows: &[
            Row {
                name: "many_buffers",
                unit: "µs",
                what: "A call (allocate, read or free) with 100,000 live buffers",
                floor: "with 10,000",
                target: Some(RatioAtMost(1.3)),
            },
            Row {
                name: "memory_per_buffer",
                unit: "B",
                what: "The daemon's anonymous memory for each of 100,000 buffers",
                floor: "with 10,000",
                target: Some(RatioAtMost(1.3)),
            },
        ],
        measure: |rig| Box::pin(scaling::buffers(rig)),
        runs_last: false,
    },
    Job {
        rows: &[
            Row {
                name: "many_clients",
                unit: "µs",
                what: "Time for each call while 200 clients read at once",
                floor: "with 20",
                target: Some(RatioAtMost(1.3)),
            },
            Row {
                name: "many_idle_clients",
                unit: "µs",
                what: "Read 64 bytes on a stream, as one of 200 clients of which the rest are idle",
                floor: "with 20",
                target: Some(RatioAtMost(1.3)),
            },
            Row {
                name: "memory_per_client",
                unit: "KiB",
                what: "The daemon's anonymous memory for each of 200 clients",
                floor: "with 20",
                target: Some(RatioAtMost(1.3)),
            },
        ],
        measure: |rig| Box::pin(scaling::clients(rig)),
        runs_last: false,
    },
    Job {
        rows: &[
            Row {
                name: "idle_cpu",
                unit: "%",
                what: "The daemon's share of a core, with 100 idle clients",
                floor: "a whole core",
                target: Some(ValueUnder(1.0)),
            },
            Row {
                name: "idle_memory",
                unit: "MiB",
                what: "The daemon's anonymous memory, with 100 idle clients",
                floor: "with one client",
                target: Some(ValueUnder(40.0)),
            },
        ],
        measure: |rig| Box::pin(scaling::idle(rig)),
        runs_last: false,
    },
    Job {
        rows: &[
            Row {
                name: "busy_read_p99",
                unit: "µs",
                what: "The p99 of a stream's 64-byte read while another client copies gigabytes",
                floor: "on a quiet chip",
                target: Some(ValueUnder(2000.0)),
            },
            Row {
                name: "busy_unary_read_p99",
                unit: "µs",
                what: "The same, for a unary read",
                floor: "on a quiet chip",
                target: Some(ValueUnder(2000.0)),
            },
        ],
        measure: |rig| Box::pin(contention::reads(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "local_write_bytes",
            unit: "GB/s",
            what: "Write 256 MiB of ordinary memory on the Unix socket",
            floor: "the direct call",
            target: None,
        }],
        measure: |rig| Box::pin(bulk::write_bytes(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "local_read_bytes",
            unit: "GB/s",
            what: "Read 256 MiB into new ordinary memory on the Unix socket",
            floor: "the direct call",
            target: None,
        }],
        measure: |rig| Box::pin(bulk::read_bytes(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "tcp_launch_read",
            unit: "µs",
            what: "A launch (simulated: a 16-element add), then a 64-byte read, over TCP loopback",
            floor: "raw TCP ping-pong",
            target: None,
        }],
        measure: |rig| Box::pin(launches::then_read(rig)),
        runs_last: false,
    },
];

/// Those that `--all` adds.
pub const FURTHER: &[Job] = &[
    Job {
        rows: &[Row {
            name: "tcp_read",
            unit: "µs",
            what: "Read 64 bytes on a stream, over TCP loopback",
            floor: "raw TCP ping-pong",
            target: None,
        }],
        measure: |rig| Box::pin(reads::on_a_stream(rig, Tcp)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "tcp_busy_read",
            unit: "µs",
            what: "The same, while that client uploads 256 MiB",
            floor: "with no upload",
            target: None,
        }],
        measure: |rig| Box::pin(contention::remote_reads(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "tcp_add_rate",
            unit: "M/s",
            what: "Pipelined 16-element adds over TCP loopback",
            floor: "bare tonic's 48-byte messages",
            target: None,
        }],
        measure: |rig| Box::pin(launches::pipelined_adds(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "local_launch_rate",
            unit: "M/s",
            what: "Pipelined launches on the Unix socket",
            floor: "the direct calls",
            target: None,
        }],
        measure: |rig| Box::pin(launches::pipelined_locally(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "unary_launch",
            unit: "µs",
            what: "Launch and wait with one call on the Unix socket",
            floor: "bare tonic echo",
            target: None,
        }],
        measure: |rig| Box::pin(launches::unary(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "chip_copy",
            unit: "GB/s",
            what: "Copy 256 MiB within a chip",
            floor: "the direct call",
            target: None,
        }],
        measure: |rig| Box::pin(bulk::on_chip(rig)),
        runs_last: false,
    },
    Job {
        rows: &[
            Row {
                name: "attach_large",
                unit: "µs",
                what: "Attach and detach a resident set of 8 GiB",
                floor: "a set of 8 MiB",
                target: None,
            },
            Row {
                name: "attach_tensors",
                unit: "ms",
                what: "CPU time, of client and daemon together, to attach 37,000 tensors",
                floor: "3,700 tensors",
                target: None,
            },
        ],
        measure: |rig| Box::pin(sharing::attach(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "put_pieces",
            unit: "GB/s",
            what: "Put 32,768 pieces of 64 KiB, with a signal",
            floor: "a loop of direct calls",
            target: None,
        }],
        measure: |rig| Box::pin(signals::many_pieces(rig)),
        runs_last: false,
    },
    Job {
        rows: &[Row {
            name: "signal_wake",
            unit: "µs",
            what: "From a signal to its waiter",
            floor: "the Signal call's own reply",
            target: None,
        }],
        measure: |rig| Box::pin(signals::waking(rig)),
        runs_last: false,
    },
    Job {
        rows: &[
            Row {
                name: "pending_waits_cpu",
                unit: "%",
                what: "The daemon's share of a core with 1,000 waits pending, at 10 µs a copy",
                floor: "a whole core",
                target: None,
            },
            Row {
                name: "pending_waits_delay",
                unit: "ms",
                what: "The slowest of 31 waits among those, to see another mapping's write",
                floor: "with no other wait",
                target: None,
            },
        ],
        measure: |rig| Box::pin(signals::pending_waits(rig)),
        runs_last: false,
    },
    Job {
        rows: &[
            Row {
                name: "tracing_off",
                unit: "µs",
                what: "A pipelined launch of 5 µs, with no subscriber",
                floor: "--no-tracing",
                target: None,
            },
            Row {
                name: "tracing_on",
                unit: "µs",
                what: "The same, with one subscriber",
                floor: "--no-tracing",
                target: None,
            },
        ],
        measure: |rig| Box::pin(tracing::charged_launches(rig)),
        runs_last: false,
    },
    Job {
        rows: &[
            Row {
                name: "tracing_off_free",
                unit: "µs",
                what: "A pipelined launch that the simulator does not charge for, with no subscriber",
                floor: "--no-tracing",
                target: None,
            },
            Row {
                name: "tracing_on_free",
                unit: "µs",
                what: "The same, with one subscriber",
                floor: "--no-tracing",
                target: None,
            },
        ],
        measure: |rig| Box::pin(tracing::free_launches(rig)),
        runs_last: false,
    },
];
