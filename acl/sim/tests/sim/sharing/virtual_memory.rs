//! Physical handles and their mappings in one process.

use crate::support::framework_abi::*;
use crate::support::harness::{alone, violating};

#[test]
fn work_spans_adjacent_mappings_but_no_gap() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (base, handles) = (reserve(4 * GRAIN), [physical(), physical()]);
        let seam = base + GRAIN - 2;
        ok(aclrtMapMem(base, GRAIN, 0, handles[0], 0));
        assert_eq!(write(seam, b"seam"), 107000);
        ok(aclrtMapMem(base + GRAIN, GRAIN, 0, handles[1], 0));
        ok(aclrtMemset(base, 2 * GRAIN, 7, 2 * GRAIN));
        ok(write(seam, b"seam"));
        ok(kernels.launch(c"copy_bytes", &[base, seam, 5], 0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(read(base, 5).unwrap(), b"seam\x07");
        assert_eq!(range_of(seam + 2), (base + GRAIN, GRAIN));

        // The bytes belong to the handle, and not to the address.
        ok(aclrtUnmapMem(base + GRAIN));
        assert_eq!(read(base + GRAIN, 1), Err(107000));
        assert_eq!(read(map(handles[1]).unwrap(), 2).unwrap(), b"am");
    });
}

#[test]
fn memory_lasts_until_the_last_free_and_the_last_unmap() {
    alone(&[("NPUD_SIM_MEMORY", "3MiB")], || {
        ok(aclrtSetDevice(0));
        let handle = physical();
        let at = map(handle).unwrap();
        assert_eq!(aclrtMallocPhysical(&mut 0, GRAIN, &ON_DEVICE_0, 0), 207001);
        assert_eq!(get(|out| aclrtMemRetainAllocationHandle(at + 1, out)), handle);
        assert_eq!([0; 3].map(|_| aclrtFreePhysical(handle)), [0, 0, 107017]);
        ok(write(at, b"still"));
        assert_eq!(free_memory(), MIB);
        assert_eq!(aclrtReleaseMemAddress(at), 507899);
        ok(aclrtUnmapMem(at));
        assert_eq!(free_memory(), 3 * MIB);
        ok(aclrtReleaseMemAddress(at));
        ok(aclFinalize());
    });
}

#[test]
fn bad_arguments() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        assert_eq!(get(|out| aclrtMemGetAllocationGranularity(&ON_DEVICE_0, 0, out)), GRAIN);
        let allocate = |size| aclrtMallocPhysical(&mut 0, size, &ON_DEVICE_0, 0);
        assert_eq!(
            [0, MIB, usize::MAX, usize::MAX - GRAIN + 1].map(allocate),
            [100000, 507899, 507899, 207001]
        );
        assert_eq!(
            aclrtMallocPhysical(&mut 0, GRAIN, &Properties([0, 0, 2, 0, 1, 0, 0, 0]), 0),
            100000
        );
        assert_eq!(aclrtReserveMemAddress(&mut 0, GRAIN, GRAIN, 0, 0), 107000);
        assert_eq!(aclrtReserveMemAddress(&mut 0, GRAIN, 0, 0, 2), 100000);
        assert_eq!(aclrtReserveMemAddress(&mut 0, usize::MAX, 0, 0, 0), 207001);

        let (at, handle) = (reserve(2 * GRAIN), physical());
        for (at, size, offset) in
            [(at, GRAIN, 4096), (at, MIB, 0), (at + MIB, GRAIN, 0), (at + 2 * GRAIN, GRAIN, 0)]
        {
            assert_eq!(aclrtMapMem(at, size, offset, handle, 0), 107000);
        }
        assert_eq!([0; 2].map(|_| aclrtMapMem(at, GRAIN, 0, handle, 0)), [0, 507899]);
        assert_eq!([aclrtUnmapMem(at + 1), aclrtFree(at)], [107000; 2]);
        assert_eq!(aclrtMemSetAccess(at, GRAIN, &[1, 0, 1, 0, 0, 0], 1), 207000);

        ok(aclrtSetDevice(1));
        let other =
            get(|out| aclrtMallocPhysical(out, GRAIN, &Properties([0, 0, 4, 1, 1, 0, 0, 0]), 0));
        assert_eq!(aclrtMapMem(at + GRAIN, GRAIN, 0, other, 0), 107000);
        assert_eq!(aclrtMemsetAsync(at, 8, 0, 8, 0), 507899);
        ok(aclrtMemSetAccess(at, GRAIN, &[3, 1, 1, 0, 0, 0], 1));
        ok(aclrtMemsetAsync(at, 8, 0, 8, 0));
        ok(aclrtSynchronizeStream(0));
    });
}

#[test]
fn unmapping_under_work_and_leaks_are_violations() {
    let expected = [
        "free-in-use: the mapping",
        "leak: 1 physical_memory",
        "leak: 1 mapping",
        "leak: 2 reservation",
    ];
    violating(&expected, &[], || {
        let kernels = Kernels::on_device_0();
        let (stream, handle) = (kernels.hung_stream(), physical());
        let [at, _] = [0; 2].map(|_| map(handle).unwrap());
        ok(aclrtMemsetAsync(at, 8, 0, 8, stream));
        ok(aclrtUnmapMem(at));
        ok(aclrtDestroyStreamForce(stream));
        ok(aclrtBinaryUnLoad(kernels.0));
        ok(aclrtResetDevice(0));
        assert_eq!(read(at, 1), Err(107002));
        ok(aclFinalize());
    });
}
