//! Late completion, full queues, failure modes, aborts and events.

use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::support::abi::*;
use crate::support::harness::{alone, eventually, live, pause};
use crate::support::peer::Peer;

const STOP: u64 = 1;

#[test]
fn work_finishes_late_and_holds_only_its_own_stream() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (hung, other, event, memory) =
            (kernels.hung_stream(), new_stream(), new_event(), malloc(2));
        ok(write(memory, &[1, 1]));
        ok(aclrtMemsetAsync(memory, 1, 2, 1, hung));
        ok(aclrtRecordEvent(event, hung));
        ok(aclrtMemsetAsync(memory + 1, 1, 3, 1, other));
        ok(aclrtSynchronizeStream(other));
        assert_eq!(read(memory, 2).unwrap(), [1, 3]);
        assert_eq!((is_idle(hung), is_reached(event)), (Ok(false), Ok(false)));
    });
}

#[test]
fn latency_delays_each_task() {
    alone(&[("NPUD_SIM_LATENCY", "5ms..8ms"), ("NPUD_SIM_SEED", "3")], || {
        let kernels = Kernels::on_device_0();
        let start = Instant::now();
        (0..4).for_each(|_| ok(kernels.launch(c"nop", &[0], 0)));
        ok(aclrtSynchronizeStream(0));
        assert!(start.elapsed() >= Duration::from_millis(20));
    });
}

#[test]
fn a_full_queue_blocks_until_an_abort() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let stream = kernels.hung_stream();
        (1..2013).for_each(|_| ok(kernels.launch(c"nop", &[0], stream)));
        let blocked = thread::spawn(move || {
            ok(aclrtSetDevice(0));
            kernels.launch(c"nop", &[0], stream)
        });
        (0..4).for_each(|_| pause());
        assert!(!blocked.is_finished());
        ok(aclrtStreamAbort(stream));
        assert_eq!(blocked.join().unwrap(), 107023);
    });
}

#[test]
fn a_full_queue_blocks_until_there_is_room() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let event = new_event();
        ok(kernels.launch(c"sleep_us", &[100_000], 0));
        ok(aclrtRecordEvent(event, 0));
        (0..5000).for_each(|_| ok(kernels.launch(c"nop", &[0], 0)));
        assert_eq!(is_reached(event), Ok(true));
        ok(aclrtSynchronizeStream(0));
    });
}

#[test]
fn by_default_a_stream_runs_on_after_a_fault() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let memory = malloc(1);
        ok(kernels.launch(c"fault", &[0], 0));
        ok(aclrtMemsetAsync(memory, 1, 5, 1, 0));
        eventually(|| is_idle(0) == Ok(true));
        assert_eq!(read(memory, 1).unwrap(), [5]);
        assert_eq!(aclrtSynchronizeStream(0), 507015);
        ok(aclrtSynchronizeStream(0));
    });
}

#[test]
fn stop_on_failure_halts_the_stream_and_poisons_its_context() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let memory = malloc(1);
        ok(write(memory, &[1]));
        let context = new_context(0);
        let (stream, sibling, event) = (new_stream(), new_stream(), new_event());
        ok(aclrtSetStreamFailureMode(stream, STOP));
        assert_eq!(aclrtSetStreamFailureMode(stream, 0), 207000);
        ok(kernels.launch(c"sleep_us", &[200_000], stream));
        ok(kernels.launch(c"fault", &[0], stream));
        ok(aclrtMemsetAsync(memory, 1, 5, 1, stream));
        for _ in 0..2 {
            assert_eq!(aclrtSynchronizeStream(stream), 507015);
        }
        assert_eq!(kernels.launch(c"nop", &[0], stream), 507015);
        assert_eq!([is_idle(stream), is_idle(sibling), is_reached(event)], [Err(507015); 3]);
        ok(aclrtDestroyContext(context));

        new_context(0);
        ok(kernels.launch(c"nop", &[0], 0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(read(memory, 1).unwrap(), [1]);
    });
}

#[test]
fn an_aborted_stream_looks_complete_and_works_again() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (stream, event, memory) = (kernels.hung_stream(), new_event(), malloc(1));
        ok(write(memory, &[1]));
        ok(aclrtMemsetAsync(memory, 1, 5, 1, stream));
        ok(aclrtRecordEvent(event, stream));
        let waiter = thread::spawn(move || {
            ok(aclrtSetDevice(0));
            aclrtSynchronizeStream(stream)
        });
        (0..4).for_each(|_| pause());
        let start = Instant::now();
        ok(aclrtStreamAbort(stream));
        assert!(start.elapsed() >= Duration::from_millis(10));
        assert_eq!(waiter.join().unwrap(), 107023);
        assert_eq!((is_idle(stream), is_reached(event)), (Ok(true), Ok(true)));
        ok(kernels.launch(c"nop", &[0], stream));
        ok(aclrtSynchronizeStream(stream));
        assert_eq!(read(memory, 1).unwrap(), [1]);
    });
}

#[test]
fn destroy_waits_and_force_does_not() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (stream, memory) = (new_stream(), malloc(64 * MIB));
        ok(kernels.launch(c"sleep_us", &[20_000], stream));
        ok(aclrtMemsetAsync(memory, 1, 5, 1, stream));
        ok(aclrtDestroyStream(stream));
        assert_eq!(read(memory, 1).unwrap(), [5]);

        ok(aclrtDestroyStreamForce(kernels.hung_stream()));
        let busy = new_stream();
        ok(aclrtMemsetAsync(memory, 64 * MIB, 6, 64 * MIB, busy));
        eventually(|| read(memory, 1).unwrap() == [6]);
        ok(aclrtDestroyStreamForce(busy));
        ok(aclrtFree(memory));
    });
}

#[test]
fn only_a_pageable_copy_synchronises_the_stream() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (device, pageable) = (malloc(4), [7_u8; 4]);
        ok(copy_async(malloc(4), pinned(4), 4, kernels.hung_stream()));

        ok(kernels.launch(c"fault", &[0], 0));
        assert_eq!(copy_async(device, address(&pageable), 4, 0), 507015);
        ok(kernels.launch(c"sleep_us", &[10_000], 0));
        ok(copy_async(device, address(&pageable), 4, 0));
        assert_eq!(is_idle(0), Ok(true));
        assert_eq!(read(device, 4).unwrap(), pageable);
    });
}

#[test]
fn elapsed_time_spans_streams_and_outlives_them() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (start, end, pending) = (new_event(), new_event(), new_event());
        ok(aclrtRecordEvent(start, 0));
        ok(aclrtSynchronizeStream(0));
        ok(aclrtRecordEvent(pending, kernels.hung_stream()));
        let context = new_context(0);
        ok(kernels.launch(c"sleep_us", &[5000], 0));
        ok(aclrtRecordEvent(end, 0));
        ok(aclrtDestroyContext(context));
        let elapsed = |start, end| attempt(|out| aclrtEventElapsedTime(out, start, end));
        assert!(elapsed(start, end).unwrap() >= 5.0);
        assert!(elapsed(end, start).unwrap() <= -5.0);
        assert_eq!(elapsed(start, pending), Err(107006));
        ok(aclrtSetDevice(1));
        assert_eq!(aclrtRecordEvent(start, 0), 107000);
    });
}

#[test]
fn processes_share_a_chips_streams() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let mut peer = Peer::start();
        let streams = std::iter::from_fn(|| attempt(|out| aclrtCreateStream(out)).ok());
        // Each process's default context has one.
        assert_eq!(streams.take(3000).count(), 1984 - 2);
        assert_eq!(aclrtCreateContext(&mut 0, 0), 207008);
        peer.kill();
        new_stream();
    });
}

#[test]
fn helper_threads_take_no_signals_and_sleep_through_a_hang() {
    alone(&[], || {
        Kernels::on_device_0().hung_stream();
        let helpers = || -> Vec<String> {
            let tasks = fs::read_dir("/proc/self/task").unwrap();
            let statuses =
                tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")));
            let statuses = statuses
                .map(Result::unwrap)
                .filter(|s| s.contains("\tsim-host") || s.contains("\tsim-chip"));
            let kept =
                |line: &&str| ["State", "SigBlk", "voluntary"].iter().any(|f| line.starts_with(f));
            statuses
                .map(|status| status.lines().filter(kept).collect::<Vec<_>>().join("\n"))
                .collect()
        };
        eventually(|| {
            let before = helpers();
            pause();
            before.len() == 2
                && before == helpers()
                && before.iter().all(|s| s.contains("sleeping"))
        });
        for status in helpers() {
            let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t"));
            let mask = u64::from_str_radix(mask.unwrap(), 16).unwrap();
            assert_ne!(mask & (1 << (libc::SIGTERM - 1)), 0);
        }
    });
}

#[test]
fn streams_have_a_configuration_and_an_id() {
    alone(&[], || {
        let create =
            |priority, flags| attempt(|out| aclrtCreateStreamWithConfig(out, priority, flags));
        let id = |stream| attempt(|out| aclrtStreamGetId(stream, out));
        assert_eq!((create(0, 0), id(0)), (Err(107002), Err(107002)));
        ok(aclrtSetDevice(0));
        let [plain, urgent, fast] = [create(0, 0), create(99, 0), create(0, 3)].map(Result::unwrap);
        assert_eq!((create(0, 33), create(0, 4)), (Err(107000), Err(207000)));
        assert_eq!([0, plain, urgent, fast].map(id), [0, 1, 2, 3].map(Ok));
        assert_eq!(live("configured_stream"), 2);
        ok(aclrtDestroyStream(urgent));
        assert_eq!((id(urgent), id(new_stream())), (Err(107017), Ok(2)));
        assert_eq!(live("configured_stream"), 1);
    });
}
