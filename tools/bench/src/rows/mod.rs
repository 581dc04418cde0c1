//! Every row: its name, unit and floor, what it measures, its target, and its function.

mod allocating;
mod bulk;
mod contention;
mod exec;
mod keepers;
mod launches;
mod loading;
mod neighbours;
mod pattern;
mod reads;
mod scaling;
mod sharing;
mod signals;
mod tracing;

use npud_rude::Kind;

use self::launches::Sent::{AsReplay, OneByOne};
use crate::rig::Transport::{Tcp, Unix};
use crate::row::Target::{RatioAtLeast, RatioAtMost, ValueUnder};
use crate::row::{Job, job, last_job, row};

pub const STANDARD: &[Job] = &[
    job(
        &[row("local_read", "µs", "raw Unix-socket ping-pong")
            .what("Read 64 bytes on a stream")
            .target(RatioAtMost(0.25))],
        |rig| Box::pin(reads::on_a_stream(rig, Unix)),
    ),
    job(
        &[row("local_launch_wait", "µs", "raw Unix-socket ping-pong")
            .what("What a launch and its wait take beyond the direct calls")
            .target(RatioAtMost(0.5))],
        |rig| Box::pin(launches::added_time(rig)),
    ),
    last_job(
        &[row("local_step", "µs", "the direct calls")
            .what("1,000 launches and one wait; the simulator charges 5 µs a launch")
            .target(RatioAtMost(1.05))],
        |rig| Box::pin(launches::step(rig, Unix, OneByOne)),
    ),
    last_job(
        &[row("tcp_step", "µs", "the direct calls")
            .what("The same step over TCP loopback")
            .target(RatioAtMost(1.15))],
        |rig| Box::pin(launches::step(rig, Tcp, OneByOne)),
    ),
    last_job(
        &[row("local_replay", "µs", "the direct calls")
            .what("The same step as one replay, with a new argument for each launch")
            .target(RatioAtMost(1.02))],
        |rig| Box::pin(launches::step(rig, Unix, AsReplay)),
    ),
    last_job(
        &[row("tcp_replay", "µs", "the direct calls")
            .what("The same replay over TCP loopback")
            .target(RatioAtMost(1.05))],
        |rig| Box::pin(launches::step(rig, Tcp, AsReplay)),
    ),
    last_job(
        &[row("local_exec_step", "µs", "the same program on CANN")
            .what("The same step in a C program under `npud exec`")
            .target(RatioAtMost(1.1))],
        |rig| Box::pin(exec::step(rig, Unix)),
    ),
    last_job(
        &[row("tcp_exec_step", "µs", "the same program on CANN")
            .what("The same program over TCP loopback")
            .target(RatioAtMost(1.25))],
        |rig| Box::pin(exec::step(rig, Tcp)),
    ),
    job(
        &[
            row("local_allocate", "µs", "raw Unix-socket ping-pong")
                .what("Allocate and free 4 KiB"),
            row("local_allocate_write", "µs", "raw Unix-socket ping-pong")
                .what("Allocate 4 KiB, write 64 bytes of it, and free it"),
        ],
        |rig| Box::pin(allocating::allocate_and_free(rig, Unix)),
    ),
    job(
        &[
            row("tcp_allocate", "µs", "raw TCP ping-pong")
                .what("Allocate and free 4 KiB over TCP loopback"),
            row("tcp_allocate_write", "µs", "raw TCP ping-pong")
                .what("Allocate 4 KiB, write 64 bytes of it, and free it, over TCP loopback"),
        ],
        |rig| Box::pin(allocating::allocate_and_free(rig, Tcp)),
    ),
    job(
        &[row("tcp_launch_rate", "M/s", "the direct calls")
            .what("Pipelined launches over TCP loopback")
            .target(RatioAtLeast(0.7))],
        |rig| Box::pin(launches::pipelined(rig, Tcp)),
    ),
    job(
        &[row("unary_read", "µs", "bare tonic echo")
            .what("Read 64 bytes with one call on the Unix socket")
            .target(RatioAtMost(1.4))],
        |rig| Box::pin(reads::unary(rig)),
    ),
    job(
        &[row("local_upload", "GB/s", "the direct queued copy")
            .what("Upload 256 MiB through a shared host buffer")
            .target(RatioAtLeast(0.9))],
        |rig| Box::pin(bulk::local_upload(rig)),
    ),
    job(
        &[row("local_download", "GB/s", "the direct queued copy")
            .what("Download 256 MiB through a shared host buffer")
            .target(RatioAtLeast(0.9))],
        |rig| Box::pin(bulk::local_download(rig)),
    ),
    job(
        &[row("tcp_upload", "GB/s", "raw TCP")
            .what("Upload 256 MiB over TCP loopback")
            .target(RatioAtLeast(0.9))],
        |rig| Box::pin(bulk::tcp_upload(rig)),
    ),
    job(
        &[row("tcp_download", "GB/s", "raw TCP")
            .what("Download 256 MiB over TCP loopback")
            .target(RatioAtLeast(0.9))],
        |rig| Box::pin(bulk::tcp_download(rig)),
    ),
    job(
        &[
            row("many_buffers", "µs", "with 10,000")
                .what("A call (allocate, read or free) with 100,000 live buffers")
                .target(RatioAtMost(1.3)),
            row("memory_per_buffer", "B", "with 10,000")
                .what("The daemon's anonymous memory for each of 100,000 buffers")
                .target(RatioAtMost(1.3)),
        ],
        |rig| Box::pin(scaling::buffers(rig)),
    ),
    job(
        &[
            row("many_clients", "µs", "with 20")
                .what("Time for each call while 200 clients read at once")
                .target(RatioAtMost(1.3)),
            row("many_idle_clients", "µs", "with 20")
                .what("Read 64 bytes on a stream, as one of 200 clients of which the rest are idle")
                .target(RatioAtMost(1.3)),
            row("memory_per_client", "KiB", "with 20")
                .what("The daemon's anonymous memory for each of 200 clients")
                .target(RatioAtMost(1.3)),
        ],
        |rig| Box::pin(scaling::clients(rig)),
    ),
    job(
        &[
            row("idle_cpu", "%", "a whole core")
                .what("The daemon's share of a core, with 100 idle clients")
                .target(ValueUnder(1.0)),
            row("idle_memory", "MiB", "with one client")
                .what("The daemon's anonymous memory, with 100 idle clients")
                .target(ValueUnder(40.0)),
        ],
        |rig| Box::pin(scaling::idle(rig)),
    ),
    job(
        &[
            row("busy_read_p99", "µs", "on a quiet chip")
                .what("The p99 of a stream's 64-byte read while another client copies gigabytes")
                .target(ValueUnder(2000.0)),
            row("busy_unary_read_p99", "µs", "on a quiet chip")
                .what("The same, for a unary read")
                .target(ValueUnder(2000.0)),
        ],
        |rig| Box::pin(contention::reads(rig)),
    ),
    job(
        &[row("local_write_bytes", "GB/s", "the direct call")
            .what("Write 256 MiB of ordinary memory on the Unix socket")],
        |rig| Box::pin(bulk::write_bytes(rig)),
    ),
    job(
        &[row("local_read_bytes", "GB/s", "the direct call")
            .what("Read 256 MiB into new ordinary memory on the Unix socket")],
        |rig| Box::pin(bulk::read_bytes(rig)),
    ),
    job(
        &[row("tcp_launch_read", "µs", "raw TCP ping-pong").what(
            "A launch (simulated: a 16-element add), then a 64-byte read, over TCP loopback",
        )],
        |rig| Box::pin(launches::then_read(rig)),
    ),
];

/// The job that times a polite client's three calls beside one kind of rude client.
macro_rules! beside {
    ($kind:ident, $name:literal, $acts:literal) => {
        job(
            &[
                beside!(@row "allocate", "a 64 KiB allocation", $name, $acts),
                beside!(@row "read", "a unary 64 KiB read", $name, $acts),
                beside!(@row "launch", "a unary launch", $name, $acts),
            ],
            |rig| Box::pin(neighbours::beside(rig, Kind::$kind)),
        )
    };
    (@row $call:literal, $what:literal, $name:literal, $acts:literal) => {
        row(concat!($call, "_beside_", $name), "ms", "on a quiet daemon")
            .what(concat!("The p99 of ", $what, " while another client ", $acts))
            .target(ValueUnder(20.0))
    };
}

/// The jobs that `--all` adds.
pub const FURTHER: &[Job] = &[
    job(
        &[row("tcp_read", "µs", "raw TCP ping-pong")
            .what("Read 64 bytes on a stream, over TCP loopback")],
        |rig| Box::pin(reads::on_a_stream(rig, Tcp)),
    ),
    job(
        &[row("tcp_busy_read", "µs", "with no upload")
            .what("The same, while that client uploads 256 MiB")],
        |rig| Box::pin(contention::remote_reads(rig)),
    ),
    job(
        &[row("tcp_add_rate", "M/s", "bare tonic's 48-byte messages")
            .what("Pipelined 16-element adds over TCP loopback")],
        |rig| Box::pin(launches::pipelined_adds(rig)),
    ),
    job(
        &[row("local_launch_rate", "M/s", "the direct calls")
            .what("Pipelined launches on the Unix socket")],
        |rig| Box::pin(launches::pipelined(rig, Unix)),
    ),
    job(
        &[row("unary_launch", "µs", "bare tonic echo")
            .what("Launch and wait with one call on the Unix socket")],
        |rig| Box::pin(launches::unary(rig)),
    ),
    job(&[row("chip_copy", "GB/s", "the direct call").what("Copy 256 MiB within a chip")], |rig| {
        Box::pin(bulk::on_chip(rig))
    }),
    job(
        &[
            row("attach_large", "µs", "a set of 8 MiB")
                .what("Attach and detach a resident set of 8 GiB"),
            row("attach_tensors", "ms", "3,700 tensors")
                .what("CPU time, of client and daemon together, to attach 37,000 tensors"),
        ],
        |rig| Box::pin(sharing::attach(rig)),
    ),
    job(
        &[row("load_checkpoint", "GB/s", "a plain read and the direct calls")
            .what("Load a checkpoint of 512 MiB from the page cache, with its hashes")
            .target(RatioAtLeast(0.8))],
        |rig| Box::pin(loading::load(rig)),
    ),
    job(
        &[row("load_tensors", "ms", "10,000 tensors")
            .what("Load a checkpoint of 100,000 small tensors")
            .target(RatioAtMost(12.0))],
        |rig| Box::pin(loading::many_tensors(rig)),
    ),
    job(
        &[row("restore_set", "GB/s", "the direct calls")
            .what("Restore a parked set of 512 MiB")
            .target(RatioAtLeast(0.8))],
        |rig| Box::pin(loading::restore(rig)),
    ),
    job(
        &[
            row("keeper_restart", "ms", "with no keeper and no set")
                .what("From a daemon's start until it lists 100 kept sets of 1,000 tensors each")
                .target(ValueUnder(1000.0)),
            row("keeper_attach", "µs", "with no keeper")
                .what("Attach and detach a set of 8 MiB that a keeper holds")
                .target(RatioAtMost(1.3)),
            row("keeper_idle_cpu", "%", "a whole core")
                .what("An idle keeper's share of a core, with those 100 sets")
                .target(ValueUnder(0.01)),
            row("keeper_memory", "MiB", "with the records of 100 sets")
                .what("A keeper's anonymous memory, with one small set")
                .target(ValueUnder(10.0)),
        ],
        |rig| Box::pin(keepers::costs(rig)),
    ),
    job(
        &[row("put_pieces", "GB/s", "a loop of direct calls")
            .what("Put 32,768 pieces of 64 KiB, with a signal")],
        |rig| Box::pin(signals::many_pieces(rig)),
    ),
    job(
        &[row("signal_wake", "µs", "the Signal call's own reply")
            .what("From a signal to its waiter")],
        |rig| Box::pin(signals::waking(rig)),
    ),
    job(
        &[
            row("pending_waits_cpu", "%", "a whole core")
                .what("The daemon's share of a core with 1,000 waits pending, at 10 µs a copy"),
            row("pending_waits_delay", "ms", "with no other wait")
                .what("The slowest of 31 waits among those, to see another mapping's write"),
        ],
        |rig| Box::pin(signals::pending_waits(rig)),
    ),
    job(
        &[
            row("tracing_off", "µs", "--no-tracing")
                .what("A pipelined launch of 5 µs, with no subscriber"),
            row("tracing_on", "µs", "--no-tracing").what("The same, with one subscriber"),
        ],
        |rig| Box::pin(tracing::charged_launches(rig)),
    ),
    job(
        &[
            row("tracing_off_free", "µs", "--no-tracing").what(
                "A pipelined launch that the simulator does not charge for, with no subscriber",
            ),
            row("tracing_on_free", "µs", "--no-tracing").what("The same, with one subscriber"),
        ],
        |rig| Box::pin(tracing::free_launches(rig)),
    ),
    beside!(Cancel, "cancel", "cancels hundreds of calls at a time"),
    beside!(Flood, "flood", "floods the daemon with fills, copies and small calls"),
    beside!(Stall, "stall", "piles up large requests that cannot finish"),
    beside!(NeverRead, "never_read", "never reads its large replies"),
];
