//! NumPy's files, which `npud run` reads and writes.

use npud::for_fuzzing::npy;

fn npy_file(header: &[u8], data_bytes: u8) -> Vec<u8> {
    let length = u16::try_from(header.len()).unwrap_or(u16::MAX).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &length[..], header, &Vec::from_iter(0..data_bytes)].concat()
}

/// The data must have the stated size, and must read the same after it is saved. The first byte
/// of the input has the same meaning as for a checkpoint.
pub fn check(input: &[u8]) -> bool {
    let contents = match input {
        [] | [255, ..] => input.iter().skip(1).copied().collect(),
        [data_bytes, header @ ..] => npy_file(header, *data_bytes),
    };
    let Ok((layout, data)) = npy::read(&contents[..]) else { return false };
    let stored = &contents[contents.len() - data.len()..];
    let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>();
    assert!(data.len() as u64 == layout.size_bytes().unwrap() && sum(stored) == sum(&data));
    let mut saved = Vec::new();
    layout.write_header(&mut saved).unwrap();
    saved.extend(&data);
    assert_eq!(npy::read(&saved[..]).unwrap(), (layout, data));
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
        [vec![24], header("'>i2'", "True", "(2, 3, 2)")].concat(),
        [vec![4], header("'bfloat16'", "False", "(2,)")].concat(),
        [vec![0], header("'>u8'", "True", "(4294967296, 4294967296, 0)")].concat(),
    ]
}
