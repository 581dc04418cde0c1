//! A resident set's manifest: where each tensor lies, and how to read it.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use npud_proto::dtype_bits;
use npud_proto::v1 as pb;
use prost::Message;

use crate::broker::fields::{check_bounds, quoted};
use crate::error::{Error, Result};
use crate::limits;

const PAGE_BYTES: usize = 1 << 20;

/// The memory of a tensor in a draft, without its encoding.
pub const TENSOR_BYTES: usize = 96;

/// Where a tensor's bytes are. The tags are those of `pb::Tensor`, so this decodes from one.
#[derive(Clone, Copy, Message)]
pub struct Span {
    #[prost(uint32, tag = 2)]
    pub buffer_index: u32,
    #[prost(uint64, tag = 3)]
    pub offset: u64,
    #[prost(uint64, tag = 4)]
    pub size: u64,
}

#[derive(Default)]
pub struct Manifest {
    /// The tensors stay encoded, because a decoded tensor can be ten times as large.
    tensors: Vec<Box<[u8]>>,
    encoded_bytes: usize,
    spans: Arc<Vec<Span>>,
    /// A 128-bit hash of each name, with secret keys. These are needed only while the set is a draft.
    names: HashSet<[u64; 2]>,
    keys: [RandomState; 2],
}

impl Manifest {
    /// Adds all of `tensors`, or none. `buffer_sizes` are those of the set's buffers.
    pub fn extend(
        &mut self,
        tensors: impl ExactSizeIterator<Item = Result<pb::Tensor>>,
        buffer_sizes: &[u64],
    ) -> Result<()> {
        limits::SET_TENSORS.check(self.tensors.len() + tensors.len())?;
        let (mut names, mut encoded, mut spans) = (HashSet::new(), Vec::new(), Vec::new());
        for tensor in tensors {
            let tensor = tensor?;
            let name = self.keys.each_ref().map(|key| key.hash_one(&tensor.name));
            let is_new = !self.names.contains(&name) && names.insert(name);
            let duplicate = || Error::invalid("name", "is in the set already");
            check(&tensor, buffer_sizes)
                .and_then(|()| is_new.then_some(()).ok_or_else(duplicate))
                .map_err(|error| error.during(format_args!("tensor {}", quoted(&tensor.name))))?;
            encoded.push(tensor.encode_to_vec().into_boxed_slice());
            let pb::Tensor { buffer_index, offset_bytes: offset, size_bytes: size, .. } = tensor;
            spans.push(Span { buffer_index, offset, size });
        }
        let more_bytes: usize = encoded.iter().map(|tensor| tensor.len()).sum();
        self.encoded_bytes = limits::MANIFEST_BYTES.check(self.encoded_bytes + more_bytes)?;
        self.names.extend(names);
        self.tensors.extend(encoded);
        Arc::make_mut(&mut self.spans).extend(spans);
        Ok(())
    }

    /// Takes the tensors of a set that an earlier daemon has checked and committed.
    pub fn of_record(tensors: Vec<Vec<u8>>) -> Self {
        let encoded_bytes = tensors.iter().map(Vec::len).sum();
        let spans = tensors.iter().map(|tensor| Span::decode(&tensor[..]).unwrap_or_default());
        Self {
            spans: Arc::new(spans.collect()),
            tensors: tensors.into_iter().map(Into::into).collect(),
            encoded_bytes,
            ..Self::default()
        }
    }

    pub fn to_record(&self) -> Vec<Vec<u8>> {
        self.tensors.iter().map(|tensor| tensor.to_vec()).collect()
    }

    /// The host memory that the manifest is charged for.
    pub fn memory_bytes(&self) -> usize {
        self.encoded_bytes + self.tensors.len() * TENSOR_BYTES
    }

    pub fn finish(&mut self) {
        self.names = HashSet::new();
    }

    pub fn tensor_count(&self) -> usize {
        self.tensors.len()
    }

    pub fn spans(&self) -> Arc<Vec<Span>> {
        self.spans.clone()
    }

    /// Returns the names of the tensors at these positions, for as many as fit in a page.
    pub fn names(&self, positions: impl Iterator<Item = usize>) -> Vec<String> {
        let tensors = positions.filter_map(|it| pb::Tensor::decode(&*self.tensors[it]).ok());
        let mut bytes = 0;
        let fits = |name: &String| {
            bytes += name.len() + 4;
            bytes <= PAGE_BYTES
        };
        tensors.map(|tensor| tensor.name).take_while(fits).collect()
    }

    /// `hashes` are those of all the tensors.
    pub fn page(
        &self,
        token: &str,
        page_size: u32,
        hashes: &[u32],
    ) -> Result<pb::ReadManifestResponse> {
        let start = if token.is_empty() { Some(0) } else { token.parse().ok() };
        let (start, rest) = start
            .and_then(|start: usize| Some((start, self.tensors.get(start..)?)))
            .ok_or_else(|| {
                Error::invalid(
                    "page_token",
                    format_args!("{} is not one of this set's", quoted(token)),
                )
            })?;
        let most = if page_size == 0 { usize::MAX } else { page_size as usize };
        let mut bytes = 0;
        let fits = |tensor: &&[u8]| {
            bytes += tensor.len();
            bytes <= PAGE_BYTES
        };
        let page = rest.iter().map(AsRef::as_ref).take(most).take_while(fits);
        let tensors = page.map(|tensor| pb::Tensor::decode(tensor).map_err(Error::internal));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let next_page_token = if tensors.len() < rest.len() {
            (start + tensors.len()).to_string()
        } else {
            String::new()
        };
        let hashes = hashes.get(start..start + tensors.len()).unwrap_or_default().to_vec();
        Ok(pb::ReadManifestResponse { tensors, next_page_token, hashes })
    }
}

/// Readers build tensors from these numbers, so no tensor may reach outside its buffer.
fn check(tensor: &pb::Tensor, buffer_sizes: &[u64]) -> Result<()> {
    let pb::Tensor {
        name,
        buffer_index,
        offset_bytes: offset,
        size_bytes: size,
        dtype,
        shape,
        stride,
        npu_format,
    } = tensor;
    if name.is_empty() {
        return Err(Error::missing("name"));
    }
    limits::TENSOR_NAME_BYTES.check(name.len())?;
    limits::TENSOR_RANK.check(shape.len())?;
    let bits = dtype_bits(dtype).ok_or_else(|| {
        let known = npud_proto::DTYPES.map(|(name, _)| name).join(", ");
        Error::invalid("dtype", format_args!("is {}, not one of {known}", quoted(dtype)))
    })?;
    if !stride.is_empty() && stride.len() != shape.len() {
        return Err(Error::invalid(
            "stride",
            format_args!("has {} entries, but `shape` has {}", stride.len(), shape.len()),
        ));
    }
    if let Some(format) = npu_format.filter(|format| *format < 0) {
        return Err(Error::invalid("npu_format", format_args!("is {format}, which is no format")));
    }
    let &limit = buffer_sizes.get(*buffer_index as usize).ok_or_else(|| {
        Error::invalid(
            "buffer_index",
            format_args!("is {buffer_index}, but the set has {} buffers", buffer_sizes.len()),
        )
    })?;
    check_bounds("offset_bytes", *offset, *size, limit)?;
    match elements_spanned(shape, stride).and_then(|elements| elements.checked_mul(bits)) {
        Some(bits) if bits.div_ceil(8) <= *size => Ok(()),
        _ => Err(Error::invalid(
            "size_bytes",
            format_args!("is {size}, too few for {dtype} of shape {shape:?}"),
        )),
    }
}

/// Counts from the first element to the last, including the gaps.
fn elements_spanned(shape: &[u64], stride: &[u64]) -> Option<u64> {
    if shape.contains(&0) {
        Some(0)
    } else if stride.is_empty() {
        shape.iter().try_fold(1_u64, |count, &length| count.checked_mul(length))
    } else {
        shape.iter().zip(stride).try_fold(1_u64, |end, (length, &step)| {
            end.checked_add((length - 1).checked_mul(step)?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_count_gaps_broadcasts_scalars_and_empty_tensors() {
        assert_eq!(elements_spanned(&[], &[]), Some(1));
        assert_eq!(elements_spanned(&[u64::MAX, 0, u64::MAX], &[]), Some(0));
        assert_eq!(elements_spanned(&[3, 4], &[]), Some(12));
        assert_eq!(elements_spanned(&[3, 4], &[8, 1]), Some(20));
        assert_eq!(elements_spanned(&[3, 4], &[0, 1]), Some(4));
        assert_eq!(elements_spanned(&[1 << 32, 1 << 32], &[]), None);
    }
}
