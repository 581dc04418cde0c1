//! Versions, and the properties of a chip.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ptr;

use npud_shim::{Result, code, ensure, failure};

use crate::ffi::{ACL, Out, RT, c_bytes, nonzero, output, required};
use crate::runtime::properties::{CANN_ATTRIBUTES, PACKAGES};
use crate::sim::Sim;
use crate::{Cann, Soc};

/// `aclCANNPackageVersion`
#[repr(C)]
struct PackageVersion {
    whole: [u8; 128],
    /// Major, minor, release and patch.
    parts: [[u8; 64]; 4],
    reserved: [u8; 128],
}

/// `aclrtUtilizationInfo`
#[repr(C)]
struct Utilization {
    percentages: MaybeUninit<[i32; 4]>,
    extension: usize,
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

/// # Safety
/// `package` is null or a C string.
unsafe fn version_of(sim: &Sim, package: *const c_char) -> Result<[&'static str; 3]> {
    // SAFETY: the caller guarantees that `package` is null or a C string.
    sim.package_version(&String::from_utf8_lossy(required(unsafe { c_bytes(package) }, ACL)?))
}

exports!(
    fn aclrtGetVersion(
        sim: &Sim,
        major: Out<'_, i32>,
        minor: Out<'_, i32>,
        patch: Out<'_, i32>,
    ) -> Result {
        let ((major, minor), patch) = required(major.zip(minor).zip(patch), ACL)?;
        major.write(1);
        minor.write(match sim.machine.cann {
            Cann::V8_1 => 13,
            Cann::V8_5 => 16,
            Cann::V9_1 => 17,
        });
        patch.write(0);
        Ok(())
    }

    fn aclsysGetCANNVersion(sim: &Sim, package: u32, version: Out<'_, PackageVersion>) -> Result {
        output(version, ACL, || {
            let name = PACKAGES.get(package as usize);
            let name = name.ok_or_else(|| failure!(INVALID_PARAM, "no package {package}"))?;
            let parts @ [major, minor, release] = sim.package_version(name)?;
            let whole = padded(&parts.join("."));
            Ok(PackageVersion {
                whole,
                parts: [major, minor, release, ""].map(padded),
                reserved: [0; 128],
            })
        })
    }

    fn aclsysGetVersionStr(sim: &Sim, package: *const c_char, version: *mut u8) -> Result {
        nonzero(version.addr(), ACL)?;
        // SAFETY: `package` is null or a C string.
        let text = unsafe { version_of(sim, package) }?.join(".") + "\0";
        // SAFETY: the header demands room for 128 bytes, and each version is shorter.
        unsafe { ptr::copy_nonoverlapping(text.as_ptr(), version, text.len()) };
        Ok(())
    }

    fn aclsysGetVersionNum(sim: &Sim, package: *const c_char, number: Out<'_, i32>) -> Result {
        output(number, ACL, || {
            // SAFETY: `package` is null or a C string.
            let parts = unsafe { version_of(sim, package) }?;
            let [major, minor, release] = parts.map(|part| part.parse().unwrap_or(0));
            Ok(major * 10_000_000 + minor * 100_000 + release * 1000)
        })
    }

    /// The program always runs on the host, which is mode 1.
    fn aclrtGetRunMode(_: &Sim, mode: Out<'_, u32>) -> Result {
        output(mode, ACL, || Ok(1))
    }

    fn aclGetCannAttributeList(
        _: &Sim,
        list: Out<'_, *const i32>,
        count: Out<'_, usize>,
    ) -> Result {
        let (list, count) = required(list.zip(count), ACL)?;
        list.write(CANN_ATTRIBUTES.as_ptr());
        count.write(CANN_ATTRIBUTES.len());
        Ok(())
    }

    fn aclGetCannAttribute(sim: &Sim, attribute: i32, value: Out<'_, i32>) -> Result {
        output(value, ACL, || sim.cann_attribute(attribute).map(i32::from))
    }

    fn aclrtGetDeviceInfo(sim: &Sim, device: u32, attribute: u32, value: Out<'_, i64>) -> Result {
        output(value, ACL, || sim.device_attribute(device, attribute))
    }

    fn aclGetDeviceCapability(sim: &Sim, device: u32, kind: u32, value: Out<'_, i64>) -> Result {
        output(value, ACL, || {
            sim.devices.physical_id(device).map_err(|it| it.with_code(code::INVALID_PARAM))?;
            let soc = sim.machine.soc;
            let value =
                [soc.cube_cores(), soc.vector_cores(), soc.l2_bytes()].get(kind as usize).copied();
            value.map(i64::from).ok_or_else(|| failure!(INVALID_PARAM, "no capability {kind}"))
        })
    }

    /// The simulator has neither feature: updates of captured tasks (1), and memory queues (21).
    fn aclrtGetDeviceCapability(
        sim: &Sim,
        device: i32,
        feature: u32,
        is_supported: Out<'_, i32>,
    ) -> Result {
        output(is_supported, ACL, || {
            ensure!(matches!(feature, 1 | 21), RT_PARAM_INVALID, "no feature {feature}");
            sim.devices.physical_id(device).map(|_| 0)
        })
    }

    fn aclrtCheckArchCompatibility(
        sim: &Sim,
        name: *const c_char,
        is_compatible: Out<'_, i32>,
    ) -> Result {
        // SAFETY: `name` is null or a C string.
        let name = String::from_utf8_lossy(required(unsafe { c_bytes(name) }, RT)?);
        output(is_compatible, RT, || {
            let soc = Soc::of_name(&name).ok_or_else(|| {
                failure!(RT_PARAM_INVALID, "the simulator knows no product {name:?}")
            })?;
            Ok((soc.architecture() == sim.machine.soc.architecture()).into())
        })
    }

    /// Status 0 means normal.
    fn aclrtQueryDeviceStatus(sim: &Sim, device: i32, status: Out<'_, u32>) -> Result {
        output(status, ACL, || {
            Ok(sim.devices.check_present(sim.devices.physical_id(device)?).is_err().into())
        })
    }

    /// Each value is -1, with which CANN says that a chip does not measure it.
    fn aclrtGetDeviceUtilizationRate(
        sim: &Sim,
        device: i32,
        utilization: Option<&mut Utilization>,
    ) -> Result {
        let utilization = required(utilization, ACL)?;
        ensure!(utilization.extension == 0, INVALID_PARAM, "the extension must be null");
        sim.devices.physical_id(device)?;
        utilization.percentages.write([-1; 4]);
        Ok(())
    }

    /// Writes the head of `aclrtErrorInfo`. The simulator has no memory or link errors to describe.
    fn aclrtGetErrorVerbose(sim: &Sim, device: i32, head: Out<'_, [u32; 2]>) -> Result {
        output(head, ACL, || sim.devices.physical_id(device).map(|_| [0; 2]))
    }
);
