//! CANN's own profiler, which covers the whole process.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use crate::error::report_release;
use crate::functions::Raw;
use crate::{Context, Error, Result, VisibleDeviceId};

/// What a capture collects.
#[derive(Clone, Copy)]
pub struct ProfilerConfig {
    /// An `aclprofAicoreMetrics`.
    pub metrics: u32,
    /// A mask of `ACL_PROF_*` bits.
    pub data: u64,
}

impl ProfilerConfig {
    /// Pipe utilization, with ACL and runtime calls, task times and core metrics, as AKG uses.
    pub const DEFAULT: Self = Self { metrics: 1, data: 0x107 };
    pub const LAST_METRICS: u32 = 8;
    pub const NO_METRICS: u32 = 255;
}

/// A running capture. Dropping it stops it, and writes its files.
pub struct Profiler {
    context: Arc<Context>,
    config: Option<Raw>,
    started: bool,
    finalized: bool,
}

impl Profiler {
    pub fn start(
        context: &Arc<Context>,
        folder: &CStr,
        devices: &[VisibleDeviceId],
        ProfilerConfig { metrics, data }: ProfilerConfig,
    ) -> Result<Self> {
        let acl = context.enter()?;
        let create = function!(acl, aclprofCreateConfig)?;
        // SAFETY: the folder is a C string of the stated length.
        unsafe { call!(acl, aclprofInit(folder.as_ptr(), folder.count_bytes())) }?;
        let mut profiler =
            Self { context: context.clone(), config: None, started: false, finalized: false };
        let mut devices: Vec<_> = devices.iter().map(|device| device.index()).collect();
        let count = u32::try_from(devices.len()).unwrap_or(0);
        // SAFETY: the list has the stated length, and is copied during the call.
        let config = unsafe { create(devices.as_mut_ptr(), count, metrics, ptr::null_mut(), data) };
        if config.is_null() {
            return Err(Error::Unusable(
                "aclprofCreateConfig refused these devices, metrics or kinds of data",
            ));
        }
        profiler.config = Some(Raw(config));
        // SAFETY: the configuration is live.
        unsafe { call!(acl, aclprofStart(config)) }?;
        profiler.started = true;
        Ok(profiler)
    }

    /// Runs every step even if one fails, and returns the first error.
    pub fn stop(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.finalized, true) {
            return Ok(());
        }
        let (mut outcome, acl) = (self.context.enter().map(drop), self.context.acl());
        // SAFETY: the configuration is live until it is destroyed, once.
        unsafe {
            if let Some(Raw(config)) = self.config.take() {
                if self.started {
                    outcome = outcome.and(call!(acl, aclprofStop(config)));
                }
                outcome = outcome.and(call!(acl, aclprofDestroyConfig(config)));
            }
            outcome.and(call!(acl, aclprofFinalize()))
        }
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        report_release(self.stop());
    }
}
