//! 2D copies and batches of copies.

use crate::support::framework_abi::*;
use crate::support::harness::alone;
use crate::support::peer::Peer;

/// Copies 4 bytes to device 0 for each pair. An error comes with the index that failed.
fn batch(pairs: &[(Ptr, Ptr)], room: usize, stream: Option<Ptr>) -> Result<(), (i32, usize)> {
    let (to, from): (Vec<Ptr>, Vec<Ptr>) = pairs.iter().copied().unzip();
    let (rooms, lens) = (vec![room; pairs.len()], vec![4; pairs.len()]);
    let (attribute, first, mut failed) = ([0_u32, 1, 0, 0, 0, 0, 0, 0], [0_usize], 99);
    let [to, rooms, from, lens] = [&to, &rooms, &from, &lens].map(|list| address(list));
    let (count, attribute, first) = (pairs.len(), address(&attribute), address(&first));
    let code = match stream {
        None => aclrtMemcpyBatch(to, rooms, from, lens, count, attribute, first, 1, &mut failed),
        Some(stream) => aclrtMemcpyBatchAsync(
            to,
            rooms,
            from,
            lens,
            count,
            attribute,
            first,
            1,
            &mut failed,
            stream,
        ),
    };
    if code == 0 { Ok(()) } else { Err((code, failed)) }
}

#[test]
fn a_2d_copy_moves_rows_and_leaves_the_gaps() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (a, b, host) = (malloc(10), malloc(6), pinned(8));
        ok(write(a, b".........."));
        ok(aclrtMemcpy2d(a, 4, address(b"ab-cd-ef"), 3, 2, 3, 1));
        assert_eq!(read(a, 10).unwrap(), b"ab..cd..ef");
        ok(aclrtMemcpy2dAsync(b, 2, a, 4, 2, 3, 3, 0));
        ok(aclrtMemcpy2dAsync(host, 1, b, 2, 1, 3, 2, 0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(read(host, 3).unwrap(), b"ace");

        ok(aclrtMemcpy2d(0, 0, 0, 0, 0, 0, 1));
        assert_eq!(aclrtMemcpy2dAsync(a, 2, host, 4, 3, 1, 1, 0), 100000);
        assert_eq!(aclrtMemcpy2dAsync(a, 5, host, 2, 2, 3, 1, 0), 107000);
        assert_eq!(aclrtMemcpy2dAsync(a, usize::MAX, host, 2, 2, 3, 1, 0), 107000);
        assert_eq!(aclrtMemcpy2dAsync(a, 2, host, 2, 2, 1, 2, 0), 107000);
        assert_eq!(aclrtMemcpy2d(b, 2, a, 2, 2, 1, 3), 207000);
    });
}

#[test]
fn a_batch_is_checked_before_any_of_it_is_copied() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (device, host) = (malloc(8), pinned(8));
        ok(write(host, b"abcdefgh"));
        let swap = [(device, host + 4), (device + 4, host)];
        for stream in [None, Some(0)] {
            ok(write(device, b"........"));
            assert_eq!(batch(&[swap[0], (device + 4, device)], 4, stream), Err((107000, 1)));
            assert_eq!(batch(&swap, 3, stream), Err((100000, 99)));
            assert_eq!(batch(&[], 4, stream), Err((100000, 99)));
            assert_eq!(read(device, 8).unwrap(), b"........");
            batch(&swap, 4, stream).unwrap();
            ok(aclrtSynchronizeStream(0));
            assert_eq!(read(device, 8).unwrap(), b"efghabcd");
        }
        assert_eq!(batch(&[swap[0]; 4097], 4, None), Err((107000, usize::MAX)));
    });
}

fn copy_to_an_import(code_of_2d: i32) {
    ok(aclrtSetDevice(0));
    let mut peer = Peer::start();
    let (import, host) = (open(&peer.share_page(1)).unwrap(), pinned(8));
    assert_eq!(batch(&[(import, host)], 4, None), Err((207000, 0)));
    batch(&[(import, host)], 4, Some(0)).unwrap();
    assert_eq!(aclrtMemcpy2d(import + 8, 4, host, 4, 2, 2, 1), code_of_2d);
    assert_eq!(aclrtMemcpy2dAsync(import + 8, 4, host, 4, 2, 2, 1, 0), code_of_2d);
    ok(aclrtSynchronizeStream(0));
}

#[test]
fn a_910b_refuses_a_synchronous_batch_on_an_import() {
    alone(&[], || copy_to_an_import(0));
}

#[test]
fn a_950_refuses_2d_host_copies_on_an_import_too() {
    alone(&[("NPUD_SIM_SOC", "950")], || copy_to_an_import(207000));
}

/// A batch of one copy of no bytes, with null for every other list and no device set.
fn empty_batch() -> (i32, usize) {
    let (lens, mut failed) = ([0_usize], 99);
    (aclrtMemcpyBatch(0, 0, 0, address(&lens), 1, 0, 0, 0, &mut failed), failed)
}

#[test]
fn a_batch_of_no_bytes_needs_no_other_argument() {
    alone(&[], || assert_eq!(empty_batch(), (0, usize::MAX)));
}

#[test]
fn cann_8_5_checks_a_batch_of_no_bytes() {
    alone(&[("NPUD_SIM_CANN", "8.5")], || assert_eq!(empty_batch(), (100000, 99)));
}
