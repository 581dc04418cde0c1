//! The profiler, and its markers.

use std::fs;

use crate::support::abi::*;
use crate::support::harness::{alone, home, live, violating};

#[test]
fn a_marker_is_a_task_on_its_stream() {
    alone(&[], || {
        let hung = Kernels::on_device_0().hung_stream();
        let data = [0_u8; 19];
        let trace = |len, stream| aclrtProfTrace(address(&data), len, stream);
        assert_eq!([trace(19, 0), trace(0, 0), aclrtProfTrace(0, 18, 0)], [107000, 107000, 100000]);
        ok(trace(18, hung));
        ok(trace(18, 0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(live("prof_trace"), 1);
    });
}

#[test]
fn the_calls_have_an_order_and_stop_writes_a_report() {
    violating(&["leak: 1 profiler_config"], &[], || {
        let init = || aclprofInit(c"results".as_ptr().cast(), 7);
        let create = |device: u32, data_types| aclprofCreateConfig(&device, 1, 1, 0, data_types);
        let (config, other) = (create(0, 0x107), create(0, 1));
        assert_eq!(create(2, 1), 0);
        assert_eq!([aclprofStart(config), aclprofStop(config), aclprofFinalize()], [100043; 3]);
        assert_eq!(aclprofInit(c"results".as_ptr().cast(), 6), 100000);
        assert_eq!([init(), init(), aclprofStop(config)], [0, 100002, 100043]);
        assert_eq!([aclprofStart(config), aclprofStart(config)], [0, 100042]);
        assert_eq!([aclprofStop(other), aclprofStop(config)], [100010, 0]);
        let report = format!("results/PROF_{}_1/simulated.txt", std::process::id());
        assert!(fs::read_to_string(home().join(report)).unwrap().contains("no measurements"));
        assert_eq!(live("profiler"), 1);
        ok(aclprofFinalize());
        assert_eq!(live("profiler"), 0);
        assert_eq!([aclprofDestroyConfig(config), aclprofDestroyConfig(config)], [0, 100000]);
        ok(aclFinalize());
    });
}
