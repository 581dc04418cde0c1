//! IPC names for memory that was mapped with `aclrtMapMem`.

use std::ffi::CStr;

use crate::support::framework_abi::*;
use crate::support::harness::{alone, eventually, violating};
use crate::support::peer::Peer;

/// Sets device 0, and maps handles of these sizes next to each other. A gap follows them.
fn segment<const N: usize>(sizes: [usize; N]) -> (Ptr, [Ptr; N]) {
    ok(aclrtSetDevice(0));
    let base = reserve(sizes.iter().sum::<usize>() + GRAIN);
    let mut end = base;
    let handles = sizes.map(|size| {
        let handle = get(|out| aclrtMallocPhysical(out, size, &ON_DEVICE_0, 0));
        ok(aclrtMapMem(end, size, 0, handle, 0));
        end += size;
        handle
    });
    (base, handles)
}

fn opened_by_a_peer(name: &CStr) -> (Peer, Ptr) {
    let mut peer = Peer::start();
    assert_eq!(peer.open(name), Err(REFUSED));
    ok(allow(name, peer.tgid()));
    let import = peer.open(name).unwrap();
    (peer, import)
}

#[test]
fn a_name_starts_inside_a_mapping_and_spans_the_next_ones() {
    alone(&[], || {
        let (base, _) = segment([2 * GRAIN, GRAIN, 2 * GRAIN]);
        let start = base + GRAIN;
        ok(write(start + GRAIN - 2, b"seam"));
        ok(write(start + 2 * GRAIN - 2, b"next"));
        let (mut peer, import) = opened_by_a_peer(&export(start, 2 * GRAIN + 1).unwrap());
        assert_eq!(peer.read(import + GRAIN - 2, 4).unwrap(), b"seam");
        peer.ask("copy", &[import, import + 2 * GRAIN - 64, 128]).unwrap();
        assert_eq!(read(start + 62, 4).unwrap(), b"next");
        let seen = peer.ask("view", &[import + GRAIN - 1, 2]).unwrap()[0];
        assert_eq!(peer.ask("peek", &[seen]).unwrap(), [usize::from(b'e')]);
        assert_eq!(peer.ask("peek", &[seen + 1]).unwrap(), [usize::from(b'a')]);

        // The importer gets whole pages, but not the rest of the last handle.
        peer.ask("fill", &[import + 3 * GRAIN - 1, 9, 1]).unwrap();
        assert_eq!(read(start + 3 * GRAIN - 1, 2).unwrap(), [9, 0xA5]);
        assert_eq!(peer.read(import + 3 * GRAIN - 1, 2), Err(107000));
    });
}

#[test]
fn a_name_needs_an_aligned_start_and_no_gap() {
    alone(&[], || {
        let (base, _) = segment([GRAIN]);
        for (at, len) in
            [(base + 4096, 1), (base, GRAIN + 1), (base, usize::MAX), (base + GRAIN, 1)]
        {
            assert_eq!(export(at, len), Err(REFUSED));
        }
        ok(aclrtUnmapMem(base));
    });
}

#[test]
fn a_name_in_giant_pages_starts_on_one() {
    alone(&[("NPUD_SIM_MEMORY", "2GiB")], || {
        ok(aclrtSetDevice(0));
        let (giant, properties) = (1 << 30, Properties([0, 0, 10, 0, 1, 0, 0, 0]));
        let (base, handle) =
            (reserve(giant), get(|out| aclrtMallocPhysical(out, giant, &properties, 0)));
        ok(aclrtMapMem(base, giant, 0, handle, 0));
        assert_eq!(export(base + GRAIN, 1), Err(REFUSED));
        export(base, 1).unwrap();
    });
}

#[test]
fn a_name_cannot_start_in_a_shared_handle() {
    alone(&[], || {
        let (base, [_, second]) = segment([GRAIN; 2]);
        ok(aclrtMemExportToShareableHandle(second, 0, 0, &mut 0));
        assert_eq!(export(base + GRAIN, 1), Err(REFUSED));
        export(base, 2 * GRAIN).unwrap();

        let mut peer = Peer::start();
        let shareable = peer.ask("export_handle", &[1]).unwrap()[1];
        peer.ask("list", &[shareable, std::process::id() as usize]).unwrap();
        assert_eq!(export(map(import_handle(shareable).unwrap()).unwrap(), 1), Err(REFUSED));
    });
}

#[test]
fn a_950_names_no_mapping() {
    alone(&[("NPUD_SIM_SOC", "950")], || {
        assert_eq!(export(segment([GRAIN]).0, GRAIN), Err(REFUSED));
        assert!(message().unwrap().contains("aclrtMapMem"));
    });
}

#[test]
fn a_mapping_stays_until_its_last_name_is_destroyed() {
    alone(&[], || {
        let (base, handles) = segment([GRAIN; 3]);
        let free = free_memory();
        ok(write(base, &[7]));
        let [long, short] = [GRAIN + 1, 1].map(|len| export(base, len).unwrap());
        let (mut peer, import) = opened_by_a_peer(&long);
        let seen = peer.ask("view", &[import, 1]).unwrap()[0];
        handles.into_iter().for_each(|handle| ok(aclrtFreePhysical(handle)));
        assert_eq!([0, 1, 2].map(|index| aclrtUnmapMem(base + index * GRAIN)), [507899, 507899, 0]);
        assert_eq!(peer.ask("peek", &[seen]).unwrap(), [7]);

        ok(rtIpcDestroyMemoryName(long.as_ptr()));
        assert!(peer.ask("peek", &[seen]).unwrap().is_empty());
        assert_eq!(peer.read(import, 1), Err(507899));
        assert_eq!([base, base + GRAIN].map(|at| aclrtUnmapMem(at)), [507899, 0]);
        ok(rtIpcDestroyMemoryName(short.as_ptr()));
        ok(aclrtUnmapMem(base));
        assert_eq!(free_memory(), free + 3 * GRAIN);
    });
}

#[test]
fn closing_the_chip_ends_the_import() {
    let expected = ["leak: 1 ipc_name", "leak: 1 physical_memory", "leak: 1 mapping"];
    violating(&expected, &[], || {
        let (base, _) = segment([GRAIN]);
        let (mut peer, import) = opened_by_a_peer(&export(base, 1).unwrap());
        let seen = peer.ask("view", &[import, 1]).unwrap()[0];
        ok(aclrtResetDevice(0));
        assert!(peer.ask("peek", &[seen]).unwrap().is_empty());
        assert_eq!(peer.read(import, 1), Err(507899));
        ok(aclrtSetDevice(0));
        ok(aclrtMapMem(base, GRAIN, 0, physical(), 0));
        ok(aclrtUnmapMem(base));
    });
}

#[test]
fn the_exporters_death_ends_the_import() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let mut peer = Peer::start();
        let import = open(&peer.share_mapping(3)).unwrap();
        let seen = view(import, 1);
        assert_eq!(peek(seen), Some(3));
        peer.kill();
        eventually(|| peek(seen).is_none());
        assert_eq!(read(import, 1), Err(507899));
    });
}
