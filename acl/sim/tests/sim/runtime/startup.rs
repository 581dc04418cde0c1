//! `aclInit`'s file, the default device, and which context a thread has after a reset.

use std::fs;
use std::ptr::null;
use std::sync::Barrier;
use std::thread;

use crate::support::framework_abi::*;
use crate::support::harness::{alone, live, on_new_thread, violating};

fn init_with(text: &str) -> i32 {
    fs::write("acl.json", text).unwrap();
    aclInit(c"acl.json".as_ptr())
}

fn init_with_default(device: &str) -> i32 {
    init_with(&format!(r#"{{"defaultDevice": {{"default_device": {device}}}}}"#))
}

#[test]
fn a_thread_with_no_context_gets_the_default_device() {
    alone(&[], || {
        ok(init_with_default(r#""1""#));
        assert_eq!(get(|out| aclrtGetDevice(out)), 1);
        assert_eq!(aclrtGetCurrentContext(&mut 0), 107002);
        assert_eq!(get(|out| aclrtGetPrimaryCtxState(1, 0, out)), 0);
        let memory = malloc(64);
        assert_eq!(get(|out| aclrtGetPrimaryCtxState(1, 0, out)), 1);
        on_new_thread(|| ok(write(memory, b"seen")));
        ok(aclrtResetDeviceForce(1));
        assert_eq!(live("open_device"), 0);
        malloc(64);
        new_stream();
        ok(aclFinalize());
        assert_eq!([live("memory"), live("stream")], [1, 1]);
        assert_eq!(on_new_thread(|| aclrtMalloc(&mut 0, 64, 0)), 107002);
    });
}

#[test]
fn only_the_first_file_counts() {
    alone(&[], || {
        ok(aclInit(null()));
        assert_eq!(init_with_default(r#""0""#), 100002);
        assert_eq!(aclrtMalloc(&mut 0, 64, 0), 107002);
    });
}

#[test]
fn a_file_with_no_default_device_does_not_excuse_leaks() {
    violating(&["leak: 1 memory"], &[], || {
        ok(init_with("{}"));
        ok(aclrtSetDevice(0));
        malloc(64);
        ok(aclFinalize());
    });
}

#[test]
fn a_bad_file_leaves_cann_uninitialized() {
    alone(&[], || {
        assert_eq!(init_with("not JSON"), 100006);
        assert_eq!(init_with_default(r#""63""#), 107001);
        for bad in ["0", r#""-1""#, r#""01""#] {
            assert_eq!(init_with_default(bad), 500001);
            assert!(message().unwrap().contains("default_device"));
        }
        ok(init_with(""));
    });
}

#[test]
fn a_thread_that_set_a_device_follows_it_over_a_reset() {
    alone(&[], || {
        let turn = Barrier::new(2);
        thread::scope(|scope| {
            let other = scope.spawn(|| {
                let set = aclrtSetDevice(0);
                turn.wait();
                turn.wait();
                [set, aclrtCreateStream(&mut 0)]
            });
            turn.wait();
            let codes = [aclrtResetDeviceForce(0), aclrtSetDevice(0)];
            turn.wait();
            assert_eq!([codes, other.join().unwrap()], [[0, 0]; 2]);
        });
    });
}
