//! Return codes that the vendor's open-source runtime gave over a stand-in driver, by case id.

use std::ptr::{null, null_mut};

use crate::support::abi::*;
use crate::support::harness::{alone, on_new_thread, violating};

#[track_caller]
fn case(id: &str, code: i32, expected: i32) {
    assert_eq!(code, expected, "{id}: {:?}", message());
}

#[test]
fn init() {
    alone(&[], || {
        case("init.count_before", aclrtGetDeviceCount(&mut 0), 0);
        case("init.malloc_before", aclrtMalloc(&mut 0, 64, 0), 107002);
        case("init.finalize_first", aclFinalize(), 0);
        case("init.missing_file", aclInit(c"no.json".as_ptr()), 100003);
        case("init.ok", aclInit(null()), 0);
        case("init.twice", aclInit(null()), 100002);
        ok(aclFinalize());
        assert_eq!(aclFinalize(), 100037);
        case("init.after_finalize", aclInit(null()), 0);
        ok(aclFinalize());
        case("init.empty_path", aclInit(c"".as_ptr()), 0);
        ok(aclrtSetDevice(0));
        ok(aclFinalize());
        case("init.malloc_after_finalize", aclrtMalloc(&mut 0, 64, 0), 0);
    });
}

#[test]
fn devices() {
    alone(&[], || {
        case("dev.count_null", aclrtGetDeviceCount(null_mut()), 100000);
        case("dev.get_unset", aclrtGetDevice(&mut 0), 107002);
        case("dev.get_null", aclrtGetDevice(null_mut()), 100000);
        case("dev.reset_unset", aclrtResetDevice(0), 507007);
        case("dev.reset_bad_id", aclrtResetDevice(9999), 107001);
        case("dev.set_negative", aclrtSetDevice(-1), 107001);
        case("dev.set_huge", aclrtSetDevice(9999), 107001);
        case("dev.set_ok", aclrtSetDevice(0), 0);
        case("dev.set_twice", aclrtSetDevice(0), 0);
        ok(aclrtResetDevice(0));
        case("dev.reset_refcount", aclrtFree(malloc(64)), 0);
        case("dev.reset_ok", aclrtResetDevice(0), 0);
        assert_eq!(aclrtGetDevice(&mut 0), 107002);
    });
}

#[test]
fn contexts() {
    // Another thread destroys this one's context, which is all that keeps the chip open.
    violating(&["context-held"], &[], || {
        let current = || aclrtGetCurrentContext(&mut 0);
        case("ctx.get_none", current(), 107002);
        case("ctx.create_null", aclrtCreateContext(null_mut(), 0), 100000);
        case("ctx.create_bad_dev", aclrtCreateContext(&mut 0, 2), 107001);
        case("ctx.set_null", aclrtSetCurrentContext(0), 100000);
        case("ctx.set_bogus", aclrtSetCurrentContext(address(&[0; 64])), 107000);
        case("ctx.destroy_null", aclrtDestroyContext(0), 100000);

        let context = new_context(0);
        assert_eq!(get(|out| aclrtGetCurrentContext(out)), context, "ctx.create_becomes_current");
        case("ctx.get_other_thread", on_new_thread(current), 107002);
        case("ctx.destroy_other_thread", on_new_thread(|| aclrtDestroyContext(context)), 0);

        ok(aclrtSetDevice(0));
        assert_eq!(aclrtDestroyContext(get(|out| aclrtGetCurrentContext(out))), 107002);
        let context = new_context(0);
        new_stream();
        case("ctx.destroy_with_stream", aclrtDestroyContext(context), 0);
        case("ctx.destroy_twice", aclrtDestroyContext(context), 107002);
        case("ctx.get_after_destroy", current(), 107002);
        ok(aclrtResetDevice(0));
    });
}

#[test]
fn streams_and_events() {
    alone(&[], || {
        case("stream.create_no_ctx", aclrtCreateStream(&mut 0), 107002);
        case("stream.sync_null_no_ctx", aclrtSynchronizeStream(0), 107002);
        case("event.create_no_ctx", aclrtCreateEventExWithFlag(&mut 0, 8), 107002);
        ok(aclrtSetDevice(0));
        case("stream.create_null", aclrtCreateStream(null_mut()), 100000);
        let (stream, event) = (new_stream(), new_event());
        case("stream.sync_ok", aclrtSynchronizeStream(stream), 0);
        case("stream.sync_null", aclrtSynchronizeStream(0), 0);
        case("stream.sync_other_thread", on_new_thread(|| aclrtSynchronizeStream(stream)), 107002);
        case("stream.sync_bogus", aclrtSynchronizeStream(address(&[0; 64])), 107017);
        // The real runtime crashes on this one.
        case("stream.sync_small_integer", aclrtSynchronizeStream(0x1234), 107017);
        assert_eq!(aclrtSynchronizeStream(event), 107017);
        case("stream.destroy_null", aclrtDestroyStream(0), 100000);
        case("stream.destroy_other_thread", on_new_thread(|| aclrtDestroyStream(stream)), 107002);
        case("stream.destroy_ok", aclrtDestroyStream(stream), 0);
        case("stream.destroy_twice", aclrtDestroyStream(stream), 107017);
        case("stream.sync_destroyed", aclrtSynchronizeStream(stream), 107017);

        case("event.record_null", aclrtRecordEvent(0, 0), 100000);
        case("event.elapsed_unrecorded", aclrtEventElapsedTime(&mut 0.0, event, event), 507000);
        ok(aclrtDestroyEvent(event));
        case("event.destroy_twice", aclrtDestroyEvent(event), 107017);
    });
}

#[test]
fn memory_and_copies() {
    alone(&[], || {
        let mut buffer = [0_u8; 128];
        let host = buffer.as_mut_ptr().expose_provenance();
        case("mem.malloc_no_ctx", aclrtMalloc(&mut 0, 64, 0), 107002);
        case("mem.host_no_ctx", aclrtMallocHost(&mut 0, 64), 107002);
        case("copy.no_ctx", aclrtMemcpy(host, 8, host + 8, 8, 0), 107002);
        ok(aclrtSetDevice(0));
        case("mem.malloc_null", aclrtMalloc(null_mut(), 64, 0), 100000);
        case("mem.malloc_zero", aclrtMalloc(&mut 0, 0, 0), 100000);
        case("mem.malloc_too_big", aclrtMalloc(&mut 0, 1 << 40, 0), 207001);
        case("mem.malloc_bad_policy", aclrtMalloc(&mut 0, 64, 99), 0);
        case("mem.malloc_other_thread", on_new_thread(|| aclrtMalloc(&mut 0, 64, 0)), 107002);
        case("mem.free_null", aclrtFree(0), 100000);
        case("mem.freehost_null", aclrtFreeHost(0), 100000);
        case("mem.info_null", aclrtGetMemInfo(1, null_mut(), null_mut()), 100000);
        case("mem.info_bad_attr", aclrtGetMemInfo(99, &mut 0, &mut 0), 107016);

        let device = malloc(64);
        case("copy.null_dst", aclrtMemcpy(0, 64, host, 64, 1), 100000);
        case("copy.null_src", aclrtMemcpy(device, 64, 0, 64, 1), 100000);
        case("copy.count_zero", aclrtMemcpy(device, 64, host, 0, 1), 0);
        case("copy.destmax_short", aclrtMemcpy(device, 32, host, 64, 1), 107000);
        case("copy.bad_kind", aclrtMemcpy(device, 64, host, 64, 99), 100000);
        case("copy.wrong_direction", aclrtMemcpy(device, 64, host, 64, 2), 0);
        case("copy.past_end", aclrtMemcpy(device, 128, host, 128, 1), 107000);
        case("copy.other_thread", on_new_thread(|| write(device, &[1])), 107002);
        case("copy.async_destmax_short", aclrtMemcpyAsync(device, 32, host, 64, 1, 0), 107000);
        case("copy.async_count_zero", aclrtMemcpyAsync(device, 64, host, 0, 1, 0), 0);
        case("copy.memset_short", aclrtMemset(device, 32, 0, 64), 107000);
        case("copy.memset_zero", aclrtMemset(device, 64, 0, 0), 0);
        case("copy.memset_null", aclrtMemset(0, 64, 0, 64), 100000);
        assert_eq!(aclrtMemcpyAsync(host, 8, host + 8, 8, 0, 0), 207000);
        assert_eq!(aclrtMemcpyAsync(device, 8, host, 8, 2, 0), 107000);

        case("mem.free_interior", aclrtFree(device + 32), 107000);
        case("mem.free_other_thread", on_new_thread(|| aclrtFree(device)), 0);
        case("mem.free_twice", aclrtFree(device), 107000);
    });
}

#[test]
fn ipc_arguments() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let page = pages(4096);
        let mut buffer = [0; 65];
        let name = buffer.as_mut_ptr();
        case("ipc.name_64", rtIpcSetMemoryName(page, 4096, name, 64), 107000);
        case("ipc.name_len_zero", rtIpcSetMemoryName(page, 4096, name, 0), 107000);
        case("ipc.name_null", rtIpcSetMemoryName(page, 4096, null_mut(), 65), 107000);
        case("ipc.ptr_null", rtIpcSetMemoryName(0, 4096, name, 65), 107000);
        case("ipc.key_64", aclrtIpcMemGetExportKey(page, 4096, name, 64, 0), 107000);
        case("ipc.key_bad_flags", aclrtIpcMemGetExportKey(page, 4096, name, 65, 99), 107000);
        case("ipc.name_ok", rtIpcSetMemoryName(page, 4096, name, 65), 0);
        case("ipc.open_null", rtIpcOpenMemory(&mut 0, null()), 107000);
        case("ipc.close_null", rtIpcCloseMemory(0), 107000);
        case("ipc.pid_count_zero", rtSetIpcMemPid(name, &1, 0), 107000);
        case("ipc.destroy_ok", rtIpcDestroyMemoryName(name), 0);
    });
}

const ELF: u32 = 0x4355_4245;
const PLAIN: u32 = 0xABCE_ED50;
const GARBAGE: &[u8] = &[0x5A; 4096];

fn register(magic: u32, object: &[u8], out: *mut Ptr) -> i32 {
    rtDevBinaryRegister(&DevBinary(magic, 0, object.as_ptr(), object.len() as u64), out)
}

#[test]
fn rt_binaries() {
    alone(&[], || {
        let object = npud_sim::kernel_object();
        let half = &object[..object.len() / 2];
        case("rtbin.no_ctx", register(ELF, &object, &mut 0), 0);
        ok(aclrtSetDevice(0));
        case("rtbin.null", rtDevBinaryRegister(null(), &mut 0), 107000);
        case(
            "rtbin.null_data",
            rtDevBinaryRegister(&DevBinary(ELF, 0, null(), 64), &mut 0),
            107000,
        );
        case("rtbin.length_zero", register(ELF, &object[..0], &mut 0), 107000);
        case("rtbin.bad_magic", register(0x1234, &object, &mut 0), 107000);
        case("rtbin.garbage", register(ELF, GARBAGE, &mut 0), 107000);
        case("rtbin.garbage_plain", register(PLAIN, GARBAGE, &mut 0), 0);
        case("rtbin.truncated", register(ELF, half, &mut 0), 107000);
        case("rtbin.length_understated", register(ELF, &object[..64], &mut 0), 107000);
        case("rtbin.no_elf_ident", register(ELF, &[&[0; 4], &object[4..]].concat(), &mut 0), 0);
        let for_x86 = [&object[..18], &[62, 0], &object[20..]].concat();
        case("rtbin.wrong_machine", register(ELF, &for_x86, &mut 0), 0);
        case("rtbin.unregister_null", rtDevBinaryUnRegister(0), 107000);

        let binary = get(|out| register(ELF, &object, out));
        let (nop, unknown) = (c"nop".as_ptr(), c"unknown".as_ptr());
        case("rtfn.ok", rtFunctionRegister(binary, 1, unknown, nop, 0), 0);
        case("rtfn.twice", rtFunctionRegister(binary, 1, nop, nop, 0), 507028);
        case("rtfn.unknown", rtFunctionRegister(binary, 2, unknown, unknown, 0), 507000);
        case("rtfn.by_name_unknown", rtGetFunctionByName(nop, &mut 0), 507027);
        assert_eq!(get(|out| rtGetFunctionByName(unknown, out)), 1);
        case("rtfn.null_handle", rtFunctionRegister(0, 2, nop, nop, 0), 107000);

        let words = [0_u64];
        let (args, stream) = (address(&words), new_stream());
        case("rtlaunch.ok", rtKernelLaunch(1, 1, args, 8, 0, stream), 0);
        case("rtlaunch.null_stream", rtKernelLaunch(1, 1, args, 8, 0, 0), 0);
        ok(aclrtSynchronizeStream(0));
        case("rtlaunch.blockdim_zero", rtKernelLaunch(1, 0, args, 8, 0, stream), 107000);
        case("rtlaunch.blockdim_65535", rtKernelLaunch(1, 65535, args, 8, 0, stream), 0);
        case("rtlaunch.blockdim_65536", rtKernelLaunch(1, 65536, args, 8, 0, stream), 107000);
        case("rtlaunch.null_args", rtKernelLaunch(1, 1, 0, 0, 0, stream), 107000);
        case("rtlaunch.args_size_zero", rtKernelLaunch(1, 1, args, 0, 0, stream), 107000);
        case("rtlaunch.unregistered", rtKernelLaunch(2, 1, args, 8, 0, stream), 507000);
        new_context(0);
        case("rtlaunch.other_ctx", rtKernelLaunch(1, 1, args, 8, 0, stream), 107003);
        ok(aclrtSetDevice(0));
        ok(aclrtSynchronizeStream(stream));
        ok(rtDevBinaryUnRegister(binary));
        case("rtbin.unregister_twice", rtDevBinaryUnRegister(binary), 107017);
        case("rtlaunch.after_unregister", rtKernelLaunch(1, 1, args, 8, 0, stream), 507000);
    });
}

#[test]
fn acl_binaries() {
    alone(&[], || {
        let object = npud_sim::kernel_object_naming(&["nop", "Op_0f_1"]);
        let with_magic = |magic| {
            let option = [2, magic, 0, 0, 0];
            aclrtBinaryLoadFromData(object.as_ptr(), object.len(), &LoadOptions(&option, 1), &mut 0)
        };
        assert!(load(&object).is_ok(), "aclbin.no_ctx");
        ok(aclrtSetDevice(0));
        case("aclbin.ok", with_magic(ELF), 0);
        case("aclbin.bad_magic", with_magic(0x1234), 107000);
        case("aclbin.null", aclrtBinaryLoadFromData(null(), 64, null(), &mut 0), 100000);
        assert_eq!(load(&object[..0]), Err(107000), "aclbin.length_zero");
        assert_eq!(load(GARBAGE), Err(107000), "aclbin.garbage");
        assert_eq!(load(&object[..object.len() / 2]), Err(107000), "aclbin.truncated");

        let binary = load(&object).unwrap();
        let find = |name: &std::ffi::CStr| aclrtBinaryGetFunction(binary, name.as_ptr(), &mut 0);
        case("aclfn.by_symbol", find(c"Op_0f_1"), 0);
        case("aclfn.by_json_name", find(c"Op_0f"), 107000);
        case("aclfn.unknown", find(c"unknown"), 107000);

        let words = [0_u64];
        let (nop, args, stream) = (Kernels(binary).function(c"nop"), address(&words), new_stream());
        let launch = |function, blocks, args| {
            aclrtLaunchKernelWithHostArgs(function, blocks, stream, 0, args, 8, 0, 0)
        };
        case("acllaunch.host_args", launch(nop, 1, args), 0);
        case("acllaunch.blockdim_zero", launch(nop, 0, args), 107000);
        case("acllaunch.null_func", launch(0, 1, args), 100000);
        case("acllaunch.null_args", launch(nop, 1, 0), 100000);
        new_context(0);
        case("acllaunch.other_ctx", launch(nop, 1, args), 107003);
        ok(aclrtSetDevice(0));
        ok(aclrtSynchronizeStream(stream));
        ok(aclrtBinaryUnLoad(binary));
        case("aclbin.unload_twice", aclrtBinaryUnLoad(binary), 107017);
        assert_eq!(launch(nop, 1, args), 107017);
    });
}
