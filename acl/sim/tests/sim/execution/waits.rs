//! Waits of the host with timeouts, and waits of one stream for another.

use crate::support::framework_abi::*;
use crate::support::harness::{alone, pause, violating};

/// A stream that is blocked until the returned function is called.
fn gated_stream() -> (Ptr, impl Fn()) {
    let (stream, word) = (new_stream(), malloc(8));
    ok(write(word, &[0; 8]));
    ok(aclrtValueWait(word, 1, 1, stream));
    (stream, move || ok(write(word, &[1])))
}

fn is_blocked(stream: Ptr) -> bool {
    aclrtSynchronizeStreamWithTimeout(stream, 10) == 507046
}

#[test]
fn timeouts_end_a_wait_and_leave_the_work_queued() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let ((stream, open), event) = (gated_stream(), new_event());
        ok(aclrtSynchronizeEvent(event));
        ok(aclrtRecordEvent(event, stream));
        let waits = |millis| {
            [
                aclrtSynchronizeStreamWithTimeout(stream, millis),
                aclrtSynchronizeDeviceWithTimeout(millis),
                aclrtSynchronizeEventWithTimeout(event, millis),
            ]
        };
        assert_eq!(waits(1), [507046, 507046, 507047]);
        assert_eq!([0, -2].map(waits), [[107000; 3]; 2]);
        ok(aclrtSynchronizeStream(0));
        open();
        assert_eq!(waits(-1), [0; 3]);
        assert_eq!(aclrtSynchronizeEvent(0), 100000);
    });
}

#[test]
fn a_device_wait_covers_the_current_context_and_reports_its_fault() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let other = kernels.hung_stream();
        new_context(0);
        let stream = new_stream();
        ok(kernels.launch(c"sleep_us", &[5000], 0));
        ok(kernels.launch(c"fault", &[0], stream));
        assert_eq!(aclrtSynchronizeDevice(), 507015);
        assert_eq!([0, stream, other].map(is_idle), [Ok(true), Ok(true), Ok(false)]);
        ok(aclrtSynchronizeDevice());
    });
}

#[test]
fn an_event_wait_ends_when_its_stream_halts() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let ((stream, open), event) = (gated_stream(), new_event());
        ok(aclrtSetStreamFailureMode(stream, 1));
        ok(kernels.launch(c"fault", &[0], stream));
        ok(aclrtRecordEvent(event, stream));
        open();
        assert_eq!(aclrtSynchronizeEvent(event), 507015);
    });
}

#[test]
fn a_stream_waits_for_the_record_that_was_latest_at_the_call() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        for event in
            [get(|out| aclrtCreateEvent(out)), get(|out| aclrtCreateEventExWithFlag(out, 9))]
        {
            let ((first, open), second) = (gated_stream(), new_stream());
            ok(aclrtRecordEvent(event, first));
            ok(aclrtStreamWaitEvent(second, event));
            ok(aclrtRecordEvent(event, 0));
            ok(aclrtSynchronizeEvent(event));
            assert!(is_blocked(second));
            let before = get(|out| aclrtEventGetTimestamp(event, out));
            open();
            ok(aclrtRecordEvent(event, second));
            ok(aclrtSynchronizeStream(second));
            assert!(get(|out| aclrtEventGetTimestamp(event, out)) > before);
        }
    });
}

#[test]
fn the_kind_of_an_event_decides_what_a_wait_and_a_reset_do() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (stream, plain) = (new_stream(), get(|out| aclrtCreateEvent(out)));
        let ex = get(|out| aclrtCreateEventExWithFlag(out, 1));
        assert_eq!([plain, ex].map(is_reached), [Ok(false), Ok(true)]);
        assert_eq!(aclrtStreamWaitEvent(stream, plain), 107000);
        ok(aclrtStreamWaitEvent(stream, ex));
        ok(aclrtSynchronizeStream(stream));
        assert_eq!(aclrtStreamWaitEvent(stream, new_event()), 207000);
        assert_eq!(aclrtResetEvent(ex, stream), 207000);
        assert_eq!(aclrtCreateEventWithFlag(&mut 0, 0x1000), 107000);

        let sync = get(|out| aclrtCreateEventWithFlag(out, 1));
        for _ in 0..2 {
            ok(aclrtStreamWaitEvent(stream, sync));
            assert!(is_blocked(stream));
            ok(aclrtRecordEvent(sync, 0));
            ok(aclrtResetEvent(sync, stream));
            ok(aclrtSynchronizeStream(stream));
        }
        new_context(0);
        assert_eq!(aclrtStreamWaitEvent(stream, ex), 107003);
    });
}

#[test]
fn each_record_of_a_notify_ends_one_wait() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (stream, notify) = (new_stream(), get(|out| aclrtCreateNotify(out, 0)));
        ok(aclrtWaitAndResetNotify(notify, stream, 0));
        assert!(is_blocked(stream));
        ok(aclrtRecordNotify(notify, 0));
        ok(aclrtSynchronizeStream(stream));
        ok(aclrtWaitAndResetNotify(notify, stream, 1));
        assert_eq!(aclrtSynchronizeStream(stream), 107019);
        ok(aclrtDestroyNotify(notify));
        assert_eq!(aclrtRecordNotify(notify, 0), 107017);
        assert_eq!(aclrtCreateNotify(&mut 0, 2), 107000);
    });
}

#[test]
fn a_value_wait_ends_when_its_comparison_holds() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (stream, word) = (new_stream(), malloc(16));
        for (kind, value, blocks, passes) in [
            (0, 5, 4, 6),
            (0, u64::MAX, u64::MAX - 1, 0),
            (1, 5, 6, 5),
            (2, 6, 1, 2),
            (3, 1, !1, 0),
        ] {
            ok(write(word, &u64::to_le_bytes(blocks)));
            ok(aclrtValueWait(word, value, kind, stream));
            assert!(is_blocked(stream), "{kind}");
            ok(aclrtValueWrite(word, passes, 0, 0));
            ok(aclrtSynchronizeStream(stream));
        }
        assert_eq!(aclrtValueWait(word, 0, 4, stream), 107000);
        assert_eq!(aclrtValueWrite(word, 0, 1, stream), 107000);
        assert_eq!(
            [word + 4, word + 16, pinned(8)].map(|at| aclrtValueWrite(at, 0, 0, 0)),
            [107000; 3]
        );
    });
}

#[test]
fn freeing_a_word_under_a_wait_is_a_violation() {
    violating(&["free-in-use"], &[], || {
        ok(aclrtSetDevice(0));
        let word = malloc(8);
        ok(aclrtValueWait(word, 0, 1, 0));
        ok(aclrtFree(word));
        assert_eq!(aclrtSynchronizeStream(0), 507013);
    });
}

#[test]
fn a_wait_for_the_device_fails_if_a_reset_drops_the_work() {
    violating(&["leak: 1 memory"], &[], || {
        ok(aclrtSetDevice(0));
        let context = get(|out| aclrtGetCurrentContext(out));
        ok(aclrtValueWait(malloc(8), 1, 1, 0));
        let waiter = std::thread::spawn(move || {
            // If this thread is late, the context is gone already, and the code is the same.
            aclrtSetCurrentContext(context);
            aclrtSynchronizeDevice()
        });
        pause();
        ok(aclrtResetDeviceForce(0));
        assert_eq!(waiter.join().unwrap(), 107002);
    });
}
