//! Manifests. Clients build tensors from a manifest without checking the buffers again.

use std::collections::HashSet;

use npud::for_fuzzing::Manifest;
use npud_proto::v1 as pb;

use crate::check_refusal;
use crate::draw::Draw;

const BUFFER_SIZES: [u64; 3] = [u64::MAX, 1 << 16, 100];

fn tensor(draw: &mut Draw<'_>) -> pb::Tensor {
    let shape = draw.unless_rare(|it| it.list(Draw::u64)).unwrap_or_default();
    let stride = match draw.byte() % 8 {
        0..3 => Vec::new(),
        3..7 => shape.iter().map(|_| draw.u64()).collect(),
        _ => draw.list(Draw::u64),
    };
    pb::Tensor {
        name: draw.text(),
        buffer_index: if draw.rarely() { draw.u32() } else { (draw.byte() % 3).into() },
        offset_bytes: draw.u64(),
        size_bytes: draw.u64(),
        dtype: if draw.rarely() { draw.text() } else { draw.one_of(&npud_proto::DTYPES).0.into() },
        shape,
        stride,
        npu_format: draw.maybe(Draw::i32),
    }
}

/// The last element must end within the tensor's bytes, and those bytes within their buffer.
fn check_within(tensor: &pb::Tensor) {
    let size = u128::from(tensor.size_bytes);
    let buffer_size = BUFFER_SIZES[tensor.buffer_index as usize];
    assert!(u128::from(tensor.offset_bytes) + size <= buffer_size.into(), "{tensor:?}");
    assert!(tensor.stride.is_empty() || tensor.stride.len() == tensor.shape.len());
    let bits = npud_proto::dtype_bits(&tensor.dtype).unwrap();
    if tensor.shape.contains(&0) {
        return;
    }
    let (mut last, mut packed_step) = (0_u128, 1_u128);
    for (axis, &length) in tensor.shape.iter().enumerate().rev() {
        let step = tensor.stride.get(axis).map_or(packed_step, |&step| step.into());
        last = last.saturating_add(step.saturating_mul((length - 1).into()));
        packed_step = packed_step.saturating_mul(length.into());
    }
    assert!(last.saturating_add(1).saturating_mul(bits.into()) <= 8 * size, "{tensor:?}");
}

pub fn check(input: &[u8]) -> bool {
    let (mut draw, mut manifest, mut accepted) = (Draw(input), Manifest::default(), Vec::new());
    for batch in draw.list(|it| it.list(tensor)) {
        if manifest
            .extend(batch.iter().cloned().map(Ok), &BUFFER_SIZES)
            .inspect_err(check_refusal)
            .is_ok()
        {
            accepted.extend(batch);
        }
    }
    accepted.iter().for_each(check_within);
    let names: HashSet<_> = accepted.iter().map(|tensor| &*tensor.name).collect();
    assert!(names.len() == accepted.len() && !names.contains(""));

    // The pages must hold all of the accepted batches, and nothing of the refused batches.
    manifest.finish();
    let (manifest, page_size) = (manifest, draw.u32());
    let mut all = manifest.page("", page_size, &[]).unwrap();
    while !all.next_page_token.is_empty() {
        let page = manifest.page(&all.next_page_token, page_size, &[]).unwrap();
        assert!((1..=page_size as usize).contains(&page.tensors.len()));
        all.tensors.extend(page.tensors);
        all.next_page_token = page.next_page_token;
    }
    assert_eq!(all.tensors, accepted);
    let _ = manifest.page(&draw.text(), page_size, &[]).inspect_err(check_refusal);
    !accepted.is_empty()
}
