//! The differences between CANN 8.5 and 9.1.

use crate::support::framework_abi::*;
use crate::support::harness::alone;

const OLD: &[(&str, &str)] = &[("NPUD_SIM_CANN", "8.5")];

fn destroyed_context() -> Ptr {
    ok(aclrtSetDevice(0));
    let context = new_context(0);
    ok(aclrtDestroyContext(context));
    ok(aclrtSetDevice(0));
    context
}

fn launch_with_attribute(id: u32) -> i32 {
    let (nop, args) = (Kernels::on_device_0().function(c"nop"), [0_u64]);
    let attribute = [id, 0, 0, 0, 0];
    let config = [LaunchConfig(&attribute, 1)];
    aclrtLaunchKernelWithHostArgs(nop, 1, 0, address(&config), address(&args), 8, 0, 0)
}

#[test]
fn cann_9_1_refuses_a_destroyed_context_at_once() {
    alone(&[], || {
        assert_eq!(aclrtSetCurrentContext(destroyed_context()), 107000);
        ok(aclrtCreateStream(&mut 0));
        ok(launch_with_attribute(9));
        assert_eq!(aclrtMalloc(&mut 0, usize::MAX, 0), 100000);
        assert_eq!(aclrtMallocAlign32(&mut 0, usize::MAX - 31, 0), 100000);
        assert_eq!(aclrtMallocAlign32(&mut 0, usize::MAX - 32, 0), 207001);
    });
}

#[test]
fn cann_8_5_refuses_a_destroyed_context_at_its_use() {
    alone(OLD, || {
        ok(aclrtSetCurrentContext(destroyed_context()));
        assert_eq!(aclrtCreateStream(&mut 0), 107002);
    });
}

#[test]
fn cann_8_5_lacks_what_came_later() {
    alone(OLD, || {
        ok(launch_with_attribute(8));
        assert_eq!(launch_with_attribute(9), 107000);
        assert!(npud_sim::symbol("aclrtMemGetAddressRange").is_none());
        assert!(npud_sim::symbol("aclrtIpcMemImportByKey").is_some());
        let memory = malloc(128);
        assert_eq!(aclrtMemGetAddressRange(memory, &mut 0, &mut 0), 207000);
        assert_eq!(aclrtMemcpy2dAsync(memory, 8, memory + 64, 8, 8, 2, 3, 0), 100000);
        assert_eq!(aclrtMemcpy2d(memory, 8, pinned(64), 8, 0, 2, 1), 100000);
        assert_eq!(get(|out| aclsysGetVersionNum(c"runtime".as_ptr(), out)), 80_500_000);
        assert_eq!(get(|out| aclrtGetVersion(&mut 0, out, &mut 0)), 16);
    });
}
