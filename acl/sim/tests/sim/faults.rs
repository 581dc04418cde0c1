//! Fault injection.

use std::thread;
use std::time::{Duration, Instant};

use npud_sim::inspect;

use crate::support::abi::*;
use crate::support::harness::{alone, host_dir, pause};
use crate::support::peer::Peer;

#[test]
fn fail_hits_the_nth_call_or_all_from_there() {
    let faults = "aclrtMalloc:2:fail=207001, aclrtMalloc:4+:fail=507000";
    alone(&[("NPUD_SIM_FAULTS", faults)], || {
        ok(aclrtSetDevice(0));
        let free = free_memory();
        let codes = [(); 5].map(|()| aclrtMalloc(&mut 0, 32, 0));
        assert_eq!(codes, [0, 207001, 0, 507000, 507000]);
        assert_eq!(free - free_memory(), 2 * 64);
    });
}

#[test]
fn fault_lets_the_call_succeed_and_the_task_fail() {
    alone(&[("NPUD_SIM_FAULTS", "aclrtMemsetAsync:2:fault")], || {
        ok(aclrtSetDevice(0));
        let memory = malloc(3);
        ok(write(memory, &[0; 3]));
        (0..3).for_each(|i| ok(aclrtMemsetAsync(memory + i, 1, 1, 1, 0)));
        assert_eq!(aclrtSynchronizeStream(0), 507013);
        assert_eq!(read(memory, 3).unwrap(), [1, 0, 1]);
    });
}

#[test]
fn delay_and_hang_hold_only_their_call() {
    let faults = "aclrtSetDevice:1:delay=30ms,aclrtGetDeviceCount:1:hang";
    alone(&[("NPUD_SIM_FAULTS", faults)], || {
        let hung = thread::spawn(|| aclrtGetDeviceCount(&mut 0));
        let start = Instant::now();
        ok(aclrtSetDevice(0));
        assert!(start.elapsed() >= Duration::from_millis(30));
        pause();
        assert!(!hung.is_finished());
    });
}

#[test]
fn a_lost_device_fails_everything_but_cleans_up() {
    alone(&[("NPUD_SIM_FAULTS", "aclrtStreamQuery:1:lose=0")], || {
        let kernels = Kernels::on_device_0();
        let (stream, event, memory) = (kernels.hung_stream(), new_event(), malloc(64));
        ok(aclrtMemsetAsync(memory, 64, 0, 64, stream));
        ok(aclrtRecordEvent(event, stream));
        let context = get(|out| aclrtGetCurrentContext(out));
        let waiter = thread::spawn(move || {
            ok(aclrtSetCurrentContext(context));
            aclrtSynchronizeStream(stream)
        });
        pause();
        assert_eq!([is_idle(stream), is_reached(event)], [Err(507010); 2]);
        let codes = [
            waiter.join().unwrap(),
            kernels.launch(c"nop", &[0], stream),
            write(memory, &[1]),
            aclrtMalloc(&mut 0, 64, 0),
            aclrtStreamAbort(stream),
            aclrtSetDevice(0),
        ];
        assert_eq!(codes, [507010; 6]);

        ok(aclrtFree(memory));
        ok(aclrtDestroyEvent(event));
        ok(aclrtDestroyStream(stream));
        ok(aclrtBinaryUnLoad(kernels.0));
        ok(aclrtResetDevice(0));
        ok(aclrtSetDevice(1));
        ok(write(malloc(1), &[1]));
    });
}

#[test]
fn inject_arms_a_live_process_and_counts_from_then() {
    alone(&[], || {
        let mut peer = Peer::start();
        let tgid = peer.tgid();
        let inject = |spec| inspect::inject(&host_dir(), tgid, spec);
        let mut malloc = || peer.ask("malloc", &[64]).err();
        assert_eq!(malloc(), None);
        inject("aclrtMallocAlign32:2:fail=207018").unwrap();
        assert_eq!([malloc(), malloc(), malloc()], [None, Some(207018), None]);
        assert!(inject("nonsense").unwrap_err().to_string().contains("nonsense"));
        inject("lose=0").unwrap();
        assert_eq!(malloc(), Some(507010));
    });
}

#[test]
fn disarming_ends_the_faults_and_gives_the_calls_since_they_were_armed() {
    alone(&[], || {
        let (dir, pid) = (host_dir(), std::process::id());
        ok(aclrtSetDevice(0));
        let memory = malloc(1);
        inspect::inject(&dir, pid, "").unwrap();
        ok(write(memory, &[0]));
        inspect::inject(&dir, pid, "aclrtMemsetAsync:1+:fault").unwrap();
        (0..2).for_each(|_| ok(aclrtMemsetAsync(memory, 1, 1, 1, 0)));
        let expected = [("aclrtMemcpy".to_owned(), 1), ("aclrtMemsetAsync".to_owned(), 2)];
        assert_eq!(inspect::disarm(&dir, pid).unwrap(), expected.into());
        assert_eq!(aclrtSynchronizeStream(0), 507013);

        ok(aclrtMemsetAsync(memory, 1, 2, 1, 0));
        ok(aclrtSynchronizeStream(0));
        assert!(inspect::disarm(&dir, pid).unwrap().is_empty());
    });
}
