//! 2D copies and batches of copies.

use std::sync::Arc;

use npud_shim::{Handle, Result, ensure};

use super::{Dimension, Home, Location, Operand, Region, StridedCopy};
use crate::Soc;
use crate::engine::Work;
use crate::sim::Sim;

const MAX_WIDTH: usize = 5_000_000;
const MAX_HEIGHT: usize = 5 << 20;

/// The shape of a 2D copy, in bytes and rows. Neither the width nor the height is 0.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub width: usize,
    pub height: usize,
    pub to_pitch: usize,
    pub from_pitch: usize,
}

impl Rows {
    /// The bytes that the destination spans, and those that the source spans.
    pub fn extents(self) -> Result<[usize; 2]> {
        let Self { width, height, to_pitch, from_pitch } = self;
        ensure!(
            width <= to_pitch.min(from_pitch),
            INVALID_PARAM,
            "the width {width} is above a pitch"
        );
        ensure!(width <= MAX_WIDTH, RT_PARAM_INVALID, "the width {width} is above {MAX_WIDTH}");
        ensure!(
            height <= MAX_HEIGHT,
            RT_PARAM_INVALID,
            "the height {height} is above {MAX_HEIGHT}"
        );
        let extents = [to_pitch, from_pitch]
            .map(|pitch| pitch.saturating_mul(height - 1).saturating_add(width));
        let fits = extents.iter().all(|&extent| isize::try_from(extent).is_ok());
        ensure!(fits, RT_PARAM_INVALID, "{height} rows of such a pitch do not fit in memory");
        Ok(extents)
    }

    fn between(self, to: &Region<'_>, from: &Region<'_>) -> StridedCopy {
        let rows = Dimension {
            count: self.height,
            to_stride: self.to_pitch,
            from_stride: self.from_pitch,
        };
        StridedCopy::new(to.address, from.address, self.width, vec![rows], false)
    }
}

/// One copy of a batch, with the locations that the caller states for its ends.
pub(crate) struct BatchEntry<'a> {
    pub to: Operand<'a>,
    pub from: Operand<'a>,
    pub locations: [Location; 2],
}

fn involves_host(to: &Region<'_>, from: &Region<'_>) -> bool {
    to.home() == Home::Host || from.home() == Home::Host
}

fn is_host_transfer(to: &Region<'_>, from: &Region<'_>) -> bool {
    (to.home() == Home::Host) != (from.home() == Home::Host)
}

impl Sim {
    fn check_rows_with_host(&self, to: &Region<'_>, from: &Region<'_>) -> Result {
        for region in [to, from] {
            let possible = !region.is_imported() || !self.machine.soc.has_v3_memory();
            ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 950 makes no 2D host copy with an import");
            self.audit_foreign_import(region, "2D host copy");
        }
        Ok(())
    }

    fn copy_rows_now(&self, to: &Region<'_>, from: &Region<'_>, rows: Rows) -> Result {
        to.check_alive(self)?;
        from.check_alive(self)?;
        let (copy, mut done) = (rows.between(to, from), 0);
        while let Some(next) = copy.copy_some(to, from, done) {
            done = next;
        }
        Ok(())
    }

    pub fn copy_rows(&self, to: Operand<'_>, from: Operand<'_>, rows: Rows) -> Result {
        self.working_context()?;
        let (to, from) = (self.operand(to)?, self.operand(from)?);
        let possible = is_host_transfer(&to, &from);
        ensure!(
            possible,
            RT_PARAM_INVALID,
            "a synchronous 2D copy is between the host and a device"
        );
        self.check_rows_with_host(&to, &from)?;
        self.copy_rows_now(&to, &from, rows)
    }

    pub fn copy_rows_async(
        &self,
        to: Operand<'_>,
        from: Operand<'_>,
        rows: Rows,
        direction: Option<(bool, bool)>,
        stream: Handle,
    ) -> Result {
        let stream = self.own_stream(stream)?;
        let (to, from) = (self.operand(to)?, self.operand(from)?);
        if involves_host(&to, &from) {
            ensure!(is_host_transfer(&to, &from), RT_PARAM_INVALID, "both ends are on the host");
            self.check_rows_with_host(&to, &from)?;
        } else {
            let is_old = self.machine.cann != crate::Cann::V9_1;
            ensure!(
                !is_old,
                RT_PARAM_INVALID,
                "this CANN makes no 2D copy between device addresses"
            );
            let possible = self.machine.soc != Soc::Ascend310P;
            ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 310P makes no 2D copy within a device");
        }
        self.check_async(&to, &from, direction, stream.chip.id)?;
        if to.is_pageable() || from.is_pageable() {
            self.wait_for(&stream, None)?;
            return self.copy_rows_now(&to, &from, rows);
        }
        self.submit(&stream, Work::Strided(Arc::new(rows.between(&to, &from))))
    }

    /// Checks an entry of a batch, and returns whether it copies to the host.
    pub fn check_batch_entry(&self, entry: &BatchEntry<'_>, is_async: bool) -> Result<bool> {
        let ends @ [to, from] = &[self.operand(entry.to)?, self.operand(entry.from)?];
        for (region, stated) in ends.iter().zip(entry.locations) {
            let matches = match region.device() {
                None => stated.is_host(),
                Some(chip) => {
                    stated.kind == Location::DEVICE
                        && stated.id.cast_signed() == self.devices.visible_id(chip)
                }
            };
            let address = region.address;
            ensure!(matches, RT_PARAM_INVALID, "{address:#x} is not where its attribute says");
        }
        let possible = is_host_transfer(to, from);
        ensure!(possible, RT_PARAM_INVALID, "a batch copies between the host and a device");
        // The asynchronous form is a loop of ordinary copies, which take imports.
        let possible = is_async || !(to.is_imported() || from.is_imported());
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a synchronous batch cannot use an import");
        Ok(to.home() == Home::Host)
    }
}
