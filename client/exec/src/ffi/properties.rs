//! Versions and the properties of chips. The daemon's CANN gives the answers.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use npud_client::CannQuestion::{self, *};
use npud_client::{AskCannRequest, DeviceState};
use npud_shim::{ACL, Out, RT, Result, c_bytes, code, ensure, failure, nonzero, output, required};

use super::call_for_pointer;
use crate::chip::question;
use crate::codes::OrCode;
use crate::context::any_chip;
use crate::session::{Session, call};

/// `ACL_PKG_VERSION_MAX_SIZE`
const VERSION_BYTES: usize = 128;
/// `ACL_HOST`
const RUNS_ON_HOST: u32 = 1;

/// `aclrtUtilizationInfo`
#[repr(C)]
struct Usage {
    percentages: MaybeUninit<[i32; 4]>,
    extension: usize,
}

/// # Safety
/// `name` is null or a C string.
unsafe fn about(name: *const c_char, kind: CannQuestion, layer: i32) -> Result<AskCannRequest> {
    // SAFETY: the caller's promise.
    let name = String::from_utf8_lossy(required(unsafe { c_bytes(name) }, layer)?).into_owned();
    Ok(AskCannRequest { name, ..question(kind, 0) })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetSocName() -> usize {
    call_for_pointer("aclrtGetSocName", || {
        let name = Session::get()?.soc_name.as_ref().map(|name| name.as_ptr().expose_provenance());
        name.ok_or_else(|| failure!(RT_NO_DEVICE, "this program may use no chip"))
    })
}

exports!(
    fn aclrtGetVersion(major: Out<'_, i32>, minor: Out<'_, i32>, patch: Out<'_, i32>) -> Result {
        let outputs = [required(major, ACL)?, required(minor, ACL)?, required(patch, ACL)?];
        let parts: [i32; 3] = any_chip()?.numbers(question(InterfaceVersion, 0))?;
        outputs.into_iter().zip(parts).for_each(|(output, part)| _ = output.write(part));
        Ok(())
    }

    fn aclsysGetVersionNum(package: *const c_char, number: Out<'_, i32>) -> Result {
        // SAFETY: `package` is null or a C string.
        output(number, ACL, || any_chip()?.number(unsafe { about(package, PackageNumber, ACL) }?))
    }

    fn aclsysGetVersionStr(package: *const c_char, version: *mut u8) -> Result {
        nonzero(version.addr(), ACL)?;
        // SAFETY: `package` is null or a C string.
        let text = any_chip()?.ask(unsafe { about(package, PackageText, ACL) }?)?.text + "\0";
        ensure!(text.len() <= VERSION_BYTES, RT_INTERNAL_ERROR, "the version is too long");
        // SAFETY: the header demands room for `VERSION_BYTES`.
        unsafe { version.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    }

    fn aclrtGetRunMode(mode: Out<'_, u32>) -> Result {
        output(mode, ACL, || Ok(RUNS_ON_HOST))
    }

    fn aclGetCannAttributeList(list: Out<'_, *const i32>, count: Out<'_, usize>) -> Result {
        static LIST: OnceLock<Vec<i32>> = OnceLock::new();
        let (list, count) = (required(list, ACL)?, required(count, ACL)?);
        let numbers = any_chip()?.ask(question(Attributes, 0))?.numbers.into_iter();
        let kept = LIST.get_or_init(|| numbers.filter_map(|it| it.try_into().ok()).collect());
        list.write(kept.as_ptr());
        count.write(kept.len());
        Ok(())
    }

    fn aclGetCannAttribute(attribute: i32, value: Out<'_, i32>) -> Result {
        output(value, ACL, || any_chip()?.number(question(Attribute, attribute)))
    }

    fn aclrtCheckArchCompatibility(name: *const c_char, is_compatible: Out<'_, i32>) -> Result {
        // SAFETY: `name` is null or a C string.
        let asked = unsafe { about(name, Compatibility, RT) }?;
        output(is_compatible, RT, || any_chip()?.number(asked))
    }

    fn aclrtGetDeviceInfo(device: u32, attribute: i32, value: Out<'_, i64>) -> Result {
        output(value, ACL, || Session::chip(device)?.number(question(DeviceAttribute, attribute)))
    }

    fn aclrtGetDeviceCapability(device: i32, feature: i32, value: Out<'_, i32>) -> Result {
        output(value, ACL, || Session::chip(device)?.number(question(DeviceFeature, feature)))
    }

    fn aclGetDeviceCapability(device: u32, kind: i32, value: Out<'_, i64>) -> Result {
        output(value, ACL, || {
            Session::get()?;
            let chip = Session::chip(device).map_err(|it| it.with_code(code::INVALID_PARAM))?;
            chip.number(question(DeviceCapability, kind))
        })
    }

    fn rtGetDeviceInfo(device: u32, module: i32, info: i32, value: Out<'_, i64>) -> Result {
        let asked = AskCannRequest { module, ..question(DriverInfo, info) };
        output(value, RT, || Session::chip(device)?.number(asked))
    }

    fn aclrtGetDeviceUtilizationRate(device: i32, usage: Option<&mut Usage>) -> Result {
        let usage = required(usage, ACL)?;
        ensure!(usage.extension == 0, INVALID_PARAM, "the extension must be null");
        usage.percentages.write(Session::chip(device)?.numbers(question(Utilization, 0))?);
        Ok(())
    }

    /// Writes the head of `aclrtErrorInfo`, which says that no details follow. They hold the daemon's addresses.
    fn aclrtGetErrorVerbose(device: i32, head: Out<'_, [u32; 2]>) -> Result {
        output(head, ACL, || Session::chip(device)?.numbers(question(LastError, 0)))
    }

    /// Status 0 means normal.
    fn aclrtQueryDeviceStatus(device: i32, status: Out<'_, u32>) -> Result {
        output(status, ACL, || {
            let chip = Session::chip(device)?;
            let state = call(async { chip.device.info().await.or_code() })?.state();
            Ok((!matches!(state, DeviceState::Open | DeviceState::Closed)).into())
        })
    }
);
