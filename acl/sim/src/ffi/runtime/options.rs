//! Settings of the process, of a context and of a chip.

use std::time::Duration;

use npud_shim::failure;

use crate::ffi::{ACL, Out, output};

exports!(
    fn aclrtSetSysParamOpt(sim: &Sim, option: u32, value: i64) -> Result {
        sim.options.lock().parameters.set(option, value)
    }

    fn aclrtGetSysParamOpt(sim: &Sim, option: u32, value: Out<'_, i64>) -> Result {
        output(value, ACL, || Ok(sim.options.lock().parameters.get(option)?.unwrap_or(0)))
    }

    fn aclrtCtxSetSysParamOpt(sim: &Sim, option: u32, value: i64) -> Result {
        sim.current_context()?.parameters.lock().set(option, value)
    }

    fn aclrtCtxGetSysParamOpt(sim: &Sim, option: u32, value: Out<'_, i64>) -> Result {
        output(value, ACL, || {
            let value = sim.current_context()?.parameters.lock().get(option)?;
            value.ok_or_else(|| failure!(RT_SYSPARAMOPT_NOT_SET, "parameter {option} is not set"))
        })
    }

    fn aclrtSetDeviceSatMode(sim: &Sim, mode: u32) -> Result {
        sim.set_overflow_mode(mode)
    }

    fn aclrtGetDeviceSatMode(sim: &Sim, mode: Out<'_, u32>) -> Result {
        output(mode, ACL, || Ok(sim.overflow_mode()))
    }

    fn aclrtSetOpExecuteTimeOut(sim: &Sim, seconds: u32) -> Result {
        sim.set_kernel_timeout(Duration::from_secs(seconds.into()));
        Ok(())
    }

    fn aclrtSetOpExecuteTimeOutWithMs(sim: &Sim, millis: u32) -> Result {
        sim.set_kernel_timeout(Duration::from_millis(millis.into()));
        Ok(())
    }

    fn aclrtGetDeviceResLimit(sim: &Sim, device: i32, kind: u32, limit: Out<'_, u32>) -> Result {
        output(limit, ACL, || sim.core_limit(device, kind))
    }

    fn aclrtSetDeviceResLimit(sim: &Sim, device: i32, kind: u32, limit: u32) -> Result {
        sim.set_core_limit(device, kind, limit)
    }

    fn aclrtResetDeviceResLimit(sim: &Sim, device: i32) -> Result {
        sim.reset_core_limits(device)
    }

    fn aclrtGetResInCurrentThread(sim: &Sim, kind: u32, limit: Out<'_, u32>) -> Result {
        output(limit, ACL, || {
            sim.core_limit(sim.devices.visible_id(sim.current_context()?.chip.id), kind)
        })
    }
);
