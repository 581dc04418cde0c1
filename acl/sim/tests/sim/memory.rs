//! What device memory holds, costs and reaches.

use std::fs;

use crate::support::abi::*;
use crate::support::harness::{alone, status_of_self};
use crate::support::peer::Peer;

#[test]
fn memory_is_dirty_reused_and_out_of_the_hosts_reach() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (first, second) = (malloc(100), malloc(100));
        assert_eq!(first / 4096, second / 4096);
        assert!(!read(first, 100).unwrap().contains(&0));
        assert!(!read(pinned(100), 100).unwrap().contains(&0));
        ok(write(first, b"secret"));
        ok(aclrtFree(first));
        assert_eq!(read(malloc(100), 6).unwrap(), b"secret");
        assert_eq!(range_of(second + 7), (second, 100));

        let (_reader, writer) = std::io::pipe().unwrap();
        let fd = std::os::fd::AsRawFd::as_raw_fd(&writer);
        // SAFETY: the kernel checks the address.
        assert_eq!(unsafe { libc::write(fd, second as *const _, 1) }, -1);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EFAULT));
    });
}

#[test]
fn a_host_view_shows_the_devices_bytes_and_writes_them_even_after_a_fill() {
    alone(&[], || {
        const LEN: usize = 3 * 4096;
        ok(aclrtSetDevice(0));
        let memory = malloc(LEN);
        ok(write(memory + 5000, b"keyed"));
        let before = read(memory, LEN).unwrap();
        let view = get(|out| npudHostView(memory, LEN, out)) as *mut u8;
        // SAFETY: the view has this length, and nothing writes it meanwhile.
        assert!(unsafe { std::slice::from_raw_parts(view, LEN) } == before);

        ok(aclrtMemset(memory, LEN, 0, LEN));
        // SAFETY: within the view.
        unsafe { view.add(5001).write(7) };
        assert_eq!(read(memory + 5000, 3).unwrap(), [0, 7, 0]);
        assert_ne!(npudHostView(memory, LEN + 4096, &mut 0), 0);
        ok(aclrtFree(memory));
    });
}

#[test]
fn any_mix_of_writes_fills_and_copies_matches_a_plain_array() {
    alone(&[], || {
        const LEN: usize = 6 * 4096;
        ok(aclrtSetDevice(0));
        let mut state = 1_usize;
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) % bound
        };
        for _ in 0..60 {
            let device = [malloc(LEN), malloc(LEN)];
            let mut model = device.map(|at| read(at, LEN).unwrap());
            for _ in 0..12 {
                let (side, len) = (below(2), 1 + below(LEN / 2));
                let (to, from) = (below(LEN - len), below(LEN - len));
                let value = [0, 0, 7, 0xA5][below(4)];
                let mut bytes = vec![value; len];
                match below(3) {
                    0 => ok(aclrtMemset(device[side] + to, len, value.into(), len)),
                    1 => {
                        bytes.fill_with(|| below(256).try_into().unwrap());
                        ok(write(device[side] + to, &bytes));
                    }
                    _ => {
                        bytes.copy_from_slice(&model[1 - side][from..][..len]);
                        ok(aclrtMemcpy(device[side] + to, len, device[1 - side] + from, len, 3));
                    }
                }
                model[side][to..][..len].copy_from_slice(&bytes);
                assert!(read(device[side], LEN).unwrap() == model[side]);
            }
        }
    });
}

#[test]
fn only_written_memory_is_committed() {
    alone(&[("NPUD_SIM_DEVICES", "8")], || {
        const SIZE: usize = 60 << 30;
        let committed = || status_of_self("RssShmem") << 10;
        let chips: Vec<Ptr> = (0..8)
            .map(|device| {
                ok(aclrtSetDevice(device));
                malloc(SIZE)
            })
            .collect();
        read(chips[0], 64 * MIB).unwrap();
        assert!(committed() < 16 * MIB);
        ok(aclrtMemset(chips[7], SIZE, 1, 64 * MIB));
        assert!(committed() >= 64 * MIB);
        ok(aclrtMemset(chips[7], SIZE, 0, SIZE));
        assert!(read(chips[7], 64 * MIB).unwrap() == vec![0; 64 * MIB]);
        assert!(committed() < 32 * MIB);
    });
}

#[test]
fn many_allocations_need_no_descriptors_or_mappings() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let free = free_memory();
        let blocks: Vec<Ptr> = (0..100_000).map(|i| malloc(1 + i % 9000)).collect();
        assert!(fs::read_dir("/proc/self/fd").unwrap().count() < 100);
        assert!(fs::read_to_string("/proc/self/maps").unwrap().lines().count() < 1000);
        for parity in 0..2 {
            blocks.iter().skip(parity).step_by(2).for_each(|&block| ok(aclrtFree(block)));
        }
        assert_eq!(free_memory(), free);
        assert_eq!(get(|out| aclrtMallocAlign32(out, free, 0)), blocks[0]);
    });
}

#[test]
fn padding_spills_into_another_page() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let free = free_memory();
        get(|out| aclrtMallocAlign32(out, 2 * MIB, HUGE_ONLY));
        assert_eq!(free - free_memory(), 2 * MIB);
        malloc(2 * MIB);
        assert_eq!(free - free_memory(), 6 * MIB);
    });
}

#[test]
fn live_processes_share_a_chips_capacity() {
    alone(&[("NPUD_SIM_MEMORY", "64MiB")], || {
        ok(aclrtSetDevice(0));
        let mut peer = Peer::start();
        peer.ask("malloc", &[40 * MIB]).unwrap();
        assert_eq!(free_memory(), 24 * MIB);
        assert_eq!(aclrtMalloc(&mut 0, 40 * MIB, 0), 207001);
        peer.kill();
        assert_eq!(free_memory(), 64 * MIB);
        malloc(40 * MIB);
    });
}

#[test]
fn copies_between_chips_need_a_link_that_closing_ends() {
    alone(&[], || {
        let far = || {
            ok(aclrtSetDevice(1));
            let far = malloc(3 * MIB);
            ok(aclrtSetDevice(0));
            far
        };
        let (to, from) = (far(), malloc(3 * MIB));
        ok(aclrtMemset(from, 3 * MIB, 9, 3 * MIB));
        assert_eq!(copy_async(to, from, 64, 0), 507899);
        assert_eq!(aclrtMemcpy(to, 64, from, 64, 3), 507899);
        ok(aclrtDeviceEnablePeerAccess(1, 0));
        ok(copy_async(to + 1, from, 3 * MIB - 1, 0));
        ok(aclrtSynchronizeStream(0));
        assert!(read(to + 1, 3 * MIB - 1).unwrap() == vec![9; 3 * MIB - 1]);
        ok(aclrtDeviceDisablePeerAccess(1));
        assert_eq!(copy_async(to, from, 64, 0), 507899);

        ok(aclrtDeviceEnablePeerAccess(1, 0));
        ok(aclrtFree(to));
        ok(aclrtResetDevice(1));
        assert_eq!(copy_async(far(), from, 64, 0), 507899);
    });
}

#[test]
fn a_reduce_sums_aligned_int32s_of_its_own_device() {
    alone(&[], || {
        ok(aclrtSetDevice(1));
        let elsewhere = malloc(4);
        ok(aclrtSetDevice(0));
        let memory = malloc(12);
        ok(write(memory, &[i32::MAX, 7, 2].map(i32::to_le_bytes).concat()));
        ok(aclrtReduceAsync(memory, memory + 8, 4, 10, 3, 0, 0));
        ok(rtReduceAsync(memory, 4, memory + 8, 4, 10, 5, 0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(read(memory, 8).unwrap(), [i32::MIN + 3, 7].map(i32::to_le_bytes).concat());

        assert_eq!(aclrtReduceAsync(memory + 2, memory + 8, 4, 10, 3, 0, 0), 107008);
        assert_eq!(aclrtReduceAsync(memory, elsewhere, 4, 10, 3, 0, 0), 107000);
        // The two calls number their types differently.
        assert_eq!(rtReduceAsync(memory, 4, memory + 8, 4, 10, 3, 0), 207000);
    });
}

#[test]
fn host_memory_is_registered_by_whole_pages_and_once() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let host = vec![7_u8; 4 * 4096];
        let (page, device) = (host.as_ptr().addr().next_multiple_of(4096), malloc(64));
        assert_eq!(aclrtHostRegister(page + 1, 4096, 0, &mut 0), 107000);
        ok(aclrtHostRegister(page, 8192, 0, &mut 0));
        assert_eq!(aclrtHostRegister(page + 4096, 4096, 0, &mut 0), 507910);
        ok(aclrtMemcpyAsync(device, 64, page + 5, 64, 1, 0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(read(device, 64).unwrap(), [7; 64]);

        assert_eq!(aclrtFreeHost(page), 107000);
        assert_eq!(aclrtHostUnregister(pinned(64)), 507911);
        ok(aclrtHostUnregister(page));
        assert_eq!(aclrtHostUnregister(page), 507911);
    });
}

#[test]
fn only_mapped_memory_can_be_registered() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let buffer = vec![0_u8; 8192];
        let page = address(&buffer).next_multiple_of(4096);
        for (at, len) in [(page, usize::MAX), (page, 1 << 63), (page, 1 << 50), (4096, 1)] {
            assert_eq!(aclrtHostRegister(at, len, 0, &mut 0), 107000);
        }
        ok(aclrtHostRegister(page, 4096, 0, &mut 0));
        ok(aclrtHostUnregister(page));
    });
}
