//! Last errors, versions, options, and the functions that are not modelled.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Mutex;

use crate::support::framework_abi::*;
use crate::support::harness::{alone, on_new_thread};

#[test]
fn a_thread_keeps_its_last_error_until_it_takes_it() {
    alone(&[], || {
        assert_eq!(aclrtSetDevice(63), 107001);
        assert_eq!(get(|out| aclrtGetRunMode(out)), 1);
        // An error of the acl layer does not reach the runtime.
        assert_eq!(aclrtGetRunMode(null_mut()), 100000);
        assert_eq!(on_new_thread(|| aclrtPeekAtLastError(0)), 0);
        assert_eq!(aclrtGetLastError(1), 100000);
        assert_eq!([aclrtPeekAtLastError(0), aclrtGetLastError(0)], [107001; 2]);
        assert_eq!(aclrtPeekAtLastError(0), 0);
    });
}

#[test]
fn versions_and_properties() {
    alone(&[], || {
        let text = |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap().to_owned();
        let (mut version, mut short) = ([0xFF; 512], [0xFF; 128]);
        ok(aclsysGetCANNVersion(0, &mut version));
        assert_eq!([0, 128, 192].map(|at| text(&version[at..])), [c"9.1.0", c"9", c"1"]);
        assert_eq!(aclsysGetCANNVersion(8, &mut version), 100000);
        ok(aclsysGetVersionStr(c"driver".as_ptr(), &mut short));
        assert_eq!(text(&short), c"25.5.0");
        assert_eq!(aclsysGetVersionStr(c"other".as_ptr(), &mut short), 100003);

        assert_eq!(get(|out| aclrtGetDeviceInfo(0, 301, out)), 64 << 30);
        assert_eq!(aclrtGetDeviceInfo(0, 999, &mut 0), 107000);
        let fits = |name: &CStr| attempt(|out| aclrtCheckArchCompatibility(name.as_ptr(), out));
        assert_eq!(
            [c"Ascend910_9391", c"Ascend310P3", c"x"].map(fits),
            [Ok(1), Ok(0), Err(107000)]
        );

        ok(aclrtSetDevice(1));
        let location = |at| get(|out| aclrtPointerGetAttributes(at, out))[..2].to_vec();
        assert_eq!([malloc(8), pinned(8), address(&short)].map(location), [[1, 1], [0, 0], [0, 2]]);
    });
}

#[test]
fn options_are_checked_and_kept() {
    alone(&[("NPUD_SIM_SOC", "310P")], || {
        assert_eq!(get(|out| aclrtGetSysParamOpt(0, out)), 0);
        ok(aclrtSetSysParamOpt(0, 1));
        assert_eq!(get(|out| aclrtGetSysParamOpt(0, out)), 1);
        assert_eq!([aclrtSetSysParamOpt(9, 1), aclrtSetSysParamOpt(0, 2)], [100000, 107000]);
        let kernels = Kernels::on_device_0();
        assert_eq!(aclrtCtxGetSysParamOpt(0, &mut 0), 107021);
        ok(aclrtCtxSetSysParamOpt(0, 1));
        assert_eq!(get(|out| aclrtCtxGetSysParamOpt(0, out)), 1);
        assert_eq!([0, 1, 2].map(|mode| aclrtSetDeviceSatMode(mode)), [0, 207000, 107000]);
        assert_eq!(get(|out| aclrtGetDeviceSatMode(out)), 0);

        assert_eq!(aclrtSetDeviceResLimit(0, 0, 9), 107000);
        ok(aclrtSetDeviceResLimit(0, 0, 2));
        assert_eq!(get(|out| aclrtGetResInCurrentThread(0, out)), 2);
        ok(aclrtResetDeviceResLimit(0));
        assert_eq!(get(|out| aclrtGetResInCurrentThread(0, out)), 8);

        ok(aclrtSetOpExecuteTimeOutWithMs(1));
        assert_eq!(aclrtSynchronizeStream(kernels.hung_stream()), 507014);
    });
}

#[test]
fn streams_describe_themselves() {
    static SEEN: Mutex<Vec<(Ptr, u32, usize)>> = Mutex::new(Vec::new());
    extern "C" fn note(stream: Ptr, state: u32, argument: usize) {
        SEEN.lock().unwrap().push((stream, state, argument));
    }
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        ok(aclrtRegStreamStateCallback(c"test".as_ptr(), Some(note), 7));
        let stream = get(|out| aclrtCreateStreamWithConfig(out, 99, 3));
        assert_eq!(get(|out| aclrtStreamGetFlags(stream, out)), 3);
        assert_eq!(get(|out| aclrtStreamGetPriority(stream, out)), 7);
        ok(aclrtDestroyStream(stream));
        ok(aclrtRegStreamStateCallback(c"test".as_ptr(), None, 0));
        new_stream();
        assert_eq!(*SEEN.lock().unwrap(), [(stream, 1, 7), (stream, 2, 7)]);

        let default = get(|out| aclrtCtxGetCurrentDefaultStream(out));
        ok(kernels.launch(c"hang", &[0], default));
        assert_eq!(is_idle(0), Ok(false));
        assert_eq!(aclrtDestroyStream(default), 107000);
    });
}

#[test]
fn a_binary_loads_from_a_file() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let load = |path: &CStr| attempt(|out| aclrtBinaryLoadFromFile(path.as_ptr(), 0, out));
        std::fs::write("k.o", npud_sim::kernel_object_naming(&["nop", "Op_0f_12"])).unwrap();
        std::fs::write("bad.o", "text").unwrap();
        assert_eq!([c"none.o", c"bad.o", c"."].map(load), [Err(107000); 3]);
        let kernels = Kernels(load(c"k.o").unwrap());
        ok(kernels.launch(c"nop", &[0], 0));
        let by_key = |key| attempt(|out| aclrtBinaryGetFunctionByEntry(kernels.0, key, out));
        assert_eq!([12, 2].map(by_key), [Ok(kernels.function(c"Op_0f_12")), Err(107000)]);
    });
}

#[test]
fn a_function_that_is_not_modelled_fails_by_name() {
    alone(&[], || {
        assert_eq!(aclrtProcessReport(1), 200001);
        assert!(message().unwrap().starts_with("aclrtProcessReport: "));
        assert_eq!(aclopCreateAttr(), 0);
        assert!(message().unwrap().starts_with("aclopCreateAttr: "));
        assert_eq!(HcclGetRootInfo(0), 5);
        assert!(message().unwrap().starts_with("HcclGetRootInfo: "));
        assert_eq!(aclopCompileAndExecute(c"MatMul".as_ptr()), 200001);
        assert!(message().unwrap().ends_with("the operator MatMul"));
    });
}

#[test]
fn halves_round_to_the_nearest_and_to_even() {
    for half in 0..0x7BFF {
        let (low, high) = (aclFloat16ToFloat(half), aclFloat16ToFloat(half + 1));
        assert_eq!(aclFloatToFloat16(-low), half | 0x8000);
        assert_eq!(aclFloatToFloat16(low.midpoint(high)), half.next_multiple_of(2));
    }
    assert_eq!(
        [1.625, 65519.0, 65520.0, f32::MAX].map(|it| aclFloatToFloat16(it)),
        [0x3E80, 0x7BFF, 0x7C00, 0x7C00]
    );
    assert!(aclFloat16ToFloat(aclFloatToFloat16(f32::NAN)).is_nan());
}
