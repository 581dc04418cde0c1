//! NumPy's files, which `npud run` reads and writes.

use npud::for_fuzzing::npy;

use crate::{SCRATCH, scratch_file};

fn npy_file(header: &[u8], data_bytes: u8) -> Vec<u8> {
    let length = u16::try_from(header.len()).unwrap_or(u16::MAX).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &length[..], header, &Vec::from_iter(0..data_bytes)].concat()
}

/// The data must be the end of the file, and must read the same after it is saved. The first byte
/// of the input has the same meaning as for a checkpoint.
pub fn check(input: &[u8]) -> bool {
    let contents = match input {
        [] | [255, ..] => input.iter().skip(1).copied().collect(),
        [data_bytes, header @ ..] => npy_file(header, *data_bytes),
    };
    let Ok((layout, data)) = npy::load(&scratch_file("in.npy", &contents)) else { return false };
    assert!(contents.ends_with(&data));
    let saved = SCRATCH.path().join("out.npy");
    layout.save(&saved, &data).unwrap();
    assert_eq!(npy::load(&saved).unwrap(), (layout, data));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let header = |dtype, order, shape| {
        format!("{{'descr': {dtype}, 'fortran_order': {order}, 'shape': {shape}, }}\n").into_bytes()
    };
    let plain = header("'<f4'", "False", "(2, 3)");
    vec![
        [&[24], &plain[..]].concat(),
        [&[255], &npy_file(&plain, 24)[..]].concat(),
        [vec![9], header("[('a', '<i4', (2,)), ('b', '|S1')]", "False", "()")].concat(),
        [vec![0], header("'>u8'", "True", "(4294967296, 4294967296, 0)")].concat(),
    ]
}
