//! 2D copies and batches of copies.

use std::ffi::c_void;

use npud_shim::{Handle, Result, ensure};

use super::basic::operand;
use crate::ffi::{ACL, RT, c_slice, nonzero, required};
use crate::memory::{BatchEntry, Location, Operand, Rows, direction_of};
use crate::sim::Sim;
use crate::{Cann, Soc};

const MAX_SYNCHRONOUS_BATCH: usize = 4096;

/// The two ends of a 2D copy, or `None` if it has no bytes.
///
/// # Safety
/// A host pointer is null, or valid for its rows during `'a`.
unsafe fn row_operands<'a>(
    sim: &Sim,
    to: *const c_void,
    from: *const c_void,
    rows: Rows,
    kind: u32,
) -> Result<Option<[Operand<'a>; 2]>> {
    let is_recent = sim.machine.cann == Cann::V9_1;
    if rows.width == 0 || rows.height == 0 {
        ensure!(is_recent, INVALID_PARAM, "a 2D copy needs a width and a height");
        return Ok(None);
    }
    let known = matches!(kind, 1 | 2 | 4) || (kind == 3 && is_recent);
    ensure!(known, INVALID_PARAM, "{kind} is not a kind of 2D copy");
    let [to_len, from_len] = rows.extents()?;
    // SAFETY: the caller guarantees that the rows are valid, and only they are accessed.
    unsafe { Ok(Some([operand(to, to_len)?, operand(from, from_len)?])) }
}

/// `aclrtMemcpyBatchAttr`
#[repr(C)]
struct BatchAttribute {
    /// Of the destination, and of the source.
    locations: [Location; 2],
    reserved: [u8; 16],
}

/// The lists that each batch call takes.
struct Batch {
    to: *const *const c_void,
    rooms: *const usize,
    from: *const *const c_void,
    lens: *const usize,
    count: usize,
    attributes: *const BatchAttribute,
    /// The index of the first copy to which each attribute applies.
    firsts: *const usize,
    attribute_count: usize,
}

impl Batch {
    /// Copies at once if there is no stream. `failed` gets the index of the copy that failed.
    ///
    /// # Safety
    /// Each list is null or as long as its count. Each host pointer is valid for its length.
    unsafe fn run(self, sim: &Sim, failed: &mut usize, stream: Option<Handle>) -> Result {
        let (count, kinds) = (nonzero(self.count, ACL)?, self.attribute_count);
        // SAFETY: the caller guarantees that the list is valid.
        let lens = required(unsafe { c_slice(self.lens, count) }, ACL)?;
        let skips_empty = sim.machine.cann == Cann::V9_1;
        // CANN checks no other argument of a batch that has no bytes.
        if skips_empty && lens.iter().all(|&len| len == 0) {
            *failed = usize::MAX;
            return Ok(());
        }
        // SAFETY: the caller guarantees that the lists are valid.
        let lists = unsafe {
            let copies = (c_slice(self.to, count).zip(c_slice(self.rooms, count)))
                .zip(c_slice(self.from, count));
            copies.zip(c_slice(self.attributes, kinds).zip(c_slice(self.firsts, kinds)))
        };
        let (((to, rooms), from), (attributes, firsts)) = required(lists, ACL)?;
        let fits = lens.iter().zip(rooms).all(|(len, room)| len <= room);
        ensure!(fits, INVALID_PARAM, "a copy is larger than the room at its destination");
        let is_clear = attributes.iter().all(|attribute| attribute.reserved == [0; 16]);
        ensure!(is_clear, INVALID_PARAM, "an attribute's reserved bytes are not zero");

        *failed = usize::MAX;
        let possible = sim.machine.soc != Soc::Ascend310P;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 310P has no batched copies");
        let ascends = firsts.first() == Some(&0) && firsts.is_sorted_by(|a, b| a < b);
        ensure!(
            ascends && firsts.last() < Some(&count),
            RT_PARAM_INVALID,
            "the attributes' indexes must start at 0, ascend, and stay below {count}"
        );
        ensure!(
            stream.is_some() || count <= MAX_SYNCHRONOUS_BATCH,
            RT_PARAM_INVALID,
            "a synchronous batch has at most {MAX_SYNCHRONOUS_BATCH} copies"
        );
        sim.working_context()?;

        let (mut entries, mut direction) = (Vec::new(), None);
        for index in (0..count).filter(|&index| lens[index] > 0 || !skips_empty) {
            *failed = index;
            let len = nonzero(lens[index], RT)?;
            // SAFETY: the caller guarantees that each host pointer is valid for its length.
            let (to, from) = unsafe { (operand(to[index], len)?, operand(from[index], len)?) };
            let locations =
                attributes[firsts.partition_point(|&first| first <= index) - 1].locations;
            let entry = BatchEntry { to, from, locations };
            let to_host = sim.check_batch_entry(&entry, stream.is_some())?;
            let is_same = *direction.get_or_insert(to_host) == to_host;
            ensure!(is_same, RT_PARAM_INVALID, "all copies of a batch go in one direction");
            entries.push((index, entry));
        }
        for (index, BatchEntry { to, from, .. }) in entries {
            *failed = index;
            match stream {
                Some(stream) => sim.copy_async(to, from, None, stream)?,
                None => sim.copy(to, from)?,
            }
        }
        *failed = usize::MAX;
        Ok(())
    }
}

exports!(
    fn aclrtMemcpy2d(
        sim: &Sim,
        to: *mut c_void,
        to_pitch: usize,
        from: *const c_void,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
    ) -> Result {
        let rows = Rows { width, height, to_pitch, from_pitch };
        // SAFETY: host operands are valid for their rows until the call returns.
        let Some([to, from]) = (unsafe { row_operands(sim, to, from, rows, kind) })? else {
            return Ok(());
        };
        ensure!(
            kind != 3,
            RT_FEATURE_NOT_SUPPORT,
            "a 2D copy within a device must be asynchronous"
        );
        sim.copy_rows(to, from, rows)
    }

    fn aclrtMemcpy2dAsync(
        sim: &Sim,
        to: *mut c_void,
        to_pitch: usize,
        from: *const c_void,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
        stream: Handle,
    ) -> Result {
        let rows = Rows { width, height, to_pitch, from_pitch };
        // SAFETY: host operands are valid for their rows until the call returns.
        let Some([to, from]) = (unsafe { row_operands(sim, to, from, rows, kind) })? else {
            return Ok(());
        };
        sim.copy_rows_async(to, from, rows, direction_of(kind)?, stream)
    }

    fn aclrtMemcpyBatch(
        sim: &Sim,
        to: *const *const c_void,
        rooms: *const usize,
        from: *const *const c_void,
        lens: *const usize,
        count: usize,
        attributes: *const BatchAttribute,
        firsts: *const usize,
        attribute_count: usize,
        failed: Option<&mut usize>,
    ) -> Result {
        let batch = Batch { to, rooms, from, lens, count, attributes, firsts, attribute_count };
        // SAFETY: each list is as long as its count, and host operands are valid during the call.
        unsafe { batch.run(sim, required(failed, ACL)?, None) }
    }

    fn aclrtMemcpyBatchAsync(
        sim: &Sim,
        to: *const *const c_void,
        rooms: *const usize,
        from: *const *const c_void,
        lens: *const usize,
        count: usize,
        attributes: *const BatchAttribute,
        firsts: *const usize,
        attribute_count: usize,
        failed: Option<&mut usize>,
        stream: Handle,
    ) -> Result {
        let batch = Batch { to, rooms, from, lens, count, attributes, firsts, attribute_count };
        // SAFETY: each list is as long as its count, and host operands are valid during the call.
        unsafe { batch.run(sim, required(failed, ACL)?, Some(stream)) }
    }

    fn aclrtMemcpyBatchV2(
        sim: &Sim,
        to: *const *const c_void,
        rooms: *const usize,
        from: *const *const c_void,
        lens: *const usize,
        count: usize,
        attributes: *const BatchAttribute,
        firsts: *const usize,
        attribute_count: usize,
    ) -> Result {
        let batch = Batch { to, rooms, from, lens, count, attributes, firsts, attribute_count };
        // SAFETY: each list is as long as its count, and host operands are valid during the call.
        unsafe { batch.run(sim, &mut 0, None) }
    }

    fn aclrtMemcpyBatchAsyncV2(
        sim: &Sim,
        to: *const *const c_void,
        rooms: *const usize,
        from: *const *const c_void,
        lens: *const usize,
        count: usize,
        attributes: *const BatchAttribute,
        firsts: *const usize,
        attribute_count: usize,
        stream: Handle,
    ) -> Result {
        let batch = Batch { to, rooms, from, lens, count, attributes, firsts, attribute_count };
        // SAFETY: each list is as long as its count, and host operands are valid during the call.
        unsafe { batch.run(sim, &mut 0, Some(stream)) }
    }
);
