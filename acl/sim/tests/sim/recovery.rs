//! The failure of a whole chip for one process, and the reset by force that cures it.

use std::thread;

use npud_acl::{Acl, Context, Device};
use npud_sim::inspect;

use crate::support::abi::*;
use crate::support::harness::{alone, host_dir, live, pause};
use crate::support::peer::Peer;

fn inject(spec: &str) {
    inspect::inject(&host_dir(), std::process::id(), spec).unwrap();
}

/// The codes are those that CANN 8.5 gave.
#[test]
fn a_reset_by_force_needs_a_set_device_and_ignores_the_count() {
    alone(&[], || {
        assert_eq!(aclrtResetDeviceForce(63), 107001);
        let created = new_context(0);
        assert_eq!(aclrtResetDeviceForce(0), 507007);
        ok(aclrtDestroyContext(created));

        (0..3).for_each(|_| ok(aclrtSetDevice(0)));
        ok(aclrtResetDeviceForce(0));
        assert_eq!(live("open_device"), 0);
        assert_eq!(aclrtMalloc(&mut 0, 64, 0), 107002);
        assert_eq!([aclrtResetDeviceForce(0), aclrtResetDevice(0)], [507007; 2]);
        ok(aclrtSetDevice(0));
        ok(write(malloc(1), &[1]));
    });
}

#[test]
fn a_reset_by_force_destroys_only_the_default_context() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (default, memory) = (get(|out| aclrtGetCurrentContext(out)), malloc(64));
        new_stream();
        let (created, stream) = (new_context(0), new_stream());
        ok(aclrtResetDeviceForce(0));
        assert_eq!(aclrtSetCurrentContext(default), 107000);
        assert_eq!([live("open_device"), live("stream")], [1, 1]);

        ok(aclrtMemsetAsync(memory, 64, 7, 64, stream));
        ok(aclrtSynchronizeStream(stream));
        assert_eq!(read(memory, 1).unwrap(), [7]);
        ok(aclrtFree(memory));
        ok(aclrtDestroyContext(created));
        assert_eq!(live("open_device"), 0);
    });
}

#[test]
fn failed_work_reaches_every_context_of_the_chip() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (stream, event, memory) = (kernels.hung_stream(), new_event(), malloc(64));
        ok(aclrtRecordEvent(event, stream));
        let context = get(|out| aclrtGetCurrentContext(out));
        let waiter = thread::spawn(move || {
            ok(aclrtSetCurrentContext(context));
            aclrtSynchronizeStream(stream)
        });
        pause();
        inject("fail-work=0/507901");
        assert_eq!(waiter.join().unwrap(), 507901);
        assert_eq!([is_idle(stream), is_reached(event)], [Err(507901); 2]);
        assert_eq!(kernels.launch(c"nop", &[0], stream), 507901);

        new_context(0);
        let codes = [
            aclrtCreateStream(&mut 0),
            aclrtMalloc(&mut 0, 64, 0),
            aclrtMemsetAsync(memory, 64, 0, 64, 0),
            write(memory, &[1]),
        ];
        assert_eq!(codes, [507901; 4]);
        assert!(free_memory() > 0);
        ok(aclrtFree(memory));
        ok(aclrtSetDevice(1));
        ok(write(malloc(1), &[1]));
    });
}

#[test]
fn failed_allocations_leave_other_work_alone() {
    alone(&[("NPUD_SIM_FAULTS", "aclrtCreateStream:1:fail-allocations=0/507899")], || {
        ok(aclrtSetDevice(0));
        let (memory, stream) = (malloc(64), new_stream());
        assert_eq!([aclrtMalloc(&mut 0, 64, 0), aclrtMallocAlign32(&mut 0, 64, 0)], [507899; 2]);
        ok(aclrtMemsetAsync(memory, 64, 7, 64, stream));
        ok(aclrtSynchronizeStream(stream));
        assert_eq!(read(memory, 1).unwrap(), [7]);
    });
}

#[test]
fn only_a_reset_by_force_that_closes_the_chip_cures_it() {
    alone(&[], || {
        for fault in ["fail-work=0/507015", "fail-allocations=0/507015"] {
            ok(aclrtSetDevice(0));
            inject(fault);
            ok(aclrtResetDevice(0));
            ok(aclrtSetDevice(0));
            assert_eq!(aclrtMalloc(&mut 0, 64, 0), 507015, "after a plain reset");

            let created = new_context(0);
            ok(aclrtResetDeviceForce(0));
            assert_eq!(aclrtMalloc(&mut 0, 64, 0), 507015, "while a context lives");
            ok(aclrtDestroyContext(created));

            ok(aclrtSetDevice(0));
            let memory = malloc(64);
            ok(aclrtMemsetAsync(memory, 64, 7, 64, 0));
            ok(aclrtSynchronizeStream(0));
            ok(aclrtFree(memory));
            ok(aclrtResetDevice(0));
        }
    });
}

#[test]
fn other_processes_and_their_memory_are_unaffected() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let mut exporter = Peer::start();
        let name = exporter.share_page(7);
        let view = open(&name).unwrap();
        inject("fail-work=0/507901");
        assert_eq!(read(view, 1), Err(507901));
        exporter.share_page(8);
        ok(aclrtIpcMemClose(name.as_ptr()));
        ok(aclrtResetDeviceForce(0));
        ok(aclrtSetDevice(0));
        assert_eq!(read(open(&name).unwrap(), 1).unwrap(), [7]);
    });
}

#[test]
fn a_device_of_the_wrappers_resets_by_force_only_on_request() {
    alone(&[("NPUD_SIM_FAULTS", "fail-work=0/507901")], || {
        let acl = Acl::init(npud_sim::functions()).unwrap();
        let probe = |by_force| {
            let device = Device::open(&acl, acl.devices().unwrap()[0]).unwrap();
            if by_force {
                device.reset_by_force_on_close();
            }
            Context::new(&device).unwrap().probe().err().and_then(|error| error.code())
        };
        assert_eq!([false, true, false].map(probe), [Some(507901), Some(507901), None]);
    });
}

#[test]
fn a_failure_needs_a_chip_of_the_host_and_a_code() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        for spec in ["fail-work=0", "fail-work=0/0", "fail-allocations=2/207001"] {
            assert!(inspect::inject(&host_dir(), std::process::id(), spec).is_err(), "{spec}");
        }
    });
}
