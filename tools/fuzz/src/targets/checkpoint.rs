//! Safetensors files, and the index of a sharded checkpoint.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Once;

use npud_checkpoint::{Checkpoint, Source};
use serde_json::json;

use crate::{SCRATCH, scratch_file};

fn safetensors(header: &[u8], data_bytes: u8) -> Vec<u8> {
    [&header.len().to_le_bytes(), header, &vec![0; data_bytes.into()]].concat()
}

/// Each tensor must have a unique name, and exactly the bytes that its shape needs, within its
/// file.
fn check(path: &Path) -> bool {
    let Ok(checkpoint) = Checkpoint::open(&Source::new(path)) else { return false };
    let (mut names, mut reached) = (HashSet::new(), (0, 8));
    for tensor in &checkpoint.tensors {
        let file = checkpoint.shards[tensor.shard].path.canonicalize().unwrap();
        assert!(file.starts_with(SCRATCH.path().canonicalize().unwrap()));
        assert!(names.insert(&tensor.name) && (tensor.shard, tensor.position) >= reached);
        reached = (tensor.shard, tensor.position + tensor.size);
        assert!(reached.1 <= file.metadata().unwrap().len());
        let bits = npud_proto::dtype_bits(&tensor.dtype).unwrap();
        let bits = tensor.shape.iter().fold(bits, |bits, &length| bits.saturating_mul(length));
        assert_eq!(bits, 8 * tensor.size);
    }
    true
}

/// The first byte is the size of the data after the header. If it is 255, the rest is the whole
/// file.
pub fn check_file(input: &[u8]) -> bool {
    let contents = match input {
        [] | [255, ..] => input.iter().skip(1).copied().collect(),
        [data_bytes, header @ ..] => safetensors(header, *data_bytes),
    };
    check(&scratch_file("model.safetensors", &contents))
}

fn header(first: &str, second: &str) -> Vec<u8> {
    let header = json!({
        "__metadata__": {"format": "pt"},
        first: {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        second: {"dtype": "F4", "shape": [16], "data_offsets": [24, 32]},
    });
    header.to_string().into_bytes()
}

pub fn file_seeds() -> Vec<Vec<u8>> {
    let header = header("a", "b");
    let huge = json!({"a": {"dtype": "U8", "shape": [u64::MAX], "data_offsets": [0, u64::MAX]}});
    vec![
        [&[32], &header[..]].concat(),
        [&[255], &safetensors(&header, 32)[..]].concat(),
        [&[0], huge.to_string().as_bytes()].concat(),
    ]
}

pub fn check_index(input: &[u8]) -> bool {
    static SHARDS: Once = Once::new();
    SHARDS.call_once(|| {
        for (shard, first, second) in [("1", "a", "b"), ("2", "c", "d"), ("3", "a", "e")] {
            scratch_file(shard, &safetensors(&header(first, second), 32));
        }
    });
    check(&scratch_file("model.safetensors.index.json", input))
}

pub fn index_seeds() -> Vec<Vec<u8>> {
    let maps = [json!({"a": "1", "b": "1", "c": "./2"}), json!({"b": "1", "e": "3"})];
    maps.map(|map| json!({"metadata": {}, "weight_map": map}).to_string().into_bytes()).into()
}
