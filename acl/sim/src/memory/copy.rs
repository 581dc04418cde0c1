//! Copies and fills, and the rules on what each may touch.

use npud_shim::{Handle, Result, ensure};

use super::region::{Home, Region};
use crate::engine::Work;
use crate::sim::Sim;
use crate::sys::mapping::Bytes;

const ON_CHIP_ALIGNMENT: usize = 64;

/// One end of a copy, as the caller gave it.
#[derive(Clone, Copy)]
pub(crate) enum Operand<'a> {
    Host(Bytes<'a>),
    Device { address: usize, len: usize },
}

impl Sim {
    pub(super) fn operand<'a>(&self, operand: Operand<'a>) -> Result<Region<'a>> {
        match operand {
            Operand::Device { address, len } => self.locate(address, len),
            Operand::Host(bytes) if self.pinned.find(bytes.address()).is_some() => {
                self.locate(bytes.address(), bytes.len())
            }
            Operand::Host(bytes) => Ok(Region::pageable(bytes)),
        }
    }

    pub(super) fn audit_foreign_import(&self, region: &Region<'_>, access: &str) {
        if region.is_foreign() {
            let address = region.address;
            let detail =
                format_args!("{access} through {address:#x}, imported from another device");
            self.violation("foreign-import", detail);
        }
    }

    fn audit_overlap(&self, to: &Region<'_>, from: &Region<'_>) {
        let (to, from, len) = (to.address, from.address, to.len);
        if to.abs_diff(from) < len {
            let detail = format_args!("copy of {len} bytes from {from:#x} to {to:#x}");
            self.violation("overlapping-copy", detail);
        }
    }

    pub fn copy(&self, to: Operand<'_>, from: Operand<'_>) -> Result {
        self.working_context()?;
        let (to, from) = (self.operand(to)?, self.operand(from)?);
        let is_imported = to.is_imported_by_handle() || from.is_imported_by_handle();
        ensure!(
            !is_imported || to.home() != from.home() || self.machine.soc.has_v3_memory(),
            RT_FEATURE_NOT_SUPPORT,
            "a synchronous copy within a device cannot use an imported handle"
        );
        self.copy_now(&to, &from)
    }

    fn copy_now(&self, to: &Region<'_>, from: &Region<'_>) -> Result {
        for region in [to, from] {
            self.audit_foreign_import(region, "synchronous copy");
            region.check_alive(self)?;
        }
        if let (Home::Chip(a), Home::Chip(b)) = (to.home(), from.home()) {
            from.check_path(self, a).or_else(|_| to.check_path(self, b))?;
        }
        self.audit_overlap(to, from);
        to.copy_from(from);
        Ok(())
    }

    pub(super) fn check_async(
        &self,
        to: &Region<'_>,
        from: &Region<'_>,
        direction: Option<(bool, bool)>,
        chip: u32,
    ) -> Result {
        let on_host = (to.home() == Home::Host, from.home() == Home::Host);
        ensure!(
            on_host != (true, true),
            RT_FEATURE_NOT_SUPPORT,
            "a copy from host to host cannot be asynchronous"
        );
        ensure!(
            direction.is_none_or(|direction| direction == on_host),
            RT_PARAM_INVALID,
            "the kind of copy does not match its pointers"
        );
        for region in [to, from] {
            if let Home::Chip(home) = region.home() {
                self.devices.check_working(home)?;
            }
            region.check_path(self, chip)?;
        }
        Ok(())
    }

    pub fn copy_async(
        &self,
        to: Operand<'_>,
        from: Operand<'_>,
        direction: Option<(bool, bool)>,
        stream: Handle,
    ) -> Result {
        let stream = self.own_stream(stream)?;
        self.devices.check_working(stream.chip.id)?;
        let (to, from) = (self.operand(to)?, self.operand(from)?);
        self.check_async(&to, &from, direction, stream.chip.id)?;
        if to.is_pageable() || from.is_pageable() {
            self.wait_for(&stream, None)?;
            return self.copy_now(&to, &from);
        }
        if to.home() == Home::Host || from.home() == Home::Host {
            self.audit_foreign_import(&to, "host copy");
            self.audit_foreign_import(&from, "host copy");
        }
        self.audit_overlap(&to, &from);
        let on_chip = to.home() == from.home();
        let (to, from, len) = (to.address, from.address, to.len);
        if on_chip && !(to | from).is_multiple_of(ON_CHIP_ALIGNMENT) {
            let detail =
                format_args!("on-chip copy from {from:#x} to {to:#x} needs 64-byte alignment");
            self.violation("unaligned-copy", detail);
        }
        self.submit(&stream, Work::Copy { to, from, len })
    }

    /// Queues an int32 sum.
    pub fn reduce_async(&self, to: usize, from: usize, len: usize, stream: Handle) -> Result {
        let stream = self.own_stream(stream)?;
        let possible = self.machine.soc != crate::Soc::Ascend310P;
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a 310P cannot reduce int32");
        ensure!(
            (to | from | len).is_multiple_of(4),
            RT_ADDR_UNALIGNED,
            "int32 operands need 4-byte alignment"
        );
        for address in [to, from] {
            ensure!(
                self.locate(address, len)?.home() == Home::Chip(stream.chip.id),
                RT_PARAM_INVALID,
                "{address:#x} is not memory of the stream's device"
            );
        }
        self.submit(&stream, Work::Reduce { to, from, len })
    }

    fn fill_target(&self, address: usize, len: usize) -> Result<Region<'static>> {
        if !super::is_device(address) && self.pinned.find(address).is_none() {
            let detail = format_args!("{address:#x} is host memory that acl did not allocate");
            self.violation("foreign-memset", detail);
        }
        self.locate(address, len)
    }

    pub fn fill(&self, address: usize, value: u8, len: usize) -> Result {
        self.working_context()?;
        let region = self.fill_target(address, len)?;
        self.audit_foreign_import(&region, "synchronous memset");
        region.check_alive(self)?;
        region.fill(value);
        Ok(())
    }

    pub fn fill_async(&self, to: usize, value: u8, len: usize, stream: Handle) -> Result {
        let stream = self.own_stream(stream)?;
        let region = self.fill_target(to, len)?;
        region.check_path(self, stream.chip.id)?;
        if self.machine.soc == crate::Soc::Ascend910B {
            self.audit_foreign_import(&region, "memset, which on a 910B is a host copy,");
        }
        self.submit(&stream, Work::Fill { to, value, len })
    }
}
