//! Each kind of violation and leak.

use crate::support::abi::*;
use crate::support::harness::{on_new_thread, violating};

#[test]
fn frees_under_queued_work() {
    let expected = [
        "free-in-use: device memory",
        "free-in-use: pinned memory",
        "free-in-use: device memory",
        "free-in-use: the import",
    ];
    violating(&expected, &[], || {
        let kernels = Kernels::on_device_0();
        let stream = kernels.hung_stream();
        let (copied, host, argument, unused) = (malloc(64), pinned(64), malloc(64), malloc(64));
        let import = open(&export_with(1, pages(4096), 4096).unwrap()).unwrap();
        ok(copy_async(copied, host, 64, stream));
        ok(kernels.launch(c"add_f32", &[argument + 4, import, import, 1], stream));
        ok(aclrtFree(unused));
        ok(aclrtFree(copied));
        ok(aclrtFreeHost(host));
        ok(aclrtFree(argument));
        ok(rtIpcCloseMemory(import));
    });
}

#[test]
fn unloads_and_launches() {
    violating(&["block-count", "unload-in-use", "unload-context"], &[], || {
        let (kernels, other) = (Kernels::on_device_0(), Kernels::on_device_0());
        let (nop, stream, args) = (kernels.function(c"nop"), kernels.hung_stream(), [0_u64]);
        ok(aclrtLaunchKernelWithHostArgs(nop, 65536, stream, 0, address(&args), 8, 0, 0));
        ok(aclrtBinaryUnLoad(kernels.0));
        new_context(0);
        ok(aclrtBinaryUnLoad(other.0));
    });
}

#[test]
fn copies_and_fills() {
    let expected = ["unaligned-copy", "unaligned-copy", "overlapping-copy", "foreign-memset"];
    violating(&expected, &[], || {
        ok(aclrtSetDevice(0));
        let (a, b, host) = (malloc(256), malloc(256), [1_u8; 8]);
        ok(copy_async(a + 64, b + 128, 3, 0));
        ok(copy_async(a + 1, pinned(8) + 1, 3, 0));
        ok(copy_async(a + 32, b, 64, 0));
        ok(copy_async(a, b + 4, 64, 0));
        ok(copy_async(a, a + 64, 128, 0));
        ok(aclrtMemset(pinned(8), 8, 0, 8));
        assert_eq!(aclrtMemset(address(&host), 8, 0, 8), 107000);
    });
}

#[test]
fn a_free_before_the_name_is_destroyed() {
    violating(&["double-export", "free-while-named", "free-while-named"], &[], || {
        ok(aclrtSetDevice(0));
        let (small, large) = (pages(4096), pages(64 * MIB));
        let names = [small, large].map(|memory| export_with(1, memory, 4096).unwrap());
        let [small_view, large_view] = names.each_ref().map(|name| open(name).unwrap());
        export(small, 4096).unwrap();

        // A small block is cached, so the importer sees its next owner's data.
        ok(aclrtFree(small));
        ok(write(pages(4096), b"next"));
        assert_eq!(read(small_view, 4).unwrap(), b"next");

        ok(aclrtFree(large));
        assert_eq!(read(large_view, 4), Err(507899));
        ok(rtIpcCloseMemory(large_view));
        assert_eq!(open(&names[1]), Err(507899));
    });
}

#[test]
fn host_access_through_another_devices_import() {
    violating(&["foreign-import"; 5], &[], || {
        ok(aclrtSetDevice(0));
        let name = export_with(1, pages(4096), 4096).unwrap();
        ok(aclrtSetDevice(1));
        let import = get(|out| aclrtIpcMemImportByKey(out, name.as_ptr(), 1));
        let local = malloc(64);
        ok(copy_async(local, import + 4, 4, 0));

        ok(write(import, &[1]));
        ok(aclrtMemcpy(local, 64, import, 64, 3));
        ok(copy_async(pinned(64), import, 64, 0));
        ok(aclrtMemset(import, 64, 0, 64));
        ok(aclrtMemsetAsync(import, 64, 0, 64, 0));
    });
}

const LEAKS: [&str; 8] = [
    "leak: 1 memory",
    "leak: 1 pinned_memory",
    "leak: 1 stream",
    "leak: 1 event",
    "leak: 1 context",
    "leak: 1 module",
    "leak: 1 ipc_name",
    "leak: 1 ipc_import",
];

fn make_one_of_each() {
    let kernels = Kernels::on_device_0();
    open(&export_with(1, pages(4096), 4096).unwrap()).unwrap();
    pinned(1);
    kernels.hung_stream();
    new_event();
    new_context(0);
}

#[test]
fn leaks_at_the_last_reset() {
    violating(&LEAKS, &[], || {
        make_one_of_each();
        for device in [0, 1] {
            ok(aclrtSetDevice(device));
            ok(aclrtResetDevice(device));
        }
        ok(aclrtResetDevice(0));
        ok(aclrtSetDevice(0));
        assert_eq!(free_memory(), 64 << 30);
        ok(aclFinalize());
    });
}

#[test]
fn leaks_at_finalize() {
    violating(&LEAKS, &[], || {
        make_one_of_each();
        ok(aclFinalize());
    });
}

#[test]
fn a_thread_that_keeps_a_destroyed_context() {
    violating(&["context-held: 1 threads"], &[], || {
        ok(aclrtSetDevice(0));
        let (default, created) = (get(|out| aclrtGetCurrentContext(out)), new_context(0));
        on_new_thread(|| ok(aclrtSetCurrentContext(created)));
        on_new_thread(|| [created, default].map(|context| ok(aclrtSetCurrentContext(context))));
        ok(aclrtDestroyContext(created));
        ok(aclrtResetDevice(0));
    });
}
