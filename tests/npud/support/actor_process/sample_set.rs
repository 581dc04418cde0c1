//! The resident set that actors create and attach.

use npud_client::{Client, Result, Tensor};

use crate::support::pattern;

/// Mixed types and layouts over two buffers, with a scalar and an empty tensor.
pub fn sample_tensors() -> Vec<Tensor> {
    let tensor =
        |name: &str, dtype: &str, shape: &[u64], buffer_index, offset_bytes, size_bytes| Tensor {
            name: name.to_owned(),
            dtype: dtype.to_owned(),
            shape: shape.to_vec(),
            buffer_index,
            offset_bytes,
            size_bytes,
            ..Default::default()
        };
    vec![
        tensor("embedding", "BF16", &[300, 700], 0, 0, 420_000),
        tensor("step", "I64", &[], 0, 420_352, 8),
        tensor("unused", "F32", &[0, 8], 0, 420_864, 0),
        Tensor { stride: vec![1, 3], ..tensor("transposed", "F8_E4M3", &[3, 5], 1, 0, 15) },
        Tensor { npu_format: Some(29), ..tensor("fractal", "F16", &[17, 17], 1, 512, 2048) },
    ]
}

pub async fn sample_draft(client: &Client, name: &str) -> Result<npud_client::DraftSet> {
    let mut draft = client.create_set(name, None).await?;
    let mut buffers = Vec::new();
    for device in [0, 1] {
        buffers.push(client.physical_device(device).allocate_shareable(420_864).await?);
        draft.add_buffer(&buffers[device as usize]).await?;
    }
    for (seed, tensor) in (0..).zip(sample_tensors()) {
        buffers[tensor.buffer_index as usize]
            .write(tensor.offset_bytes, pattern(seed, tensor.size_bytes))
            .await?;
    }
    draft.add_tensors(sample_tensors()).await?;
    Ok(draft)
}
