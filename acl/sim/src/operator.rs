//! The one `aclnn` operator that is simulated: a copy between tensors of any strides.

use std::sync::Arc;

use crate::engine::Work;
use npud_shim::numbers::element_size;
use npud_shim::{Handle, Handles, Result, code, ensure, failure};

use crate::memory::{Dimension, StridedCopy, is_device};
use crate::sim::Sim;

/// The formats whose storage is in the order of the tensor's own dimensions: NCHW, NHWC, ND, HWCN,
/// NDHWC, NCDHW and NCL.
const PLAIN_FORMATS: [i32; 7] = [0, 1, 2, 16, 27, 30, 47];

/// `aclTensor`. The strides and the offset count elements.
pub(crate) struct Tensor {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
    pub data_type: i32,
    pub format: i32,
    pub storage_shape: Vec<usize>,
    pub storage: usize,
}

fn product(numbers: &[usize]) -> Option<usize> {
    numbers.iter().try_fold(1_usize, |product, &number| product.checked_mul(number))
}

impl Tensor {
    pub fn contiguous_strides(shape: &[usize]) -> Vec<usize> {
        (1..=shape.len()).map(|inner| product(&shape[inner..]).unwrap_or(usize::MAX)).collect()
    }

    /// Checks that a tensor with elements lies in its storage, and returns its first address.
    fn start(&self, element: usize) -> Result<usize> {
        let on_device = is_device(self.storage);
        ensure!(on_device, NN_PARAM_INVALID, "{:#x} is not device memory", self.storage);
        let last =
            self.shape.iter().zip(&self.strides).try_fold(self.offset, |last, (count, stride)| {
                last.checked_add((count - 1).checked_mul(*stride)?)
            });
        let bytes = |shape| product(shape)?.checked_mul(element)?.checked_add(self.storage);
        let fits = bytes(&self.shape).and(bytes(&self.storage_shape)).is_some()
            && last.is_some_and(|last| Some(last) < product(&self.storage_shape));
        ensure!(fits, NN_PARAM_INVALID, "a tensor passes the end of its storage");
        Ok(self.storage + self.offset * element)
    }

    fn is_whole_storage(&self) -> bool {
        self.offset == 0 && self.strides == Self::contiguous_strides(&self.shape)
    }
}

/// The copy from one tensor to another, or `None` if they have no elements.
fn plan_copy(to: &Tensor, from: &Tensor) -> Result<Option<StridedCopy>> {
    let (to_type, from_type) = (to.data_type, from.data_type);
    ensure!(
        to_type == from_type,
        API_NOT_SUPPORT,
        "the simulator does not convert data type {from_type} to {to_type}"
    );
    let element = element_size(to_type).ok_or_else(|| {
        failure!(API_NOT_SUPPORT, "the simulator does not copy data type {to_type}")
    })?;
    let mut sizes = from.shape.iter().rev().zip(to.shape.iter().rev());
    let fits =
        from.shape.len() <= to.shape.len() && sizes.all(|(from, to)| from == to || *from == 1);
    ensure!(fits, NN_PARAM_INVALID, "cannot broadcast {:?} to {:?}", from.shape, to.shape);
    if to.shape.contains(&0) {
        return Ok(None);
    }
    let (to_start, from_start) = (to.start(element)?, from.start(element)?);
    if !PLAIN_FORMATS.contains(&to.format) || !PLAIN_FORMATS.contains(&from.format) {
        let alike = (to.format, &to.shape, &to.storage_shape)
            == (from.format, &from.shape, &from.storage_shape);
        ensure!(
            alike && to.is_whole_storage() && from.is_whole_storage(),
            API_NOT_SUPPORT,
            "the simulator copies formats {} and {} only between whole tensors of one layout",
            from.format,
            to.format
        );
        let len = product(&to.storage_shape).unwrap_or_default() * element;
        return Ok(Some(StridedCopy::new(to_start, from_start, len, Vec::new(), true)));
    }
    let added = to.shape.len() - from.shape.len();
    let mut dimensions = Vec::new();
    for (index, &count) in to.shape.iter().enumerate().filter(|&(_, &count)| count > 1) {
        ensure!(to.strides[index] > 0, NN_PARAM_INVALID, "the destination's elements overlap");
        let own = index.checked_sub(added).filter(|&index| from.shape[index] > 1);
        let from_stride = own.map_or(0, |index| from.strides[index] * element);
        dimensions.push(Dimension { count, to_stride: to.strides[index] * element, from_stride });
    }
    Ok(Some(StridedCopy::new(to_start, from_start, element, dimensions, true)))
}

pub(crate) struct Operators {
    pub tensors: Handles<Tensor>,
    /// `aclOpExecutor`: a planned copy, which runs once.
    executors: Handles<Option<Arc<StridedCopy>>>,
}

impl Operators {
    pub fn new() -> Self {
        Self { tensors: Handles::new("tensor"), executors: Handles::new("executor") }
    }

    pub fn plan_copy(&self, to: Handle, from: Handle) -> Result<Handle> {
        let [to, from] = [to, from].map(|handle| {
            self.tensors.get(handle).map_err(|it| it.with_code(code::NN_PARAM_INVALID))
        });
        Ok(self.executors.add(Arc::new(plan_copy(&*to?, &*from?)?.map(Arc::new))))
    }
}

impl Sim {
    pub fn run_executor(&self, executor: Handle, stream: Handle) -> Result {
        let copy = self.operators.executors.remove(executor);
        let copy = copy.map_err(|unknown| unknown.with_code(code::NN_PARAM_INVALID))?;
        let stream = self.own_stream(stream)?;
        Option::clone(&copy).map_or(Ok(()), |copy| self.submit(&stream, Work::Strided(copy)))
    }
}
