//! Copies between two layouts: the task behind 2D copies and the copy operator.

use npud_shim::Result;

use super::Region;
use crate::engine::{STEP_BYTES, Step};
use crate::sim::Sim;

/// The most runs that one step copies.
const STEP_RUNS: usize = 4096;

/// One dimension of a copy. The strides are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Dimension {
    pub count: usize,
    pub to_stride: usize,
    pub from_stride: usize,
}

/// A copy of equally long runs of adjacent bytes.
pub(crate) struct StridedCopy {
    to: usize,
    from: usize,
    run: usize,
    /// The outermost dimension comes first.
    dimensions: Vec<Dimension>,
    /// Whether a kernel makes the copy, and not the DMA engine.
    pub is_operator: bool,
}

impl StridedCopy {
    /// No count is 0. The caller has checked that the extents and the total size do not overflow.
    pub fn new(
        to: usize,
        from: usize,
        mut run: usize,
        mut dimensions: Vec<Dimension>,
        is_operator: bool,
    ) -> Self {
        dimensions.retain(|dimension| dimension.count > 1);
        while let Some(inner) = dimensions.pop_if(|it| (it.to_stride, it.from_stride) == (run, run))
        {
            run *= inner.count;
        }
        Self { to, from, run, dimensions, is_operator }
    }

    /// The address and the length of the destination, and of the source.
    pub fn extents(&self) -> [(usize, usize); 2] {
        let (to, from) = self.offsets(self.runs() - 1);
        [(self.to, to + self.run), (self.from, from + self.run)]
    }

    fn runs(&self) -> usize {
        self.dimensions.iter().map(|dimension| dimension.count).product()
    }

    /// Where a run starts in the destination and in the source.
    fn offsets(&self, mut index: usize) -> (usize, usize) {
        let (mut to, mut from) = (0, 0);
        for dimension in self.dimensions.iter().rev() {
            to += index % dimension.count * dimension.to_stride;
            from += index % dimension.count * dimension.from_stride;
            index /= dimension.count;
        }
        (to, from)
    }

    /// Copies some bytes, starting after the first `done`, and says where to go on.
    pub fn copy_some(&self, to: &Region<'_>, from: &Region<'_>, mut done: usize) -> Option<usize> {
        let total = self.runs() * self.run;
        let end =
            total.min(done.saturating_add(STEP_BYTES.min(self.run.saturating_mul(STEP_RUNS))));
        while done < end {
            let ((to_at, from_at), within) = (self.offsets(done / self.run), done % self.run);
            let len = (self.run - within).min(end - done);
            to.copy_part(to_at + within, from, from_at + within, len);
            done += len;
        }
        (done < total).then_some(done)
    }

    pub fn run(&self, sim: &Sim, chip: u32, done: usize) -> Result<Step> {
        let [to, from] = self.extents().map(|(address, len)| sim.reach(chip, address, len));
        Ok(self.copy_some(&to?, &from?, done).map_or(Step::Done, Step::Resume))
    }
}
