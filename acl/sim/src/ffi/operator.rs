//! Tensors and the copy operator, from CANN's `libnnopbase.so` and `libopapi.so`.

use std::sync::Arc;

use npud_shim::{Handle, Result, code, failure};

use super::{Out, c_slice, call_for_handle, nonzero, required};
use crate::operator::Tensor;

const NN: i32 = code::NN_PARAM_NULLPTR;

fn unsigned(number: i64) -> Result<usize> {
    let negative = |_| failure!(NN_PARAM_INVALID, "a size, stride or offset cannot be {number}");
    number.try_into().map_err(negative)
}

/// # Safety
/// `first` is null, or points to `len` numbers.
unsafe fn numbers(first: *const i64, len: usize) -> Result<Vec<usize>> {
    // SAFETY: the caller guarantees that the list is valid.
    let list = if len == 0 { &[] } else { required(unsafe { c_slice(first, len) }, NN)? };
    list.iter().copied().map(unsigned).collect()
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn aclCreateTensor(
    shape: *const i64,
    rank: usize,
    data_type: i32,
    strides: *const i64,
    offset: i64,
    format: i32,
    storage_shape: *const i64,
    storage_rank: usize,
    storage: usize,
) -> Handle {
    call_for_handle("aclCreateTensor", |sim| {
        // SAFETY: each list is null or as long as its rank.
        let (shape, storage_shape) =
            unsafe { (numbers(shape, rank)?, numbers(storage_shape, storage_rank)?) };
        let strides = match strides.is_null() {
            true => Tensor::contiguous_strides(&shape),
            // SAFETY: there is a stride for each dimension.
            false => unsafe { numbers(strides, rank) }?,
        };
        let offset = unsigned(offset)?;
        let tensor = Tensor { shape, strides, offset, data_type, format, storage_shape, storage };
        Ok(sim.operators.tensors.add(Arc::new(tensor)))
    })
}

exports!(
    /// Null is allowed.
    fn aclDestroyTensor(sim: &Sim, tensor: Handle) -> Result {
        if tensor == 0 { Ok(()) } else { sim.operators.tensors.remove(tensor).map(drop) }
    }

    fn aclnnInplaceCopyGetWorkspaceSize(
        sim: &Sim,
        to: Handle,
        from: Handle,
        workspace_size: Out<'_, u64>,
        executor: Out<'_, Handle>,
    ) -> Result {
        let (workspace_size, executor) = required(workspace_size.zip(executor), NN)?;
        executor.write(sim.operators.plan_copy(nonzero(to, NN)?, nonzero(from, NN)?)?);
        workspace_size.write(0);
        Ok(())
    }

    fn aclnnInplaceCopy(
        sim: &Sim,
        _workspace: usize,
        _workspace_size: u64,
        executor: Handle,
        stream: Handle,
    ) -> Result {
        sim.run_executor(nonzero(executor, NN)?, stream)
    }
);
