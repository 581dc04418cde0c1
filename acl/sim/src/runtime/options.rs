//! Settings of the process, of a context and of a chip.

use std::time::Duration;

use npud_shim::{Result, ensure, failure};

use crate::Soc;
use crate::sim::Sim;

const DEFAULT_KERNEL_TIMEOUT: Duration = Duration::from_secs(1091);

/// The value of each `aclSysParamOpt` that has been set.
#[derive(Default)]
pub(crate) struct SystemParameters([Option<i64>; 3]);

impl SystemParameters {
    fn slot(&mut self, option: u32) -> Result<&mut Option<i64>> {
        let slot = self.0.get_mut(option as usize);
        slot.ok_or_else(|| failure!(INVALID_PARAM, "no system parameter {option}"))
    }

    pub fn set(&mut self, option: u32, value: i64) -> Result {
        let slot = self.slot(option)?;
        ensure!(matches!(value, 0 | 1), RT_PARAM_INVALID, "a system parameter cannot be {value}");
        *slot = Some(value);
        Ok(())
    }

    pub fn get(&mut self, option: u32) -> Result<Option<i64>> {
        self.slot(option).copied()
    }
}

#[derive(Default)]
pub(crate) struct Options {
    pub parameters: SystemParameters,
    overflow_mode: Option<u32>,
    kernel_timeout: Option<Duration>,
}

impl Sim {
    pub fn set_overflow_mode(&self, mode: u32) -> Result {
        ensure!(mode <= 1, RT_PARAM_INVALID, "{mode} is not an overflow mode");
        let soc = self.machine.soc;
        let possible = !matches!((soc, mode), (Soc::Ascend310P, 1) | (Soc::Ascend950, 0));
        ensure!(possible, RT_FEATURE_NOT_SUPPORT, "a {} has no overflow mode {mode}", soc.label());
        self.options.lock().overflow_mode = Some(mode);
        Ok(())
    }

    /// 0 means that floats saturate, and 1 that they become infinite.
    pub fn overflow_mode(&self) -> u32 {
        self.options.lock().overflow_mode.unwrap_or((self.machine.soc != Soc::Ascend310P).into())
    }

    /// Zero restores the default.
    pub fn set_kernel_timeout(&self, timeout: Duration) {
        self.options.lock().kernel_timeout = (!timeout.is_zero()).then_some(timeout);
    }

    pub fn kernel_timeout(&self) -> Duration {
        self.options.lock().kernel_timeout.unwrap_or(DEFAULT_KERNEL_TIMEOUT)
    }

    /// Kind 0 is cube cores, and kind 1 is vector cores.
    fn cores(&self, kind: u32) -> Result<u32> {
        ensure!(kind <= 1, RT_PARAM_INVALID, "{kind} is not a kind of core");
        Ok(if kind == 0 { self.machine.soc.cube_cores() } else { self.machine.soc.vector_cores() })
    }

    fn with_core_limits<T>(
        &self,
        visible_id: i32,
        action: impl FnOnce(&mut [Option<u32>; 2]) -> T,
    ) -> Result<T> {
        let chip = self.devices.open_chip(self.devices.physical_id(visible_id)?);
        let chip =
            chip.ok_or_else(|| failure!(RT_CONTEXT_NULL, "device {visible_id} is not set"))?;
        Ok(action(&mut chip.core_limits.lock()))
    }

    pub fn core_limit(&self, visible_id: i32, kind: u32) -> Result<u32> {
        let cores = self.cores(kind)?;
        self.with_core_limits(visible_id, |limits| limits[kind as usize].unwrap_or(cores))
    }

    pub fn set_core_limit(&self, visible_id: i32, kind: u32, limit: u32) -> Result {
        let cores = self.cores(kind)?;
        ensure!(limit <= cores, RT_PARAM_INVALID, "the device has {cores} such cores, not {limit}");
        self.with_core_limits(visible_id, |limits| limits[kind as usize] = Some(limit))
    }

    pub fn reset_core_limits(&self, visible_id: i32) -> Result {
        self.with_core_limits(visible_id, |limits| *limits = [None; 2])
    }
}
