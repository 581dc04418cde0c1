//! The entries of a set's manifest, in both directions.

use std::ffi::{c_char, c_void};
use std::ptr;

use npud_client::{Buffer, Mapping, Tensor};

use crate::boundary::arguments::{Text, array, text};
use crate::boundary::error::{Error, Result};
use crate::boundary::structs::{self, Growing};

/// `ACL_FORMAT_ND`
const PLAIN_FORMAT: i32 = 2;

/// A tensor of a set or of a draft.
#[repr(C)]
pub struct npud_tensor {
    pub struct_size: usize,
    pub name: *const c_char,
    /// As safetensors spells it, such as "F32", "BF16" or "F8_E4M3".
    pub dtype: *const c_char,
    /// The number of items in `shape` and in `strides`. It is 0 for a scalar.
    pub rank: usize,
    pub shape: *const i64,
    /// In elements.
    pub strides: *const i64,
    /// The device address, for the program's own CANN calls. It is NULL if nothing is attached.
    pub address: *mut c_void,
    /// The bytes of the storage. With a padded format, this is more than the elements need.
    pub size: u64,
    /// The tensor's place in the buffer that `npud_set_open_buffer` opens for `buffer_index`.
    pub offset: u64,
    pub buffer_index: u32,
    /// CANN's `aclFormat`: 2 is ND, and 29 is FRACTAL_NZ.
    pub format: i32,
    /// It is -1 if nothing is attached.
    pub device: i32,
    /// It is -1 if the set is parked.
    pub physical_device: i32,
}

// SAFETY: it has only integers and pointers, and its four small fields fill 16 bytes.
unsafe impl Growing for npud_tensor {
    const FIRST_SIZE: usize = 88;
}

/// A tensor to add to a draft. Its fields mean the same as those of `npud_tensor`.
#[repr(C)]
pub struct npud_new_tensor {
    pub struct_size: usize,
    pub name: *const c_char,
    pub dtype: *const c_char,
    pub rank: usize,
    /// It may be NULL if `rank` is 0.
    pub shape: *const i64,
    /// NULL means row-major, with no gaps.
    pub strides: *const i64,
    /// 0 means the size of the elements. State the size if you give strides or a format.
    pub size: u64,
    /// If this is 0, the format is ND.
    pub has_format: u32,
    pub format: i32,
}

// SAFETY: it has only integers and pointers, and its two small fields fill 8 bytes.
unsafe impl Growing for npud_new_tensor {
    const FIRST_SIZE: usize = 64;
}

/// A tensor, with the text and the arrays that an `npud_tensor` points to.
pub(crate) struct Entry {
    pub tensor: Tensor,
    name: Text,
    dtype: Text,
    strides: Vec<u64>,
}

impl Entry {
    pub fn new(tensor: Tensor) -> Self {
        let (name, dtype) = (Text::new(&tensor.name), Text::new(&tensor.dtype));
        Self { name, dtype, strides: tensor.strides(), tensor }
    }

    pub fn describe(&self, buffers: &[Buffer], mappings: &[Mapping]) -> npud_tensor {
        let Tensor { buffer_index, offset_bytes, size_bytes, ref shape, .. } = self.tensor;
        let (buffer, mapping) =
            (buffers.get(buffer_index as usize), mappings.get(buffer_index as usize));
        npud_tensor {
            struct_size: 0,
            name: self.name.as_ptr(),
            dtype: self.dtype.as_ptr(),
            rank: shape.len(),
            shape: shape.as_ptr().cast(),
            strides: self.strides.as_ptr().cast(),
            address: mapping.map_or(ptr::null_mut(), |it| (it.address() + offset_bytes) as _),
            size: size_bytes,
            offset: offset_bytes,
            buffer_index,
            format: self.tensor.npu_format.unwrap_or(PLAIN_FORMAT),
            device: mapping.map_or(-1, |it| it.device_index().cast_signed()),
            physical_device: buffer.map_or(-1, |it| it.device().cast_signed()),
        }
    }
}

/// # Safety
///
/// `start` must follow the header's rules for pointers.
unsafe fn read_sizes(start: *const i64, rank: usize, what: &str) -> Result<Vec<u64>> {
    let decode = |&size| {
        u64::try_from(size).map_err(|_| Error::invalid(format!("`{what}` has the negative {size}")))
    };
    // SAFETY: the caller's promise.
    unsafe { array(start, rank, what) }?.iter().map(decode).collect()
}

/// The result has no place in a buffer yet.
///
/// # Safety
///
/// `tensor` must follow the header's rules for pointers.
pub(crate) unsafe fn read_new_tensor(tensor: *const npud_new_tensor) -> Result<Tensor> {
    // SAFETY: the caller's promise.
    let mut tensor = unsafe {
        let new = structs::read(tensor, "tensor")?;
        let stride_count = if new.strides.is_null() { 0 } else { new.rank };
        Tensor {
            name: text(new.name, "tensor->name")?,
            dtype: text(new.dtype, "tensor->dtype")?,
            shape: read_sizes(new.shape, new.rank, "tensor->shape")?,
            stride: read_sizes(new.strides, stride_count, "tensor->strides")?,
            size_bytes: new.size,
            npu_format: (new.has_format != 0).then_some(new.format),
            ..Tensor::default()
        }
    };
    let Tensor { name, dtype, shape, .. } = &tensor;
    let bits = npud_proto::dtype_bits(dtype).ok_or_else(|| {
        let known = npud_proto::DTYPES.map(|(name, _)| name).join(", ");
        Error::invalid(format!("tensor {name:?} has the dtype {dtype:?}, and none of {known}"))
    })?;
    if tensor.size_bytes == 0 && !shape.contains(&0) {
        if !tensor.stride.is_empty() || tensor.npu_format.is_some_and(|it| it != PLAIN_FORMAT) {
            let message = format!("tensor {name:?} has strides or a format, so it needs a `size`");
            return Err(Error::invalid(message));
        }
        let bits = shape.iter().try_fold(bits, |bits, &size| bits.checked_mul(size));
        let too_large = || Error::invalid(format!("tensor {name:?} is too large: {shape:?}"));
        tensor.size_bytes = bits.ok_or_else(too_large)?.div_ceil(8);
    }
    Ok(tensor)
}
